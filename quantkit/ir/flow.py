"""Which tensors hold the same value: across loops, IF arms, variables and fed-back state."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from quantkit.ir.graph import Node, Use, tensor_at
from quantkit.ir.model import Model
from quantkit.ir.tensor import Tensor
from quantkit.partition import Partition

# The ops that hand values on without computing on them.
CARRIERS = frozenset({"WHILE", "IF", "CALL_ONCE", "READ_VARIABLE", "ASSIGN_VARIABLE"})

# A variable's container and shared name.
VariableKey = tuple[str, ...]


@dataclass(eq=False)
class Link:
    """What is read at any of `reads` appears in each of `writes`, with no op to convert it."""

    reads: list[Use] = field(default_factory=list)
    writes: list[Tensor] = field(default_factory=list)

    @property
    def sources(self) -> list[Tensor]:
        return [tensor_at(read) for read in self.reads]

    @property
    def tensors(self) -> list[Tensor]:
        return self.sources + self.writes

    @property
    def is_variable(self) -> bool:
        return any(isinstance(n, Node) and n.op == "ASSIGN_VARIABLE" for n, _ in self.reads)


@dataclass(eq=False)
class Variable:
    """A resource, and all that touches it. Unless it has one key, it is unclear which it is."""

    keys: list[VariableKey] = field(default_factory=list)
    handles: list[Tensor] = field(default_factory=list)
    reads: list[Node] = field(default_factory=list)
    assignments: list[Node] = field(default_factory=list)


def variable_key(handle: Node) -> VariableKey:
    """VAR_HANDLE ops that name the same variable have equal keys, in whichever graph they are."""
    parts = (handle.options.get(name) or "" for name in ("container", "shared_name"))
    return tuple(
        p.decode("utf-8", "backslashreplace") if isinstance(p, bytes) else p for p in parts
    )


def arguments(node: Node) -> list[Use]:
    """What a node hands to the inputs of the graphs that it calls."""
    return [(node, i) for i in range(node.op == "IF", len(node.inputs))]


def call_links(node: Node) -> Iterator[Link]:
    """How values enter and leave the graphs that a node calls."""
    graphs = node.subgraphs
    if node.op == "WHILE":
        for i, (start, result) in enumerate(zip(arguments(node), node.outputs, strict=True)):
            yield Link([start, (graphs[1], i)], [*(g.inputs[i] for g in graphs), result])
    elif graphs:
        # Only an IF's graphs are sure to have as many inputs and outputs as their node.
        for i, argument in enumerate(arguments(node)):
            yield Link([argument], [g.inputs[i] for g in graphs if i < len(g.inputs)])
        for i, result in enumerate(node.outputs):
            yield Link([(g, i) for g in graphs if i < len(g.outputs)], [result])


def variables(model: Model) -> list[Variable]:
    """Handles are followed into and out of loops and arms."""
    same = Partition[Tensor | VariableKey]()
    for node in model.nodes():
        for link in call_links(node):
            same.join(tensor for tensor in link.tensors if tensor.dtype == "resource")
        if node.op == "VAR_HANDLE":
            same.join([node.outputs[0], variable_key(node)])
    found = defaultdict[Tensor | VariableKey, Variable](Variable)
    for node in model.nodes():
        if node.op == "READ_VARIABLE":
            found[same.find(node.input(0))].reads.append(node)
        elif node.op == "ASSIGN_VARIABLE":
            found[same.find(node.input(0))].assignments.append(node)
    for members in same.sets():
        variable = found[same.find(members[0])]
        variable.handles = [member for member in members if isinstance(member, Tensor)]
        variable.keys = [member for member in members if not isinstance(member, Tensor)]
    return list(found.values())


def state_links(model: Model) -> Iterator[Link]:
    """How values last from one call to the next: in variables, and fed back by the app."""
    for variable in variables(model):
        if variable.reads or variable.assignments:
            stored: list[Use] = [(node, 1) for node in variable.assignments]
            yield Link(stored, [node.outputs[0] for node in variable.reads])
    for output, fed in model.state_pairs.items():
        yield Link(
            [(s.graph, s.outputs[output]) for s in model.signatures if output in s.outputs],
            [s.input_tensors()[fed] for s in model.signatures if fed in s.inputs],
        )


def same_values(model: Model) -> list[Link]:
    """Every link of the carriers, merged with those that share a place with it."""
    places = Partition[Use | Tensor]()
    calls = (link for node in model.nodes() if node.op in CARRIERS for link in call_links(node))
    for link in (*calls, *state_links(model)):
        places.join([*link.reads, *link.writes])
    return [
        Link(
            [p for p in found if isinstance(p, tuple)], [p for p in found if isinstance(p, Tensor)]
        )
        for found in places.sets()
    ]


class Dependencies:
    """Which tensors a value can reach, through some ops and links. It errs towards too many."""

    def __init__(self, nodes: Iterable[Node], links: Iterable[Link] = ()) -> None:
        self._forward = defaultdict[Tensor, list[Tensor]](list)
        self._backward = defaultdict[Tensor, list[Tensor]](list)
        for node in nodes:
            for link in call_links(node):
                self.add(link.sources, link.writes)
            if node.op not in CARRIERS:
                in_place = [tensor for tensor in node.operands if tensor.is_variable]
                self.add(node.operands, [*node.outputs, *in_place])
        for link in links:
            self.add(link.sources, link.writes)

    def add(self, sources: list[Tensor], results: list[Tensor]) -> None:
        for source in sources:
            self._forward[source] += results
        for result in results:
            self._backward[result] += sources

    def after(self, tensors: Iterable[Tensor]) -> set[Tensor]:
        """These, and all that depend on them."""
        return _reach(tensors, self._forward.__getitem__)

    def before(self, tensors: Iterable[Tensor]) -> set[Tensor]:
        """These, and all that they depend on."""
        return _reach(tensors, self._backward.__getitem__)


def _reach(start: Iterable[Tensor], onward: Callable[[Tensor], list[Tensor]]) -> set[Tensor]:
    reached = set(start)
    waiting = list(reached)
    while waiting:
        fresh = set(onward(waiting.pop())) - reached
        reached |= fresh
        waiting += fresh
    return reached
