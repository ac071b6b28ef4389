"""Write table-coded weights as the op that TFLite Micro expands them with.

Until then they are int8 constants that give the same outputs, and that every runtime takes.
"""

from dataclasses import replace

from quantkit.ir import Model, Names, Node, Tensor, check
from quantkit.ir.names import joined_names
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
    names = _shorten_names(model)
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


def _shorten_names(model: Model) -> Names:
    """A converter's names can outweigh a small layer. Those that an app may look up stay.

    Constants are numbered. An activation keeps its own layer's name, for the report to match.
    """
    edges = {t for s in model.signatures for t in (*s.graph.inputs, *s.graph.outputs)}
    names = Names.of(model)
    for tensor in (tensor for tensor in model.tensors() if tensor not in edges):
        short = joined_names(tensor.name)[0] if tensor.data is None else _NAME
        if short != tensor.name:
            tensor.name = names.fresh(short or _NAME)
    return names


def _decoded(weights: Tensor, names: Names) -> Tensor:
    scales = weights.quantization
    if scales and scales.scale.size == 1:
        # The op refuses one scale on any other axis, as a depthwise layer of one channel has it.
        scales = replace(scales, axis=0)
    return Tensor(names.fresh(_NAME), weights.dtype, weights.shape, quantization=scales)
