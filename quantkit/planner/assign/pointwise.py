"""Keep a scale for each row of an int16 dense layer, where only a convolution may have that."""

from dataclasses import replace

import numpy as np

from quantkit.ir import Node, Tensor
from quantkit.plan import Layer
from quantkit.precision import INT16X8
from quantkit.working.copy import WorkingCopy
from quantkit.working.weight_layers import WeightLayer, tied_layers

# Times the weights' noise. Up to this, one scale is not worth two more ops.
_HARMLESS = 1.25


def dense_to_pointwise(work: WorkingCopy) -> None:
    # A budget may yet move the layer to int8, where the reshapes would only take up arena.
    if work.request.per_tensor or work.request.budget or work.request.from_budget:
        return
    if "FULLY_CONNECTED" not in work.request.target.per_tensor_weights.get(INT16X8, ()):
        return
    for tied in tied_layers(work):
        if tied.lookups or tied.obstacle or not all(_suits(work, x) for x in tied.layers):
            continue
        matrix = tied.layers[0].matrix
        squares = np.abs(matrix).max(1).astype(np.float64) ** 2
        if squares.max() > _HARMLESS * squares.mean():
            for layer in tied.layers:
                _as_convolution(work, layer.node, *matrix.shape)
            uses = [(node, 1) for node in tied.nodes]
            work.parameters.assign(uses, matrix[:, None, None], work.names)


def _suits(work: WorkingCopy, layer: WeightLayer) -> bool:
    node = layer.node
    is_int16 = node.op == "FULLY_CONNECTED" and work.precision(node) == INT16X8
    return is_int16 and not work.rule(node).per_tensor_weights


def _as_convolution(work: WorkingCopy, node: Node, units: int, size: int) -> None:
    source, result = node.input(0), node.outputs[0]
    rows = int(np.prod(source.allocated_shape)) // size
    pixels = work.like(source, "pixels", shape=(1, 1, rows, size))
    products = work.like(result, "pixels", shape=(1, 1, rows, units))
    for new, old in ((pixels, source), (products, result)):
        seen, same_channels = (
            work.observed[old.name],
            old.allocated_shape[-1:] == new.allocated_shape[-1:],
        )
        work.observed[new.name] = seen if same_channels else replace(seen, channels=None)
    node.op, node.outputs, node.carried = "CONV_2D", [products], {}
    node.options = {"stride_h": 1, "stride_w": 1, "fused_activation_function": node.activation}
    node.set_input(0, pixels)
    before, after = _reshape(work, source, pixels), _reshape(work, products, result)
    after.sources = list(node.sources)
    node.graph.insert_before(node, [before])
    node.graph.insert_after(node, [after])
    work.add_layers([before, after], Layer("", "", INT16X8, work.layers[node].reason))


def _reshape(work: WorkingCopy, source: Tensor, result: Tensor) -> Node:
    shape = work.constant(result, result.allocated_shape, np.int32)
    return Node("RESHAPE", [source, shape], [result])
