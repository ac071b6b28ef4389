"""Nodes and graphs. Every edit goes through them, and keeps tensors' producers and uses true."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any
from weakref import ref

from quantkit.ir.tensor import Tensor

_EFFECTFUL_OPS = frozenset(
    {
        "ASSIGN_VARIABLE",
        "CALL_ONCE",
        "CUSTOM",
        "HASHTABLE_FIND",
        "HASHTABLE_IMPORT",
        "HASHTABLE_SIZE",
        "MULTINOMIAL",
        "RANDOM_STANDARD_NORMAL",
        "RANDOM_UNIFORM",
        "READ_VARIABLE",
        "STABLEHLO_CUSTOM_CALL",
    }
)


class Node:
    """One op. An input of None is an optional operand that was left out.

    `options` holds fields of the op's options table in snake case; missing ones take the schema's
    default. `padding` and `fused_activation_function` are names such as "SAME" and "RELU".
    `subgraphs` stands for the table's subgraph indices, in its order: condition then body for
    WHILE, then and else for IF. Its tensors know of it only while it is in a graph.
    """

    def __init__(
        self,
        op: str,
        inputs: Iterable[Tensor | None],
        outputs: Iterable[Tensor],
        options: Mapping[str, Any] | None = None,
        subgraphs: Iterable["Graph"] = (),
        custom_code: str | None = None,
    ) -> None:
        self.op, self.custom_code = op, custom_code
        self.options, self.subgraphs = dict(options or {}), list(subgraphs)
        self.intermediates: list[Tensor] = []
        # The names of the source model's layers whose work it does. Rules match them.
        self.sources: list[str] = []
        # What the reader found and the writer needs back: the options table's name, custom options.
        self.carried: dict[str, Any] = {}
        self._inputs, self._outputs = tuple(inputs), tuple(outputs)
        self._graph: ref[Graph] | None = None

    def __repr__(self) -> str:
        return f"<{self.op} {self.name!r}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_graph": None}

    @property
    def name(self) -> str:
        """The first output's name, which lowering derives from the source model's layers."""
        if self.outputs:
            return self.outputs[0].name
        return ":".join([self.op, *(tensor.name for tensor in self.operands)])

    @property
    def source_name(self) -> str:
        """What a message calls it: the first of the source model's layers whose work it does."""
        return self.sources[0] if self.sources else self.name

    @property
    def graph(self) -> "Graph":
        graph = self._graph() if self._graph else None
        assert graph is not None, f"{self} is in no graph"
        return graph

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        return self._inputs

    @inputs.setter
    def inputs(self, tensors: Iterable[Tensor | None]) -> None:
        old, self._inputs = self._inputs, tuple(tensors)
        if self._graph:
            _move_uses(self, old, self._inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self._outputs

    @outputs.setter
    def outputs(self, tensors: Iterable[Tensor]) -> None:
        old, self._outputs = self._outputs, tuple(tensors)
        if self._graph:
            _move_production(self, old, self._outputs)

    @property
    def operands(self) -> list[Tensor]:
        """The inputs that are present."""
        return [tensor for tensor in self._inputs if tensor is not None]

    @property
    def tensors(self) -> list[Tensor]:
        """Its operands, then its outputs."""
        return [*self.operands, *self._outputs]

    @property
    def activation(self) -> str:
        return str(self.options.get("fused_activation_function", "NONE"))

    @property
    def tensorflow_op(self) -> str | None:
        """The op of TensorFlow's that a Flex op calls."""
        code = self.custom_code or ""
        return code.removeprefix("Flex") if code.startswith("Flex") else None

    def input(self, index: int) -> Tensor:
        """A required input."""
        tensor = self._inputs[index]
        assert tensor is not None, f"{self.op} {self.name} lacks input {index}"
        return tensor

    def optional_input(self, index: int | None) -> Tensor | None:
        return None if index is None or index >= len(self._inputs) else self._inputs[index]

    def set_input(self, index: int, tensor: Tensor) -> None:
        """An index past the last input leaves out those between."""
        inputs = [*self._inputs, *[None] * (index + 1 - len(self._inputs))]
        inputs[index] = tensor
        self.inputs = inputs

    def has_effects(self) -> bool:
        """Whether it reads or changes state, so that it must keep its order and never be folded."""
        return (
            self.op in _EFFECTFUL_OPS
            or any(tensor.is_variable for tensor in self.operands)
            or any(node.has_effects() for graph in self.subgraphs for node in graph.nodes)
        )

    def copy(self, tensors: Mapping[Tensor, Tensor]) -> "Node":
        """The same op in no graph, with other tensors in place of those that `tensors` maps."""
        inputs = [t and tensors.get(t, t) for t in self._inputs]
        outputs = [tensors.get(t, t) for t in self._outputs]
        node = Node(self.op, inputs, outputs, self.options, self.subgraphs, self.custom_code)
        node.intermediates = [tensors.get(t, t) for t in self.intermediates]
        node.sources, node.carried = list(self.sources), dict(self.carried)
        return node


class Graph:
    """Nodes in the order they run. No node or tensor belongs to two graphs."""

    def __init__(
        self,
        name: str,
        inputs: Iterable[Tensor] = (),
        outputs: Iterable[Tensor] = (),
        nodes: Iterable[Node] = (),
    ) -> None:
        self.name, self.inputs = name, list(inputs)
        self._nodes: list[Node] = []
        self._outputs: tuple[Tensor, ...] = ()
        self.nodes, self.outputs = nodes, outputs

    def __repr__(self) -> str:
        return f"<graph {self.name!r}>"

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Graph, (self.name, self.inputs, self._outputs, self._nodes)

    @classmethod
    def excerpt(
        cls, inputs: Sequence[Tensor], outputs: Sequence[Tensor], nodes: Sequence[Node]
    ) -> "Graph":
        """A graph of copies of these nodes and tensors. Data and subgraphs are shared."""
        tensors = tensors_of(inputs, outputs, nodes)
        new = {tensor: replace(tensor, carried=dict(tensor.carried)) for tensor in tensors}
        copies = (node.copy(new) for node in nodes)
        return cls("excerpt", (new[t] for t in inputs), (new[t] for t in outputs), copies)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self._outputs

    @outputs.setter
    def outputs(self, tensors: Iterable[Tensor]) -> None:
        old, self._outputs = self._outputs, tuple(tensors)
        _move_uses(self, old, self._outputs)

    @property
    def nodes(self) -> Sequence[Node]:
        return self._nodes

    @nodes.setter
    def nodes(self, nodes: Iterable[Node]) -> None:
        old, self._nodes = self._nodes, list(nodes)
        for node in set(old).difference(self._nodes):
            self._release(node)
        for node in self._nodes:
            self._adopt(node)

    def tensors(self) -> list[Tensor]:
        """Every tensor once, in order of first appearance."""
        return tensors_of(self.inputs, self._outputs, self._nodes)

    def append(self, node: Node) -> None:
        self._insert(len(self._nodes), [node])

    def insert_before(self, anchor: Node, nodes: Sequence[Node]) -> None:
        self._insert(self._nodes.index(anchor), nodes)

    def insert_after(self, anchor: Node, nodes: Sequence[Node]) -> None:
        self._insert(self._nodes.index(anchor) + 1, nodes)

    def replace_node(self, old: Node, nodes: Sequence[Node]) -> None:
        """The last of `nodes` writes what `old` wrote. All of them answer to its source names."""
        position = self._nodes.index(old)
        self._release(self._nodes.pop(position))
        self._insert(position, nodes)
        for node in nodes:
            node.sources = list(old.sources)

    def set_output(self, index: int, tensor: Tensor) -> None:
        self.outputs = [*self._outputs[:index], tensor, *self._outputs[index + 1 :]]

    def replace_uses(self, replacements: Mapping[Tensor, Tensor]) -> None:
        """Make every node and graph output that reads a key read its value."""
        for node in dict.fromkeys(node for tensor in replacements for node in tensor.readers):
            node.inputs = [t and replacements.get(t, t) for t in node.inputs]
        if any(tensor.is_returned for tensor in replacements):
            self.outputs = [replacements.get(t, t) for t in self._outputs]

    def _insert(self, position: int, nodes: Sequence[Node]) -> None:
        self._nodes[position:position] = nodes
        for node in nodes:
            self._adopt(node)

    def _adopt(self, node: Node) -> None:
        if node._graph is None:
            node._graph = ref(self)
            _move_uses(node, (), node.inputs)
            _move_production(node, (), node.outputs)
        assert node._graph() is self, f"{node} is in another graph"

    def _release(self, node: Node) -> None:
        node._graph = None
        _move_uses(node, node.inputs, ())
        _move_production(node, node.outputs, ())


# A place that reads a tensor: an input of a node, or an output of a graph.
Use = tuple[Node | Graph, int]


def tensor_at(use: Use) -> Tensor:
    user, index = use
    return user.input(index) if isinstance(user, Node) else user.outputs[index]


def tensors_of(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], nodes: Sequence[Node]
) -> list[Tensor]:
    found = list(inputs)
    for node in nodes:
        found += [*node.tensors, *node.intermediates]
    return list(dict.fromkeys([*found, *outputs]))


def _move_uses(
    user: Node | Graph, old: Sequence[Tensor | None], new: Sequence[Tensor | None]
) -> None:
    def places(tensor: Tensor) -> dict[Any, None]:
        return tensor._reads if isinstance(user, Node) else tensor._returns

    for index, (before, after) in enumerate(zip_longest(old, new)):
        if before and before is not after:
            del places(before)[ref(user), index]
        if after:
            places(after)[ref(user), index] = None


def _move_production(node: Node, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
    for tensor in old:
        if tensor.producer is node:
            tensor._producer = None
    for tensor in new:
        tensor._producer = ref(node)
