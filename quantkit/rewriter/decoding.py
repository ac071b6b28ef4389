"""Write table-coded weights as the op that TFLite Micro expands them with.

Until then they are int8 constants that give the same outputs, and that every runtime takes.
"""

from dataclasses import replace

from quantkit.ir import Model, Names, Node, Tensor, check
from quantkit.ir.tables import DECODE, operands_for

_NAME = "c"


def add_decode_ops(model: Model) -> Model:
    """Edits the model, and returns it.

    Each reader gets an op of its own, just ahead of it. So the arena holds one layer's weights at a
    time, and an app may give the ops a separate buffer, which each of them fills from its start.
    """
    coded = {t: found for t in model.tensors() if t.index_bits and (found := operands_for(t))}
    if not coded:
        return model
    names = Names.of(model)
    _number_constants(model, names)
    operands = {
        weights: [Tensor.constant(names.fresh(_NAME), data) for data in arrays]
        for weights, arrays in coded.items()
    }
    for graph in model.graphs:
        nodes = []
        for node in graph.nodes:
            for index, weights in enumerate(node.inputs):
                if weights in operands:
                    node.set_input(index, _decoded(weights, names))
                    nodes.append(
                        Node("CUSTOM", operands[weights], [node.input(index)], custom_code=DECODE)
                    )
            nodes.append(node)
        graph.nodes = nodes
    check(model, after="adding decode ops")
    return model


def _number_constants(model: Model, names: Names) -> None:
    """A converter's names for them can outweigh a small layer, and nothing looks them up."""
    for tensor in model.tensors():
        if tensor.data is not None and not tensor.is_returned:
            tensor.name = names.fresh(_NAME)


def _decoded(weights: Tensor, names: Names) -> Tensor:
    scales = weights.quantization
    if scales and scales.scale.size == 1:
        # The op refuses one scale on any other axis, as a depthwise layer of one channel has it.
        scales = replace(scales, axis=0)
    return Tensor(names.fresh(_NAME), weights.dtype, weights.shape, quantization=scales)
