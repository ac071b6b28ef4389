"""The stretches of a model between its weight layers, which are widened as a whole.

A recurrent cell, a residual stream with its norms, and a detector's decoding are each one island.
"""

from dataclasses import dataclass

from quantkit.ir import Model, Tensor
from quantkit.ir.flow import same_values
from quantkit.ops import SHAPE_READERS, real_activations
from quantkit.partition import Partition
from quantkit.working.weight_layers import WeightLayer


@dataclass(frozen=True)
class Island:
    """Known by the name of its first tensor. An input or output alone is an island with no ops."""

    name: str
    tensors: frozenset[str]
    nodes: frozenset[str]


def find_islands(model: Model) -> list[Island]:
    parts = Partition[Tensor]()
    edges = [t for s in model.signatures for t in (*s.graph.inputs, *s.graph.outputs)]
    for tensor in real_activations(edges):
        parts.find(tensor)
    homes: dict[str, Tensor] = {}
    for node in model.nodes():
        tensors = real_activations(node.tensors)
        weighted = WeightLayer.multiplying(node) or any(tensor.is_variable for tensor in tensors)
        if tensors and not (weighted or node.subgraphs or node.op in SHAPE_READERS):
            parts.join(tensors)
            homes[node.name] = tensors[0]
    for link in same_values(model):
        parts.join(real_activations(link.tensors))
    nodes: dict[Tensor, set[str]] = {}
    for name, tensor in homes.items():
        nodes.setdefault(parts.find(tensor), set()).add(name)
    return [
        Island(
            tensors[0].name,
            frozenset(tensor.name for tensor in tensors),
            frozenset(nodes.get(parts.find(tensors[0]), ())),
        )
        for tensors in parts.sets()
    ]
