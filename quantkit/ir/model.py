"""A model: its signatures, the graphs that they reach, and what it takes to run them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from quantkit.ir.edges import Edges
from quantkit.ir.graph import Graph, Node
from quantkit.ir.pins import ConstantPins
from quantkit.ir.tensor import Tensor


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
    # What release 0.1.0 imported wrongly, so that its statistics and plans fit this graph no more.
    corrected: list[str] = field(default_factory=list, repr=False)
    # An output's name, to the input that the app feeds it to on the next call.
    state_pairs: Mapping[str, str] = field(default_factory=dict, repr=False)
    # What the user says that an output is, by its name: "values", "logits" or "probabilities".
    output_kinds: Mapping[str, str] = field(default_factory=dict, repr=False)
    custom_op_libraries: tuple[Path, ...] = field(default=(), repr=False)
    edges: Edges = field(default=Edges(), repr=False)
    # The inputs that `edges.folded` is folded into: a tensor's name, to its channel axis.
    pixel_inputs: Mapping[str, int] = field(default_factory=dict, repr=False)
    # The scales that the source gave its constants. Copies share them.
    constant_pins: ConstantPins = field(default_factory=ConstantPins, repr=False)

    @classmethod
    def of(cls, graph: Graph) -> "Model":
        """A model with one signature, whose names are the tensors' own."""
        return cls([Signature.from_tensor_names(graph)])

    @property
    def graphs(self) -> list[Graph]:
        """The signatures' graphs, then those that they call."""
        return reached_graphs(signature.graph for signature in self.signatures)

    def nodes(self) -> Iterator[Node]:
        return (node for graph in self.graphs for node in graph.nodes)

    def tensors(self) -> Iterator[Tensor]:
        return (tensor for graph in self.graphs for tensor in graph.tensors())

    def signature(self, key: str) -> Signature:
        return next(signature for signature in self.signatures if signature.key == key)

    def initializers(self) -> list[Graph]:
        """The graphs that CALL_ONCE runs."""
        return list(dict.fromkeys(n.subgraphs[0] for n in self.nodes() if n.op == "CALL_ONCE"))

    def correction_notice(self) -> str:
        """For the end of an error about statistics or a plan that do not fit."""
        return "".join(
            f" Release 0.1.0 imported this model's {what} wrongly at some sizes, so statistics and"
            " plans from that release must be made again."
            for what in self.corrected
        )

    def has_state(self) -> bool:
        """Whether one call can change what the next returns."""
        initializers = self.initializers()
        running = (n for graph in self.graphs if graph not in initializers for n in graph.nodes)
        return bool(self.state_pairs) or any(
            node.op == "ASSIGN_VARIABLE" or any(tensor.is_variable for tensor in node.operands)
            for node in running
        )

    def feeding_back(self, state_pairs: Mapping[str, str]) -> Self:
        return replace(self, state_pairs=state_pairs)

    def copy(self) -> "Model":
        """A model that can be edited freely. Constant data is shared."""
        graphs = {old: Graph.excerpt(old.inputs, old.outputs, old.nodes) for old in self.graphs}
        for old, new in graphs.items():
            new.name = old.name
            for node in new.nodes:
                node.subgraphs = [graphs[graph] for graph in node.subgraphs]
        signatures = [
            Signature(s.key, graphs[s.graph], dict(s.inputs), dict(s.outputs))
            for s in self.signatures
        ]
        return replace(
            self, signatures=signatures, metadata=dict(self.metadata), notes=list(self.notes)
        )


def reached_graphs(graphs: Iterable[Graph]) -> list[Graph]:
    """The graphs, then all that they call."""
    found = list(dict.fromkeys(graphs))
    seen = set(found)
    for graph in found:
        for called in (g for node in graph.nodes for g in node.subgraphs):
            if called not in seen:
                seen.add(called)
                found.append(called)
    return found
