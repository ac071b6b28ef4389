"""What the constant operands of an op say."""

from dataclasses import dataclass

import numpy as np

from quantkit.ir import Array, Node, Tensor
from quantkit.passes.fusion.editor import Editor


@dataclass(frozen=True)
class ChannelStep:
    """An ADD, SUB or MUL of `source` by one constant for each index of its last axis."""

    node: Node
    source: Tensor
    constant: Array


def channel_step(editor: Editor, node: Node) -> ChannelStep | None:
    if not editor.matches(node, ("ADD", "SUB", "MUL"), activated=True):
        return None
    if not node.outputs[0].is_float or not (operands := editor.constant_operand(node)):
        return None
    source, data = operands[0], np.asarray(operands[1].data)
    keeps_shape = source.shape == node.outputs[0].shape and data.ndim <= len(source.shape or ())
    if keeps_shape and is_vector(data) and np.isfinite(data).all():
        return ChannelStep(node, source, data)
    return None


def is_vector(data: Array) -> bool:
    """Whether it varies along its last axis at most."""
    return bool(data.size == (data.shape or (1,))[-1])


def listed_axes(node: Node) -> list[int]:
    """The axes that a reduction or a TRANSPOSE is given, counted from 0. Empty if not known."""
    axes, rank = node.optional_input(1), len(node.input(0).shape or ())
    listed = [] if axes is None or axes.data is None else axes.data.reshape(-1).tolist()
    return [axis % rank for axis in listed] if all(-rank <= a < rank for a in listed) else []


def kept_axes(reducer: Node) -> set[int]:
    """The axes that a reduction leaves at size 1, so that its result lines up with its input."""
    return set(listed_axes(reducer)) if reducer.options.get("keep_dims") else set()
