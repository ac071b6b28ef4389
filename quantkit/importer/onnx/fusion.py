"""Merge ops, so that the graph is as lean as one that TensorFlow lowered.

Each rule looks at one node and may rewrite it in place. No rule changes what a tensor holds.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quantkit.importer.onnx.curves import fuse_curves
from quantkit.importer.onnx.kernels import KERNELS
from quantkit.importer.onnx.naming import joined
from quantkit.ir import Array, Graph, Model, Names, Node, Tensor, check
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
            editor = _Editor(graph, names)
            for node in graph.nodes:
                rule(editor, node)
    prune(model)
    check(model, "fusing ops")


class _Editor:
    def __init__(self, graph: Graph, names: Names) -> None:
        self.graph, self._names = graph, names
        self._producers = graph.producers()
        self._uses = graph.uses()

    def producer(self, tensor: Tensor | None, *ops: str, alone: bool = True) -> Node | None:
        """The op that writes a tensor, if it is one of `ops`, and with `alone` has one reader."""
        node = self._producers.get(tensor) if tensor else None
        if tensor is None or node is None or node.op not in ops or node.activation != "NONE":
            return None
        shared = len({user for user, _ in self._uses[tensor]}) > 1 or tensor in self.graph.outputs
        return None if alone and shared else node

    def constant(self, data: Array, dtype: str = "float32") -> Tensor:
        return Tensor.constant(self._names.fresh("constant"), np.asarray(data, dtype))

    def absorb(self, node: Node, earlier: Node) -> None:
        """Make `node` a copy of the op before it, which then has no reader and is pruned."""
        node.outputs[0].name = joined(earlier.outputs[0], node.outputs[0])
        node.op, node.inputs, node.options = earlier.op, list(earlier.inputs), dict(earlier.options)

    def bypass(self, node: Node) -> None:
        """Make the readers of an op that changes nothing read its input."""
        source, result = node.input(0), node.outputs[0]
        for reader, index in self._uses[result]:
            if index < len(reader.inputs) and reader.inputs[index] is result:
                reader.inputs[index] = source
        self._uses[source] += self._uses[result]
        self.graph.outputs = [source if t is result else t for t in self.graph.outputs]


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


def _fold_into_weights(editor: _Editor, node: Node) -> None:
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
        node.inputs[spec.input] = editor.constant(weights.data * affine.scale.reshape(shape))
    node.inputs[spec.bias :] = [editor.constant(old_bias * affine.scale + affine.offset)]


def _merge_constants(editor: _Editor, node: Node) -> None:
    """Two ADDs or two MULs by constants."""
    if _per_channel(node) and node.op != "SUB":
        earlier = editor.producer(node.input(0), node.op)
        if earlier and _per_channel(earlier):
            merged = KERNELS[node.op].compute(earlier.input(1).data, node.input(1).data)
            editor.absorb(node, earlier)
            node.inputs[1] = editor.constant(merged)


def _fold_activation(editor: _Editor, node: Node) -> None:
    if node.op in _ACTIVATIONS and (earlier := editor.producer(node.input(0), *_TAKES_ACTIVATION)):
        activation = node.op
        editor.absorb(node, earlier)
        node.options["fused_activation_function"] = activation


def _multiply_by_rsqrt(editor: _Editor, node: Node) -> None:
    """x / sqrt(v), as in a layer norm. An int8 DIV fails when a divisor rounds to zero."""
    if node.op != "DIV" or not (root := editor.producer(node.input(1), "SQRT")):
        return
    numerator = node.input(0).data
    if numerator is not None and numerator.shape == () and numerator == 1:
        editor.absorb(node, root)
        node.op = "RSQRT"
    else:
        root.op, node.op = "RSQRT", "MUL"
        # It now holds something else, so it must not be taken for the ONNX node's output.
        old = root.outputs[0]
        root.outputs[0] = node.inputs[1] = Tensor(old.name, old.dtype, old.shape)


def _square_difference(editor: _Editor, node: Node) -> None:
    is_square = node.op == "MUL" and node.inputs[0] is node.inputs[1] and node.outputs[0].is_float
    if is_square and (difference := editor.producer(node.input(0), "SUB", alone=False)):
        node.op, node.inputs = "SQUARED_DIFFERENCE", list(difference.inputs)


def _drop_nan_guard(editor: _Editor, node: Node) -> None:
    """PyTorch's attention zeroes the NaNs of a fully masked row. With no mask there are none."""
    test = editor.producer(node.input(0), "NOT_EQUAL") if node.op == "SELECT_V2" else None
    if not test or {*test.inputs} != {node.input(2)} or node.input(1).shape != ():
        return
    softmax = editor.producer(node.input(2), "SOFTMAX", alone=False)
    if softmax and editor.producer(softmax.input(0), "BATCH_MATMUL", alone=False):
        editor.absorb(node, softmax)


def _merge_reshapes(editor: _Editor, node: Node) -> None:
    if node.op != "RESHAPE":
        return
    if earlier := editor.producer(node.input(0), "RESHAPE", alone=False):
        node.inputs[0] = earlier.inputs[0]
    shape = node.outputs[0].shape or ()
    if node.input(0).shape == shape and shape.count(-1) < 2:
        editor.bypass(node)


def _drop_reduced_axes(editor: _Editor, node: Node) -> None:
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


def _reorder_weights(editor: _Editor, node: Node) -> None:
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
    old = flatten.outputs[0]
    flatten.inputs[0] = move.inputs[0]
    flatten.outputs[0] = node.inputs[0] = Tensor(old.name, old.dtype, old.shape)
    node.inputs[1] = editor.constant(reordered.reshape(weights.shape))


_RULES: tuple[Callable[[_Editor, Node], None], ...] = (
    _merge_reshapes,
    _drop_reduced_axes,
    _drop_nan_guard,
    _reorder_weights,
    _multiply_by_rsqrt,
    _square_difference,
    _fold_into_weights,
    _merge_constants,
    _fold_activation,
)
