"""Pooling."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from quantkit.importer.onnx.ops.reductions import norm
from quantkit.importer.onnx.ops.table import OnnxCall, translates
from quantkit.importer.onnx.ops.windows import (
    AxisWindow,
    counts,
    padding_mode,
    per_axis,
    widths,
    windows,
)
from quantkit.importer.values.arithmetic import cast, div, elementwise, mul, reduction
from quantkit.importer.values.indexing import along, mirror_pad, pad, strided_slice
from quantkit.importer.values.layout import arrange, channels_last, in_layout
from quantkit.importer.values.scope import emit
from quantkit.importer.values.sizes import at_least, ceil_divide, maximum, minimum
from quantkit.importer.values.value import Unsupported, Value, known, static
from quantkit.ir import Array


@translates("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: OnnxCall) -> Value:
    op = "MEAN" if call.op == "GlobalAveragePool" else "REDUCE_MAX"
    return reduction(op, call[0], range(2, call[0].rank))


@translates("GlobalLpPool")
def _global_lp_pool(call: OnnxCall) -> Value:
    return norm(call[0], range(2, call[0].rank), call.attribute("p"))


@translates("MaxPool", limits="without the indices output")
def _max_pool(call: OnnxCall) -> Value:
    call.ignore("storage_order")
    x, geometry = cast(call[0], "float32"), _rounded(call, _declared(call))
    mode = _native_padding(geometry)
    if not mode:
        x = _pad_below_maximum(in_layout(x, channels_last(x.rank)), geometry)
    result = _pool("MAX_POOL_2D", x, geometry, mode or "VALID")
    return replace(cast(result, call[0].dtype), nonnegative=call[0].nonnegative)


def _pad_below_maximum(x: Value, geometry: Sequence[AxisWindow]) -> Value:
    """Pad with values that change no maximum, and if possible no quantization range."""
    if x.nonnegative:
        return pad(x, widths(geometry))
    if all(
        w.dilation == 1 and at_least(minimum(w.kernel // 2, w.size), maximum(w.before, w.after))
        for w in geometry
    ):
        return mirror_pad(x, widths(geometry), repeat_edge=True)
    return pad(x, widths(geometry), known(np.finfo(np.float32).min))


@translates("AveragePool", limits="unusual padding needs fixed sizes")
def _average_pool(call: OnnxCall) -> Value:
    x, declared = call[0], _declared(call)
    geometry, with_padding = _rounded(call, declared), call.attribute("count_include_pad")
    if with_padding and geometry != declared and any(w.dilation > 1 for w in geometry):
        raise Unsupported("runtimes disagree on ceil_mode with dilations and count_include_pad")
    mode = _native_padding(geometry)
    if mode == "VALID" and all(window.kernel == window.size for window in geometry):
        return reduction("MEAN", x, range(2, x.rank))
    if mode == "VALID" or (mode == "SAME" and not with_padding):
        return _pool("AVERAGE_POOL_2D", x, geometry, mode)
    result = _mean_with_zeros(x, geometry)
    shares = [
        along(known(_counted_share(window, counted), "float32"), axis, x.rank)
        for axis, (window, given) in enumerate(zip(geometry, declared, strict=True), 2)
        if (counted := given if with_padding else replace(given, before=0, after=0)) != window
    ]
    return div(result, reduce(mul, shares)) if shares else result


def _counted_share(window: AxisWindow, counted: AxisWindow) -> Array:
    """For each position, the share of the kernel that lies on `counted` and its padding."""
    size, before, count, low, high = static(
        [window.size, window.before, window.count, counted.before, counted.after],
        "the input's size, with this padding,",
    )
    starts = np.arange(count)[:, None] * window.stride - before
    taps = starts + np.arange(window.kernel) * window.dilation
    return np.asarray(((taps >= -low) & (taps < size + high)).mean(1))


@translates("LpPool")
def _lp_pool(call: OnnxCall) -> Value:
    geometry, power = _rounded(call, _declared(call)), call.attribute("p")
    mean = _mean_with_zeros(elementwise("POW", elementwise("ABS", call[0]), power), geometry)
    return elementwise(
        "POW", mul(mean, math.prod([window.kernel for window in geometry])), 1 / power
    )


def _mean_with_zeros(x: Value, geometry: Sequence[AxisWindow]) -> Value:
    padded = pad(in_layout(x, channels_last(x.rank)), widths(geometry))
    return _pool("AVERAGE_POOL_2D", padded, geometry, "VALID")


def _declared(call: OnnxCall) -> list[AxisWindow]:
    return windows(call, call.attribute("kernel_shape"))


def _rounded(call: OnnxCall, declared: list[AxisWindow]) -> list[AxisWindow]:
    """With `ceil_mode`, more padding: for a last window that must still start on the input."""
    if not call.attribute("ceil_mode") or call.attribute("auto_pad") not in ("NOTSET", ""):
        return declared
    result = []
    for w in declared:
        room = w.size + w.before + w.after - w.reach
        last = minimum(ceil_divide(room, w.stride), (w.size + w.before - 1) // w.stride)
        result.append(replace(w, after=maximum(last * w.stride - room + w.after, 0)))
    return result


def _has_kernel(geometry: Sequence[AxisWindow]) -> bool:
    return len(geometry) <= 2 and all(window.dilation == 1 for window in geometry)


def _native_padding(geometry: Sequence[AxisWindow]) -> str | None:
    return padding_mode(geometry) if _has_kernel(geometry) else None


def _pool(op: str, x: Value, geometry: Sequence[AxisWindow], padding: str) -> Value:
    if not _has_kernel(geometry):
        return _pool_by_slices(op, x, geometry)
    height, width = [1, *(window.kernel for window in geometry)][-2:]
    options = {"padding": padding, "filter_height": height, "filter_width": width}
    options |= per_axis("stride_{}", [window.stride for window in geometry])
    layout, shape = channels_last(x.rank), [*x.shape[:2], *counts(geometry)]
    return emit(op, [arrange(x, layout)], x.dtype, shape, layout, **options)


def _pool_by_slices(op: str, x: Value, geometry: Sequence[AxisWindow]) -> Value:
    """3-D and dilated pools, one axis at a time, on an input that is already padded."""
    for axis, (window, count) in enumerate(zip(geometry, counts(geometry), strict=True), 2):
        span = (count - 1) * window.stride + 1
        taps = [
            strided_slice(x, {axis: (start, start + span, window.stride)})
            for start in range(0, window.reach, window.dilation)
        ]
        x = reduce(partial(elementwise, "MAXIMUM" if op == "MAX_POOL_2D" else "ADD"), taps)
        x = x if op == "MAX_POOL_2D" else div(x, window.kernel)
    return x
