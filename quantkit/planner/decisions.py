"""Find the ops that decide when a loop ends, and which arm an IF takes."""

from quantkit.ir import Model, Node
from quantkit.ops import weight_tensor

ENDS_A_LOOP = "rounding could change when its loop ends"
PICKS_AN_ARM = "rounding could change which arm an IF takes"

# Past these, the end depends on a shape or on a choice among classes, and not on a magnitude.
_DISCRETE = frozenset({"SHAPE", "RANK", "ARG_MAX", "ARG_MIN", "TOPK_V2", "MULTINOMIAL"})


def loop_deciders(model: Model) -> set[Node]:
    """The ops inside each loop whose results, in some iteration, reach its condition."""
    nodes: set[Node] = set()
    for loop in (node for node in model.nodes() if node.op == "WHILE"):
        condition, body = loop.subgraphs
        inside = [node for node in condition.nodes + body.nodes if node.op not in _DISCRETE]
        sources = {tensor: node.operands for node in inside for tensor in node.outputs}
        for graph in loop.subgraphs:
            sources |= {t: [result] for t, result in zip(graph.inputs, body.outputs, strict=True)}
        reached, waiting = set(), list(condition.outputs)
        while waiting:
            if (tensor := waiting.pop()) not in reached:
                reached.add(tensor)
                waiting += sources.get(tensor, [])
        nodes.update(node for node in inside if reached.intersection(node.outputs))
    return nodes


def branch_deciders(model: Model) -> set[Node]:
    """The ops, back to the nearest weight layer, whose results serve only an IF's condition."""
    nodes: set[Node] = set()
    for graph in model.graphs:
        uses = graph.uses()
        for node in reversed(graph.nodes):
            reads = [read for tensor in node.outputs for read in uses[tensor]]
            only_decides = all(user in nodes or (user.op, i) == ("IF", 0) for user, i in reads)
            returned = any(tensor in graph.outputs for tensor in node.outputs)
            if reads and only_decides and not returned and not weight_tensor(node):
                nodes.add(node)
    return nodes
