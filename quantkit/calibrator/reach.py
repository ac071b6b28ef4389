"""What an untaken IF arm can change, and where an attention mask's infinities can go."""

import numpy as np

from quantkit.execution.stepping.call import Arm
from quantkit.ir import Model, Node, Tensor
from quantkit.ir.flow import Dependencies, state_links, variables
from quantkit.ir.model import reached_graphs
from quantkit.ops import MULTIPLYING

# These give finite results from a masked input.
_UNMASKING_OPS = frozenset(
    {"SOFTMAX", "EXP", "LOGISTIC", "LOG_SOFTMAX", "MAXIMUM", "MAX_POOL_2D", "REDUCE_MAX"}
)
# No mask gets past these.
_MASK_ENDS = frozenset({"SOFTMAX", "EXP", "LOGISTIC", "BATCH_MATMUL", *MULTIPLYING})
# The sum of two masks this large overflows.
_MASK_SIZE = 1e38


def dependents(model: Model, arm: Arm) -> set[Tensor]:
    """The tensors that may hold something else when the arm is taken."""
    dependencies, known = Dependencies(model.nodes(), state_links(model)), variables(model)

    def results(caller: Node) -> list[Tensor]:
        """Its outputs, and what is read from the variables that its graphs assign."""
        inside = reached_graphs(caller.subgraphs)
        assigned = (v for v in known if any(node.graph in inside for node in v.assignments))
        return [*caller.outputs, *(read.outputs[0] for v in assigned for read in v.reads)]

    for node in model.nodes():
        if node.op in ("IF", "WHILE"):
            condition = node.input(0) if node.op == "IF" else node.subgraphs[0].outputs[0]
            entered = [tensor for graph in node.subgraphs for tensor in graph.inputs]
            dependencies.add([condition], entered + results(node))
    computed = [tensor for graph in reached_graphs([arm.graph]) for tensor in graph.tensors()]
    # What the other arm would have written stays unwritten, which matters as much.
    return dependencies.after(computed + results(arm.node))


def masked_tensors(model: Model) -> set[Tensor]:
    """The tensors between a huge constant and an op, such as SOFTMAX, that takes it in."""
    passing = (node for node in model.nodes() if node.op not in _MASK_ENDS)
    dependencies = Dependencies(passing, state_links(model))
    takers = (t for node in model.nodes() if node.op in _UNMASKING_OPS for t in node.operands)
    ahead = dependencies.before(takers)
    return ahead & dependencies.after(filter(_is_mask, ahead))


def _is_mask(tensor: Tensor) -> bool:
    data = tensor.data
    if data is None or data.dtype.kind != "f" or not data.size:
        return False
    return max(-float(np.min(data)), float(np.max(data))) >= _MASK_SIZE
