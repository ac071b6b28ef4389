"""Write ops that lack an integer kernel as equal ops that have one."""

from quantkit.ir import Node
from quantkit.working.copy import WorkingCopy


def respell(work: WorkingCopy) -> None:
    request = work.request
    for node in work.model.nodes():
        wanted = work.rule(node).precision or request.precision
        if wanted.static and request.target.refusal(node, wanted):
            other = _equal_op(work, node)
            if other and not request.target.refusal(other, wanted):
                node.op, node.inputs, node.options = other.op, other.inputs, other.options
                node.carried = {}


def _equal_op(work: WorkingCopy, node: Node) -> Node | None:
    if not node.outputs or not node.outputs[0].is_float:
        return None
    exponent = node.input(1).data if node.op == "POW" else None
    if node.op == "SQUARE" or (exponent is not None and exponent.size == 1 and exponent == 2):
        return Node("MUL", [node.input(0)] * 2, node.outputs)
    if node.op == "NEG":
        minus_one = work.constant(node.outputs[0], -1)
        return Node("MUL", [node.input(0), minus_one], node.outputs)
    if node.op == "FULLY_CONNECTED" and node.activation == "NONE" and len(node.operands) == 2:
        source, weights = node.operands
        rank = len(source.shape or ())
        if weights.data is None and rank >= 2 and rank == len(node.outputs[0].shape or ()):
            return Node("BATCH_MATMUL", [source, weights], node.outputs, {"adj_y": True})
    return None
