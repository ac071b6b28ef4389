"""Nodes, graphs, signatures and the model that holds them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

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


@dataclass(eq=False)
class Node:
    """One op. An input of None is an optional operand that was left out.

    `options` holds fields of the op's options table in snake case; missing ones take the schema's
    default. `padding` and `fused_activation_function` are names such as "SAME" and "RELU".
    `subgraphs` stands for the table's subgraph indices, in its order: condition then body for
    WHILE, then and else for IF.
    """

    op: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: dict[str, Any] = field(default_factory=dict)
    subgraphs: list["Graph"] = field(default_factory=list, repr=False)
    intermediates: list[Tensor] = field(default_factory=list, repr=False)
    custom_code: str | None = None
    # What the reader found and the writer needs back: the options table's name, custom options.
    carried: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        """The first output's name, which lowering derives from the source model's layers."""
        if self.outputs:
            return self.outputs[0].name
        return ":".join([self.op, *(tensor.name for tensor in self.operands)])

    @property
    def operands(self) -> list[Tensor]:
        """The inputs that are present."""
        return [tensor for tensor in self.inputs if tensor is not None]

    @property
    def activation(self) -> str:
        return str(self.options.get("fused_activation_function", "NONE"))

    def input(self, index: int) -> Tensor:
        """A required input."""
        tensor = self.inputs[index]
        assert tensor is not None, f"{self.op} {self.name} lacks input {index}"
        return tensor

    def optional_input(self, index: int | None) -> Tensor | None:
        return None if index is None or index >= len(self.inputs) else self.inputs[index]

    def has_effects(self) -> bool:
        """Whether it reads or changes state, so that it must keep its order and never be folded."""
        return (
            self.op in _EFFECTFUL_OPS
            or any(tensor.is_variable for tensor in self.operands)
            or any(node.has_effects() for graph in self.subgraphs for node in graph.nodes)
        )


@dataclass(eq=False)
class Graph:
    """Nodes in the order they run. No tensor belongs to two graphs."""

    name: str
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list, repr=False)

    def tensors(self) -> list[Tensor]:
        """Every tensor once, in order of first appearance."""
        found = list(self.inputs)
        for node in self.nodes:
            found += [*node.operands, *node.outputs, *node.intermediates]
        return list(dict.fromkeys(found + self.outputs))

    def producers(self) -> dict[Tensor, Node]:
        """A snapshot: ask again after rewiring."""
        return {tensor: node for node in self.nodes for tensor in node.outputs}

    def uses(self) -> defaultdict[Tensor, list[tuple[Node, int]]]:
        """A snapshot of the nodes that read each tensor, with the input's position."""
        uses: defaultdict[Tensor, list[tuple[Node, int]]] = defaultdict(list)
        for node in self.nodes:
            for index, tensor in enumerate(node.inputs):
                if tensor is not None:
                    uses[tensor].append((node, index))
        return uses

    def replace_uses(self, replacements: Mapping[Tensor, Tensor]) -> None:
        """Make every node and graph output that reads a key read its value."""
        for node in self.nodes:
            node.inputs = [t and replacements.get(t, t) for t in node.inputs]
        self.outputs = [replacements.get(t, t) for t in self.outputs]


@dataclass(eq=False)
class Signature:
    """An entry point. Names map to positions in the graph's inputs and outputs."""

    key: str
    graph: Graph
    inputs: dict[str, int]
    outputs: dict[str, int]

    @classmethod
    def from_tensor_names(cls, graph: Graph, key: str = "serving_default") -> "Signature":
        inputs = {tensor.name: index for index, tensor in enumerate(graph.inputs)}
        outputs = {tensor.name: index for index, tensor in enumerate(graph.outputs)}
        return cls(key, graph, inputs, outputs)

    def input_tensors(self) -> dict[str, Tensor]:
        return {name: self.graph.inputs[index] for name, index in self.inputs.items()}

    def output_tensors(self) -> dict[str, Tensor]:
        return {name: self.graph.outputs[index] for name, index in self.outputs.items()}


@dataclass(eq=False)
class Model:
    """A set of signatures, and the graphs that they reach. The first signature's is subgraph 0."""

    signatures: list[Signature]
    metadata: dict[str, bytes] = field(default_factory=dict, repr=False)
    # A zip of label files that follows the flatbuffer.
    attachments: bytes = field(default=b"", repr=False)
    # What the importer changed that the user should hear of.
    notes: list[str] = field(default_factory=list, repr=False)

    @classmethod
    def of(cls, graph: Graph) -> "Model":
        """A model with one signature, whose names are the tensors' own."""
        return cls([Signature.from_tensor_names(graph)])

    @property
    def graphs(self) -> list[Graph]:
        """The signatures' graphs, then those that they call."""
        graphs = list(dict.fromkeys(signature.graph for signature in self.signatures))
        seen = set(graphs)
        for graph in graphs:
            for called in (g for node in graph.nodes for g in node.subgraphs):
                if called not in seen:
                    seen.add(called)
                    graphs.append(called)
        return graphs

    def nodes(self) -> Iterator[Node]:
        return (node for graph in self.graphs for node in graph.nodes)

    def tensors(self) -> Iterator[Tensor]:
        return (tensor for graph in self.graphs for tensor in graph.tensors())

    def signature(self, key: str) -> Signature:
        return next(signature for signature in self.signatures if signature.key == key)

    def has_state(self) -> bool:
        """Whether one call can change what the next returns."""
        initializers = {n.subgraphs[0] for n in self.nodes() if n.op == "CALL_ONCE"}
        running = (n for graph in self.graphs if graph not in initializers for n in graph.nodes)
        return any(
            node.op == "ASSIGN_VARIABLE" or any(tensor.is_variable for tensor in node.operands)
            for node in running
        )

    def copy(self) -> "Model":
        """A model that can be edited freely. Constant data is shared."""
        tensors = {t: replace(t, carried=dict(t.carried)) for t in self.tensors()}
        graphs = {graph: Graph(graph.name) for graph in self.graphs}
        for old, new in graphs.items():
            new.inputs = [tensors[t] for t in old.inputs]
            new.outputs = [tensors[t] for t in old.outputs]
            new.nodes = [
                replace(
                    node,
                    inputs=[t and tensors[t] for t in node.inputs],
                    outputs=[tensors[t] for t in node.outputs],
                    intermediates=[tensors[t] for t in node.intermediates],
                    options=dict(node.options),
                    carried=dict(node.carried),
                    subgraphs=[graphs[graph] for graph in node.subgraphs],
                )
                for node in old.nodes
            ]
        signatures = [
            Signature(s.key, graphs[s.graph], dict(s.inputs), dict(s.outputs))
            for s in self.signatures
        ]
        return replace(
            self, signatures=signatures, metadata=dict(self.metadata), notes=list(self.notes)
        )
