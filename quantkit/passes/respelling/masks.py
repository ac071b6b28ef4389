"""Masks of -1e9 or minus infinity, as numbers that float16 holds.

As infinities they give NaN, when they are multiplied by zero or fill a row.
"""

import numpy as np

from quantkit.ir import Array, Model, Names, Node, Tensor
from quantkit.ops import OPS, WEIGHTS

# Two masks may add up, and still fit.
MASKED = 1e4
_TOO_LARGE = 3e4
# A smaller factor would leave too little of a mask.
_LEAST_FACTOR = 1 / 64
# To these, all values far below the others are alike.
_SINKS = ("EXP", "REDUCE_MAX", "SOFTMAX")


def scores(model: Model) -> set[Tensor]:
    """The tensors that reach nothing but a softmax, through sums, moves and factors."""
    found = set[Tensor]()

    def passes_on(node: Node) -> bool:
        if node.op == "MUL":
            factors = [np.abs(x.data).min() for x in node.operands if x.data is not None]
            carries = bool(factors) and factors[0] >= _LEAST_FACTOR
        else:
            carries = node.op in ("ADD", "SUB") or (node.op in OPS and OPS[node.op].selects)
        return node.op in _SINKS or (carries and found.issuperset(node.outputs))

    for graph in model.graphs:
        results = [tensor for node in graph.nodes for tensor in node.outputs]
        for tensor in reversed([*graph.inputs, *results]):
            if tensor.is_float and not tensor.is_returned and all(map(passes_on, tensor.readers)):
                found.add(tensor)
    return found


def soften_masks(model: Model) -> list[Node]:
    """Returns the nodes whose constants it changed."""
    maskable, names, changed = scores(model), Names.of(model), []
    softened: dict[Tensor, Tensor] = {}
    for node in model.nodes():
        if not (node.outputs and maskable.issuperset(node.outputs)):
            continue
        for index, tensor in enumerate(node.inputs):
            if tensor and tensor.is_float and tensor.data is not None and _masks(node, tensor.data):
                if tensor not in softened:
                    data = np.where(
                        np.abs(tensor.data) > _TOO_LARGE, np.sign(tensor.data) * MASKED, tensor.data
                    )
                    softened[tensor] = Tensor.constant(names.fresh(tensor.name), data)
                node.set_input(index, softened[tensor])
                changed.append(node)
    return changed


def _masks(node: Node, data: Array) -> bool:
    """Whether the constant holds one huge value, which does not scale a layer's result."""
    if node.op in WEIGHTS or len(huge := np.unique(data[np.abs(data) > _TOO_LARGE])) != 1:
        return False
    if node.op == "MUL":
        return data.size == 1 and not any(map(_holds_scores, node.operands)) and _is_added(node)
    if node.op == "SUB":
        return bool(huge[0] > 0) == (data is node.input(1).data)
    return bool(huge[0] < 0) and (node.op == "ADD" or (node.op in OPS and OPS[node.op].selects))


def _holds_scores(tensor: Tensor) -> bool:
    return bool(tensor.producer and tensor.producer.op in (*WEIGHTS, "BATCH_MATMUL"))


def _is_added(node: Node) -> bool:
    readers = node.outputs[0].readers
    return all(r.op in ("ADD", "SUB") or (r.op not in _SINKS and _is_added(r)) for r in readers)
