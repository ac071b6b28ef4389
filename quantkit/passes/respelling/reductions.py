"""Ops that combine values along an axis."""

import numpy as np

from quantkit.ir import Node, Tensor
from quantkit.passes.respelling.draft import Draft, around, count, known, shape_of, values

PAIRWISE = {"REDUCE_MAX": "MAXIMUM", "REDUCE_MIN": "MINIMUM", "REDUCE_PROD": "MUL", "SUM": "ADD"}
_MOST_SEGMENTS = 64


def computed_weights(draft: Draft, node: Node) -> Tensor | None:
    if node.activation != "NONE" or len(node.operands) != 2 or node.input(1).data is not None:
        return None
    rank, shape = len(node.input(0).shape or ()), node.outputs[0].shape or ()
    if rank < 2 or rank != len(shape):
        return None
    return draft.op("BATCH_MATMUL", *node.operands, shape=shape, adj_y=True)


def running_sum(draft: Draft, node: Node) -> Tensor:
    """Add the values shifted by 1, then those sums shifted by 2, then by 4, and so on."""
    shape = shape_of(node.input(0))
    x = draft.reshape(node.input(0), around(shape, values(node.input(1)).item() % len(shape)))
    (size,) = known(shape_of(x)[1])

    def shifted(x: Tensor, by: int) -> Tensor:
        if node.options.get("reverse"):
            return draft.slice(draft.pad(x, 1, 0, by), 1, range(by, size + by))
        return draft.slice(draft.pad(x, 1, by, 0), 1, range(size))

    x = shifted(x, 1) if node.options.get("exclusive") else x
    for step in range((size - 1).bit_length()):
        x = draft.op("ADD", x, shifted(x, 2**step))
    return draft.reshape(x, shape)


def by_halves(draft: Draft, node: Node) -> Tensor:
    """Combine one half with the other, until one value is left."""
    x, shape = node.input(0), list(shape_of(node.input(0)))
    for axis in {axis % len(shape) for axis in values(node.input(1)).reshape(-1).tolist()}:
        x, (size,) = draft.reshape(x, around(shape, axis)), known(shape[axis])
        while size > 1:
            half, odd = divmod(size, 2)
            halves = (draft.slice(x, 1, range(at, at + half)) for at in (0, half))
            left_over = [draft.slice(x, 1, range(size - 1, size))] if odd else []
            x, size = draft.join([draft.op(PAIRWISE[node.op], *halves), *left_over], 1), half + odd
        shape[axis] = 1
    return draft.reshape(x, shape_of(node.outputs[0]))


def any_true(draft: Draft, node: Node) -> Tensor:
    unset, shape = draft.op("LOGICAL_NOT", node.input(0)), shape_of(node.outputs[0])
    none = draft.op("REDUCE_ALL", unset, node.input(1), shape=shape, **node.options)
    return draft.op("LOGICAL_NOT", none)


def by_segment(draft: Draft, node: Node) -> Tensor | None:
    """With constant ids, gather each segment's rows and reduce them."""
    ids, shape = values(node.input(1)), known(*shape_of(node.outputs[0]))
    members = [np.flatnonzero(ids == segment).tolist() for segment in range(shape[0])]
    if len(members) > _MOST_SEGMENTS or not all(members):
        return None
    kind, width = node.op.rpartition("_")[2], count(shape[1:])
    reducer = kind if kind == "SUM" else f"REDUCE_{kind}"
    table = draft.reshape(node.input(0), (ids.size, width))
    groups = (draft.op("GATHER", table, rows, shape=(len(rows), width)) for rows in members)
    rows = [draft.op(reducer, group, [0], shape=(1, width), keep_dims=True) for group in groups]
    return draft.reshape(draft.join(rows, 0), shape)
