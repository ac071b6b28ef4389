"""Activation functions."""

from collections.abc import Callable
from functools import partial

from quantkit.importer.onnx.ops.reductions import arg_extreme
from quantkit.importer.onnx.ops.table import OnnxCall, translates
from quantkit.importer.values.arithmetic import (
    add,
    cast,
    clip,
    div,
    elementwise,
    mul,
    sub,
    where,
)
from quantkit.importer.values.broadcasting import broadcasting
from quantkit.importer.values.formulas import log1p
from quantkit.importer.values.indexing import along, arange
from quantkit.importer.values.layout import arrange, flatten, layout_ending_in, reshape
from quantkit.importer.values.scope import emit
from quantkit.importer.values.value import Value


def _kernel(op: str, x: Value, **options: object) -> Value:
    return broadcasting(op, [x], x.dtype, **options)


@translates("Relu")
def _relu(call: OnnxCall) -> Value:
    return clip(call[0], 0, None)


@translates("LeakyRelu")
def _leaky_relu(call: OnnxCall) -> Value:
    return _kernel("LEAKY_RELU", call[0], alpha=call.attribute("alpha"))


@translates("PRelu")
def _prelu(call: OnnxCall) -> Value:
    x, slope = call[0], call[1]
    if x.dtype == "float32" and slope.scalar is not None:
        return _kernel("LEAKY_RELU", x, alpha=slope.scalar)
    if x.dtype == "float32" and slope.is_constant and x.rank <= 4:
        return broadcasting("PRELU", [x, slope], x.dtype)
    return where(elementwise("LESS", x, 0), mul(x, slope), x)


@translates("ThresholdedRelu")
def _thresholded_relu(call: OnnxCall) -> Value:
    return where(elementwise("GREATER", call[0], call.attribute("alpha")), call[0], 0)


def _scaled_elu(x: Value, alpha: float) -> Value:
    if alpha == 1:
        return _kernel("ELU", x)
    return _kernel("LEAKY_RELU", _kernel("ELU", x), alpha=alpha)


@translates("Elu")
def _elu(call: OnnxCall) -> Value:
    return _scaled_elu(call[0], call.attribute("alpha"))


@translates("Selu")
def _selu(call: OnnxCall) -> Value:
    return mul(_scaled_elu(call[0], call.attribute("alpha")), call.attribute("gamma"))


@translates("Celu")
def _celu(call: OnnxCall) -> Value:
    x, alpha = call[0], call.attribute("alpha")
    if alpha > 0:
        return mul(_kernel("ELU", div(x, alpha)), alpha)
    below = mul(add(elementwise("EXP", div(x, alpha)), -1), alpha)
    return add(clip(x, 0, None), clip(below, None, 0))


@translates("Gelu")
def _gelu(call: OnnxCall) -> Value:
    return _kernel(
        "GELU", call[0], approximate=call.choice("approximate", "none", "tanh") == "tanh"
    )


def hard_sigmoid(x: Value, alpha: float, beta: float) -> Value:
    # RELU6 fuses into the op before it and runs on every target, which RELU_0_TO_1 does not.
    slope = 1 if abs(6 * alpha - 1) < 1e-7 else 6 * alpha
    return div(clip(add(mul(x, slope), 6 * beta), 0, 6), 6)


@translates("HardSigmoid")
def _hard_sigmoid(call: OnnxCall) -> Value:
    return hard_sigmoid(call[0], call.attribute("alpha"), call.attribute("beta"))


@translates("HardSwish")
def _hard_swish(call: OnnxCall) -> Value:
    return _kernel("HARD_SWISH", call[0])


@translates("Swish")
def _swish(call: OnnxCall) -> Value:
    return mul(call[0], elementwise("LOGISTIC", mul(call[0], call.attribute("alpha"))))


@translates("Softplus")
def _softplus(call: OnnxCall) -> Value:
    # In a form that cannot overflow.
    tail = elementwise("EXP", mul(elementwise("ABS", call[0]), -1))
    return add(clip(call[0], 0, None), log1p(tail))


@translates("Mish")
def _mish(call: OnnxCall) -> Value:
    # tanh(softplus(x)) in terms of the sigmoid, so that every step stays between 0 and 2.
    sigmoid = elementwise("LOGISTIC", call[0])
    rise = mul(sigmoid, sub(2, sigmoid))
    return mul(call[0], div(rise, sub(2, rise)))


@translates("Softsign")
def _softsign(call: OnnxCall) -> Value:
    return div(call[0], add(elementwise("ABS", call[0]), 1))


def _along_last(op: str, x: Value, axis: int, **options: float) -> Value:
    layout = layout_ending_in(x, axis)
    return emit(op, [arrange(x, layout)], x.dtype, x.shape, layout, **options)


def _hardmax(x: Value, axis: int) -> Value:
    positions = along(arange(x.shape[axis]), axis, x.rank)
    return cast(elementwise("EQUAL", arg_extreme("ARG_MAX", x, axis, "int32"), positions), x.dtype)


_ALONG_AN_AXIS: dict[str, Callable[[Value, int], Value]] = {
    "Softmax": partial(_along_last, "SOFTMAX", beta=1.0),
    "LogSoftmax": partial(_along_last, "LOG_SOFTMAX"),
    "Hardmax": _hardmax,
}


@translates(*_ALONG_AN_AXIS)
def _softmax(call: OnnxCall) -> Value:
    x, apply = call[0], _ALONG_AN_AXIS[call.op]
    axis = x.axis(call.attribute("axis"))
    if call.opset >= 13 or set(x.shape[axis + 1 :]) <= {1}:
        return apply(x, axis)
    # Older opsets normalize over all the axes from this one on.
    return reshape(apply(flatten(x, axis), 1), x.shape)
