"""The few values that a tensor can take, if it is made from flags, as a mask is."""

import numpy as np

from quantkit.ir import Array, Model, Node, Tensor
from quantkit.ops import WEIGHTS, selects
from quantkit.passes.elementwise import ELEMENTWISE, evaluate_elementwise

Levels = dict[Tensor, Array]

_MOST = 16
_FLAG = np.array([0.0, 1.0])
_PICKERS = ("CAST", "ONE_HOT", "REDUCE_MAX", "REDUCE_MIN")


def possible_levels(model: Model) -> Levels:
    """An input or a variable is taken for zeros and ones, unless a layer reads it as floats."""
    levels: Levels = {}
    for graph in model.graphs:
        for tensor in graph.inputs:
            if not (tensor.is_float and any(node.op in WEIGHTS for node in tensor.readers)):
                levels[tensor] = _FLAG
        for node in filter(lambda node: node.outputs, graph.nodes):
            if (found := _of_results(node, levels)) is not None and len(found) <= _MOST:
                levels |= dict.fromkeys(node.outputs, found)
    return levels


def _of_results(node: Node, levels: Levels) -> Array | None:
    result = node.outputs[0]
    if result.dtype == "bool" or node.op == "READ_VARIABLE":
        return _FLAG
    if node.op == "SIGN":
        return np.array([-1.0, 0.0, 1.0])
    picks = node.op in _PICKERS or selects(node)
    if not picks and node.op not in ELEMENTWISE:
        return None
    operands = node.operands
    if picks and node.op != "CAST":
        # Of integers, the constants are sizes and axes.
        alike = (x for x in operands if x.dtype == result.dtype)
        operands = [x for x in alike if x.is_float or x.data is None]
    if not operands or any(x.data is None and x not in levels for x in operands):
        return None
    given = [levels[x] if x.data is None else _distinct(x.data) for x in operands]
    if any(len(values) > _MOST for values in given):
        return None
    if picks:
        return np.unique(np.concatenate(given))
    with np.errstate(all="ignore"):
        return np.unique(evaluate_elementwise(node, np.meshgrid(*given)))


def _distinct(data: Array) -> Array:
    """All of its values, or enough to show that they are too many."""
    first = np.unique(data.flat[:4096])
    return (first if len(first) > _MOST else np.unique(data)).astype(np.float64)
