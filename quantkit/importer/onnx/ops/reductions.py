"""Reductions, running sums and rankings."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from quantkit.importer.onnx.ops.table import OnnxCall, translates
from quantkit.importer.values.arithmetic import (
    add,
    cast,
    div,
    elementwise,
    mul,
    reduction,
    sub,
    where,
)
from quantkit.importer.values.indexing import of_sizes, reverse, sizes_in
from quantkit.importer.values.kernels import kernel_type
from quantkit.importer.values.layout import arrange, layout_ending_in, layout_with, squeeze
from quantkit.importer.values.scope import current, emit, int32
from quantkit.importer.values.sizes import product
from quantkit.importer.values.value import Unsupported, Value, laid_out
from quantkit.ir.schema import TYPE_CODES


def _mean(x: Value, axes: Sequence[int]) -> Value:
    if x.dtype == "float32":
        return reduction("MEAN", x, axes)
    return div(reduction("SUM", x, axes), of_sizes(product(x.shape[a] for a in axes), x.dtype))


def _extreme(op: str, logical: str, x: Value, axes: Sequence[int]) -> Value:
    return reduction(logical if x.dtype == "bool" else op, x, axes)


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    peak = reduction("REDUCE_MAX", x, axes)
    shift = where(elementwise("LESS", elementwise("ABS", peak), np.inf), peak, 0)
    return add(elementwise("LOG", reduction("SUM", elementwise("EXP", sub(x, shift)), axes)), shift)


def norm(x: Value, axes: Sequence[int], power: float = 2) -> Value:
    if power == 1:
        return reduction("SUM", elementwise("ABS", x), axes)
    if power == 2:
        return elementwise("SQRT", reduction("SUM", mul(x, x), axes))
    total = reduction("SUM", elementwise("POW", elementwise("ABS", x), power), axes)
    return elementwise("POW", total, 1 / power)


_REDUCTIONS: dict[str, Callable[[Value, Sequence[int]], Value]] = {
    "ReduceSum": partial(reduction, "SUM"),
    "ReduceProd": partial(reduction, "REDUCE_PROD"),
    "ReduceMean": _mean,
    "ReduceMax": partial(_extreme, "REDUCE_MAX", "REDUCE_ANY"),
    "ReduceMin": partial(_extreme, "REDUCE_MIN", "REDUCE_ALL"),
    "ReduceL1": partial(norm, power=1),
    "ReduceL2": norm,
    "ReduceSumSquare": lambda x, axes: reduction("SUM", mul(x, x), axes),
    "ReduceLogSum": lambda x, axes: elementwise("LOG", reduction("SUM", x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


@translates(*_REDUCTIONS, limits="constant axes")
def _reduce(call: OnnxCall) -> Value:
    x, axes = call[0], call.integers("axes", 1) or []
    if not (call.attribute("noop_with_empty_axes") or axes):
        axes = list(range(x.rank))
    if call.op in ("ReduceMax", "ReduceMin") and any(x.shape[axis] == 0 for axis in axes):
        raise Unsupported("TFLite gives the extreme of an empty set another value")
    result = _REDUCTIONS[call.op](x, axes)
    return result if call.attribute("keepdims") else squeeze(result, axes)


def arg_extreme(op: str, x: Value, axis: int, dtype: str) -> Value:
    """The index of the first largest or smallest element, with the axis kept."""
    x = x if x.dtype in ("float32", "int32") else cast(x, kernel_type(op, x.dtype, ["int32"]))
    held = layout_with(x, [axis])
    operands = [arrange(x, held), int32([held.index(axis)])]
    layout = tuple(a for a in held if a != axis)
    return emit(op, operands, dtype, x.resized(axis, 1), layout, output_type=TYPE_CODES[dtype])


@translates("ArgMax", "ArgMin")
def _arg_max(call: OnnxCall) -> Value:
    x, op = call[0], "ARG_MAX" if call.op == "ArgMax" else "ARG_MIN"
    axis = x.axis(call.attribute("axis"))
    if call.attribute("select_last_index"):
        backwards = arg_extreme(op, reverse(x, axis), axis, "int64")
        result = sub(of_sizes(x.shape[axis] - 1), backwards)
    else:
        result = arg_extreme(op, x, axis, "int64")
    return result if call.attribute("keepdims") else squeeze(result, [axis])


@translates("CumSum", limits="constant axis")
def _cumulative_sum(call: OnnxCall) -> Value:
    x = call[0]
    axis = x.axis(call.constant(1).item())
    layout = layout_with(x, [axis])
    options = {name: bool(call.attribute(name)) for name in ("exclusive", "reverse")}
    operands = [arrange(x, layout), int32(layout.index(axis))]
    return emit("CUMSUM", operands, x.dtype, x.shape, layout, **options)


@translates("TopK")
def _top_k(call: OnnxCall) -> list[Value]:
    call.ignore("sorted")  # Sorted results are right either way.
    x, (count,) = call[0], sizes_in(call[1])
    axis, largest = x.axis(call.attribute("axis")), call.attribute("largest")

    def ranked(y: Value) -> Value:
        # -1 - y reverses the order of integers, and cannot overflow.
        return y if largest else sub(0 if y.dtype == "float32" else -1, y)

    source = ranked(x if x.dtype in ("float32", "int64") else cast(x, "int32"))
    layout, shape = layout_ending_in(source, axis), x.resized(axis, count)
    operands = [arrange(source, layout), arrange(of_sizes(count, "int32"))]
    outputs = [(dtype, laid_out(shape, layout)) for dtype in (source.dtype, "int32")]
    tensors = current().add("TOPK_V2", operands, outputs)
    values, indices = (current().value(tensor, shape, layout) for tensor in tensors)
    return [cast(ranked(values), x.dtype), cast(indices, "int64")]
