"""Products and convolutions in the plain forms that optimized kernels are written for."""

from typing import Any

import numpy as np

from quantkit.ir import Node, Tensor
from quantkit.passes.fusion.editor import ACTIVATIONS
from quantkit.passes.padding import same_padding
from quantkit.passes.respelling.draft import Draft, count, known, shape_of, values

# Integer kernels take no other, so no plainer form would help a layer that has one.
_CLAMPS = ("NONE", *ACTIVATIONS)


def dense_on_rows(draft: Draft, node: Node) -> Tensor:
    x, (units, size) = node.input(0), known(*shape_of(node.input(1)))
    rows = -1 if -1 in shape_of(x) else count(shape_of(x)) // size
    options: dict[str, Any] = {**node.options, "keep_num_dims": False}
    options["fused_activation_function"] = "NONE"
    operands = draft.reshape(x, (rows, size)), *node.inputs[1:]
    y = draft.op(node.op, *operands, shape=(rows, units), **options)
    return draft.reshape(y, shape_of(node.outputs[0]))


def product_of_stacks(draft: Draft, node: Node) -> Tensor:
    """With the batch axes merged into one. A single matrix is broadcast by the kernel itself."""
    shape = known(*shape_of(node.outputs[0]))
    batch, stacks = shape[:-2], []
    for x in node.operands:
        *own, rows, columns = known(*shape_of(x))
        if count(own) not in (1, count(batch)):
            x = draft.broadcast(x, (*batch, rows, columns))
        stacks.append(draft.reshape(x, (count(shape_of(x)[:-2]), rows, columns)))
    y = draft.op(node.op, *stacks, shape=(count(batch), *shape[-2:]), **node.options)
    return draft.reshape(y, shape)


def group_by_group(draft: Draft, node: Node) -> Tensor | None:
    x, weights, shape = node.input(0), values(node.input(1)), shape_of(node.outputs[0])
    width = weights.shape[-1]
    if (groups := known(shape_of(x)[-1])[0] // width) == 1 or node.activation not in _CLAMPS:
        return None
    given, each = node.optional_input(2), len(weights) // groups
    bias = values(given) if given else np.zeros(len(weights), np.float32)
    if width == 1:
        operands = x, weights.transpose(3, 1, 2, 0), bias
        return draft.op(
            "DEPTHWISE_CONV_2D", *operands, shape=shape, depth_multiplier=each, **node.options
        )
    parts = []
    for group in range(groups):
        own = slice(group * each, (group + 1) * each)
        part = draft.slice(x, 3, range(group * width, (group + 1) * width))
        operands = part, weights[own], bias[own]
        parts.append(draft.op(node.op, *operands, shape=(*shape[:3], each), **node.options))
    return draft.join(parts, 3)


def activation_apart(draft: Draft, node: Node) -> Tensor | None:
    """Only int16 has the steps to spare for the values that the activation then cuts off."""
    if node.activation not in ACTIVATIONS or draft.demand.wanted(draft.node).activations != "int16":
        return None
    options = node.options | {"fused_activation_function": "NONE"}
    y = draft.op(node.op, *node.inputs, shape=node.outputs[0].shape, dtype="float32", **options)
    return draft.op(node.activation, y)


def uncropped(draft: Draft, node: Node) -> Tensor | None:
    """A transposed convolution that writes all that it reaches, and a slice of that.

    Taps of zero extend it over any output padding, and over the gaps of a long stride.
    """
    if node.activation not in _CLAMPS:
        return None
    x, weights, result = node.input(2), values(node.input(1)), node.outputs[0]
    wanted, same = known(*shape_of(result)), node.options.get("padding", "SAME") == "SAME"
    whole, taps, kept = list(wanted), [(0, 0)] * 4, {}
    for axis, letter in ((1, "h"), (2, "w")):
        stride, size = node.options.get(f"stride_{letter}", 1), weights.shape[axis]
        start = same_padding(node, result)[axis][0] if same else 0
        last = (known(shape_of(x)[axis])[0] - 1) * stride
        kept[axis] = range(start, start + wanted[axis])
        whole[axis] = max(last + max(size, stride), kept[axis].stop)
        taps[axis] = 0, whole[axis] - last - size
    options = node.options | {"padding": "VALID"}
    operands = whole, np.pad(weights, taps), *node.inputs[2:]
    y = draft.op(node.op, *operands, shape=whole, dtype="float32", **options)
    for axis, picks in kept.items():
        y = draft.slice(y, axis, picks)
    return y
