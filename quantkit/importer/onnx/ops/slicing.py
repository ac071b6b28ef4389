"""Slices, joins and padding."""

from collections.abc import Sequence

from quantkit.importer.onnx.ops.table import OnnxCall, translates
from quantkit.importer.values import sizes
from quantkit.importer.values.arithmetic import clip, elementwise, sub
from quantkit.importer.values.indexing import (
    END,
    arange,
    concatenate,
    gather,
    mirror_pad,
    narrow,
    of_sizes,
    pad,
    sizes_in,
    split,
    strided_slice,
)
from quantkit.importer.values.sizes import Size, at_least
from quantkit.importer.values.value import Value


@translates("Slice", limits="constant axes and steps")
def _slice(call: OnnxCall) -> Value:
    x, starts, stops = call[0], sizes_in(call[1]), sizes_in(call[2])
    axes = call.integers("axes", 3) or range(len(starts))
    steps = call.integers("steps", 4) or [1] * len(starts)
    spans = zip(map(_bound, starts), map(_bound, stops), steps, strict=True)
    return strided_slice(x, dict(zip(map(x.axis, axes), spans, strict=True)))


def _bound(size: Size) -> Size:
    """Exporters write "to the end" as various large numbers, of which tf2onnx's is the least."""
    if isinstance(size, int) and abs(size) >= 10**9:
        return END if size > 0 else -END
    return size


@translates("Concat")
def _concat(call: OnnxCall) -> Value:
    return concatenate(call.operands, call.attribute("axis"))


@translates("Split")
def _split(call: OnnxCall) -> list[Value]:
    call.ignore("num_outputs")
    x, axis, count = call[0], call.attribute("axis"), len(call.node.output)
    lengths = sizes_in(call[1]) if call.optional(1) else call.attribute("split")
    if not lengths:
        each = sizes.ceil_divide(x.shape[axis], count)
        lengths = [each] * (count - 1) + [x.shape[axis] - each * (count - 1)]
    return split(x, axis, lengths)


@translates("Pad", limits="constant axes")
def _pad(call: OnnxCall) -> Value:
    x, pads = call[0], sizes_in(call[1])
    mode = call.choice("mode", "constant", "reflect", "edge", "wrap")
    axes = call.integers("axes", 3) or range(x.rank)
    given = dict(zip(map(x.axis, axes), zip(pads, pads[len(axes) :], strict=False), strict=True))
    widths = [given.get(axis, (0, 0)) for axis in range(x.rank)]
    # A negative width crops.
    crops = [(_cropped(before), _cropped(after)) for before, after in widths]
    widths = [(w[0] + crop[0], w[1] + crop[1]) for w, crop in zip(widths, crops, strict=True)]
    if mode == "constant":
        fill = call.optional(2)
        return _crop(pad(x, widths, None if fill is None or fill.shape == (0,) else fill), crops)
    x = _crop(x, crops)
    if mode == "reflect" and _mirrors_once(x, widths):
        return mirror_pad(x, widths, repeat_edge=False)
    for axis, (before, after) in enumerate(widths):
        if before != 0 or after != 0:
            x = gather(x, _padded_positions(mode, x.shape[axis], before, after), axis)
    return x


def _crop(x: Value, crops: Sequence[tuple[Size, Size]]) -> Value:
    for axis, (before, after) in enumerate(crops):
        x = narrow(x, axis, before, x.shape[axis] - after)
    return x


def _cropped(width: Size) -> Size:
    return 0 if at_least(width, 0) else sizes.maximum(-width, 0)


def _mirrors_once(x: Value, widths: Sequence[tuple[Size, Size]]) -> bool:
    """MIRROR_PAD cannot reach past the far edge. Nor can PyTorch, so unknown sizes pass."""
    reaches = ((size, width) for size, pair in zip(x.shape, widths, strict=True) for width in pair)
    fits = all(sizes.is_static([width]) and not at_least(width, size) for size, width in reaches)
    return fits and x.dtype != "bool"


def _padded_positions(mode: str, size: Size, before: Size, after: Size) -> Value:
    positions = sub(arange(size + before + after), of_sizes(before, "int32"))
    last = of_sizes(size - 1, "int32")
    if mode == "edge":
        return clip(positions, 0, last)
    period = size if mode == "wrap" else sizes.maximum(2 * size - 2, 1)
    positions = elementwise("FLOOR_MOD", positions, of_sizes(period, "int32"))
    return positions if mode == "wrap" else sub(last, elementwise("ABS", sub(positions, last)))
