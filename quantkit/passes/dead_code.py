"""Drop work that no output depends on."""

from quantkit.ir import Graph, Model


def prune(model: Model) -> bool:
    """Drop the nodes that reach no output. Nodes with effects always stay."""
    changed = [_prune_graph(graph) for graph in model.graphs]
    return any(changed)


def _prune_graph(graph: Graph) -> bool:
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or node.has_effects():
            kept.append(node)
            needed.update(node.operands)
    changed = len(kept) < len(graph.nodes)
    graph.nodes = kept[::-1]
    return changed
