"""Bring values of different shapes together, repeating as little data as possible."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from quantkit.importer.values import sizes
from quantkit.importer.values.layout import (
    arrange,
    at_run_time,
    layout_with,
    shared_layout,
    with_rank,
)
from quantkit.importer.values.scope import emit, vector
from quantkit.importer.values.sizes import Shape, Size, Symbolic
from quantkit.importer.values.value import (
    Layout,
    Unsupported,
    Value,
    check_foldable,
    known,
    laid_out,
)


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    def joined(a: Size, b: Size) -> Size:
        if a == 1 or b == 1:
            return a * b
        if isinstance(a, Symbolic) and isinstance(b, Symbolic):
            return sizes.maximum(a, b)
        if sizes.is_static([a, b]) and a != b:
            raise Unsupported(f"shapes {[list(shape) for shape in shapes]} do not broadcast")
        return b if isinstance(a, Symbolic) else a

    rank = max(map(len, shapes))
    aligned = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(reduce(joined, column) for column in zip(*aligned, strict=True))


def broadcasting(op: str, values: Sequence[Value], dtype: str, **options: Any) -> Value:
    """Add an elementwise op, in the layout that its operands are already in."""
    shape = broadcast_shape([x.shape for x in values])
    values = [with_rank(at_run_time(x), len(shape)) for x in values]
    layout = shared_layout(values, [axis for axis, size in enumerate(shape) if size != 1])
    whole = next((x for x in values if len(x.layout) == len(layout)), None)
    whole = whole or next((x for x in values if not x.is_constant), values[0])
    operands = [arrange(x, layout if x is whole else _trimmed(x, layout)) for x in values]
    return emit(op, operands, dtype, shape, layout, **options)


def _trimmed(x: Value, layout: Layout) -> Layout:
    """Drop the leading axes that broadcasting supplies, if that spares a RESHAPE."""
    while len(layout) > len(x.layout) and laid_out(x.shape, layout)[0] == 1:
        layout = layout[1:]
    return layout


def expand(x: Value, shape: Sequence[Size]) -> Value:
    """Broadcast a value and a shape against each other."""
    shape = broadcast_shape([x.shape, tuple(shape)])
    if with_rank(x, len(shape)).shape == shape:
        return with_rank(x, len(shape))
    x = with_rank(x.expanded_from or x, len(shape))
    if x.data is not None and sizes.is_static(shape):
        check_foldable(shape)
        result = known(np.broadcast_to(x.data, np.array(shape, int)), x.dtype)
    else:
        x = at_run_time(x)
        layout = layout_with(x, [axis for axis, size in enumerate(shape) if size != 1])
        operands = [arrange(x, layout), vector(laid_out(shape, layout))]
        result = emit("BROADCAST_TO", operands, x.dtype, shape, layout)
    return replace(result, expanded_from=x)


def unexpanded(values: Sequence[Value]) -> list[Value]:
    """An elementwise op's operands as they were before they were broadcast, if that saves work.

    A mask that is the same everywhere then folds away, even if its shape is not known.
    """
    small = [_before_broadcast(x) for x in values]
    shape = broadcast_shape([x.shape for x in values])
    all_small = all(a is not b or b.data is not None for a, b in zip(small, values, strict=True))
    still_whole = broadcast_shape([*(x.shape for x in small), (1,) * len(shape)]) == shape
    return small if all_small or still_whole else list(values)


def _before_broadcast(x: Value) -> Value:
    x = x.expanded_from or x
    if x.data is not None and x.is_constant and x.data.size > 1:
        first = x.data.flat[0]
        if first == x.data.flat[-1] and (x.data == first).all():
            return known(first, x.dtype)
    return x
