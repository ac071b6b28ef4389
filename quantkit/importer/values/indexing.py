"""Ops that pick, join and repeat the elements of values. Known operands are folded."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np

from quantkit.importer.values import sizes
from quantkit.importer.values.arithmetic import cast, elementwise
from quantkit.importer.values.broadcasting import expand
from quantkit.importer.values.layout import (
    arrange,
    at_run_time,
    layout_with,
    reshape,
    shared_layout,
    squeeze,
    unsqueeze,
)
from quantkit.importer.values.scope import SizeOrigin, current, emit, int32, vector
from quantkit.importer.values.sizes import Size, Symbolic, at_least, is_static
from quantkit.importer.values.value import (
    Unsupported,
    Value,
    check_foldable,
    known,
    laid_out,
    static,
)
from quantkit.ir import Array, Tensor

Spans: TypeAlias = Mapping[int, tuple[Size, Size, int]]
END = 2**31 - 1
_LONGEST_SHAPE = 16


def sizes_in(x: Value) -> list[Size]:
    """The elements of an integer value. Those not known are read from it at run time."""
    if x.data is not None:
        return [size if isinstance(size, Symbolic) else int(size) for size in x.data.flat]
    (count,) = static([sizes.product(x.shape)], "the length of a list of sizes")
    x = reshape(x, [count])
    if x.dtype == "int64":
        x = elementwise("MAXIMUM", elementwise("MINIMUM", x, END), -END)
    tensor = arrange(cast(x, "int32"))
    assert isinstance(tensor, Tensor)
    elements = [sizes.unknown(least=None) for _ in range(count)]
    for index, element in enumerate(elements):
        sizes.unknowns(element)[0].source = SizeOrigin(current(), tensor, index, is_element=True)
    return list(elements)


def of_sizes(elements: Size | Sequence[Size] | Array, dtype: str = "int64") -> Value:
    return known(np.array(elements, object), dtype)


def strided_slice(x: Value, spans: Spans) -> Value:
    """For each axis named, Python's start:stop:step."""
    shape = list(x.shape)
    for axis, span in spans.items():
        shape[axis] = _slice_length(x.shape[axis], *span)
    return _slice(x, spans, shape)


def reverse(x: Value, axis: int) -> Value:
    return strided_slice(x, {x.axis(axis): (-1, -END, -1)})


def narrow(x: Value, axis: int, start: Size, stop: Size) -> Value:
    """A slice whose bounds are certain to lie in the axis."""
    return _slice(x, {x.axis(axis): (start, stop, 1)}, x.resized(x.axis(axis), stop - start))


def _slice(x: Value, spans: Spans, shape: Sequence[Size]) -> Value:
    spans = {a: span for a, span in spans.items() if shape[a] != x.shape[a] or span[2] != 1}
    if not spans:
        return x
    if x.expanded_from and all(x.expanded_from.shape[axis] == 1 for axis in spans):
        sized = all(current().sees(size) for size in shape)
        if sized and 0 not in shape:
            return expand(x.expanded_from, shape)
    every = [spans.get(axis, (0, END, 1)) for axis in range(x.rank)]
    if x.data is not None and all(map(is_static, every)):
        return known(x.data[tuple(slice(*span) for span in every)], x.dtype)
    x = at_run_time(x)
    layout = layout_with(x, spans)
    if len(layout) > 4:  # The most that TFLite Micro slices.
        layout = tuple(
            axis for axis in layout if axis in spans or (axis is not None and x.shape[axis] != 1)
        )
    if len(layout) > 5:
        return _slice_by_gather(x, spans)
    starts, stops, steps = zip(*laid_out(every, layout, (0, END, 1)), strict=True)
    mask = sum(1 << i for i, stop in enumerate(stops) if stop == END and steps[i] > 0)
    stops = tuple(0 if mask >> i & 1 else stop for i, stop in enumerate(stops))
    operands = [arrange(x, layout), vector(starts), vector(stops), int32(steps)]
    return emit("STRIDED_SLICE", operands, x.dtype, shape, layout, end_mask=mask)


def _slice_by_gather(x: Value, spans: Spans) -> Value:
    for axis, span in spans.items():
        size, *bounds = static([x.shape[axis], *span], "a slice in over 5 dimensions")
        x = _gather(x, known(np.arange(size)[slice(*bounds)], "int32"), axis)
    return x


def _slice_length(size: Size, start: Size, stop: Size, step: int) -> Size:
    if isinstance(size, int) and isinstance(start, int) and isinstance(stop, int):
        return len(range(size)[start:stop:step])
    if step < 0:
        reverses = start == -1 and at_least(-END, stop)
        return sizes.ceil_divide(size, -step) if reverses else sizes.unknown()

    def position(bound: Size) -> Size | None:
        if at_least(bound, END):
            return size
        if at_least(bound, 0):
            return sizes.minimum(bound, size)
        return sizes.maximum(bound + size, 0) if at_least(-1, bound) else None

    first, last = position(start), position(stop)
    if first is None or last is None:
        return sizes.unknown()
    return sizes.ceil_divide(last - first if first == 0 else sizes.maximum(last - first, 0), step)


def split(x: Value, axis: int, lengths: Sequence[Size]) -> list[Value]:
    axis = x.axis(axis)
    if x.data is not None or len(lengths) == 1 or not is_static(lengths) or 0 in lengths:
        edges = pairwise(accumulate(lengths, initial=0))
        return [narrow(x, axis, start, stop) for start, stop in edges]
    layout = layout_with(x, [axis])
    source, position = arrange(x, layout), int32(layout.index(axis))
    shapes = [x.resized(axis, length) for length in lengths]
    outputs = [(x.dtype, laid_out(shape, layout)) for shape in shapes]
    even = len(set(lengths)) == 1 and x.dtype not in ("int64", "bool")
    op, operands = (
        ("SPLIT", [position, source]) if even else ("SPLIT_V", [source, int32(lengths), position])
    )
    tensors = current().add(op, operands, outputs, num_splits=len(lengths))
    return [current().value(t, shape, layout) for t, shape in zip(tensors, shapes, strict=True)]


def concatenate(values: Sequence[Value], axis: int) -> Value:
    axis = values[0].axis(axis)
    values = [x for x in values if 0 not in x.shape] or values
    first = values[0]
    if len(values) == 1:
        return first
    if any(x.data is not None for x in values) and all(map(_may_be_shape, values)):
        return of_sizes([size for x in values for size in sizes_in(x)], first.dtype)
    arrays = [x.data for x in values if x.data is not None]
    length = sum(x.shape[axis] for x in values)
    # Sizes are computed as integers, so they cannot share an array with fractions.
    mixed = first.dtype == "float32" and not all(x.is_constant for x in values)
    if len(arrays) == len(values) and not mixed:
        check_foldable(first.resized(axis, length))
        return known(np.concatenate(arrays, axis), first.dtype)
    columns = zip(*(x.resized(axis, length) for x in values), strict=True)
    shape = [min(column, key=lambda size: isinstance(size, Symbolic)) for column in columns]
    values = [at_run_time(x) for x in values]
    long_axes = [a for a in range(first.rank) if any(x.shape[a] != 1 for x in values)]
    layout = shared_layout(values, [axis, *long_axes])
    operands = [arrange(x, layout) for x in values]
    return emit("CONCATENATION", operands, first.dtype, shape, layout, axis=layout.index(axis))


def _may_be_shape(x: Value) -> bool:
    """A few integers, of which the known ones should stay known. Sizes are held in 32 bits."""
    short = x.rank == 1 and at_least(_LONGEST_SHAPE, x.shape[0])
    return short and x.dtype in ("int32", "int64") and (x.data is not None or x.shape == (1,))


def stack(values: Sequence[Value], axis: int) -> Value:
    return concatenate([unsqueeze(x, [axis]) for x in values], axis)


def gather(x: Value, indices: Value, axis: int) -> Value:
    """numpy's take, for indices that are not negative."""
    axis = x.axis(axis)
    if x.data is not None and indices.data is not None and indices.is_constant:
        check_foldable((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
        return known(np.take(x.data, indices.data, axis), x.dtype)
    if indices.data is not None and indices.data.size == 1:
        (index,) = sizes_in(indices)
        row = squeeze(narrow(x, axis, index, index + 1), [axis])
        return unsqueeze(row, range(axis, axis + indices.rank))
    return _gather(x, cast(indices, "int32") if indices.data is not None else indices, axis)


def _gather(x: Value, indices: Value, axis: int) -> Value:
    x = at_run_time(x)
    held = layout_with(x, [axis])
    layout: list[int | None] = []
    for a in held:
        if a == axis:
            layout += range(axis, axis + indices.rank)
        else:
            layout.append(a if a is None or a < axis else a + indices.rank - 1)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    operands = [arrange(x, held), arrange(indices)]
    return emit("GATHER", operands, x.dtype, shape, tuple(layout), axis=held.index(axis))


def from_start(indices: Value, size: Size) -> Value:
    """Indices that may count from the end, as TFLite needs them."""
    if indices.data is not None and indices.is_constant:
        if (indices.data >= 0).all():
            return indices
        return of_sizes(
            np.where(indices.data < 0, np.array(size, object), 0) + indices.data.astype(object)
        )
    if indices.data is not None and all(at_least(index, 0) for index in indices.data.flat):
        return indices
    return elementwise("FLOOR_MOD", indices, of_sizes(size, indices.dtype))


def pad(x: Value, widths: Sequence[tuple[Size, Size]], fill: Value | None = None) -> Value:
    """Pad with a constant; by default with zero."""
    padded = [axis for axis, width in enumerate(widths) if width != (0, 0)]
    if not padded:
        return x
    layout = layout_with(x, padded)
    if len(layout) > 5:
        raise Unsupported(f"TFLite pads in at most 5 dimensions, not {len(layout)}")
    shape = [size + before + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    operands = [arrange(x, layout), _paddings(laid_out(widths, layout, (0, 0)))]
    if fill is None or fill.scalar == 0:
        return replace(emit("PAD", operands, x.dtype, shape, layout), zero_padded_from=(x, widths))
    return emit("PADV2", [*operands, arrange(reshape(fill, ()))], x.dtype, shape, layout)


def mirror_pad(x: Value, widths: Sequence[tuple[Size, Size]], repeat_edge: bool) -> Value:
    layout = layout_with(x, [axis for axis, width in enumerate(widths) if width != (0, 0)])
    shape = [size + before + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    operands = [arrange(x, layout), _paddings(laid_out(widths, layout, (0, 0)))]
    return emit("MIRROR_PAD", operands, x.dtype, shape, layout, mode=int(repeat_edge))


def _paddings(widths: Sequence[tuple[Size, Size]]) -> Tensor | Array:
    return arrange(of_sizes(np.array(widths, object), "int32"))


def full(shape: Sequence[Size], number: float, dtype: str = "float32") -> Value:
    return expand(known(number, dtype), shape)


def arange(count: Size, dtype: str = "int32") -> Value:
    if not isinstance(count, Symbolic):
        check_foldable([count])
        return known(np.arange(count), dtype)
    bounds = [int32(0), arrange(of_sizes(count, "int32")), int32(1)]
    return cast(emit("RANGE", bounds, "int32", [count]), dtype)


def along(x: Value, axis: int, rank: int) -> Value:
    """A vector, placed so that it broadcasts along one axis of `rank`."""
    return unsqueeze(x, [a for a in range(rank) if a != axis % rank])
