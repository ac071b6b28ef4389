"""Elementwise ops, reductions and matrix products on values. Known operands are folded."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np

from quantkit.importer.onnx import sizes
from quantkit.importer.onnx.layout import (
    arrange,
    at_run_time,
    layout_ending_in,
    layout_with,
    move_axis,
    shared_layout,
    squeeze,
    unsqueeze,
    with_rank,
)
from quantkit.importer.onnx.scope import Operand, current, emit, int32
from quantkit.importer.onnx.sizes import Shape, Size, Symbolic
from quantkit.importer.onnx.values import (
    Layout,
    Unsupported,
    Value,
    check_foldable,
    known,
    laid_out,
    plain,
)

Number: TypeAlias = Value | float
_FLOAT, _BOOL = ("float32",), ("bool",)
_NARROW = ("float32", "int32")
_NUMBERS = ("float32", "int32", "int64")


@dataclass(frozen=True)
class Kernel:
    """An elementwise TFLite op: what it computes, in which types, and its meaning for sizes."""

    compute: Callable[..., Any]
    types: tuple[str, ...] = _FLOAT
    on_sizes: Callable[..., Any] | None = None
    result: str | None = None


def _comparison(compute: Callable[..., Any], types: tuple[str, ...] = _NUMBERS) -> Kernel:
    def on_sizes(a: Size, b: Size) -> Any:
        if not isinstance(a - b, Symbolic):
            return compute(a - b, 0)
        # Exporters compare shapes with -1. Nothing else is assumed, as an input may be empty.
        if isinstance(b, int) and b < 0 and sizes.at_least(a, 0):
            return compute(0, b)
        return None

    return Kernel(compute, types, on_sizes, "bool")


def _divide_sizes(a: Size, b: Size) -> Size | None:
    return a // b if b != 0 and sizes.at_least(a, 0) and sizes.at_least(b, 0) else None


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


KERNELS = {
    "ADD": Kernel(np.add, _NUMBERS, lambda a, b: a + b),
    "SUB": Kernel(np.subtract, _NUMBERS, lambda a, b: a - b),
    "MUL": Kernel(np.multiply, _NUMBERS, lambda a, b: a * b),
    "DIV": Kernel(_divide, _NARROW, _divide_sizes),
    "FLOOR_MOD": Kernel(np.mod, _NUMBERS, lambda a, b: a % b if b != 0 else None),
    "MAXIMUM": Kernel(np.maximum, _NUMBERS, sizes.maximum),
    "MINIMUM": Kernel(np.minimum, _NUMBERS, sizes.minimum),
    "NEG": Kernel(np.negative, _NUMBERS, lambda a: -a),
    "ABS": Kernel(np.abs, _NARROW, lambda a: a if sizes.at_least(a, 0) else None),
    "SIGN": Kernel(np.sign, _NARROW),
    "POW": Kernel(np.power),
    "ATAN2": Kernel(np.arctan2),
    "EXP": Kernel(np.exp),
    "LOG": Kernel(np.log),
    "SQRT": Kernel(np.sqrt),
    "RSQRT": Kernel(lambda x: 1 / np.sqrt(x)),
    "SIN": Kernel(np.sin),
    "COS": Kernel(np.cos),
    "TANH": Kernel(np.tanh),
    "LOGISTIC": Kernel(lambda x: 1 / (1 + np.exp(-x))),
    "FLOOR": Kernel(np.floor),
    "CEIL": Kernel(np.ceil),
    "ROUND": Kernel(np.rint),
    "RELU": Kernel(lambda x: np.maximum(x, 0)),
    "RELU6": Kernel(lambda x: np.clip(x, 0, 6)),
    "RELU_N1_TO_1": Kernel(lambda x: np.clip(x, -1, 1)),
    "EQUAL": _comparison(np.equal, _NUMBERS + _BOOL),
    "NOT_EQUAL": _comparison(np.not_equal, _NUMBERS + _BOOL),
    "LESS": _comparison(np.less),
    "LESS_EQUAL": _comparison(np.less_equal),
    "GREATER": _comparison(np.greater),
    "GREATER_EQUAL": _comparison(np.greater_equal),
    "LOGICAL_AND": Kernel(np.logical_and, _BOOL),
    "LOGICAL_OR": Kernel(np.logical_or, _BOOL),
    "LOGICAL_NOT": Kernel(np.logical_not, _BOOL),
}
_NEUTRAL = {"ADD": 0, "SUB": 0, "MUL": 1, "DIV": 1}


def elementwise(op: str, *operands: Number) -> Value:
    kernel, values = KERNELS[op], _alike(operands)
    dtype, shape = values[0].dtype, broadcast_shape([x.shape for x in values])
    folded = _fold(kernel, values, shape)
    if folded is not None:
        return folded
    if op in _NEUTRAL and values[1].scalar == _NEUTRAL[op]:
        return with_rank(values[0], len(shape))
    if op in ("ADD", "MUL") and values[0].is_constant:
        return elementwise(op, values[1], values[0])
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


def _fold(kernel: Kernel, values: list[Value], shape: Shape) -> Value | None:
    arrays = [x.data for x in values if x.data is not None]
    dtype = kernel.result or values[0].dtype
    if len(arrays) < len(values):
        return None
    check_foldable(shape)
    if all(x.is_constant for x in values):
        with np.errstate(all="ignore"):
            return known(kernel.compute(*arrays), dtype)
    if kernel.on_sizes is None or values[0].dtype == "float32":
        return None
    each = np.frompyfunc(kernel.on_sizes, len(arrays), 1)
    result = np.asarray(each(*(array.astype(object) for array in arrays)), object)
    return None if any(x is None for x in result.flat) else known(result, dtype)


def kernel_type(op: str, dtype: str, types: Collection[str]) -> str:
    """The type in which a kernel that takes `types` can work on `dtype`."""
    if dtype in types:
        return dtype
    if dtype == "float32" or "int32" not in types:
        raise Unsupported(f"TFLite has no {op} for {dtype}")
    if dtype == "int64":
        current().shared.note(f"{op} on int64 runs in int32, so its values must fit 32 bits")
    return "int32"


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


def cast(x: Value, dtype: str) -> Value:
    if x.dtype == dtype:
        return x
    if x.data is not None and (x.is_constant or dtype in _NUMBERS):
        return known(x.data, dtype)
    return broadcasting("CAST", [x], dtype)


def where(condition: Value, a: Number, b: Number) -> Value:
    a, b = _alike([a, b])
    if condition.is_constant and condition.data is not None:
        shape = broadcast_shape([condition.shape, a.shape, b.shape])
        if a.data is not None and b.data is not None:
            check_foldable(shape)
            return known(np.where(condition.data, a.data, b.data), a.dtype)
        for chosen, always in ((a, condition.data.all()), (b, not condition.data.any())):
            if always and chosen.shape == shape:
                return chosen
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
    if moved and x.data is not None and op in ("SUM", "REDUCE_PROD") and x.dtype != "float32":
        total = np.sum if op == "SUM" else np.prod
        x = known(total(x.data, tuple(moved), keepdims=True), x.dtype)
    elif moved:
        working = x.dtype if x.dtype in _NUMBERS + _BOOL else "int32"
        source = at_run_time(cast(x, working))
        layout = layout_with(source, axes)
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        positions = int32(sorted(layout.index(axis) for axis in axes))
        result = emit(
            op, [arrange(source, layout), positions], working, shape, layout, keep_dims=True
        )
        x = cast(result, x.dtype)
    return x if keep else squeeze(x, axes)


def dense(x: Value, weights: Value, bias: Value | None = None) -> Value:
    """x @ weights.T + bias, along the last axis."""
    if x.rank == 1:
        return squeeze(dense(unsqueeze(x, [0]), weights, bias), [0])
    layout = layout_ending_in(x, x.rank - 1)
    operands: list[Operand] = [arrange(x, layout), arrange(weights), bias and arrange(bias)]
    shape = (*x.shape[:-1], weights.shape[0])
    return emit("FULLY_CONNECTED", operands, x.dtype, shape, layout, keep_num_dims=x.rank > 2)


def matmul(a: Value, b: Value) -> Value:
    """numpy's matmul."""
    if a.dtype != "float32":
        raise Unsupported(f"TFLite has no matrix product for {a.dtype}")
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, [1])), [-1])
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, [0]), b), [-2])
    rank = max(a.rank, b.rank)
    if b.is_constant and set(b.shape[:-2]) <= {1}:
        return with_rank(dense(a, move_axis(squeeze(b, range(b.rank - 2)), 0, 1)), rank)
    if a.is_constant and set(a.shape[:-2]) <= {1}:
        return move_axis(matmul(move_axis(b, -1, -2), move_axis(a, -1, -2)), -1, -2)
    if rank > 5:
        raise Unsupported(f"TFLite multiplies matrices in at most 5 dimensions, not {rank}")
    a, b = with_rank(a, rank), with_rank(b, rank)
    shape = (*broadcast_shape([a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1])
    swapped = b.layout[-1:] == (rank - 2,)
    layout = (*plain(rank - 2), rank - 1, rank - 2) if swapped else None
    return emit("BATCH_MATMUL", [arrange(a), arrange(b, layout)], a.dtype, shape, adj_y=swapped)
