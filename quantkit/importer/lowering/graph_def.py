"""Walk a GraphDef, and vet its nodes."""

from collections.abc import Iterable, Iterator
from typing import Any

from quantkit.importer.refusals import LackingOp, tensorflow_ops_error

_HOST_OPS = frozenset(
    {"EagerPyFunc", "PyFunc", "PyFuncStateless"}
    | {"ImmutableConst", "MatchingFiles", "ReadFile", "WriteFile"}
)


def node_name(tensor_name: str) -> str:
    return tensor_name.removeprefix("^").partition(":")[0]


def node_lists(graph_def: Any) -> list[Any]:
    """The graph's own nodes, then those of each function."""
    return [graph_def.node, *(function.node_def for function in graph_def.library.function)]


def ancestors(graph_def: Any, tensor_names: Iterable[str]) -> list[Any]:
    """The nodes outside functions that these tensors depend on."""
    unseen = {node.name: node for node in graph_def.node}
    found, pending = [], list(tensor_names)
    while pending:
        if (node := unseen.pop(node_name(pending.pop()), None)) is not None:
            found.append(node)
            pending += node.input
    return found


def called_functions(graph_def: Any, nodes: Iterable[Any]) -> Iterator[Any]:
    """Each once, at any depth."""
    unseen = {function.signature.name: function for function in graph_def.library.function}
    pending = list(nodes)
    while pending:
        for value in pending.pop().attr.values():
            for name in (value.func.name, *(function.name for function in value.list.func)):
                if (function := unseen.pop(name, None)) is not None:
                    pending += function.node_def
                    yield function


def refuse_host_ops(nodes: Iterable[Any], source: object) -> None:
    """Restoring variables or inferring shapes runs part of a graph, so this comes before both."""
    if found := sorted({node.op for node in nodes} & _HOST_OPS):
        raise tensorflow_ops_error(source, list(map(LackingOp, found)))
