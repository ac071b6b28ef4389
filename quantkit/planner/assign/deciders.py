"""Find the ops that decide when a loop ends, and which arm an IF takes."""

from quantkit.ir import Model, Node
from quantkit.ir.flow import CARRIERS, Dependencies, call_links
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
        inside = [node for node in (*condition.nodes, *body.nodes) if node.op not in _DISCRETE]
        around = Dependencies(inside)
        for link in call_links(loop):
            around.add(link.sources, link.writes)
        for inner in (node for node in inside if node.op in CARRIERS):
            around.add(inner.operands, list(inner.outputs))
        reached = around.before(condition.outputs)
        nodes.update(node for node in inside if reached.intersection(node.outputs))
    return nodes


def branch_deciders(model: Model) -> set[Node]:
    """The ops, back to the nearest weight layer, whose results serve only an IF's condition."""
    nodes: set[Node] = set()
    for graph in model.graphs:
        for node in reversed(graph.nodes):
            uses = [use for tensor in node.outputs for use in tensor.uses]
            only_decides = all(
                user in nodes or (isinstance(user, Node) and (user.op, index) == ("IF", 0))
                for user, index in uses
            )
            if uses and only_decides and not weight_tensor(node):
                nodes.add(node)
    return nodes
