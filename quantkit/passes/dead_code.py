"""Drop work that no output depends on."""

from collections.abc import Container

from quantkit.ir import Graph, Model, Node


def prune(model: Model) -> bool:
    """Drop the nodes that reach no output. Nodes with effects always stay."""
    changed = False
    for graph in model.graphs:
        kept = live_nodes(graph)
        changed |= len(kept) < len(graph.nodes)
        graph.nodes = kept
    return changed


def drop_idle_initializers(model: Model) -> None:
    """Drop each CALL_ONCE whose graph has nothing left in it but handles."""
    idle = {g for g in model.initializers() if all(node.op == "VAR_HANDLE" for node in g.nodes)}
    for graph in model.graphs:
        graph.nodes = [n for n in graph.nodes if n.op != "CALL_ONCE" or n.subgraphs[0] not in idle]


def live_nodes(graph: Graph, keep: Container[Node] = ()) -> list[Node]:
    """In order, the nodes that an output, an effect or one of `keep` needs."""
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or node in keep or node.has_effects():
            kept.append(node)
            needed.update(node.operands)
    return kept[::-1]
