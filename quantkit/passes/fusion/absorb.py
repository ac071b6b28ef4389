"""Take a pad, a scale or a shift into a layer that is not the one right before it."""

from collections.abc import Hashable
from functools import partial

import numpy as np

from quantkit.ir import Array, Node, Tensor
from quantkit.ops import WEIGHTS, weight_tensor
from quantkit.passes.fusion.editor import ACTIVATIONS, WEIGHTED, Editor
from quantkit.passes.fusion.operands import ChannelStep, channel_step
from quantkit.passes.padding import same_padding

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
_LAYERS = (*_CONVOLUTIONS, "FULLY_CONNECTED")
_MOVES = ("RESHAPE", "TRANSPOSE")
_BETWEEN_LAYERS = (*ACTIVATIONS, "AVERAGE_POOL_2D", "LEAKY_RELU", "MAX_POOL_2D", "MEAN")


def pads(editor: Editor) -> None:
    """Zeros in front of a VALID convolution, if they are the ones that SAME adds."""
    for node in editor.nodes(*_CONVOLUTIONS, activated=True):
        pad = editor.producer(node.input(0), "PAD", alone=False)
        if not pad or node.options.get("padding") != "VALID":
            continue
        source, amounts = pad.input(0), np.asarray(pad.input(1).data)
        if _has_fixed_padding(node, source) and np.array_equal(amounts, same_padding(node, source)):
            options = node.options | {"padding": "SAME"}
            editor.rewrite(node, node.op, [source, *node.inputs[1:]], **options)


def _has_fixed_padding(layer: Node, source: Tensor) -> bool:
    """With a stride, SAME pads by the size of the image."""
    shape, window = source.shape or (), layer.input(1).shape or ()
    strides = (layer.options.get(f"stride_{axis}", 1) for axis in "hw")
    known = len(shape) == len(window) == 4 and -1 not in window
    return known and all(size > 0 or n == 1 for size, n in zip(shape[1:3], strides, strict=True))


def steps_before_layers(editor: Editor) -> None:
    """A batch norm after an activation goes into the next layer, as does a plain factor.

    One that standardizes an input, or ends a norm, stays: 8 bits hold its result better.
    """
    for layer in editor.nodes(*_LAYERS, activated=True):
        if not (steps := _steps_before(editor, layer)):
            continue
        gain, offset = _as_one(steps)
        weights = np.asarray(layer.input(1).data)
        scaled = editor.new_weights(
            layer, partial(_gain_before, editor), partial(np.multiply, weights, gain)
        )
        if scaled is None:
            continue
        bias, axis = layer.optional_input(2), WEIGHTS[layer.op].axis
        moved = np.moveaxis(weights * offset, axis, 0).reshape(weights.shape[axis], -1).sum(1)
        constants = scaled, moved + (bias.data if bias else 0)
        operands = [steps[0].source, *(editor.constant(layer, data) for data in constants)]
        editor.rewrite(layer, layer.op, operands, **layer.options)


def _steps_before(editor: Editor, layer: Node) -> list[ChannelStep]:
    weights = weight_tensor(layer) if editor.matches(layer, _LAYERS, activated=True) else None
    bias = layer.optional_input(2)
    if not weights or not weights.shape or (bias and bias.data is None):
        return []
    source, steps = layer.input(0), list[ChannelStep]()
    # Grouped convolutions and depth multipliers spread the channels otherwise.
    if (source.shape or (0,))[-1] != weights.shape[-1]:
        return []
    # A shift would move the zeros of the padding too.
    pads = layer.op in _CONVOLUTIONS and layer.options.get("padding", "SAME") == "SAME"
    ops = ("MUL",) if pads and max(weights.shape[1:3]) > 1 else ("ADD", "SUB", "MUL")
    while (node := editor.producer(source, *ops)) and (step := channel_step(editor, node)):
        steps.insert(0, step)
        source = step.source
    is_factor = all(step.node.op == "MUL" and step.constant.size == 1 for step in steps)
    return steps if is_factor or _follows_a_layer(source) else []


def _follows_a_layer(tensor: Tensor) -> bool:
    node = tensor.producer
    while node and node.op in _BETWEEN_LAYERS:
        node = node.input(0).producer
    return node is not None and node.op in WEIGHTED


def _as_one(steps: list[ChannelStep]) -> tuple[Array, Array]:
    gain, offset = np.ones(1, np.float32), np.zeros(1, np.float32)
    for step in steps:
        vector = step.constant.reshape(-1)
        if step.node.op == "MUL":
            gain, offset = gain * vector, offset * vector
        else:
            offset = offset + vector if step.node.op == "ADD" else offset - vector
    return gain, offset


def _gain_before(editor: Editor, layer: Node) -> Hashable:
    steps = _steps_before(editor, layer)
    return _as_one(steps)[0].tobytes() if steps else None


def factors_after_moves(editor: Editor) -> None:
    """A factor moves back through reshapes and a product to a dense layer, as in attention.

    `fold.scales_and_offsets` then takes it in. The tensors on the way get new names, as their
    values change.
    """
    for node in editor.nodes("MUL"):
        step = channel_step(editor, node)
        path = _path_from_dense(editor, step.source) if step and step.constant.size == 1 else []
        if not step or len(path) < 2:
            continue
        old = path[0].outputs[0]
        factor = editor.constant(node, step.constant.reshape(()))
        new = editor.insert(node, "MUL", [old, factor], like=old).outputs[0]
        for earlier in path[1:-1]:
            copy = editor.insert(
                node, earlier.op, [new, *earlier.inputs[1:]], like=earlier.outputs[0]
            )
            copy.options, new = dict(earlier.options), copy.outputs[0]
        editor.rewrite(node, path[-1].op, [new, *path[-1].inputs[1:]], **path[-1].options)


def _path_from_dense(editor: Editor, tensor: Tensor) -> list[Node]:
    """A dense layer, and the ops through whose first inputs it alone reaches the tensor."""
    path: list[Node] = []
    while node := editor.producer(tensor, *_MOVES, "BATCH_MATMUL"):
        if node.input(0) in node.inputs[1:]:
            return []
        path.insert(0, node)
        tensor = node.input(0)
    layer = editor.producer(tensor, "FULLY_CONNECTED")
    return [layer, *path] if layer and weight_tensor(layer) else []
