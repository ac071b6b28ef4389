"""The names that each layer had in the source model."""

from quantkit.ir import Model, Node, Tensor
from quantkit.ir.names import joined_names
from quantkit.ops import WEIGHTS


def name_sources(model: Model) -> None:
    """Fill in `Node.sources` from the tensors' names."""
    for node in model.nodes():
        node.sources = joined_names(node.name)
    for signature in model.signatures:
        for output, tensor in signature.output_tensors().items():
            if tensor.producer:
                # Lowering calls an output "StatefulPartitionedCall:0". Only its weights keep the
                # layer's name.
                weights = _constant_weights(tensor.producer)
                tensor.producer.sources += [
                    output,
                    *(joined_names(weights.name) if weights else ()),
                ]
    for node in model.nodes():
        node.sources = [name for name in dict.fromkeys(node.sources) if name]


def _constant_weights(node: Node) -> Tensor | None:
    weights = node.optional_input(WEIGHTS[node.op].input) if node.op in WEIGHTS else None
    return weights if weights and weights.data is not None else None
