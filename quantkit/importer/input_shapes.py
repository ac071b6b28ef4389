"""Decide which signatures to import, and the shape of each of their inputs."""

import math
from collections.abc import Mapping, Sequence

from quantkit import limits
from quantkit.errors import QuantkitError
from quantkit.escaping import printable

Shape = tuple[int, ...] | None
# By signature key, then by input name.
Shapes = dict[str, dict[str, Shape]]
_STATIC_TARGET = "the target needs fixed shapes"


def choose_signatures(available: Sequence[str], wanted: Sequence[str], source: object) -> list[str]:
    for key in wanted:
        if key not in available:
            raise QuantkitError(
                f"{source} has no signature {key!r}. Choose from {_listed(available)}."
            )
    return list(dict.fromkeys(wanted or available))


def apply_given(declared: Shapes, given: Mapping[str, Sequence[int]], source: object) -> Shapes:
    """Fill in unknown sizes. A name is an input's, or `signature/input`; -1 changes nothing."""
    shapes = {key: dict(inputs) for key, inputs in declared.items()}
    everything = [(key, name) for key, inputs in declared.items() for name in inputs]
    for label, sizes in given.items():
        matches = [(key, name) for key, name in everything if label in (name, f"{key}/{name}")]
        if not matches:
            names = _listed([name for _, name in everything])
            raise QuantkitError(f"--input-shape names {label!r}, but {source} has inputs {names}.")
        for key, name in matches:
            shapes[key][name] = _merge(label, shapes[key][name], tuple(map(int, sizes)))
    return shapes


def with_batch_of_one(shapes: Shapes, because: str) -> tuple[Shapes, list[str]]:
    """Set each unknown first axis to 1, with a note if there was one."""
    fixed: Shapes = {key: dict(inputs) for key, inputs in shapes.items()}
    changed = []
    for inputs in fixed.values():
        for name, shape in inputs.items():
            if shape and shape[0] < 0:
                inputs[name] = (1, *shape[1:])
                changed.append(name)
    note = (
        f"The unknown batch size of {_listed(changed)} became 1, because {because}. "
        "--input-shape sets another."
    )
    return fixed, [note] if changed else []


def require_static(inputs: Mapping[str, Shape]) -> None:
    for name, shape in inputs.items():
        if shape is None or -1 in shape:
            example = ",".join("N" if size < 0 else str(size) for size in shape or (1, -1))
            raise QuantkitError(
                f"Input {name!r} has shape {_written(shape)}, but {_STATIC_TARGET}. "
                f"Give the unknown sizes, as in --input-shape {printable(name)}={example}."
            )


def resolve(
    declared: Shapes, given: Mapping[str, Sequence[int]], static: bool, source: object
) -> tuple[Shapes, list[str]]:
    """The shapes to import with, and notes on any that we chose."""
    shapes = apply_given(declared, given, source)
    if not static:
        return shapes, []
    shapes, notes = with_batch_of_one(shapes, _STATIC_TARGET)
    for inputs in shapes.values():
        require_static(inputs)
    return shapes, notes


def check_within_limits(label: str, sizes: Sequence[int]) -> None:
    option = _option_for(label)
    limits.enforce(option, "axes", len(sizes), limits.MAX_RANK)
    limits.enforce(option, "values", abs(math.prod(sizes)), limits.MAX_TENSOR_ELEMENTS)


def _option_for(label: str) -> str:
    return f"--input-shape for {label!r}"


def _merge(label: str, declared: Shape, sizes: tuple[int, ...]) -> Shape:
    option = _option_for(label)
    if any(size < 1 and size != -1 for size in sizes):
        raise QuantkitError(
            f"{option} is {list(sizes)}. Sizes must be positive, or -1 for unknown."
        )
    check_within_limits(label, sizes)
    if declared is None:
        return sizes
    pairs = list(zip(declared, sizes, strict=False))
    if len(declared) != len(sizes) or any(-1 not in pair and pair[0] != pair[1] for pair in pairs):
        raise QuantkitError(
            f"{option} is {_written(sizes)}, but the model declares {_written(declared)}. "
            "Only the sizes shown as ? can be set."
        )
    return tuple(map(max, pairs))


def _written(shape: Shape) -> str:
    if shape is None:
        return "unknown"
    return f"[{', '.join('?' if size < 0 else str(size) for size in shape)}]"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, dict.fromkeys(names)))
