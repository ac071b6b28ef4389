"""Places where a value moves with no op to convert it: loops, IF arms, variables, state pairs."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from quantkit.calibrator.state import variable_key
from quantkit.ir import Graph, Model, Node, Tensor

# An input of a node, or an output of a graph.
Read = tuple[Node | Graph, int]
T = TypeVar("T", bound=Hashable)

CARRIERS = frozenset({"WHILE", "IF", "CALL_ONCE", "READ_VARIABLE", "ASSIGN_VARIABLE"})


class Partition(Generic[T]):
    """Sets that merge."""

    def __init__(self) -> None:
        self._parents: dict[T, T] = {}

    def find(self, item: T) -> T:
        while (parent := self._parents.setdefault(item, item)) != item:
            grandparent = self._parents[item] = self._parents[parent]
            item = grandparent
        return item

    def join(self, items: Iterable[T]) -> None:
        roots = [self.find(item) for item in items]
        for root in roots:
            self._parents[root] = roots[0]

    def sets(self) -> list[list[T]]:
        """In order of first appearance."""
        found: dict[T, list[T]] = {}
        for item in list(self._parents):
            found.setdefault(self.find(item), []).append(item)
        return list(found.values())


@dataclass
class Link:
    """What is read at `reads` appears in `writes`, so they have one type, scale and zero point."""

    reads: list[Read] = field(default_factory=list)
    writes: list[Tensor] = field(default_factory=list)

    @property
    def sources(self) -> list[Tensor]:
        return [tensor_at(read) for read in self.reads]

    @property
    def is_variable(self) -> bool:
        return any(
            isinstance(user, Node) and user.op == "ASSIGN_VARIABLE" for user, _ in self.reads
        )


def tensor_at(read: Read) -> Tensor:
    user, index = read
    return user.input(index) if isinstance(user, Node) else user.outputs[index]


def reads_of(model: Model) -> dict[Tensor, list[Read]]:
    """Every place that reads each tensor, graph outputs included."""
    reads: dict[Tensor, list[Read]] = {tensor: [] for tensor in model.tensors()}
    for graph in model.graphs:
        for tensor, uses in graph.uses().items():
            reads[tensor] += uses
        for index, tensor in enumerate(graph.outputs):
            reads[tensor].append((graph, index))
    return reads


def find_links(model: Model, state_pairs: Mapping[str, str]) -> list[Link]:
    """The links that carry float values."""
    places: Partition[Read | Tensor] = Partition()
    for joined in (*_control_flow(model), *_variables(model), *_pairs(model, state_pairs)):
        places.join(joined)
    links = [
        Link(
            [p for p in found if isinstance(p, tuple)], [p for p in found if isinstance(p, Tensor)]
        )
        for found in places.sets()
    ]
    return [link for link in links if all(t.is_float for t in link.sources + link.writes)]


def _control_flow(model: Model) -> Iterator[list[Read | Tensor]]:
    for node in model.nodes():
        if node.op == "WHILE":
            condition, body = node.subgraphs
            for i, result in enumerate(node.outputs):
                yield [(node, i), (body, i), condition.inputs[i], body.inputs[i], result]
        elif node.op == "IF":
            for i in range(1, len(node.inputs)):
                yield [(node, i), *(arm.inputs[i - 1] for arm in node.subgraphs)]
            for i, result in enumerate(node.outputs):
                yield [*((arm, i) for arm in node.subgraphs), result]


def _variables(model: Model) -> list[list[Read | Tensor]]:
    handles: Partition[Hashable] = Partition()
    for joined in _control_flow(model):
        tensors = [p if isinstance(p, Tensor) else tensor_at(p) for p in joined]
        handles.join(tensor for tensor in tensors if tensor.dtype == "resource")
    for node in model.nodes():
        if node.op == "VAR_HANDLE":
            handles.join([node.outputs[0], variable_key(node)])
    variables: dict[Hashable, list[Read | Tensor]] = {}
    for node in model.nodes():
        if node.op in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
            place = node.outputs[0] if node.outputs else (node, 1)
            variables.setdefault(handles.find(node.input(0)), []).append(place)
    return list(variables.values())


def _pairs(model: Model, state_pairs: Mapping[str, str]) -> Iterator[list[Read | Tensor]]:
    for output, fed in state_pairs.items():
        yield [
            *((s.graph, s.outputs[output]) for s in model.signatures if output in s.outputs),
            *(s.input_tensors()[fed] for s in model.signatures if fed in s.inputs),
        ]
