"""Follow each output channel of a weight layer through the ops that commute with a gain."""

import math
from collections.abc import Iterable

import numpy as np

from quantkit.ir import Array, Node, Tensor
from quantkit.ops import RESHAPES, SHAPE_READERS, op_names
from quantkit.partition import Partition
from quantkit.working.copy import WorkingCopy
from quantkit.working.weight_layers import TiedLayers, WeightLayer

# The channel of every value whose scale cannot change.
FIXED = 0

_KEEP_CHANNELS = frozenset(
    op_names(
        """ABS AVERAGE_POOL_2D BATCH_TO_SPACE_ND LEAKY_RELU MAX_POOL_2D NEG PRELU RELU RELU6
        RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SPACE_TO_BATCH_ND"""
    )
)
# These keep the channels if the last axis keeps its size.
_KEEP_WIDTH = frozenset({"PAD", "MIRROR_PAD", "SLICE", "TILE"})
_REDUCTIONS = frozenset({"MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"})
_ELEMENTWISE = frozenset({"ADD", "SUB", "MAXIMUM", "MINIMUM"})
_COMMUTING_ACTIVATIONS = ("NONE", "RELU", "RELU6")


class ChannelFlow:
    """Numbers the channels of a model, so that channels with one number must share a gain.

    Gains can pass through the weights of the layers in `tied`, and through no others.
    """

    def __init__(self, work: WorkingCopy, tied: Iterable[TiedLayers]) -> None:
        self._work = work
        self.tied = {layer.node: group for group in tied for layer in group.layers}
        self._same, self._count = Partition[int](), 1
        self._inputs: dict[TiedLayers, Array] = {}
        self._outputs: dict[TiedLayers, Array] = {}
        self.channels: dict[Tensor, Array] = {}
        self.writers: list[WeightLayer] = []
        self.readers: list[WeightLayer] = []
        # Outputs of a RELU6, whose limit does not move with the gain.
        self.capped: list[Tensor] = []
        for node in work.model.nodes():
            self._visit(node)
        for tensor in (tensor for graph in work.model.graphs for tensor in graph.outputs):
            self._fix(tensor)
        numbers = np.array([self._same.find(number) for number in range(self._count)])
        numbers[numbers == numbers[FIXED]] = FIXED
        self.channels = {tensor: numbers[ids] for tensor, ids in self.channels.items()}

    def _visit(self, node: Node) -> None:
        passed: list[Tensor] = []
        if node in self.tied and (layer := WeightLayer.of(node)):
            passed = self._multiply(layer, self.tied[node])
        elif node.op in SHAPE_READERS:
            return
        elif node.outputs and any(tensor in self.channels for tensor in node.operands):
            passed = self._pass_through(node)
        for tensor in node.operands:
            if tensor not in passed:
                self._fix(tensor)
        for tensor in node.outputs:
            if node.activation not in _COMMUTING_ACTIVATIONS or self._work.rule(node).output_range:
                self._fix(tensor)
            elif "RELU6" in (node.op, node.activation) and tensor in self.channels:
                self.capped.append(tensor)

    def _multiply(self, layer: WeightLayer, tied: TiedLayers) -> list[Tensor]:
        """Every use of a parameter takes the same gains off its inputs, and puts the same on."""
        reads = layer.source in self.channels and _width(layer.source) == layer.input_channels
        inputs = self.channels[layer.source] if reads else np.full(layer.input_channels, FIXED)
        self._join([self._inputs.setdefault(tied, inputs), inputs])
        if tied not in self._outputs:
            self._outputs[tied] = np.arange(len(layer.bias)) + self._count
            self._count += len(layer.bias)
        if _width(layer.output) == len(layer.bias):
            self.writers.append(layer)
            self.channels[layer.output] = self._outputs[tied]
        else:
            self._same.join([FIXED, *self._outputs[tied].tolist()])
        self.readers += [layer] * reads
        return [layer.source] * reads

    def _join(self, numbers: list[Array]) -> None:
        if any(other is not numbers[0] for other in numbers):
            for same in zip(*(n.tolist() for n in numbers), strict=True):
                self._same.join(same)

    def _pass_through(self, node: Node) -> list[Tensor]:
        """Number the outputs' channels, and return the inputs that they come from."""
        output, width = node.outputs[0], _width(node.outputs[0])
        sources = [tensor for tensor in node.operands if tensor.is_float]
        if not width or not all(map(_width, [t for t in sources if t.data is None])):
            return []
        if node.op == "MUL":
            sources = self._linear_factor(node, width)
        elif node.op == "PRELU":
            sources = sources[:1]
        if not sources:
            return []
        numbers = [self.channels.get(t, np.full(_width(t) or 1, FIXED)) for t in sources]
        first = numbers[0]
        if node.op == "CONCATENATION" and _on_last_axis(node.options.get("axis", 0), output):
            self.channels[output] = np.concatenate(numbers)
        elif node.op in _ELEMENTWISE | {"CONCATENATION"} and all(len(n) == width for n in numbers):
            self._join(numbers)
            self.channels[output] = first
        elif node.op in ("SPLIT", "SPLIT_V") and sum(map(_width, node.outputs)) == len(first):
            ends = np.cumsum([_width(tensor) for tensor in node.outputs])
            self.channels |= zip(node.outputs, np.split(first, ends[:-1]), strict=True)
        elif node.op in RESHAPES and width % len(first) == 0:
            self.channels[output] = np.tile(first, width // len(first))
        elif width == len(first) and _keeps_channels(node):
            self.channels[output] = first
        else:
            return []
        return sources

    def _linear_factor(self, node: Node, width: int) -> list[Tensor]:
        """A product follows a gain on one factor. The smaller, or the second, is the gate."""
        free = [t for t in node.operands if t in self.channels and _width(t) == width]
        if not free or node.input(0) is node.input(1):
            return []
        return [max(free, key=lambda tensor: math.prod(tensor.allocated_shape))]

    def _fix(self, tensor: Tensor) -> None:
        if tensor in self.channels:
            self._same.join([FIXED, *self.channels[tensor].tolist()])


def _keeps_channels(node: Node) -> bool:
    if node.op in _REDUCTIONS:
        axes = node.input(1).data
        return axes is not None and not any(_on_last_axis(a, node.input(0)) for a in axes.flat)
    return node.op in _KEEP_CHANNELS | _KEEP_WIDTH | {"MUL"}


def _on_last_axis(axis: int, tensor: Tensor) -> bool:
    return axis in (-1, len(tensor.shape or ()) - 1)


def _width(tensor: Tensor) -> int:
    """The size of the last axis, or 0 if it is unknown."""
    return max(tensor.shape[-1], 0) if tensor.shape else 0
