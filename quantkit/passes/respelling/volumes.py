"""3-D convolutions as 2-D ones: the frames under the window become channels.

So there is still one sum and one rounding. No op here moves data in more than four axes.
"""

from typing import Any

import numpy as np

from quantkit.ir import Array, Node, Tensor
from quantkit.passes.fusion.editor import ACTIVATIONS, TAKES_ACTIVATION, Editor
from quantkit.passes.fusion.operands import channel_step
from quantkit.passes.respelling.draft import Draft, count, known, shape_of, values


def convolution(draft: Draft, node: Node) -> Tensor:
    x, weights = node.input(0), values(node.input(1))
    batch, depth, height, width, channels = _sizes(x)
    frames = _sizes(node.outputs[0])[1]
    stride, dilation = _option(node, "stride_d"), _option(node, "dilation_d_factor")
    excess = max((frames - 1) * stride + (len(weights) - 1) * dilation + 1 - depth, 0)
    stack = draft.reshape(x, (batch, depth, height * width, channels))
    stack = draft.pad(stack, 1, excess // 2, excess - excess // 2)
    images = _taps(draft, stack, len(weights), frames, stride, dilation, (height, width))
    names = ("stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor")
    operands = images, _merged(weights.transpose(4, 0, 1, 2, 3)), _bias(node, 2)
    return _convolve(draft, node, "CONV_2D", operands, names)


def transposed_convolution(draft: Draft, node: Node) -> Tensor | None:
    """Along the depth it is a plain convolution of frames with zeros between them."""
    x, weights = node.input(2), values(node.input(1))
    if any(_option(node, f"dilation_{axis}_factor") > 1 for axis in "dhw"):
        return None
    batch, depth, height, width, channels = _sizes(x)
    _, frames, *image = _sizes(node.outputs[0])
    stride, taps = _option(node, "stride_d"), len(weights)
    same = node.options.get("padding", "SAME") == "SAME"
    cropped = max((depth - 1) * stride + taps - frames, 0) // 2 if same else 0
    spaced = draft.pad(
        draft.reshape(x, (batch, depth, 1, height * width * channels)), 2, 0, stride - 1
    )
    stack = draft.reshape(spaced, (batch, depth * stride, height * width, channels))
    stack = draft.pad(stack, 1, taps - 1 - cropped, max(frames + cropped - depth * stride, 0))
    images = _taps(draft, stack, taps, frames, 1, 1, (height, width))
    kernel = _merged(weights[::-1].transpose(3, 0, 1, 2, 4))
    shape = draft.tensor([count([batch, frames]), *image])
    if batch < 0:
        shape = draft.join([draft.slice(draft.sizes(images), 0, range(1)), draft.tensor(image)], 0)
    operands = shape, kernel, images, _bias(node, 3)
    return _convolve(draft, node, "TRANSPOSE_CONV", operands, ("stride_h", "stride_w"))


def _sizes(volume: Tensor) -> tuple[int, ...]:
    batch, *others = shape_of(volume)
    return batch, *known(*others)


def _option(node: Node, name: str) -> int:
    return int(node.options.get(name) or 1)


def _bias(node: Node, index: int) -> Tensor | Array:
    return node.optional_input(index) or np.zeros(_sizes(node.outputs[0])[-1], np.float32)


def _merged(weights: Array) -> Array:
    """From the axes ODHWI to OHW(DI)."""
    outputs, _, height, width, _ = weights.shape
    return weights.transpose(0, 2, 3, 1, 4).reshape(outputs, height, width, -1)


def _taps(
    draft: Draft,
    stack: Tensor,
    taps: int,
    frames: int,
    stride: int,
    dilation: int,
    image: tuple[int, int],
) -> Tensor:
    """For each frame of the result, an image whose channels are those of all that it reads."""
    starts = range(0, taps * dilation, dilation)
    parts = [draft.slice(stack, 1, range(at, at + frames * stride, stride)) for at in starts]
    joined = draft.join(parts, 3)
    batch, _, _, channels = shape_of(joined)
    return draft.reshape(joined, (count([batch, frames]), *image, channels))


def _convolve(
    draft: Draft, node: Node, op: str, operands: tuple[Any, ...], kept: tuple[str, ...]
) -> Tensor:
    shape = _sizes(node.outputs[0])
    options = {name: _option(node, name) for name in kept}
    padding = node.options.get("padding", "SAME")
    flat = (count(shape[:2]), *shape[2:])
    y = draft.op(op, *operands, shape=flat, dtype="float32", padding=padding, **options)
    return draft.reshape(y, shape)


def steps_before_reshapes(editor: Editor) -> None:
    """Bring a volume's bias, batch norm and activation next to its layer, where they can fuse."""
    for node in editor.nodes("ADD", "SUB", "MUL", *ACTIVATIONS, activated=True):
        step = channel_step(editor, node)
        source = step.source if step else node.input(0)
        move = editor.producer(source, "RESHAPE") if step or node.op in ACTIVATIONS else None
        layer = move and editor.producer(move.input(0), *TAKES_ACTIVATION)
        if not move or not layer or not source.is_float or len(source.shape or ()) != 5:
            continue
        flat = move.input(0)
        if (flat.shape or ())[-1:] == (source.shape or ())[-1:]:
            vector = [editor.constant(node, step.constant.reshape(-1))] if step else []
            earlier = editor.insert(node, node.op, [flat, *vector], like=flat)
            earlier.options, node.options = node.options, {}
            editor.rewrite(node, "RESHAPE", [*earlier.outputs, *move.inputs[1:]], **move.options)
