"""Normalizations. Each ends in a MUL by its scale and an ADD of its bias, and has no DIV."""

from collections.abc import Sequence

import numpy as np

from quantkit.importer.onnx.ops.reductions import norm
from quantkit.importer.onnx.ops.table import OnnxCall, translates
from quantkit.importer.values.arithmetic import (
    add,
    div,
    elementwise,
    mul,
    reduction,
    sub,
    where,
)
from quantkit.importer.values.indexing import along, full, gather, narrow, pad
from quantkit.importer.values.layout import arrange, channels_last, reshape
from quantkit.importer.values.scope import emit
from quantkit.importer.values.value import Value, known, static


def _standardize(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """The normalized value, the mean, and one over the deviation."""
    mean = reduction("MEAN", x, axes)
    centred = sub(x, mean)
    inverse = _inverse_rms(centred, axes, epsilon)
    return mul(centred, inverse), mean, inverse


def _inverse_rms(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return elementwise("RSQRT", add(reduction("MEAN", mul(x, x), axes), epsilon))


def _per_channel(x: Value, scale: Value, bias: Value) -> Value:
    return add(mul(x, along(scale, 1, x.rank)), along(bias, 1, x.rank))


def _trailing_axes(call: OnnxCall) -> range:
    call.ignore("stash_type")
    return range(call[0].axis(call.attribute("axis")), call[0].rank)


@translates("LayerNormalization")
def _layer_norm(call: OnnxCall) -> list[Value]:
    y, mean, inverse = _standardize(call[0], _trailing_axes(call), call.attribute("epsilon"))
    return [add(mul(y, call[1]), call.optional(2) or 0), mean, inverse]


@translates("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_norm(call: OnnxCall) -> list[Value]:
    inverse = _inverse_rms(call[0], _trailing_axes(call), call.attribute("epsilon"))
    return [mul(mul(call[0], inverse), call[1]), inverse]


@translates("SkipLayerNormalization")
def _skip_layer_norm(call: OnnxCall) -> list[Value]:
    x = add(add(call[0], call[1]), call.optional(4) or 0)
    y, mean, inverse = _standardize(x, [-1], call.attribute("epsilon"))
    return [add(mul(y, call[2]), call.optional(3) or 0), mean, inverse, x]


@translates("SkipSimplifiedLayerNormalization")
def _skip_rms_norm(call: OnnxCall) -> list[Value]:
    x = add(add(call[0], call[1]), call.optional(3) or 0)
    inverse = _inverse_rms(x, [-1], call.attribute("epsilon"))
    return [mul(mul(x, inverse), call[2]), full(inverse.shape, 0), inverse, x]


@translates("BatchNormalization", limits="not in training mode")
def _batch_norm(call: OnnxCall) -> Value:
    call.choice("training_mode", 0)
    call.ignore("momentum")
    x, scale, bias, mean, variance = call.operands
    gain = mul(scale, elementwise("RSQRT", add(variance, call.attribute("epsilon"))))
    return _per_channel(x, gain, sub(bias, mul(mean, gain)))


def _by_groups(x: Value, groups: int, epsilon: float) -> Value:
    grouped = reshape(x, [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    return reshape(_standardize(grouped, range(2, grouped.rank), epsilon)[0], x.shape)


def _each_repeated(vector: Value, channels: int) -> Value:
    (count,) = static(vector.shape, "the number of groups")
    indices = np.arange(channels) // (channels // count)
    return vector if count == channels else gather(vector, known(indices), 0)


@translates("GroupNormalization")
def _group_norm(call: OnnxCall) -> Value:
    call.ignore("stash_type")
    (channels,) = static(call[0].shape[1:2], "the number of channels")
    y = _by_groups(call[0], call.attribute("num_groups"), call.attribute("epsilon"))
    return _per_channel(y, _each_repeated(call[1], channels), _each_repeated(call[2], channels))


@translates("InstanceNormalization")
def _instance_norm(call: OnnxCall) -> Value:
    x, epsilon, image = call[0], call.attribute("epsilon"), call[0].reshaped_from
    if image and image.rank > 2 and image.shape[0] == x.shape[0]:
        groups, channels = x.shape[1], image.shape[1]
        # PyTorch's group norm. Done on the image itself, it can stay channels-last.
        if isinstance(groups, int) and isinstance(channels, int) and channels % groups == 0:
            scale, bias = (_each_repeated(call[index], channels) for index in (1, 2))
            return reshape(_per_channel(_by_groups(image, groups, epsilon), scale, bias), x.shape)
    return _per_channel(_standardize(x, range(2, x.rank), epsilon)[0], call[1], call[2])


@translates("LpNormalization")
def _lp_norm(call: OnnxCall) -> Value:
    x = call[0]
    length = norm(x, [call.attribute("axis")], call.choice("p", 2, 1))
    return div(x, where(elementwise("EQUAL", length, 0), 1, length))


@translates("LRN")
def _local_response_norm(call: OnnxCall) -> Value:
    x, size = call[0], call.attribute("size")
    alpha, beta, bias = (call.attribute(name) for name in ("alpha", "beta", "bias"))
    if size % 2 and x.rank == 4:
        layout = channels_last(4)
        options = {"radius": size // 2, "bias": bias, "alpha": alpha / size, "beta": beta}
        op = "LOCAL_RESPONSE_NORMALIZATION"
        return emit(op, [arrange(x, layout)], x.dtype, x.shape, layout, **options)
    squares = pad(mul(x, x), [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.rank - 2)])
    total = narrow(squares, 1, 0, x.shape[1])
    for offset in range(1, size):
        total = add(total, narrow(squares, 1, offset, x.shape[1] + offset))
    return mul(x, elementwise("POW", add(mul(total, alpha / size), bias), -beta))
