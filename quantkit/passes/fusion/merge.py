"""Merge two ops in a row into one."""

import numpy as np

from quantkit.ir import Node
from quantkit.passes.fusion.editor import Editor
from quantkit.passes.fusion.operands import channel_step, kept_axes


def constants(editor: Editor) -> None:
    """Two ADDs or two MULs by constants."""
    for node in editor.nodes("ADD", "MUL", activated=True):
        second = channel_step(editor, node)
        earlier = second and editor.producer(second.source, node.op)
        first = earlier and channel_step(editor, earlier)
        if not first or not second:
            continue
        with np.errstate(over="ignore"):
            merged = (np.add if node.op == "ADD" else np.multiply)(first.constant, second.constant)
        # Zero times two large factors is zero, but times infinity it is not.
        if node.op == "ADD" or np.isfinite(merged).all():
            editor.absorb(node, first.node)
            node.inputs = [first.source, editor.constant(node, merged)]


def reshapes(editor: Editor) -> None:
    """Only the last of a run counts, and not even that if it gives the shape of the first input."""
    for node in editor.nodes("RESHAPE"):
        if earlier := editor.producer(node.input(0), "RESHAPE", alone=False):
            editor.rewrite(node, node.op, [earlier.input(0), *node.inputs[1:]], **node.options)
        if _certainly_gives(node, node.input(0).shape):
            editor.bypass(node)


def flattened_reductions(editor: Editor) -> None:
    """Global pooling and the flattening after it are one MEAN."""
    for node in editor.nodes("RESHAPE"):
        reducer = editor.producer(node.input(0), "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
        if not reducer or not (axes := kept_axes(reducer)) or not (shape := node.input(0).shape):
            continue
        if _certainly_gives(node, tuple(n for axis, n in enumerate(shape) if axis not in axes)):
            editor.absorb(node, reducer)
            node.options["keep_dims"] = False


def _certainly_gives(reshape: Node, shape: tuple[int, ...] | None) -> bool:
    """Whether its result has `shape`, which is one of as many values as its input has."""
    if shape == () and (target := reshape.optional_input(1)) and target.shape != (0,):
        # A file may not tell a scalar from a tensor of unknown rank.
        return False
    return shape is not None and reshape.outputs[0].shape == shape and shape.count(-1) < 2
