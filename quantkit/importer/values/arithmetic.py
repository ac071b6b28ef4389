"""Elementwise ops and reductions on values. Known operands are folded."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from quantkit.importer.values.broadcasting import (
    broadcast_shape,
    broadcasting,
    expand,
    unexpanded,
)
from quantkit.importer.values.kernels import KERNELS, NUMBERS, Elementwise, kernel_type
from quantkit.importer.values.layout import (
    arrange,
    at_run_time,
    layout_with,
    squeeze,
    with_rank,
)
from quantkit.importer.values.scope import emit, int32
from quantkit.importer.values.sizes import Shape, Symbolic
from quantkit.importer.values.value import Unsupported, Value, check_foldable, known

Number: TypeAlias = Value | float
_WHOLE = np.frompyfunc(lambda x: x if isinstance(x, Symbolic) else int(x), 1, 1)
_NEUTRAL = {"ADD": 0, "SUB": 0, "MUL": 1, "DIV": 1}


def elementwise(op: str, *operands: Number) -> Value:
    values = _alike(operands)
    return expand(_elementwise(op, unexpanded(values)), broadcast_shape([x.shape for x in values]))


def _elementwise(op: str, values: list[Value]) -> Value:
    kernel = KERNELS[op]
    dtype, shape = values[0].dtype, broadcast_shape([x.shape for x in values])
    folded = _fold(kernel, values, shape)
    if folded is not None:
        return folded
    if op in _NEUTRAL and values[1].scalar == _NEUTRAL[op]:
        return with_rank(values[0], len(shape))
    if op in ("ADD", "MUL") and values[0].is_constant:
        return _elementwise(op, values[::-1])
    working = kernel_type(op, dtype, kernel.types)
    result = broadcasting(op, [cast(x, working) for x in values], kernel.result or working)
    result = cast(result, kernel.result or dtype)
    return replace(result, nonnegative=True) if op in ("RELU", "RELU6") else result


add, sub, mul = (partial(elementwise, op) for op in ("ADD", "SUB", "MUL"))


def div(a: Number, b: Number) -> Value:
    """A division by a constant is a multiplication, which every target can quantize."""
    a, b = _alike([a, b])
    if b.dtype == "float32" and b.is_constant and not a.is_constant:
        inverse = elementwise("DIV", 1, b)
        if inverse.data is not None and np.isfinite(inverse.data).all():
            return mul(a, inverse)
    return elementwise("DIV", a, b)


def _alike(operands: Sequence[Number]) -> list[Value]:
    dtype = next(x.dtype for x in operands if isinstance(x, Value))
    return [x if isinstance(x, Value) else known(x, dtype) for x in operands]


def _fold(kernel: Elementwise, values: list[Value], shape: Shape) -> Value | None:
    arrays = [x.data for x in values if x.data is not None]
    dtype = kernel.result or values[0].dtype
    if len(arrays) < len(values):
        return None
    check_foldable(shape)
    if all(x.is_constant for x in values):
        with np.errstate(all="ignore"):
            return known(kernel.compute(*arrays), dtype)
    if kernel.on_sizes is None:
        return None
    if values[0].dtype == "float32":
        # Sizes that were cast to float stay whole numbers, unless divided or scaled by a fraction.
        fractions = any(
            not float(x).is_integer()
            for array in arrays
            for x in array.flat
            if not isinstance(x, Symbolic)
        )
        if fractions or kernel is KERNELS["DIV"]:
            return None
        arrays = [np.asarray(_WHOLE(array), object) for array in arrays]
    each = np.frompyfunc(kernel.on_sizes, len(arrays), 1)
    result = np.asarray(each(*(array.astype(object) for array in arrays)), object)
    return None if any(x is None for x in result.flat) else known(result, dtype)


def cast(x: Value, dtype: str) -> Value:
    if x.dtype == dtype:
        return x
    if x.expanded_from:
        return expand(cast(x.expanded_from, dtype), x.shape)
    if x.data is not None and (x.is_constant or dtype in NUMBERS):
        return known(x.data, dtype)
    return broadcasting("CAST", [x], dtype)


def where(condition: Value, a: Number, b: Number) -> Value:
    values = [condition, *_alike([a, b])]
    shape = broadcast_shape([x.shape for x in values])
    if (always := unexpanded([condition])[0].scalar) is not None:
        return expand(values[1 if always else 2], shape)
    return expand(_where(*unexpanded(values)), shape)


def _where(condition: Value, a: Value, b: Value) -> Value:
    mixed = a.dtype == "float32" and not (a.is_constant and b.is_constant)
    if condition.is_constant and a.data is not None and b.data is not None and not mixed:
        check_foldable(broadcast_shape([condition.shape, a.shape, b.shape]))
        return known(np.where(np.asarray(condition.data), a.data, b.data), a.dtype)
    return broadcasting("SELECT_V2", [condition, a, b], a.dtype)


def clip(x: Value, low: Number | None, high: Number | None) -> Value:
    bounds = tuple(
        default if bound is None else bound.scalar if isinstance(bound, Value) else bound
        for bound, default in ((low, -np.inf), (high, np.inf))
    )
    if x.dtype == "float32":
        fused = {(0, np.inf): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}
        if bounds in fused:
            return elementwise(fused[bounds], x)
        if bounds[0] == 0:
            x, low = elementwise("RELU", x), None
    if low is not None and bounds[0] != -np.inf:
        x = elementwise("MAXIMUM", x, low)
    if high is not None and bounds[1] != np.inf:
        x = elementwise("MINIMUM", x, high)
    return x


def reduction(op: str, x: Value, axes: Collection[int], keep: bool = True) -> Value:
    """MEAN, SUM or one of the REDUCE ops."""
    axes = sorted({x.axis(axis) for axis in axes})
    moved = [axis for axis in axes if x.shape[axis] != 1]
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if x.expanded_from and op not in ("SUM", "REDUCE_PROD") and 0 not in x.shape:
        x = expand(reduction(op, x.expanded_from, axes), shape)
    elif moved and x.data is not None and op in ("SUM", "REDUCE_PROD") and x.dtype != "float32":
        total = np.sum if op == "SUM" else np.prod
        x = known(total(x.data, tuple(moved), keepdims=True), x.dtype)
    elif moved:
        working = x.dtype if x.dtype in (*NUMBERS, "bool") else "int32"
        source = at_run_time(cast(x, working))
        layout = layout_with(source, axes)
        if len(layout) > 6:
            raise Unsupported(f"LiteRT reduces in at most 6 dimensions, not {len(layout)}")
        positions = int32(sorted(layout.index(axis) for axis in axes))
        result = emit(
            op, [arrange(source, layout), positions], working, shape, layout, keep_dims=True
        )
        x = cast(result, x.dtype)
    return x if keep else squeeze(x, axes)
