"""The structural check that runs after each step that edits a model."""

from collections import Counter

from quantkit.ir.graph import Graph
from quantkit.ir.model import Model
from quantkit.ir.tensor import Tensor


class MalformedModelError(ValueError):
    """A graph breaks the IR's rules: a bug in the step named, or a corrupt file."""


def check(model: Model, after: str) -> None:
    """Raise unless the model is wired soundly, and no two tensors have one name."""
    check_wiring(model, after)
    counts = Counter(tensor.name for tensor in model.tensors())
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise MalformedModelError(f"after {after}, several tensors are named {repeated[0]!r}")


def check_wiring(model: Model, after: str) -> None:
    """Raise unless each tensor lives in one graph, is written once, and is written before read.

    Importers call it while the names are still the source's own, which may repeat.
    """
    owners: dict[Tensor, Graph] = {}
    for graph in model.graphs:
        problem = _first_problem(graph)
        for tensor in graph.tensors():
            if owners.setdefault(tensor, graph) is not graph:
                problem = f"tensor {tensor.name!r} is also in graph {owners[tensor].name!r}"
        if problem:
            raise MalformedModelError(f"after {after}, in graph {graph.name!r}: {problem}")


def _first_problem(graph: Graph) -> str | None:
    written = set(graph.inputs)

    def has_value(tensor: Tensor) -> bool:
        empty = tensor.shape is not None and 0 in tensor.shape
        return tensor in written or tensor.data is not None or tensor.is_variable or empty

    for node in graph.nodes:
        for tensor in node.operands:
            if not has_value(tensor):
                return f"{node.op} reads {tensor.name!r} before anything writes it"
        for tensor in node.outputs:
            if tensor in written or tensor.data is not None:
                return f"{node.op} writes {tensor.name!r}, which already has a value"
            written.add(tensor)
    for tensor in graph.outputs:
        if not has_value(tensor):
            return f"nothing writes the output {tensor.name!r}"
    return None
