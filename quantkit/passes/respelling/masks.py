"""Masks of -1e9 or minus infinity, as numbers that float16 holds.

As infinities they give NaN, when they are multiplied by zero or fill a row.
"""

from collections.abc import Callable, Collection
from functools import cache

import numpy as np

from quantkit.ir import Array, Model, Names, Node, Tensor
from quantkit.ops import WEIGHTS, selects
from quantkit.passes.respelling.levels import Levels, possible_levels

# Two masks may add up, and still fit.
MASKED = 1e4
_TOO_LARGE = 3e4
# A smaller factor would leave too little of a mask.
_LEAST_FACTOR = 1 / 64
# To these, all values far below the others are alike.
_SINKS = ("EXP", "REDUCE_MAX", "SOFTMAX")


def scores(model: Model, deep: Collection[Node] = ()) -> set[Tensor]:
    """The tensors that reach nothing but a softmax, through sums, moves and factors.

    The `deep` maxima were seen to give values as low as a mask, so those values count there.
    """
    found = set[Tensor]()

    def passes_on(node: Node) -> bool:
        if node.op == "MUL":
            factors = [np.abs(x.data).min() for x in node.operands if x.data is not None]
            carries = bool(factors) and factors[0] >= _LEAST_FACTOR
        else:
            carries = node.op in ("ADD", "SUB") or selects(node)
        sinks = node.op in _SINKS and node not in deep
        return sinks or (carries and found.issuperset(node.outputs))

    for graph in model.graphs:
        results = [tensor for node in graph.nodes for tensor in node.outputs]
        for tensor in reversed([*graph.inputs, *results]):
            if tensor.is_float and not tensor.is_returned and all(map(passes_on, tensor.readers)):
                found.add(tensor)
    return found


def soften_masks(model: Model) -> list[Node]:
    """Returns the nodes whose constants it changed."""
    maskable, names = scores(model), Names.of(model)
    levels = cache(lambda: possible_levels(model))
    masks = [
        (node, index, tensor, tensor.data)
        for node in model.nodes()
        if node.outputs and maskable.issuperset(node.outputs)
        for index, tensor in enumerate(node.inputs)
        if tensor and tensor.is_float and tensor.data is not None
        if _masks(node, tensor.data, levels)
    ]
    softened: dict[Tensor, Tensor] = {}
    for node, index, tensor, data in masks:
        if tensor not in softened:
            data = np.where(np.abs(data) > _TOO_LARGE, np.sign(data) * MASKED, data)
            softened[tensor] = Tensor.constant(names.fresh(tensor.name), data)
        node.set_input(index, softened[tensor])
    return [node for node, *_ in masks]


def _masks(node: Node, data: Array, levels: Callable[[], Levels]) -> bool:
    """Whether the constant holds one huge value, which puts some scores far below the others."""
    if node.op in WEIGHTS or len(huge := np.unique(data[np.abs(data) > _TOO_LARGE])) != 1:
        return False
    result = node.outputs[0]
    if node.op == "MUL":
        return data.size == 1 and _becomes_mask(result, levels())
    if node.op not in ("ADD", "SUB"):
        return bool(huge[0] < 0) and selects(node)
    if (data == huge[0]).all() and any(not r.op.startswith("SELECT") for r in result.readers):
        # It moves all values alike.
        return _becomes_mask(result, levels())
    return bool(huge[0] > 0) == (node.op == "SUB" and data is node.input(1).data)


def _becomes_mask(tensor: Tensor, levels: Levels) -> bool:
    """Whether it is made from flags, and is added to scores so as to keep some and sink others."""
    if tensor not in levels:
        return False

    def masks_through(node: Node) -> bool:
        if node.op in ("ADD", "SUB") and _meets_scores(node):
            subtracted = node.op == "SUB" and node.input(1) is tensor
            added = -levels[tensor] if subtracted else levels[tensor]
            if added.min() < -_TOO_LARGE and abs(added.max()) < MASKED:
                return True
        return node.op not in _SINKS and all(_becomes_mask(y, levels) for y in node.outputs)

    return all(map(masks_through, tensor.readers))


def _meets_scores(node: Node) -> bool:
    """Here, or after a constant bias has been added."""
    if node.op in ("ADD", "SUB") and all(x.data is None for x in node.operands):
        return True
    readers = (reader for tensor in node.outputs for reader in tensor.readers)
    return node.op not in _SINKS and all(map(_meets_scores, readers))
