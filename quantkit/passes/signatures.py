"""Let one signature be edited without the others."""

from quantkit.ir import Graph, Model, make_names_unique


def separate_signatures(model: Model) -> None:
    """Give each a graph that nothing else runs."""
    used = {graph for node in model.nodes() for graph in node.subgraphs}
    for signature in model.signatures:
        if (graph := signature.graph) in used:
            signature.graph = Graph.excerpt(graph.inputs, graph.outputs, graph.nodes)
            signature.graph.name = signature.key
        used.add(graph)
    make_names_unique(model)
