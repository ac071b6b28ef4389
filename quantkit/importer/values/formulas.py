"""Functions that TFLite has no op for, in those that it has."""

import math
from collections.abc import Callable
from functools import partial

from quantkit.importer.values.arithmetic import add, clip, div, elementwise, mul, sub
from quantkit.importer.values.value import Value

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


def erf(x: Value) -> Value:
    x = clip(x, -4.5, 4.5)
    square = mul(x, x)
    series = add(mul(square, _ERF[0]), _ERF[1])
    for coefficient in _ERF[2:]:
        series = add(mul(series, square), coefficient)
    return elementwise("TANH", mul(x, series))


def log1p(x: Value) -> Value:
    """Rounding 1 + x loses a small x, but the result is certain to lie in a narrow interval."""
    total = add(x, 1)
    return clip(log(total), div(x, total), x)


def _other_side(x: Value) -> Value:
    return sqrt(mul(sub(1, x), add(1, x)))


def _cosh(x: Value) -> Value:
    return add(exp(sub(x, math.log(2))), exp(sub(-math.log(2), x)))


def _sinh(x: Value) -> Value:
    # The difference of two exponentials would lose all precision near zero.
    cosh = _cosh(x)
    return mul(elementwise("TANH", x), cosh)


def _asinh(x: Value) -> Value:
    size, square = elementwise("ABS", x), mul(x, x)
    excess = div(square, add(sqrt(add(square, 1)), 1))
    return mul(log1p(add(size, excess)), elementwise("SIGN", x))


# By the name that both ONNX and TensorFlow give them.
UNARY: dict[str, Callable[[Value], Value]] = {
    "Acos": lambda x: elementwise("ATAN2", _other_side(x), x),
    "Acosh": lambda x: log(add(x, mul(sqrt(sub(x, 1)), sqrt(add(x, 1))))),
    "Asin": lambda x: elementwise("ATAN2", x, _other_side(x)),
    "Asinh": _asinh,
    # ATAN2 does not broadcast, so the ones are made in the shape and layout of the input.
    "Atan": lambda x: elementwise("ATAN2", x, clip(x, 1, 1)),
    "Atanh": lambda x: mul(sub(log1p(x), log1p(mul(x, -1))), 0.5),
    "Cosh": _cosh,
    "Expm1": lambda x: mul(elementwise("TANH", mul(x, 0.5)), add(exp(x), 1)),
    "Reciprocal": lambda x: div(1, x),
    "Sinh": _sinh,
    "Tan": lambda x: div(elementwise("SIN", x), elementwise("COS", x)),
}
