"""Which tensors a value can reach, across graphs, variables and calls."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from quantkit.calibrator.call import Arm
from quantkit.calibrator.state import variable_key
from quantkit.ir import Graph, Model, Node, Tensor

# These give finite results from a masked input.
_UNMASKING_OPS = frozenset(
    {"SOFTMAX", "EXP", "LOGISTIC", "LOG_SOFTMAX", "MAXIMUM", "MAX_POOL_2D", "REDUCE_MAX"}
)
# No mask gets past these.
_MASK_ENDS = frozenset({"SOFTMAX", "EXP", "LOGISTIC", "FULLY_CONNECTED", "BATCH_MATMUL", "CONV_2D"})
# The sum of two masks this large overflows.
_MASK_SIZE = 1e38

Edges = defaultdict[Hashable, list[Hashable]]


class Dataflow:
    """A graph whose points are tensors and resource variables. It errs towards too many edges."""

    def __init__(self, model: Model, state_pairs: Mapping[str, str]) -> None:
        self._model = model
        self._links = [(node, *edge) for node in model.nodes() for edge in _edges(node)]
        self._variables = self._resolve_handles()
        self._links += [(n, *edge) for n in model.nodes() for edge in self._variable_edges(n)]
        self._fed_back = [
            (output, tensor)
            for source in model.signatures
            for name, output in source.output_tensors().items()
            for target in model.signatures
            if (tensor := target.input_tensors().get(state_pairs.get(name, "")))
        ]

    def dependents(self, arm: Arm) -> set[Tensor]:
        """The tensors that may hold something else when the arm is taken."""
        inside = [tensor for graph in reached_graphs(arm.graph) for tensor in graph.tensors()]
        # What the other arm would have written stays unwritten, which matters as much.
        sources = [*inside, *arm.node.outputs, *self._written(arm.node)]
        edges = self._graph(lambda node: True)
        for node in self._model.nodes():
            if node.op in ("IF", "WHILE"):
                condition = node.input(0) if node.op == "IF" else node.subgraphs[0].outputs[0]
                entered = [tensor for graph in node.subgraphs for tensor in graph.inputs]
                edges[condition] += [*entered, *node.outputs, *self._written(node)]
        return {point for point in _reach(edges, sources) if isinstance(point, Tensor)}

    def masked(self) -> set[Tensor]:
        """The tensors between a huge constant and an op, such as SOFTMAX, that takes it in."""
        nodes = list(self._model.nodes())
        forward = self._graph(lambda node: node.op not in _MASK_ENDS)
        backward: Edges = defaultdict(list)
        for source, targets in forward.items():
            for target in targets:
                backward[target].append(source)
        takers = [t for node in nodes if node.op in _UNMASKING_OPS for t in node.operands]
        ahead = {point for point in _reach(backward, takers) if isinstance(point, Tensor)}
        return ahead & _reach(forward, [tensor for tensor in ahead if _is_mask(tensor)])

    def _graph(self, passes: Callable[[Node], bool]) -> Edges:
        edges: Edges = defaultdict(list)
        for node, source, target in self._links:
            if passes(node):
                edges[source].append(target)
        for source, target in self._fed_back:
            edges[source].append(target)
        return edges

    def _resolve_handles(self) -> Edges:
        edges: Edges = defaultdict(list)
        for _, source, target in self._links:
            if source.dtype == target.dtype == "resource":
                edges[source].append(target)
        variables: Edges = defaultdict(list)
        for node in self._model.nodes():
            if node.op == "VAR_HANDLE":
                for handle in _reach(edges, node.outputs):
                    variables[handle].append(variable_key(node))
        return variables

    def _variable_edges(self, node: Node) -> list[tuple[Any, Any]]:
        if node.op == "ASSIGN_VARIABLE":
            return [(node.input(1), key) for key in self._variables[node.input(0)]]
        if node.op == "READ_VARIABLE":
            return [(key, node.outputs[0]) for key in self._variables[node.input(0)]]
        return []

    def _written(self, caller: Node) -> list[Hashable]:
        """The variables that are assigned in the graphs that a node calls."""
        nodes = (node for graph in reached_graphs(*caller.subgraphs) for node in graph.nodes)
        handles = (node.input(0) for node in nodes if node.op == "ASSIGN_VARIABLE")
        return [key for handle in handles for key in self._variables[handle]]


def reached_graphs(*graphs: Graph) -> list[Graph]:
    """The graphs and all that they call."""
    found = list(dict.fromkeys(graphs))
    for graph in found:
        called = dict.fromkeys(g for node in graph.nodes for g in node.subgraphs)
        found += [g for g in called if g not in found]
    return found


def _edges(node: Node) -> Iterator[tuple[Tensor, Tensor]]:
    if node.op == "IF":
        for arm in node.subgraphs:
            yield from zip(node.operands[1:], arm.inputs, strict=True)
            yield from zip(arm.outputs, node.outputs, strict=True)
    elif node.op == "WHILE":
        condition, body = node.subgraphs
        for sources in (node.operands, body.outputs):
            for targets in (condition.inputs, body.inputs, node.outputs):
                yield from zip(sources, targets, strict=True)
    else:
        written = [*node.outputs, *(tensor for tensor in node.operands if tensor.is_variable)]
        yield from ((source, target) for source in node.operands for target in written)


def _reach(edges: Edges, sources: Iterable[Hashable]) -> set[Any]:
    reached = set(sources)
    waiting = list(reached)
    while waiting:
        fresh = set(edges[waiting.pop()]) - reached
        reached |= fresh
        waiting += fresh
    return reached


def _is_mask(tensor: Tensor) -> bool:
    data = tensor.data
    if data is None or data.dtype.kind != "f" or not data.size:
        return False
    return max(-float(np.min(data)), float(np.max(data))) >= _MASK_SIZE
