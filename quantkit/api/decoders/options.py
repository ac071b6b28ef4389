"""Check what was asked of a decoder, before any weight is read."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from numbers import Integral
from pathlib import Path

from quantkit.data.options import DataOptions, checked_options
from quantkit.decoders.proof.held_out import SHORTEST_SCORED_RUN
from quantkit.errors import QuantkitError
from quantkit.precision import DYNAMIC_INT4, DYNAMIC_INT8, FLOAT, FP16, Precision

_RECIPES = {p.name: p for p in (DYNAMIC_INT8, DYNAMIC_INT4, FP16, FLOAT)}
_USUAL_CONTEXT = 1024
# A decoder's file is so anyway.
_HARMLESS = {"target": "cpu", "io": "float", "input_type": "float", "output_type": "float"}
_SPELLED = {
    "signatures": "--signature",
    "input_shapes": "--input-shape",
    "state_pairs": "--state",
    "custom_op_libraries": "--custom-op-library",
    "names": "--data-name",
    "metric": "`metric`",
    "evaluate": "`evaluate`",
}


def refuse_others(options: Mapping[str, object]) -> None:
    """`options` are those that only other models take, by keyword."""
    if flags := list(_given(options)):
        raise QuantkitError(
            f"A language model does not take {', '.join(flags)}. Its options are --data, --recipe, "
            "--context, --max-size, --effort, --tokenizer, --require, --report and --json."
        )


def output_paths(path: Path, report: Path | None, c_source: object, plan: object) -> list[Path]:
    refuse_others({"c_source": c_source, "save_plan": plan})
    return [path, *filter(None, [report])]


def precision_named(recipe: object) -> Precision:
    if recipe is None:
        return DYNAMIC_INT8
    if isinstance(recipe, str) and recipe.lower() in _RECIPES:
        return _RECIPES[recipe.lower()]
    raise QuantkitError(
        f"A language model does not take --recipe {recipe}. Use {', '.join(_RECIPES)}, or mix the "
        "first two with --max-size."
    )


def context_within(limit: int, context: object, source: Path) -> int:
    if context is None:
        context = min(_USUAL_CONTEXT, limit)
    if not isinstance(context, Integral) or int(context) < SHORTEST_SCORED_RUN:
        raise QuantkitError(
            f"--context must be a whole number of at least {SHORTEST_SCORED_RUN}, not {context!r}."
        )
    if int(context) > limit:
        raise QuantkitError(
            f"--context {context} is past the limit of {source}, which is made for {limit:,} "
            f"tokens. Use --context {limit} or less."
        )
    return int(context)


def _given(options: Mapping[str, object]) -> Iterator[str]:
    for name, value in options.items():
        flag = _SPELLED.get(name, f"--{name.replace('_', '-')}")
        if name == "data_options":
            yield from _given(_changed(checked_options(value)))  # type: ignore[arg-type]
        elif name in _HARMLESS and isinstance(value, str):
            yield from [f"{flag} {value}"] if value != _HARMLESS[name] else []
        elif isinstance(value, list | tuple | dict):
            yield from [flag] if value else []
        elif value is not None and value is not False:
            yield flag


def _changed(options: DataOptions) -> dict[str, object]:
    values = ((field.name, getattr(options, field.name)) for field in fields(options))
    return {name: value for name, value in values if value != getattr(DataOptions(), name)}
