"""Check what was asked of a decoder, before any weight is read."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from numbers import Integral
from pathlib import Path

from quantkit.api.decoders.routing import is_bundle
from quantkit.data.options import DataOptions, checked_options
from quantkit.decoders.decoder import Architecture
from quantkit.decoders.proof.held_out import SHORTEST_SCORED_RUN
from quantkit.errors import QuantkitError
from quantkit.precision import DYNAMIC_INT4, DYNAMIC_INT8, FLOAT, FP16, Precision

_RECIPES = {p.name: p for p in (DYNAMIC_INT8, DYNAMIC_INT4, FP16, FLOAT)}
_USUAL_CONTEXT = 1024
_LARGEST_CACHE = 2 << 30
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
            "--context, --max-size, --effort, --tokenizer, --require, --report, --json, "
            "--workers, --scheduler and --checkpoint."
        )


def output_paths(path: Path, report: Path | None, c_source: object, plan: object) -> list[Path]:
    refuse_others({"c_source": c_source, "save_plan": plan})
    if is_bundle(path) and not path.suffix.islower():
        raise QuantkitError(f"LiteRT-LM would not load {path}. End its name in lower case.")
    return [path, *filter(None, [report])]


def precision_named(recipe: object, has_budget: bool) -> Precision:
    if recipe is None:
        return DYNAMIC_INT8
    if not isinstance(recipe, str) or recipe.lower() not in _RECIPES:
        raise QuantkitError(
            f"A language model does not take --recipe {recipe}. Use {', '.join(_RECIPES)}, or mix "
            "the first two with --max-size."
        )
    precision = _RECIPES[recipe.lower()]
    if has_budget and not precision.dynamic:
        raise QuantkitError(
            "--max-size gives each layer of a language model 4 or 8 bits. Leave it out, or "
            f"--recipe {precision.name}."
        )
    return precision


def context_within(architecture: Architecture, context: object, source: Path) -> int:
    limit, fitting = architecture.max_context, _LARGEST_CACHE // architecture.cache_bytes(1)
    if context is None:
        context = min(_USUAL_CONTEXT, limit, fitting)
    if not isinstance(context, Integral) or int(context) < SHORTEST_SCORED_RUN:
        raise QuantkitError(
            f"--context must be a whole number of at least {SHORTEST_SCORED_RUN}, not {context!r}."
        )
    if int(context) > limit:
        raise QuantkitError(
            f"--context {context} is past the limit of {source}, which is made for {limit:,} "
            f"tokens. Use --context {limit} or less."
        )
    if int(context) > fitting:
        raise QuantkitError(
            f"--context {context} needs a KV cache of {architecture.cache_bytes(int(context)):,} "
            f"bytes, past the limit of {_LARGEST_CACHE:,}. Use --context {fitting} or less."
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
