"""Ops that compare values, or choose between them."""

from functools import partial, reduce

import numpy as np

from quantkit.ir import Node, Tensor
from quantkit.passes.respelling.draft import Draft, shape_of, values


def selection(draft: Draft, node: Node) -> Tensor | None:
    """SELECT lines a condition of one axis up with the first axis, and SELECT_V2 with the last."""
    condition, chosen, other = node.operands
    shape, sizes = shape_of(chosen), shape_of(condition)
    if node.op == "SELECT" and len(sizes) == 1:
        condition = draft.reshape(condition, (*sizes, *[1] * (len(shape) - 1)))
    if chosen.dtype == "bool":
        otherwise = draft.op("LOGICAL_AND", draft.op("LOGICAL_NOT", condition), other)
        return draft.op("LOGICAL_OR", draft.op("LOGICAL_AND", condition, chosen), otherwise)
    if chosen.dtype == "int32":
        taken = draft.op("CAST", condition, dtype="int32")
        otherwise = draft.op("MUL", draft.op("SUB", 1, taken), other)
        return draft.op("ADD", draft.op("MUL", taken, chosen), otherwise)
    return draft.op("SELECT_V2", condition, chosen, other, dtype=chosen.dtype)


def finite_guard(draft: Draft, node: Node) -> Tensor | None:
    """An integer is never NaN or infinite, so a test for those always goes one way."""
    test = draft.producer(node.input(0), "EQUAL", "NOT_EQUAL")
    if not test or not test.input(0).is_float:
        return None
    x, y = test.operands
    difference = draft.producer(x, "SUB")
    vanishes = difference and difference.input(0) is difference.input(1)
    if x is y or (vanishes and y.data is not None and not y.data.any()):
        equal = True
    elif y.data is not None and np.isinf(y.data).all():
        equal = False
    else:
        return None
    taken = node.input(1 if equal == (test.op == "EQUAL") else 2)
    return taken if taken.shape == node.outputs[0].shape and taken.data is None else None


def one_hot(draft: Draft, node: Node) -> Tensor:
    ids, _, on, off = node.operands
    shape = shape_of(node.outputs[0])
    axis = node.options.get("axis", 0) % len(shape)
    classes = np.arange(values(node.input(1)).item(), dtype=ids.dtype)
    column = draft.reshape(ids, (*shape[:axis], 1, *shape[axis + 1 :]))
    along = classes.reshape(-1, *[1] * (len(shape) - axis - 1))
    hot = draft.op("EQUAL", column, along, dtype="bool")
    return draft.op("SELECT_V2", hot, on, off, dtype=on.dtype)


def buckets(draft: Draft, node: Node) -> Tensor | None:
    """A value's bucket is the number of boundaries that it has reached."""
    x, boundaries = node.input(0), node.options.get("boundaries")
    if not x.is_float or boundaries is None or not len(boundaries):
        return None
    reached = (draft.op("GREATER_EQUAL", x, np.array(b, x.dtype), dtype="bool") for b in boundaries)
    counts = [draft.op("CAST", flag, dtype="int32") for flag in reached]
    return reduce(partial(draft.op, "ADD"), counts)


def full_selection(draft: Draft, node: Node) -> Tensor | None:
    """With each choice a scalar, or of the result's shape."""
    shape = shape_of(node.outputs[0])

    def spread(x: Tensor) -> Tensor:
        is_scalar = x.data is not None and x.data.size == 1
        return draft.reshape(x, ()) if is_scalar else draft.broadcast(x, shape)

    choices = map(spread, node.operands[1:])
    return draft.op(node.op, node.input(0), *choices, dtype=node.outputs[0].dtype)


def softmax_test(node: Node) -> Node | None:
    """The test for NaN that guards a softmax. With finite masks there is none."""
    test = node.input(0).producer
    tested = test and test.op in ("EQUAL", "NOT_EQUAL") and test.input(0).producer
    return test if tested and tested.op == "SOFTMAX" else None
