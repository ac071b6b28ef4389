"""Constants, shapes, and ops that only rearrange elements."""

import numpy as np
from onnx import numpy_helper

from quantkit.importer.onnx.ops.table import OnnxCall, tensor_type, translates
from quantkit.importer.values import sizes
from quantkit.importer.values.arithmetic import add, cast, elementwise, mul, sub, where
from quantkit.importer.values.broadcasting import expand
from quantkit.importer.values.indexing import along, arange, full, gather, of_sizes, sizes_in
from quantkit.importer.values.layout import (
    arrange,
    channels_last,
    flatten,
    in_layout,
    layout_with,
    reshape,
    reshape_by,
    squeeze,
    transpose,
    unsqueeze,
)
from quantkit.importer.values.scope import emit, vector
from quantkit.importer.values.sizes import Size, Symbolic, is_static, product
from quantkit.importer.values.value import (
    Unsupported,
    Value,
    check_foldable,
    known,
    laid_out,
    static,
)


def _tensor_attribute(call: OnnxCall, name: str) -> Value | None:
    tensor = call.attribute(name)
    return tensor and known(numpy_helper.to_array(tensor), tensor_type(tensor.data_type))


@translates("Constant", limits="not sparse")
def _constant(call: OnnxCall) -> Value:
    for name, dtype in (("float", "float32"), ("int", "int64")):
        for attribute in (f"value_{name}", f"value_{name}s"):
            if (numbers := call.attribute(attribute)) is not None:
                return known(numbers, dtype)
    if (value := _tensor_attribute(call, "value")) is None:
        raise Unsupported("sparse and string constants are not supported")
    return value


@translates("ConstantOfShape")
def _constant_of_shape(call: OnnxCall) -> Value:
    value = _tensor_attribute(call, "value") or known(0, "float32")
    return expand(reshape(value, ()), sizes_in(call[0]))


@translates("Identity")
def _identity(call: OnnxCall) -> Value:
    return call[0]


@translates("Dropout", limits="not in training mode")
def _dropout(call: OnnxCall) -> list[Value]:
    call.ignore("ratio", "seed")
    if call.optional(2) is not None and call.constant(2).any():
        raise Unsupported("training mode is not supported; export the model in evaluation mode")
    return [call[0], full(call[0].shape, True, "bool")] if any(call.node.output[1:]) else [call[0]]


@translates("Shape")
def _shape(call: OnnxCall) -> Value:
    return of_sizes(call[0].shape[call.attribute("start") : call.attribute("end")])


@translates("Size")
def _size(call: OnnxCall) -> Value:
    return of_sizes(product(call[0].shape))


@translates("Reshape")
def _reshape(call: OnnxCall) -> Value:
    x, target, copies = call[0], sizes_in(call[1]), not call.attribute("allowzero")
    target = [x.shape[axis] if copies and n == 0 else n for axis, n in enumerate(target)]
    if any(sizes.depends_on_data(n) and n not in x.shape for n in target):
        return _reshape_at_run_time(x, target, copies)
    if -1 in target:
        target[target.index(-1)] = product(x.shape) // product(n for n in target if n != -1)
    return reshape(x, target)


def _reshape_at_run_time(x: Value, target: list[Size], copies: bool) -> Value:
    """For a target whose unknown entries may turn out to be 0 or -1."""
    wanted = of_sizes(target, "int32")
    if copies:
        own = of_sizes([*x.shape, *[1] * len(target)][: len(target)], "int32")
        wanted = where(elementwise("EQUAL", wanted, 0), own, wanted)
    shape = [n if isinstance(n, int) and n >= 0 else sizes.unknown() for n in target]
    if sum(isinstance(n, Symbolic) for n in shape) == 1 and 0 not in shape:
        rest = product(x.shape) // product(n for n in shape if isinstance(n, int))
        return reshape(x, [n if isinstance(n, int) else rest for n in shape])
    return reshape_by(x, arrange(wanted), tuple(shape))


@translates("Flatten")
def _flatten(call: OnnxCall) -> Value:
    return flatten(call[0], call.attribute("axis"))


@translates("Squeeze", limits="constant axes")
def _squeeze(call: OnnxCall) -> Value:
    x, axes = call[0], call.integers("axes", 1)
    if axes is None:
        shape = static(x.shape, "without axes, the input's shape")
        axes = [axis for axis, size in enumerate(shape) if size == 1]
    return squeeze(x, axes)


@translates("Unsqueeze", limits="constant axes")
def _unsqueeze(call: OnnxCall) -> Value:
    return unsqueeze(call[0], call.integers("axes", 1) or [])


@translates("Transpose")
def _transpose(call: OnnxCall) -> Value:
    x = call[0]
    return transpose(x, [x.axis(axis) for axis in call.attribute("perm", range(x.rank)[::-1])])


@translates("Expand")
def _expand(call: OnnxCall) -> Value:
    return expand(call[0], sizes_in(call[1]))


@translates("Tile")
def _tile(call: OnnxCall) -> Value:
    x, repeats = call[0], sizes_in(call[1])
    shape = [size * count for size, count in zip(x.shape, repeats, strict=True)]
    if all(1 in pair for pair in zip(x.shape, repeats, strict=True)):
        return expand(x, shape)
    if x.data is not None and is_static(repeats):
        check_foldable(shape)
        return known(np.tile(x.data, np.array(repeats)), x.dtype)
    layout = layout_with(x, range(x.rank))
    operands = [arrange(x, layout), vector(laid_out(repeats, layout))]
    return emit("TILE", operands, x.dtype, shape, layout)


@translates("Range")
def _range(call: OnnxCall) -> Value:
    call.ignore("stash_type")
    start, limit, step = (reshape(x, ()) for x in call.operands)
    if start.dtype != "float32" and isinstance(step.scalar, int):
        (span,) = sizes_in(sub(limit, start) if step.scalar > 0 else sub(start, limit))
        count = sizes.ceil_divide(span, abs(step.scalar))
    else:
        steps = elementwise("DIV", cast(sub(limit, start), "float32"), cast(step, "float32"))
        (count,) = sizes_in(cast(elementwise("CEIL", steps), "int32"))
    return add(mul(arange(sizes.maximum(count, 0), start.dtype), step), start)


def _diagonal_offsets(x: Value) -> Value:
    """Column minus row, for each element of the last two axes."""
    return sub(arange(x.shape[-1]), along(arange(x.shape[-2]), 0, 2))


@translates("EyeLike")
def _eye_like(call: OnnxCall) -> Value:
    code = call.attribute("dtype")
    ones = elementwise("EQUAL", _diagonal_offsets(call[0]), call.attribute("k"))
    return cast(ones, tensor_type(code) if code else call[0].dtype)


@translates("Trilu")
def _trilu(call: OnnxCall) -> Value:
    x, op = call[0], "GREATER_EQUAL" if call.attribute("upper") else "LESS_EQUAL"
    if 0 in x.shape:
        return x
    (offset,) = sizes_in(call.optional(1) or known(0))
    return where(elementwise(op, _diagonal_offsets(x), of_sizes(offset, "int32")), x, 0)


@translates("DepthToSpace")
def _depth_to_space(call: OnnxCall) -> Value:
    x, block = call[0], call.attribute("blocksize")
    batch, channels, height, width = x.shape
    shape = [batch, channels // block**2, height * block, width * block]
    if call.choice("mode", "DCR", "CRD") == "CRD":
        x = _regrouped(x, block**2, first=False)
    return _block_move("DEPTH_TO_SPACE", x, shape, block)


@translates("SpaceToDepth")
def _space_to_depth(call: OnnxCall) -> Value:
    x, block = call[0], call.attribute("blocksize")
    batch, channels, height, width = x.shape
    shape = [batch, channels * block**2, height // block, width // block]
    result = _block_move("SPACE_TO_DEPTH", x, shape, block)
    by_channel = call.choice("mode", "DCR", "CRD") == "CRD"
    return _regrouped(result, block**2, first=True) if by_channel else result


def _block_move(op: str, x: Value, shape: list[Size], block: int) -> Value:
    layout = channels_last(4)
    return emit(op, [arrange(x, layout)], x.dtype, shape, layout, block_size=block)


def _regrouped(x: Value, cells: int, first: bool) -> Value:
    """Swap the two parts of the channel index, of which the block's cell is `first` or last."""
    (channels,) = static(x.shape[1:2], "the number of channels")
    order = np.arange(channels).reshape((cells, -1) if first else (-1, cells)).T.ravel()
    return gather(in_layout(x, channels_last(4)), known(order), 1)
