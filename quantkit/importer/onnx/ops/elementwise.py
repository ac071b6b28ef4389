"""Arithmetic, comparisons and casts."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from quantkit.importer.onnx.ops.table import OnnxCall, tensor_type, translates
from quantkit.importer.values.arithmetic import (
    add,
    cast,
    clip,
    div,
    elementwise,
    mul,
    where,
)
from quantkit.importer.values.formulas import UNARY, erf
from quantkit.importer.values.value import Unsupported, Value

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
# Ops with no attributes that are one formula of their inputs.
_FORMULAS: dict[str, Callable[..., Value]] = {
    **UNARY,
    "Div": div,
    "IsNaN": lambda x: elementwise("NOT_EQUAL", x, x),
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
    return erf(call[0])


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
