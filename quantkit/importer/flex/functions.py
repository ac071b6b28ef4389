"""Functions of `tf.math` and `tf.linalg`."""

from collections.abc import Callable

import numpy as np

from quantkit.importer.flex.table import FlexCall, translates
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
from quantkit.importer.values.formulas import UNARY, erf, exp, log1p, sqrt
from quantkit.importer.values.indexing import (
    along,
    arange,
    concatenate,
    full,
    narrow,
    of_sizes,
    reverse,
    sizes_in,
)
from quantkit.importer.values.layout import arrange, unsqueeze
from quantkit.importer.values.scope import emit
from quantkit.importer.values.sizes import Size
from quantkit.importer.values.value import Value, known, static
from quantkit.ir import Tensor


def _erfc(x: Value) -> Value:
    return sub(1, erf(x))


def _log_add_exp(a: Value, b: Value) -> Value:
    high = elementwise("MAXIMUM", a, b)
    return add(high, log1p(exp(sub(elementwise("MINIMUM", a, b), high))))


_FORMULAS: dict[str, Callable[[Value], Value]] = UNARY | {"Erf": erf, "Erfc": _erfc}
# How each joins two values, and what it gives for none.
_SCANS: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
    "Cumprod": (mul, 1.0),
    "CumulativeLogsumexp": (_log_add_exp, float(np.finfo(np.float32).min)),
}
_SEGMENTS = {"Max": "MAX", "Mean": "SUM", "Min": "MIN", "Prod": "PROD"}


@translates(*_FORMULAS)
def _formula(call: FlexCall) -> Value:
    return _FORMULAS[call.op](call[0])


@translates("EuclideanNorm")
def _norm(call: FlexCall) -> Value:
    x, axes = call[0], call.constant(1, "axes").ravel().tolist()
    return sqrt(reduction("SUM", mul(x, x), axes, call.attributes.get("keep_dims", False)))


@translates(*_SCANS)
def _scan(call: FlexCall) -> Value:
    """Each step doubles the number of values that every position has taken in."""
    (join, neutral), x = _SCANS[call.op], call[0]
    axis, backwards = x.axis(call.constant(1, "axis").item()), call.attributes.get("reverse")
    (size,) = static([x.shape[axis]], "the length of its axis")
    x = reverse(x, axis) if backwards else x
    for step in (2**n for n in range((size - 1).bit_length())):
        joined = join(narrow(x, axis, step, size), narrow(x, axis, 0, size - step))
        x = concatenate([narrow(x, axis, 0, step), joined], axis)
    if call.attributes.get("exclusive"):
        first = full(x.resized(axis, 1), neutral, x.dtype)
        x = concatenate([first, narrow(x, axis, 0, size - 1)], axis)
    return reverse(x, axis) if backwards else x


@translates(*(f"Segment{kind}" for kind in _SEGMENTS))
def _segments(call: FlexCall) -> Value:
    x, ids, kind = call[0], cast(call[1], "int32"), call.op.removeprefix("Segment")
    count = sizes_in(narrow(ids, 0, ids.shape[0] - 1, ids.shape[0]))[0] + 1
    operands = [arrange(x), arrange(ids), arrange(of_sizes(count, "int32"))]
    result = emit(f"UNSORTED_SEGMENT_{_SEGMENTS[kind]}", operands, x.dtype, x.resized(0, count))
    members = along(_counts(ids, count, None), 0, x.rank)
    if kind == "Mean":
        return div(result, cast(elementwise("MAXIMUM", members, 1), x.dtype))
    # TensorFlow gives 0 for an empty segment, and TFLite the end of the type's range.
    return result if kind == "Prod" else where(elementwise("GREATER", members, 0), result, 0)


@translates("Bincount", "DenseBincount")
def _bincount(call: FlexCall) -> Value:
    size = _pinned(call.node.input(1)) or sizes_in(call[1])[0]
    ids = cast(call[0], "int32")
    if call.attributes.get("binary_output"):
        counts = reduction("REDUCE_ANY", _matches(ids, size), [-2], keep=False)
    else:
        counts = _counts(ids, size, None if 0 in call[2].shape else call[2])
    return cast(counts, call.node.outputs[0].dtype)


def _matches(ids: Value, size: Size) -> Value:
    return elementwise("EQUAL", unsqueeze(ids, [-1]), arange(size))


def _counts(ids: Value, size: Size, weights: Value | None) -> Value:
    """How often each number below `size` is in the last axis."""
    if ids.rank == 1 and ids.data is not None and isinstance(size, int) and weights is None:
        return known(np.bincount(ids.data, minlength=size)[:size], "int32")
    matches = _matches(ids, size)
    if weights is None:
        return reduction("SUM", cast(matches, "int32"), [-2], keep=False)
    return reduction("SUM", where(matches, unsqueeze(weights, [-1]), 0), [-2], keep=False)


def _pinned(size: Tensor) -> int | None:
    """A size that `minlength` and `maxlength` leave no choice for, as in Keras."""
    bounds: list[int] = []
    for op in ("MINIMUM", "MAXIMUM"):
        node = size.producer
        if node is None or node.op != op or (bound := node.input(1).data) is None:
            return None
        size, bounds = node.input(0), [*bounds, int(bound.item())]
    return bounds[0] if bounds[0] <= bounds[1] else None


@translates("MatrixBandPart")
def _band(call: FlexCall) -> Value:
    x, result = call[0], call[0]
    below = sub(unsqueeze(arange(x.shape[-2]), [1]), arange(x.shape[-1]))
    for index, distance in ((1, below), (2, mul(below, -1))):
        if (width := call.constant(index, "band").item()) >= 0:
            result = where(elementwise("LESS_EQUAL", distance, width), result, 0)
    return result


@translates("Roll")
def _roll(call: FlexCall) -> Value:
    x = call[0]
    for shift, axis in zip(
        call.constant(1, "shift").flat, call.constant(2, "axis").flat, strict=True
    ):
        size = x.shape[axis]
        cut = -int(shift) % size
        x = concatenate([narrow(x, axis, cut, size), narrow(x, axis, 0, cut)], axis)
    return x
