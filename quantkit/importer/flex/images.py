"""Windows that slide over volumes and images."""

from collections.abc import Sequence

from quantkit.importer.flex.table import FlexCall, translates
from quantkit.importer.values.indexing import concatenate, pad, strided_slice
from quantkit.importer.values.layout import arrange, in_layout, move_axis, reshape
from quantkit.importer.values.scope import emit
from quantkit.importer.values.sizes import Size, ceil_divide, maximum
from quantkit.importer.values.value import Value, check_op_count, plain


def _count(size: Size, reach: int, stride: int, padding: str) -> Size:
    return ceil_divide(size if padding == "SAME" else size - reach + 1, stride)


@translates("AvgPool3D", "MaxPool3D")
def _pool_3d(call: FlexCall) -> Value:
    """Each plane is pooled, and then the depth, with a plane's pixels in one row."""
    op = "MAX_POOL_2D" if call.op == "MaxPool3D" else "AVERAGE_POOL_2D"
    first = call.attributes.get("data_format") == "NCDHW"
    x = in_layout(move_axis(call[0], 1, -1) if first else call[0], plain(5))
    kernel, strides = (
        call.attributes[name][1 + first : 4 + first] for name in ("ksize", "strides")
    )
    (count, depth, height, width, channels), padding = x.shape, call.attributes["padding"]
    planes = reshape(x, [count * depth, height, width, channels])
    planes = _pool_2d(op, planes, kernel[1:], strides[1:], padding)
    height, width = planes.shape[1:3]
    rows = reshape(planes, [count, depth, height * width, channels])
    rows = _pool_2d(op, rows, [kernel[0], 1], [strides[0], 1], padding)
    result = reshape(rows, [count, rows.shape[1], height, width, channels])
    return move_axis(result, -1, 1) if first else result


def _pool_2d(
    op: str, x: Value, kernel: Sequence[int], strides: Sequence[int], padding: str
) -> Value:
    if {*kernel, *strides} == {1}:
        return x
    sizes = [_count(*axis, padding) for axis in zip(x.shape[1:3], kernel, strides, strict=True)]
    options = {"filter_height": kernel[0], "filter_width": kernel[1]}
    options |= {"stride_h": strides[0], "stride_w": strides[1]}
    shape = [x.shape[0], *sizes, x.shape[3]]
    return emit(op, [arrange(x)], x.dtype, shape, None, padding=padding, **options)


@translates("ExtractImagePatches")
def _patches(call: FlexCall) -> Value:
    """The taps along the width are joined first, so that those along the height come outermost."""
    x, padding = call[0], call.attributes["padding"]
    for axis in (2, 1):
        kernel, stride, rate = (call.attributes[n][axis] for n in ("ksizes", "strides", "rates"))
        check_op_count(kernel)
        size, reach = x.shape[axis], (kernel - 1) * rate + 1
        span = (_count(size, reach, stride, padding) - 1) * stride + 1
        if padding == "SAME":
            extra = maximum(span - 1 + reach - size, 0)
            x = pad(
                x, [(extra // 2, extra - extra // 2) if a == axis else (0, 0) for a in range(4)]
            )
        taps = ((start, start + span, stride) for start in range(0, reach, rate))
        x = concatenate([strided_slice(x, {axis: tap}) for tap in taps], -1)
    return x
