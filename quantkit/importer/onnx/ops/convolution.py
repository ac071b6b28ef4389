"""Convolutions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantkit.importer.onnx.ops.table import OnnxCall, translates
from quantkit.importer.onnx.ops.windows import (
    AxisWindow,
    counts,
    padding_mode,
    per_axis,
    widths,
    windows,
)
from quantkit.importer.values.arithmetic import add
from quantkit.importer.values.indexing import along, concatenate, narrow, pad, split
from quantkit.importer.values.layout import arrange, channels_last, in_layout
from quantkit.importer.values.scope import emit, vector
from quantkit.importer.values.sizes import Size, at_least, maximum
from quantkit.importer.values.value import (
    Layout,
    Unsupported,
    Value,
    check_foldable,
    known,
    laid_out,
    static,
)
from quantkit.ir import Array


@translates("Conv", limits="1-D to 3-D; 3-D without groups")
def _conv(call: OnnxCall) -> Value:
    call.ignore("kernel_shape")
    kernel = static(call[1].shape, "the shape of the weights")[2:]
    geometry = windows(call, kernel)
    return convolve(call[0], call[1], call.optional(2), geometry, call.attribute("group"))


def convolve(
    x: Value, weights: Value, bias: Value | None, geometry: Sequence[AxisWindow], groups: int = 1
) -> Value:
    if not 3 <= x.rank <= 5 or (x.rank == 5 and groups > 1):
        raise Unsupported("only 1-D and 2-D convolutions, and 3-D ones without groups, exist")
    filters, depth = static(weights.shape, "the shape of the weights")[:2]
    shape = [x.shape[0], filters, *counts(geometry)]
    x, padding = _padded(x, geometry)
    layout = channels_last(x.rank)
    options = {
        "padding": padding,
        **per_axis("stride_{}", [window.stride for window in geometry]),
        **per_axis("dilation_{}_factor", [window.dilation for window in geometry]),
    }
    op, kernel_layout = "CONV_2D", layout
    if x.rank == 5:
        op, kernel_layout = "CONV_3D", (2, 3, 4, 1, 0)
    elif depth == 1 and groups > 1:
        op, kernel_layout = "DEPTHWISE_CONV_2D", _first_and_last_swapped(layout)
        options["depth_multiplier"] = filters // groups
    bias = bias or known(np.zeros(filters, np.float32))
    operands = [arrange(x, layout), arrange(weights, kernel_layout), arrange(bias)]
    return emit(op, operands, x.dtype, shape, layout, **options)


def _first_and_last_swapped(layout: Layout) -> Layout:
    return (layout[-1], *layout[1:-1], layout[0])


def _padded(x: Value, geometry: Sequence[AxisWindow]) -> tuple[Value, str]:
    """The input and TFLite's padding mode. A Pad node before the convolution is taken in."""
    if x.zero_padded_from and set(x.zero_padded_from[1][:2]) == {(0, 0)}:
        x, earlier = x.zero_padded_from
        geometry = [
            replace(window, size=size, before=window.before + before, after=window.after + after)
            for window, size, (before, after) in zip(
                geometry, x.shape[2:], earlier[2:], strict=True
            )
        ]
    if mode := padding_mode(geometry):
        return x, mode
    return pad(in_layout(x, channels_last(x.rank)), widths(geometry)), "VALID"


@translates("ConvTranspose", limits="1-D and 2-D; dilation needs constant weights")
def _conv_transpose(call: OnnxCall) -> Value:
    call.ignore("kernel_shape")
    x, weights, groups = call[0], call[1], call.attribute("group")
    if x.rank not in (3, 4):
        raise Unsupported("only 1-D and 2-D transposed convolutions are supported")
    geometry = _transposed_windows(call, static(weights.shape, "the shape of the weights")[2:])
    if any(window.dilation > 1 for window in geometry):
        weights = known(_dilated(call.constant(1), geometry))
    if groups > 4 and weights.data is not None:
        weights, groups = known(_block_diagonal(weights.data, groups)), 1
    share = [weights.shape[0] // groups] * groups
    pairs = zip(split(x, 1, share), split(weights, 0, share), strict=True)
    result = concatenate([_scatter_kernel(*pair, geometry) for pair in pairs], 1)
    bias = call.optional(2)
    return result if bias is None else add(result, along(bias, 1, x.rank))


def _transposed_windows(call: OnnxCall, kernel: Sequence[int]) -> list[AxisWindow]:
    """The windows of the convolution that this is the transpose of: `size` is the output's."""
    extras = call.attribute("output_padding", [0] * len(kernel))
    wanted, mode = call.attribute("output_shape"), call.attribute("auto_pad")
    result = []
    for axis, window in enumerate(windows(call, kernel)):
        full = (window.size - 1) * window.stride + window.reach + extras[axis]
        before, size = window.before, full - window.before - window.after
        if wanted or mode.startswith("SAME"):
            size = wanted[axis - len(kernel)] if wanted else window.size * window.stride
            total = maximum(full - size, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        after = full - extras[axis] - size - before
        result.append(replace(window, size=size, before=before, after=after))
    return result


def _dilated(weights: Array, geometry: Sequence[AxisWindow]) -> Array:
    result = np.zeros((*weights.shape[:2], *(window.reach for window in geometry)), weights.dtype)
    result[:, :, *(slice(None, None, window.dilation) for window in geometry)] = weights
    return result


def _block_diagonal(weights: Array, groups: int) -> Array:
    """Grouped weights as those of one dense op, which beats hundreds of small ones."""
    inputs, outputs = len(weights) // groups, weights.shape[1]
    shape = (len(weights), outputs * groups, *weights.shape[2:])
    check_foldable(shape)
    result = np.zeros(shape, weights.dtype)
    for group in range(groups):
        rows = slice(group * inputs, (group + 1) * inputs)
        result[rows, group * outputs : (group + 1) * outputs] = weights[rows]
    return result


def _scatter_kernel(x: Value, weights: Value, geometry: Sequence[AxisWindow]) -> Value:
    same = all(window.is_same for window in geometry)
    # Otherwise compute it all, and crop. The kernel adds up to a stride of zeros by itself.
    computed: list[Size] = [
        w.size if same else w.size + w.before + (w.after if at_least(w.after, 0) else 0)
        for w in geometry
    ]
    if any(not at_least(window.after, 1 - window.stride) for window in geometry):
        raise Unsupported("an output padding of a whole stride or more is not supported")
    layout, shape = channels_last(x.rank), [x.shape[0], weights.shape[1], *computed]
    kernel = arrange(weights, _first_and_last_swapped(layout))
    operands = [vector(laid_out(shape, layout)), kernel, arrange(x, layout)]
    options = per_axis("stride_{}", [window.stride for window in geometry])
    padding = "SAME" if same else "VALID"
    result = emit("TRANSPOSE_CONV", operands, x.dtype, shape, layout, padding=padding, **options)
    for axis, window in enumerate([] if same else geometry, 2):
        result = narrow(result, axis, window.before, window.before + window.size)
    return result
