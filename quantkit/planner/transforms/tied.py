"""Rescale a language model's output head, and the embedding that is tied to it."""

from dataclasses import dataclass

import numpy as np

from quantkit.ir import Array, Graph, Node, Tensor
from quantkit.plan import Layer
from quantkit.planner.choices import SMOOTHING
from quantkit.planner.draft import Draft
from quantkit.planner.kernel import Kernel
from quantkit.planner.transforms.affine import append_affine


@dataclass(frozen=True)
class Table:
    """The lookups, if any, that read a layer's weights as their table."""

    lookups: list[tuple[Graph, Node]]

    @classmethod
    def of(cls, draft: Draft, kernel: Kernel) -> "Table | None":
        """None if another kind of op reads the weights, which must then stay as they are."""
        others = [
            (graph, node)
            for graph in draft.model.graphs
            for node in graph.nodes
            if node is not kernel.node and any(t.data is kernel.weights for t in node.operands)
        ]
        return cls(others) if all(node.op == "EMBEDDING_LOOKUP" for _, node in others) else None

    def follow(
        self, draft: Draft, kernel: Kernel, gain: Array | None, offset: Array | None, layer: Layer
    ) -> None:
        """Read the layer's new weights, which give the old ones as new * gain + offset."""
        for graph, node in self.lookups:
            output = node.outputs[0]
            draft.set_constant(node, 1, kernel.weights)
            rows = draft.like(output, "stored")
            node.outputs = [rows]
            graph.insert_after(node, append_affine(draft, rows, output, gain, offset, layer))


def split_common_row(draft: Draft, graph: Graph, kernel: Kernel, layer: Layer) -> list[Tensor]:
    """Compute what all outputs of a dense layer have in common apart, if that is most of them.

    A language model's logits all move together from token to token, by far more than they differ.
    The rest then gets a finer scale. Returns the two new tensors, which have no statistics yet.
    """
    node, output = kernel.node, kernel.output
    inputs, outputs = draft.channels(kernel.source), draft.channels(output)
    if node.op != "FULLY_CONNECTED" or inputs is None or outputs is None or output.shape is None:
        return []
    weights = kernel.matrix
    if len(weights) < 16 or (len(outputs.low), len(inputs.low)) != weights.shape:
        return []
    row = weights.mean(0)
    shared = inputs.variance @ row**2
    own = inputs.variance @ np.einsum("oc,oc->c", weights, weights) / len(weights) - shared
    table = Table.of(draft, kernel)
    if table is None or shared <= own:
        return []

    common = draft.like(output, "common", shape=(*output.shape[:-1], 1))
    rest = draft.like(output, "rest")
    node.outputs = [rest]
    twin = Node(
        node.op, [kernel.source, draft.constant(common, row[None])], [common], dict(node.options)
    )
    kernel.set(draft, weights - row)
    table.follow(draft, kernel, None, row, layer)
    draft.credit(node, SMOOTHING)
    total = Node("ADD", [rest, common], [output])
    graph.insert_after(node, [twin, total])
    draft.add_layers([total], layer)
    draft.add_layers([twin], draft.layers[node])
    return [common, rest]
