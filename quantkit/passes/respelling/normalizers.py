"""Softmaxes and norms that a GPU has no kernel for."""

from quantkit.ir import Node, Tensor
from quantkit.passes.respelling.draft import Draft, shape_of

# The square of the least norm that LiteRT's kernel divides by.
_LEAST_SQUARE = 1e-12


def _over_rows(draft: Draft, op: str, x: Tensor) -> Tensor:
    *outer, _ = shape_of(x)
    return draft.op(op, x, [len(outer)], shape=(*outer, 1), keep_dims=True)


def tempered_softmax(draft: Draft, node: Node) -> Tensor | None:
    if (beta := node.options.get("beta", 0.0)) == 1:
        return None
    return draft.op("SOFTMAX", draft.op("MUL", node.input(0), beta), beta=1.0)


def log_softmax(draft: Draft, node: Node) -> Tensor:
    x = draft.op("SUB", node.input(0), _over_rows(draft, "REDUCE_MAX", node.input(0)))
    return draft.op("SUB", x, draft.op("LOG", _over_rows(draft, "SUM", draft.op("EXP", x))))


def unit_length(draft: Draft, node: Node) -> Tensor:
    x = node.input(0)
    squares = _over_rows(draft, "SUM", draft.op("MUL", x, x))
    return draft.op("MUL", x, draft.op("RSQRT", draft.op("MAXIMUM", squares, _LEAST_SQUARE)))
