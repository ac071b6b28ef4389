"""Arithmetic, comparisons and casts."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from quantkit.importer.onnx.ops.table import OnnxCall, tensor_type, translates
from quantkit.importer.onnx.values.arithmetic import (
    add,
    cast,
    clip,
    div,
    elementwise,
    mul,
    sub,
    where,
)
from quantkit.importer.onnx.values.value import Unsupported, Value

_SAME_MEANING = {
    "Abs": "ABS",
    "Add": "ADD",
    "And": "LOGICAL_AND",
    "Ceil": "CEIL",
    "Cos": "COS",
    "Equal": "EQUAL",
    "Exp": "EXP",
    "Floor": "FLOOR",
    "Greater": "GREATER",
    "GreaterOrEqual": "GREATER_EQUAL",
    "Less": "LESS",
    "LessOrEqual": "LESS_EQUAL",
    "Log": "LOG",
    "Mul": "MUL",
    "Neg": "NEG",
    "Not": "LOGICAL_NOT",
    "Or": "LOGICAL_OR",
    "Round": "ROUND",
    "Sigmoid": "LOGISTIC",
    "Sign": "SIGN",
    "Sin": "SIN",
    "Sqrt": "SQRT",
    "Sub": "SUB",
    "Tanh": "TANH",
    "Xor": "NOT_EQUAL",
}
_FOLDS = {"Max": "MAXIMUM", "Min": "MINIMUM", "Sum": "ADD"}
# erf(x) = tanh(x * p(x * x)) to within 6e-8, by a minimax fit on |x| <= 4.5. Highest power first.
_ERF = (
    1.58963428e-7,
    -5.9857435e-6,
    8.97128894e-5,
    -6.25720315e-4,
    -1.84382908e-4,
    0.102765481,
    1.12837971,
)

exp, log, sqrt = (partial(elementwise, op) for op in ("EXP", "LOG", "SQRT"))
# Ops with no attributes that are one formula of their inputs.
_FORMULAS: dict[str, Callable[..., Value]] = {
    "Acosh": lambda x: log(add(x, mul(sqrt(sub(x, 1)), sqrt(add(x, 1))))),
    "Atanh": lambda x: mul(sub(log1p(x), log1p(mul(x, -1))), 0.5),
    "Div": div,
    "Expm1": lambda x: mul(elementwise("TANH", mul(x, 0.5)), add(exp(x), 1)),
    "IsNaN": lambda x: elementwise("NOT_EQUAL", x, x),
    "Reciprocal": lambda x: div(1, x),
    "Tan": lambda x: div(elementwise("SIN", x), elementwise("COS", x)),
    "Where": where,
}


@translates(*_FORMULAS)
def _formula(call: OnnxCall) -> Value:
    return _FORMULAS[call.op](*(call[index] for index in range(len(call.schema.inputs))))


@translates(*_SAME_MEANING)
def _direct(call: OnnxCall) -> Value:
    return elementwise(_SAME_MEANING[call.op], *call.operands)


@translates(*_FOLDS)
def _fold(call: OnnxCall) -> Value:
    x, *rest = sorted(call.operands, key=lambda value: value.is_constant)
    one_bound = len(rest) == 1 and rest[0].scalar is not None and rest[0].rank <= x.rank
    if call.op == "Max" and one_bound:
        return clip(x, rest[0], None)
    return reduce(partial(elementwise, _FOLDS[call.op]), call.operands)


@translates("Mean")
def _mean(call: OnnxCall) -> Value:
    return div(reduce(add, call.operands), len(call.operands))


@translates("Mod")
def _mod(call: OnnxCall) -> Value:
    a, b = call[0], call[1]
    if not call.attribute("fmod"):
        return elementwise("FLOOR_MOD", a, b)
    size = elementwise("FLOOR_MOD", elementwise("ABS", a), elementwise("ABS", b))
    return mul(size, elementwise("SIGN", a))


@translates("Pow", limits="an integer base needs a small constant exponent")
def _pow(call: OnnxCall) -> Value:
    x, exponent = call[0], call[1].scalar
    if exponent in (1, 2, 3, 4) and call[1].rank <= x.rank:
        return reduce(mul, [x] * int(exponent))
    if x.dtype != "float32":
        raise Unsupported("an integer base needs a constant exponent from 1 to 4")
    if exponent in (0.5, -0.5) and call[1].rank <= x.rank:
        return elementwise("SQRT" if exponent > 0 else "RSQRT", x)
    return elementwise("POW", x, cast(call[1], "float32"))


@translates("Erf", limits="outside a GELU, a polynomial that is exact to float32 precision")
def _erf(call: OnnxCall) -> Value:
    x = clip(call[0], -4.5, 4.5)
    square = mul(x, x)
    series = add(mul(square, _ERF[0]), _ERF[1])
    for coefficient in _ERF[2:]:
        series = add(mul(series, square), coefficient)
    return elementwise("TANH", mul(x, series))


@translates("Atan")
def _atan(call: OnnxCall) -> Value:
    # ATAN2 does not broadcast, so the ones are made in the shape and layout of the input.
    return elementwise("ATAN2", call[0], clip(call[0], 1, 1))


@translates("Asin", "Acos")
def _arcsine(call: OnnxCall) -> Value:
    x = call[0]
    other = sqrt(mul(sub(1, x), add(1, x)))
    return elementwise("ATAN2", *((x, other) if call.op == "Asin" else (other, x)))


@translates("Cosh", "Sinh")
def _hyperbolic(call: OnnxCall) -> Value:
    cosh = add(exp(sub(call[0], math.log(2))), exp(sub(-math.log(2), call[0])))
    # The difference of two exponentials would lose all precision near zero.
    return cosh if call.op == "Cosh" else mul(elementwise("TANH", call[0]), cosh)


def log1p(x: Value) -> Value:
    """Rounding 1 + x loses a small x, but the result is certain to lie in a narrow interval."""
    total = add(x, 1)
    return clip(log(total), div(x, total), x)


@translates("Asinh")
def _asinh(call: OnnxCall) -> Value:
    size, square = elementwise("ABS", call[0]), mul(call[0], call[0])
    excess = div(square, add(sqrt(add(square, 1)), 1))
    return mul(log1p(add(size, excess)), elementwise("SIGN", call[0]))


@translates("IsInf")
def _is_inf(call: OnnxCall) -> Value:
    # Nothing equals NaN.
    high = np.inf if call.attribute("detect_positive") else np.nan
    low = -np.inf if call.attribute("detect_negative") else np.nan
    return elementwise("LOGICAL_OR", *(elementwise("EQUAL", call[0], end) for end in (high, low)))


@translates("Clip")
def _clip(call: OnnxCall) -> Value:
    return clip(call[0], call.optional(1), call.optional(2))


@translates("Cast", "CastLike")
def _cast(call: OnnxCall) -> Value:
    call.ignore("saturate", "round_mode")  # They apply to float8, which is refused as a type.
    return cast(call[0], tensor_type(call.attribute("to")) if call.op == "Cast" else call[1].dtype)
