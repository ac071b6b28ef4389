"""The ranges that follow from the pins of a model."""

from typing import NamedTuple

from quantkit import numerics
from quantkit.ir import Model, Node, Tensor
from quantkit.ir.pins import pins_among
from quantkit.numerics import Interval
from quantkit.ops import OPS, SHAPE_READERS, real_activations, selects
from quantkit.working.observed import Observed

_CLAMPS = ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")


class PinnedRange(NamedTuple):
    interval: Interval
    dtype: str


def pinned_ranges(model: Model) -> dict[str, PinnedRange]:
    """By name: of each pin's result, and of the tensors whose values reach nothing but pins."""
    ranges: dict[str, PinnedRange] = {}
    for pin in pins_among(model.nodes()):
        ranges[pin.result.name] = PinnedRange(pin.interval, pin.integers.dtype)
        ranges[pin.integers.name] = ranges[pin.result.name]
    for node in reversed(list(model.nodes())) if ranges else ():
        for tensor in real_activations(node.operands):
            readers = [n for n in tensor.readers if n.op not in SHAPE_READERS]
            results = [t.name for reader in readers for t in reader.outputs]
            passed_on = readers and all(map(commutes_with_rounding, readers))
            if passed_on and not tensor.is_returned and all(name in ranges for name in results):
                ranges.setdefault(tensor.name, _hull([ranges[name] for name in results]))
    return ranges


def known_ranges(model: Model) -> dict[str, PinnedRange]:
    """With those that follow from the pinned ones, or that a kernel fixes."""
    ranges = pinned_ranges(model)
    for node in model.nodes() if ranges else ():
        if found := _range_of_results(node, ranges):
            for tensor in real_activations(node.outputs):
                ranges.setdefault(tensor.name, found)
    return ranges


def lacking_ranges(model: Model) -> list[Tensor]:
    """The activations that only samples can give a range."""
    known = known_ranges(model)
    return [tensor for tensor in real_activations(model.tensors()) if tensor.name not in known]


def has_all_ranges(model: Model) -> bool:
    return bool(pins_among(model.nodes())) and not lacking_ranges(model)


def commutes_with_rounding(node: Node) -> bool:
    return node.op in ("QUANTIZE", *_CLAMPS) or selects(node)


def _range_of_results(node: Node, ranges: dict[str, PinnedRange]) -> PinnedRange | None:
    spec, sources = OPS.get(node.op), real_activations(node.operands)
    known = [ranges[tensor.name] for tensor in sources if tensor.name in ranges]
    dtype = _hull(known).dtype if known else "int8"
    if spec and spec.int8_output:
        return PinnedRange(numerics.covered_interval(*spec.int8_output, "int8"), dtype)
    if not spec or len(known) < len(sources):
        return None
    if node.op in _CLAMPS and known and spec.flat_outside:
        return PinnedRange(numerics.clamp(known[0].interval, spec.flat_outside), dtype)
    if not spec.same_scale or node.op == "NEG":
        return None
    constants = (t.data for t in node.operands if t.is_float and t.data is not None)
    known += [PinnedRange(Observed.of_constant(data).interval, dtype) for data in constants]
    return _hull(known) if known else None


def _hull(ranges: list[PinnedRange]) -> PinnedRange:
    dtype = "int16" if any(each.dtype == "int16" for each in ranges) else "int8"
    return PinnedRange(numerics.hull(*(each.interval for each in ranges)), dtype)
