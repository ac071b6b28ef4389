"""Find the ops that decide when a loop ends."""

from quantkit.ir import Model, Node

ENDS_A_LOOP = "rounding could change when its loop ends"

# Past these, the end depends on a shape or on a choice among classes, and not on a magnitude.
_DISCRETE = frozenset({"SHAPE", "RANK", "ARG_MAX", "ARG_MIN", "TOPK_V2", "MULTINOMIAL"})


def deciding_nodes(model: Model) -> set[Node]:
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
