"""Settle the recipe and the input and output types, from what was given and the target."""

from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike

from quantkit.api.choices import EFFORTS, IO_TYPES, check_choice
from quantkit.api.feeding import Feeding
from quantkit.api.source import PathArgument
from quantkit.errors import QuantkitError
from quantkit.ir import Model
from quantkit.planner.recipes import Recipe, load_recipe, resolve_rules
from quantkit.planner.request import Request
from quantkit.precision import DYNAMIC_INT8, INT8, Precision
from quantkit.targets import Target


@dataclass(frozen=True)
class Settings:
    recipe: PathArgument | None
    plan: PathArgument | None
    effort: str
    # None leaves the type to the target.
    input_type: str | None
    output_type: str | None
    integer_only: bool

    def settle(self, target: Target, calibrated: bool) -> tuple[Recipe, Precision]:
        """The recipe, and its precision. `calibrated` says that there is data or statistics."""
        check_choice("effort", self.effort, EFFORTS)
        for dtype in filter(None, (self.input_type, self.output_type)):
            check_choice("input or output type", dtype, IO_TYPES)
        if not isinstance(self.recipe, str | PathLike | None):
            raise QuantkitError("The recipe must be a name such as 'int8', or a .toml file's path.")
        recipe = Recipe("default", None) if self.recipe is None else load_recipe(self.recipe)
        needs_integers = self.integer_only or bool(self._integer_edges)
        data_free = not calibrated and DYNAMIC_INT8 in target.precisions and not needs_integers
        precision = recipe.precision or (DYNAMIC_INT8 if data_free else INT8)
        used = precisions_in(recipe, precision)
        for each in used:
            target.check_precision(each)
        static = [each.name for each in used if each.static]
        if static and not calibrated:
            way_out = ", or use --recipe dynamic-int8" if DYNAMIC_INT8 in target.precisions else ""
            raise QuantkitError(
                f"{static[0]} takes its ranges from samples. Give --data or --stats"
                f"{'' if needs_integers else way_out}."
            )
        if needs_integers and not static:
            option = "--integer-only" if self.integer_only else f"{self._integer_edges[0]} I/O"
            raise QuantkitError(
                f"{option} needs integer activations, and {precision.name} computes in float. "
                "Use --recipe int8, int16x8 or w4a8."
            )
        return recipe, precision

    def request(
        self, recipe: Recipe, precision: Precision, target: Target, model: Model, feeding: Feeding
    ) -> Request:
        default = target.default_io if target.default_io == "float32" else precision.activations
        types = {None: default, "float": "float32"} | {name: name for name in IO_TYPES[1:]}
        return Request(
            precision,
            target,
            rules=resolve_rules(recipe, model, precision),
            effort=self.effort,
            input_type=types[self.input_type],
            output_type=types[self.output_type],
            integer_only=self.integer_only,
            state_pairs=feeding.state_pairs,
            custom_op_libraries=feeding.custom_op_libraries,
        )

    def flags(self) -> Iterator[str]:
        if self.input_type:
            yield from ("--input-type", self.input_type)
        if self.output_type:
            yield from ("--output-type", self.output_type)

    @property
    def _integer_edges(self) -> list[str]:
        return [
            dtype for dtype in (self.input_type, self.output_type) if dtype and dtype != "float"
        ]


def precisions_in(recipe: Recipe, default: Precision) -> list[Precision]:
    ruled = (rule.setting.precision for rule in recipe.rules)
    return list(dict.fromkeys([default, *filter(None, ruled)]))
