"""Fold an op into the layer beside it."""

import math
from collections.abc import Hashable
from functools import partial, reduce

import numpy as np

from quantkit.ir import Array, Node
from quantkit.ops import WEIGHTS, weight_tensor
from quantkit.passes.fusion.editor import ACTIVATIONS, TAKES_ACTIVATION, WEIGHTED, Editor
from quantkit.passes.fusion.operands import ChannelStep, channel_step, is_vector, listed_axes


def activations(editor: Editor) -> None:
    for node in editor.nodes(*ACTIVATIONS):
        layer = editor.producer(node.input(0), *TAKES_ACTIVATION)
        if layer and node.outputs[0].is_float:
            activation = node.op
            editor.absorb(node, layer)
            node.options["fused_activation_function"] = activation


def scales_and_offsets(editor: Editor) -> None:
    """Biases and batch norms go into the weights and the bias of the layer before them."""
    for layer in editor.nodes(*WEIGHTED):
        steps, weights = _steps_after(editor, layer), None
        if scales := _scales(steps):
            scaled = partial(_scaled_weights, layer, scales)
            weights = editor.new_weights(layer, partial(_scaling, editor), scaled)
            if weights is None:
                steps = steps[: [step.node.op for step in steps].index("MUL")]
        if not steps:
            continue
        bias, node = reduce(_bias_after, steps, np.asarray(_bias(layer))), layer
        for step in steps:
            editor.absorb(step.node, node)
            node = step.node
        if weights is not None:
            node.set_input(1, editor.constant(node, weights))
        node.set_input(_layout(node)[1], editor.constant(node, bias))


def _layout(layer: Node) -> tuple[int, int]:
    """The weights' axis of output channels, and which input is the bias."""
    spec = WEIGHTS[layer.op]
    assert spec.bias is not None
    return spec.axis, spec.bias


def _bias(layer: Node) -> Array | None:
    """None unless both it and the weights are constants."""
    weights, (axis, index) = weight_tensor(layer), _layout(layer)
    if weights is None or weights.data is None:
        return None
    bias = layer.optional_input(index)
    return np.zeros(weights.data.shape[axis], np.float32) if bias is None else bias.data


def _steps_after(editor: Editor, layer: Node) -> list[ChannelStep]:
    """The run of steps that a layer could take in."""
    bias = _bias(layer) if editor.matches(layer, WEIGHTED) else None
    if bias is None or not is_vector(bias):
        return []
    steps, node = [], layer
    while node.activation == "NONE" and (reader := editor.only_reader(node.outputs[0])):
        step = channel_step(editor, reader)
        if not step or step.constant.size not in (1, bias.size):
            break
        steps.append(step)
        node = reader
    return steps


def _scales(steps: list[ChannelStep]) -> list[Array]:
    return [step.constant for step in steps if step.node.op == "MUL"]


def _scaling(editor: Editor, layer: Node) -> Hashable:
    scales = _scales(_steps_after(editor, layer))
    return (_layout(layer)[0], *(scale.tobytes() for scale in scales)) if scales else None


def _scaled_weights(layer: Node, scales: list[Array]) -> Array:
    weights, channels = np.asarray(layer.input(1).data), _layout(layer)[0]
    shape = [-1 if axis == channels else 1 for axis in range(weights.ndim)]
    for scale in scales:
        weights = weights * scale.reshape(shape)
    return weights


def _bias_after(bias: Array, step: ChannelStep) -> Array:
    vector = step.constant.reshape(-1)
    if step.node.op == "MUL":
        # Adding 0 turns -0 into 0, which a fingerprint tells apart.
        return bias * vector + np.float32(0)
    return bias + vector if step.node.op == "ADD" else bias - vector


def transposes(editor: Editor) -> None:
    """A dense layer on a flattened image can read it channels-last, with its columns reordered."""
    for node in editor.nodes("FULLY_CONNECTED", activated=True):
        if not (found := _transposed_input(editor, node)):
            continue
        flatten, move = found
        reordered = partial(_reordered_weights, node, move)
        weights = editor.new_weights(node, partial(_reordering, editor), reordered)
        if weights is not None:
            inputs = [move.input(0), *flatten.inputs[1:]]
            flat = editor.insert(node, "RESHAPE", inputs, like=node.input(0))
            flat.options = dict(flatten.options)
            operands = [*flat.outputs, editor.constant(node, weights), *node.inputs[2:]]
            editor.rewrite(node, node.op, operands, **node.options)


def _transposed_input(editor: Editor, layer: Node) -> tuple[Node, Node] | None:
    """The RESHAPE and the TRANSPOSE that make each row of a dense layer's input."""
    if not editor.matches(layer, ["FULLY_CONNECTED"], activated=True) or not weight_tensor(layer):
        return None
    flatten = editor.producer(layer.input(0), "RESHAPE")
    move = flatten and editor.producer(flatten.input(0), "TRANSPOSE")
    if not flatten or not move:
        return None
    order, sizes = _row_order(move)
    is_known = len(order) == len(sizes) + 1 and -1 not in sizes
    columns = np.asarray(layer.input(1).data).shape[1]
    return (flatten, move) if is_known and order[0] == 0 and math.prod(sizes) == columns else None


def _row_order(move: Node) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A TRANSPOSE's permutation, and the shape of each row of its result."""
    return tuple(listed_axes(move)), (move.outputs[0].shape or ())[1:]


def _reordering(editor: Editor, layer: Node) -> Hashable:
    found = _transposed_input(editor, layer)
    return found and _row_order(found[1])


def _reordered_weights(layer: Node, move: Node) -> Array:
    weights, (order, sizes) = np.asarray(layer.input(1).data), _row_order(move)
    return weights.reshape(-1, *sizes).transpose(np.argsort(order)).reshape(weights.shape)
