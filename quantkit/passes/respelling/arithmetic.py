"""Elementwise ops in terms of those that have integer kernels."""

import math
from functools import partial, reduce

import numpy as np

from quantkit.ir import Node, Tensor
from quantkit.passes.respelling.draft import Draft
from quantkit.passes.respelling.runs import curves_ending_in
from quantkit.passes.signs import is_never_negative

# It keeps a logarithm finite.
_TINY = 1e-6
_CLAMPS = {"RELU_0_TO_1": (0, 1), "RELU_N1_TO_1": (-1, 1)}


def _exponent(node: Node) -> float | None:
    data = node.input(1).data
    broadcasts = data is not None and data.ndim > len(node.input(0).shape or ())
    return None if data is None or data.size != 1 or broadcasts else float(data.item())


def square(draft: Draft, node: Node) -> Tensor | None:
    x = node.input(0)
    return draft.op("MUL", x, x) if node.op == "SQUARE" or _exponent(node) == 2 else None


def negation(draft: Draft, node: Node) -> Tensor:
    return draft.op("MUL", node.input(0), -1)


def power(draft: Draft, node: Node) -> Tensor | None:
    x = node.input(0)
    if not x.is_float:
        return None
    match _exponent(node):
        case 3:
            return draft.op("MUL", draft.op("MUL", x, x), x)
        case 4:
            squared = draft.op("MUL", x, x)
            return draft.op("MUL", squared, squared)
        case 0.5:
            return draft.op("SQRT", x)
        case -0.5:
            return draft.op("RSQRT", x)
    return None


def division(draft: Draft, node: Node) -> Tensor | None:
    """1 / y is rsqrt(|y|)², with the sign of y. No sample is trusted for what that sign is."""
    x, y = node.operands
    if not x.is_float:
        return None
    if y.data is not None:
        return draft.op("MUL", x, np.asarray(1 / y.data)) if y.data.all() else None
    if root := draft.producer(y, "SQRT"):
        inverse = draft.op("RSQRT", root.input(0))
    else:
        signed = not is_never_negative(y, draft.any_producer)
        half = draft.op("RSQRT", draft.op("ABS", y) if signed else y)
        inverse = draft.op("MUL", half, half)
        if signed:
            # This is ±1 but for rounding, which doubling and clamping take away.
            rough = draft.op("MUL", y, inverse)
            sign = draft.op("MUL", rough, 2, fused_activation_function="RELU_N1_TO_1")
            inverse = draft.op("MUL", sign, inverse)
    is_one = x.data is not None and x.shape == () and x.data == 1
    return inverse if is_one else draft.op("MUL", x, inverse)


def _has_two_variables(draft: Draft, node: Node) -> bool:
    """With one it is a curve, which segments follow more closely."""
    return node.outputs[0].is_float and not any(curves_ending_in(draft.editor, node))


def general_power(draft: Draft, node: Node) -> Tensor | None:
    x, y = node.operands
    if not _has_two_variables(draft, node):
        return None
    logarithm = draft.op("LOG", draft.op("MAXIMUM", x, _TINY))
    return draft.op("EXP", draft.op("MUL", y, logarithm))


def angle(draft: Draft, node: Node) -> Tensor | None:
    """Within a quadrant it is a curve of log|y| - log|x|, which no small divisor can blow up."""
    y, x = node.operands
    if not _has_two_variables(draft, node) or x.data is not None or y.data is not None:
        return None
    sizes = (draft.op("LOG", draft.op("MAXIMUM", draft.op("ABS", v), _TINY)) for v in (y, x))
    share = draft.op("LOGISTIC", draft.op("SUB", *sizes))
    turn = draft.op("ATAN2", share, draft.op("SUB", 1, share))
    for side, mirror in (x, math.pi), (y, 0):
        is_past = draft.op("LESS", side, np.zeros((), np.float32), dtype="bool")
        turn = draft.op("SELECT_V2", is_past, draft.op("SUB", mirror, turn), turn, dtype="float32")
    return turn


def floor_division(draft: Draft, node: Node) -> Tensor | None:
    x, y = node.operands
    if not _has_two_variables(draft, node):
        return None
    whole = draft.op("FLOOR", draft.op("DIV", x, y))
    return whole if node.op == "FLOOR_DIV" else draft.op("SUB", x, draft.op("MUL", whole, y))


def sum_of_many(draft: Draft, node: Node) -> Tensor:
    return reduce(partial(draft.op, "ADD"), node.operands)


def clamp(draft: Draft, node: Node) -> Tensor:
    low, high = _CLAMPS[node.op]
    return draft.op("MINIMUM", draft.op("MAXIMUM", node.input(0), low), high)


def gelu(draft: Draft, node: Node) -> Tensor:
    """x * sigmoid(ax + bx³). Holding x² at 6 keeps the cube from taking up the range."""
    x, linear = node.input(0), math.sqrt(8 / math.pi)
    squared = draft.op("MUL", x, x, fused_activation_function="RELU6")
    slope = draft.op("ADD", draft.op("MUL", squared, 0.044715 * linear), linear)
    return draft.op("MUL", x, draft.op("LOGISTIC", draft.op("MUL", x, slope)))
