"""Settle the recipe and the input and output types, from what was given and the target."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path

from quantkit.api.option_values import EFFORTS, IO_TYPES
from quantkit.api.source import PathArgument
from quantkit.data.source import reading
from quantkit.errors import QuantkitError, check_choice
from quantkit.ir import Model
from quantkit.ir.running import M
from quantkit.methods import methods_named
from quantkit.planner.pinned import brings_everything, check_pins, lacking_notice, own_precision
from quantkit.planner.stored.plan_file import SavedPlan, load_plan
from quantkit.planner.stored.recipes import Recipe, load_recipe, resolve_rules, with_output_kinds
from quantkit.precision import DYNAMIC_INT8, INT8, PRECISIONS, Precision
from quantkit.targets.target import Target
from quantkit.working.request import Request

_LEFT_TO_CHOOSE = Recipe("default", None)


@dataclass(frozen=True)
class RecipeOptions:
    target: Target
    recipe: Recipe
    saved: SavedPlan | None
    effort: str
    # For the inputs, then the outputs. None leaves the type to the target.
    io_types: tuple[str | None, str | None]
    integer_only: bool
    per_tensor: bool
    has_data: bool
    has_stats: bool
    # The default for a source that gives every activation its range.
    own: Precision | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_choice("effort", self.effort, EFFORTS)
        for dtype in self.io_types:
            if dtype is not None:
                check_choice("input or output type", dtype, IO_TYPES)
        self.target.check_precision(self.precision)
        for rule in self.recipe.rules:
            self.target.check_precision(rule.setting.precision or self.precision)
        # Of a saved plan's other precisions, a layer takes the nearest that the target has.
        for precision in (each for each in self.precisions if each.weights.table):
            self.target.check_precision(precision)
        self._check_needs()

    @property
    def precision(self) -> Precision:
        """The whole model's. By default `int8`, unless that lacks samples and another will do."""
        if chosen := (self.saved or self.recipe).precision or self.own:
            return chosen
        if self.target.default_precision and not self._integer_demand:
            return self.target.default_precision
        calibrated = self.has_data or self.has_stats
        return DYNAMIC_INT8 if self._may_be_dynamic and not calibrated else INT8

    @property
    def precisions(self) -> list[Precision]:
        """All that are asked for."""
        ruled = [rule.setting.precision for rule in self.recipe.rules]
        planned = self.saved.choices.precisions.values() if self.saved else ()
        return list(dict.fromkeys([self.precision, *filter(None, ruled), *planned]))

    @property
    def rounds(self) -> bool:
        """Whether there are integers, whose rounding and ranges may be fitted to samples."""
        return any(precision.weights.integer for precision in self.precisions)

    @property
    def takes_ranges_from_samples(self) -> bool:
        needs_ranges = bool(self._static) or self.target.computes_in_float16
        return needs_ranges and not (self.own or self.has_stats)

    def for_model(self, model: Model) -> "RecipeOptions":
        """Only the model can tell whether integer activations need samples."""
        check_pins(model, self.target)
        if own := own_precision(model):
            return replace(self, own=own)
        if self._static and not (self.has_data or self.has_stats):
            may_change = self._may_be_dynamic and not self.saved
            other = ", or use --recipe dynamic-int8" if may_change else ""
            raise QuantkitError(
                f"{self._static.name} takes its ranges from samples. Give --data or "
                f"--stats{other}. {lacking_notice(model)}".strip()
            )
        return self

    def fits_to_samples(self, model: Model) -> bool:
        """If not, all of them can measure the file."""
        as_brought = not (self.recipe.rules or self.per_tensor) and brings_everything(model)
        return self.rounds and not as_brought

    def applied_to(self, model: M) -> M:
        if self.saved:
            return with_output_kinds(model, self.saved.outputs, self.saved.path)
        return with_output_kinds(model, self.recipe.outputs, self.recipe.source)

    def request(self, model: Model) -> Request:
        float_io = self.target.default_io == "float32"
        special = {None: "float32" if float_io else self.precision.activations, "float": "float32"}
        input_type, output_type = (special.get(name, str(name)) for name in self.io_types)
        request = Request(
            self.precision,
            self.target,
            rules=resolve_rules(self.recipe, model, self.precision),
            effort=self.effort,
            input_type=input_type,
            output_type=output_type,
            integer_only=self.integer_only,
            per_tensor=self.per_tensor,
            chooses=self._has_no_default and self.has_data and self._may_be_dynamic,
        )
        return self.saved.applied_to(model, request) if self.saved else request

    def flags(self) -> Iterator[str]:
        """Not for the outputs' type, which advice may change."""
        if input_type := self.io_types[0]:
            yield from ("--input-type", input_type)

    def recipe_file(self, given: PathArgument | None) -> tuple[str, str] | None:
        """The path and the text of the recipe, if it was given as a file."""
        if given is None or (isinstance(given, str) and given.lower() in PRECISIONS):
            return None
        # "./" keeps a file called "int8" from being taken for that recipe.
        path = self.recipe.source
        with reading(path):
            text = Path(path).read_text("utf-8-sig")
        return f"./{path}" if path.lower() in PRECISIONS else path, text

    @property
    def _static(self) -> Precision | None:
        """The first precision asked for that has integer activations."""
        return next((each for each in self.precisions if each.static), None)

    @property
    def _integer_demand(self) -> str | None:
        """An option that only integer activations can satisfy."""
        edges = [f"{dtype} I/O" for dtype in self.io_types if dtype not in (None, "float")]
        return "--integer-only" if self.integer_only else next(iter(edges), None)

    @property
    def _has_no_default(self) -> bool:
        return self.recipe is _LEFT_TO_CHOOSE and not (self.own or self.target.default_precision)

    @property
    def _may_be_dynamic(self) -> bool:
        return DYNAMIC_INT8 in self.target.precisions and not self._integer_demand

    def _check_needs(self) -> None:
        saved = self.saved
        if saved and saved.choices.needs_samples and not self.has_data:
            fitting = next(m.name for m in methods_named(saved.choices.methods) if m.fit_weights)
            raise QuantkitError(
                f"The plan {saved.path} rounds weights with samples. Give the --data that it was "
                f"made with, or take {fitting!r} out of its methods."
            )
        if self.integer_only and self.target.computes_in_float16:
            raise QuantkitError(
                f"The {self.target.name} target computes in float16 in every recipe. Leave out "
                "--integer-only, or use --target cpu."
            )
        if self._integer_demand and not self._static:
            raise QuantkitError(
                f"{self._integer_demand} needs integer activations, and {self.precision.name} "
                "computes in float. Use --recipe int8, int16x8 or w4a8."
            )


def open_recipe(
    recipe: PathArgument | None, plan: PathArgument | None, budget: bool
) -> tuple[Recipe, SavedPlan | None]:
    if not isinstance(recipe, str | PathLike | None):
        raise QuantkitError("The recipe must be a name such as 'int8', or a .toml file's path.")
    if not isinstance(plan, str | PathLike | None):
        raise QuantkitError("The plan must be the path of a saved plan.")
    if plan is not None and (recipe is not None or budget):
        raise QuantkitError(
            "--plan fixes every layer's precision. Leave out --recipe and budgets, or --plan."
        )
    unnamed = Recipe("default", None) if budget or plan else _LEFT_TO_CHOOSE
    return (
        unnamed if recipe is None else load_recipe(recipe),
        None if plan is None else load_plan(Path(plan)),
    )
