"""Merge ops, so that the graph is as lean as one that TensorFlow lowered."""

from dataclasses import dataclass

import numpy as np

from quantkit.importer.onnx import respelling
from quantkit.importer.onnx.curves import fuse_curves
from quantkit.importer.onnx.editor import Editor, Rule
from quantkit.importer.onnx.kernels import KERNELS
from quantkit.ir import Array, Model, Names, Node, check_wiring
from quantkit.ops import OPS, weight_tensor
from quantkit.passes import prune

_ACTIVATIONS = ("RELU", "RELU6", "RELU_N1_TO_1")
_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
_TAKES_ACTIVATION = (*_WEIGHTED, "ADD", "SUB", "MUL", "AVERAGE_POOL_2D", "MAX_POOL_2D")


def fuse(model: Model, names: Names) -> None:
    prune(model)
    for graph in model.graphs:
        fuse_curves(graph)
    for rule in _RULES:
        prune(model)
        for graph in model.graphs:
            Editor(graph, names).apply(rule)
    prune(model)
    check_wiring(model, "fusing ops")


@dataclass(frozen=True)
class _Affine:
    scale: Array
    offset: Array


def _per_channel(node: Node) -> _Affine | None:
    """What an ADD, SUB or MUL by a constant does to each index of the last axis."""
    if node.op not in ("ADD", "SUB", "MUL") or not node.outputs[0].is_float:
        return None
    data = node.input(1).data
    if data is None or data.size != (data.shape or (1,))[-1] or not np.isfinite(data).all():
        return None
    if node.input(0).shape != node.outputs[0].shape:
        return None
    vector = data.reshape(-1)
    if node.op == "MUL":
        return _Affine(vector, np.zeros(1, np.float32))
    return _Affine(np.ones(1, np.float32), vector if node.op == "ADD" else -vector)


def _fold_into_weights(editor: Editor, node: Node) -> None:
    """Biases and batch norms."""
    affine = _per_channel(node)
    layer = affine and editor.producer(node.input(0), *_WEIGHTED)
    weights = layer and weight_tensor(layer)
    if not affine or not layer or not weights or weights.data is None:
        return
    spec = OPS[layer.op].weights
    assert spec is not None and spec.bias is not None
    bias = layer.optional_input(spec.bias)
    old_bias = np.zeros(weights.data.shape[spec.axis]) if bias is None else bias.data
    if old_bias is None:
        return
    scales = node.op == "MUL"
    editor.absorb(node, layer)
    if scales:
        shape = [-1 if axis == spec.axis else 1 for axis in range(weights.data.ndim)]
        node.set_input(spec.input, editor.constant(weights.data * affine.scale.reshape(shape)))
    node.set_input(spec.bias, editor.constant(old_bias * affine.scale + affine.offset))


def _merge_constants(editor: Editor, node: Node) -> None:
    """Two ADDs or two MULs by constants."""
    if _per_channel(node) and node.op != "SUB":
        earlier = editor.producer(node.input(0), node.op)
        if earlier and _per_channel(earlier):
            merged = KERNELS[node.op].compute(earlier.input(1).data, node.input(1).data)
            editor.absorb(node, earlier)
            node.set_input(1, editor.constant(merged))


def _fold_activation(editor: Editor, node: Node) -> None:
    if node.op in _ACTIVATIONS and (earlier := editor.producer(node.input(0), *_TAKES_ACTIVATION)):
        activation = node.op
        editor.absorb(node, earlier)
        node.options["fused_activation_function"] = activation


def _merge_reshapes(editor: Editor, node: Node) -> None:
    if node.op != "RESHAPE":
        return
    if earlier := editor.producer(node.input(0), "RESHAPE", alone=False):
        node.set_input(0, earlier.input(0))
    shape = node.outputs[0].shape or ()
    if node.input(0).shape == shape and shape.count(-1) < 2:
        editor.bypass(node)


def _drop_reduced_axes(editor: Editor, node: Node) -> None:
    """Global pooling and the flattening after it are one MEAN."""
    reducers = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
    if node.op != "RESHAPE" or not (reducer := editor.producer(node.input(0), *reducers)):
        return
    axes = np.asarray(reducer.input(1).data)
    kept = tuple(size for axis, size in enumerate(node.input(0).shape or ()) if axis not in axes)
    if reducer.options["keep_dims"] and kept == node.outputs[0].shape and kept.count(-1) < 2:
        editor.absorb(node, reducer)
        node.options["keep_dims"] = False
        node.outputs[0].name = reducer.name


def _reorder_weights(editor: Editor, node: Node) -> None:
    """A dense layer on a flattened image can read it channels-last, with its columns reordered."""
    if node.op != "FULLY_CONNECTED" or (weights := node.input(1).data) is None:
        return
    flatten = editor.producer(node.input(0), "RESHAPE")
    move = flatten and editor.producer(flatten.input(0), "TRANSPOSE")
    if not flatten or not move:
        return
    order, sizes = np.asarray(move.input(1).data), (move.outputs[0].shape or ())[1:]
    if order[0] != 0 or -1 in sizes or np.prod(sizes) != weights.shape[1]:
        return
    reordered = weights.reshape(-1, *sizes).transpose(np.argsort(order))
    flat = editor.insert(node, "RESHAPE", [move.input(0), flatten.input(1)], like=node.input(0))
    node.set_input(0, flat)
    node.set_input(1, editor.constant(reordered.reshape(weights.shape)))


_RULES: tuple[Rule, ...] = (
    _merge_reshapes,
    *respelling.RULES,
    _drop_reduced_axes,
    _reorder_weights,
    _fold_into_weights,
    _merge_constants,
    _fold_activation,
)
