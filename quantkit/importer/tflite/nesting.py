"""Limits on how subgraphs call each other, which keep every later walk of a model finite."""

from quantkit import limits
from quantkit.errors import QuantkitError
from quantkit.ir import Graph, Model


def check_nesting(model: Model, source: object) -> None:
    """Refuse recursion, deep nesting, and calls that multiply past the limit."""
    measured: dict[Graph, tuple[int, int]] = {}

    def measure(graph: Graph, callers: tuple[Graph, ...]) -> tuple[int, int]:
        """The levels below a graph, and its ops with each call counted in full."""
        if graph in callers:
            raise QuantkitError(
                f"In {source}, subgraph {graph.name!r} calls itself. Recursion is not supported: "
                "write it as a loop."
            )
        depth = len(callers) + measured.get(graph, (0, 0))[0]
        limits.enforce(source, "levels of nested subgraphs", depth, limits.MAX_NESTING_DEPTH)
        if graph not in measured:
            called = [measure(g, (*callers, graph)) for node in graph.nodes for g in node.subgraphs]
            measured[graph] = (
                max((levels + 1 for levels, _ in called), default=0),
                len(graph.nodes) + sum(ops for _, ops in called),
            )
        return measured[graph]

    for signature in model.signatures:
        _, ops = measure(signature.graph, ())
        limits.enforce(
            source, "ops, counting each call of a subgraph", ops, limits.MAX_EXPANDED_OPS
        )
