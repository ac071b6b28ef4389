"""Know an activation by its values, and write it so that every step has a modest range.

Exporters spell these with EXP, whose results span more than integers can hold.
"""

from collections.abc import Callable

import numpy as np

from quantkit.ir import Array, Node, Tensor
from quantkit.passes.elementwise import ELEMENTWISE
from quantkit.passes.respelling.draft import Draft
from quantkit.passes.respelling.rule import Shortfall
from quantkit.passes.respelling.runs import curves_ending_in

_MOST_OPS = 20
_NEAR = np.linspace(-12, 12, 1537)
_FAR = np.geomspace(12, 3e38, 128)
_POINTS = np.concatenate([-_FAR, _NEAR, _FAR])
# Room for constants that were rounded to float32.
_TOLERANCE = 1e-6 * np.maximum(np.abs(_POINTS), 1)
_SOFTPLUS = np.logaddexp(0, _POINTS)
_SIGMOID = np.exp(-np.logaddexp(0, -_POINTS))

Write = Callable[[Draft, Tensor], Tensor]


def _sigmoid(draft: Draft, x: Tensor) -> Tensor:
    return draft.op("LOGISTIC", x)


def _tanh(draft: Draft, x: Tensor) -> Tensor:
    return draft.op("TANH", x)


def _swish(draft: Draft, x: Tensor) -> Tensor:
    return draft.op("MUL", x, _sigmoid(draft, x))


def _elu(draft: Draft, x: Tensor) -> Tensor:
    return draft.op("ELU", x)


def _mish(draft: Draft, x: Tensor) -> Tensor:
    """tanh(softplus(x)) is (1 - s²) / (1 + s²), where s is 1 - sigmoid(x)."""
    shut = draft.op("SUB", 1, _sigmoid(draft, x))
    squared = draft.op("MUL", shut, shut)
    gate = draft.op("DIV", draft.op("SUB", 1, squared), draft.op("ADD", squared, 1))
    return draft.op("MUL", x, gate)


def _bend(draft: Draft, x: Tensor) -> Tensor:
    """relu(x) - softplus(x), which lies between -0.7 and 0."""
    return draft.op("LOG", _sigmoid(draft, draft.op("ABS", x)))


def _softplus(draft: Draft, x: Tensor) -> Tensor:
    return draft.op("SUB", draft.op("MAXIMUM", x, 0), _bend(draft, x))


def _log_sigmoid(draft: Draft, x: Tensor) -> Tensor:
    return draft.op("ADD", draft.op("MINIMUM", x, 0), _bend(draft, x))


# No slower than any other spelling, even in float.
_PLAIN: list[tuple[Array, Write]] = [
    (_SIGMOID, _sigmoid),
    (np.tanh(_POINTS), _tanh),
    (_POINTS * _SIGMOID, _swish),
    (np.where(_POINTS > 0, _POINTS, np.expm1(np.minimum(_POINTS, 0))), _elu),
    (_POINTS * np.tanh(_SOFTPLUS), _mish),
]
# XNNPACK has no integer LOG, so on a CPU these run faster as they were, in float.
_SOFT: list[tuple[Array, Write]] = [
    (_SOFTPLUS, _softplus),
    (-np.logaddexp(0, -_POINTS), _log_sigmoid),
]


def plain(draft: Draft, node: Node) -> Tensor | None:
    return _recognised(draft, node, _PLAIN)


def soft(draft: Draft, node: Node) -> Tensor | None:
    return _recognised(draft, node, _SOFT)


def _recognised(draft: Draft, node: Node, table: list[tuple[Array, Write]]) -> Tensor | None:
    if not _follows_trouble(draft, node):
        return None
    for curve in curves_ending_in(draft.editor, node, _MOST_OPS):
        if not any(_is_trouble(draft, step) for step in curve.nodes):
            continue
        found = curve.at(_POINTS)
        # Far out, the exporter's own spelling overflows.
        excused = ~np.isfinite(found) & (np.abs(_POINTS) > 100)
        for values, write in table:
            # The draft puts a fused activation back behind what is written.
            expected = values if node.activation == "NONE" else ELEMENTWISE[node.activation](values)
            if (excused | (np.abs(found - expected) <= _TOLERANCE)).all():
                return write(draft, curve.source)
    return None


def _follows_trouble(draft: Draft, last: Node) -> bool:
    """A quick look back, since nearly every ADD and MUL is no such activation."""
    nearest = [last]
    for node in nearest:
        earlier = (x.producer for x in node.operands if len(nearest) < _MOST_OPS)
        nearest += [x for x in earlier if x and x.op in ELEMENTWISE and x not in nearest]
    return any(_is_trouble(draft, node) for node in nearest)


def _is_trouble(draft: Draft, node: Node) -> bool:
    if node.op == "DIV":
        return draft.demand.shortfall(node, node) >= Shortfall.STRANDED
    return node.op == "EXP"
