"""One view of convolutions, dense layers and lookups, and of those that share their weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from quantkit import numerics
from quantkit.ir import Array, Model, Node, Tensor
from quantkit.ir.parameters import Parameter
from quantkit.mathematics.gains import Reader
from quantkit.mathematics.patches import Window
from quantkit.ops import WEIGHTS, Weights, weight_tensor
from quantkit.working.copy import WorkingCopy


@dataclass(frozen=True)
class WeightLayer:
    """One use of a parameter as weights."""

    node: Node
    spec: Weights

    @classmethod
    def of(cls, node: Node) -> "WeightLayer | None":
        """None unless the node's weights are a float constant."""
        return cls(node, WEIGHTS[node.op]) if weight_tensor(node) else None

    @classmethod
    def multiplying(cls, node: Node) -> "WeightLayer | None":
        """None unless the node multiplies an activation by constant weights and bias."""
        layer = cls.of(node)
        if layer is None or layer.spec.source is None or layer.source.data is not None:
            return None
        bias = node.optional_input(layer.spec.bias)
        return layer if bias is None or bias.data is not None else None

    @property
    def weights(self) -> Array:
        data = self.node.input(self.spec.input).data
        assert data is not None
        return data

    @property
    def source(self) -> Tensor:
        assert self.spec.source is not None
        return self.node.input(self.spec.source)

    @property
    def output(self) -> Tensor:
        return self.node.outputs[0]

    @property
    def matrix(self) -> Array:
        """A row for each output channel."""
        weights = self.weights
        return np.moveaxis(weights, self.spec.axis, 0).reshape(weights.shape[self.spec.axis], -1)

    def from_matrix(self, matrix: Array) -> Array:
        shape = np.moveaxis(self.weights, self.spec.axis, 0).shape
        return np.ascontiguousarray(np.moveaxis(matrix.reshape(shape), 0, self.spec.axis))

    @property
    def grouped(self) -> Array:
        """Of shape (groups, outputs of a group, taps, input channels of a group)."""
        matrix = self.matrix
        axis = self.spec.layout.find("I")
        inputs = 1 if axis < 0 else self.weights.shape[axis]
        channels = (self.source.shape or (-1,))[-1]
        if channels < 0 or self.spec.kind == "dense":
            channels = len(matrix) if axis < 0 else inputs
        return matrix.reshape(channels // inputs, -1, matrix.shape[1] // inputs, inputs)

    @property
    def input_channels(self) -> int:
        groups, _, _, inputs = self.grouped.shape
        return int(groups * inputs)

    @property
    def bias(self) -> Array:
        tensor = self.node.optional_input(self.spec.bias)
        rows = self.weights.shape[self.spec.axis]
        if tensor is None or tensor.data is None:
            return np.zeros(rows, np.float32)
        return np.broadcast_to(tensor.data.reshape(-1), rows)

    @property
    def window(self) -> Window | None:
        return self._geometry if self.spec.kind == "convolution" else None

    def patches(self, source: Array, output_shape: Array | None = None) -> Array:
        """The inputs of each output position, of shape (*positions, *window, channels).

        A transposed convolution needs the shape that it is asked for.
        """
        if self.spec.kind == "dense":
            return source.reshape(-1, self.matrix.shape[1])
        if output_shape is None:
            return self._geometry.patches(source)
        return self._geometry.transposed_patches(source, output_shape[1:-1].tolist())

    @property
    def _geometry(self) -> Window:
        option, layout = self.node.options.get, self.spec.layout.lower()
        axes = [axis for axis in layout if axis in "dhw"]
        return Window(
            tuple(self.weights.shape[layout.index(axis)] for axis in axes),
            tuple(option(f"stride_{axis}", 1) for axis in axes),
            tuple(option(f"dilation_{axis}_factor", 1) for axis in axes),
            option("padding", "SAME") == "SAME",
        )

    @property
    def reads_only_input(self) -> bool:
        """Whether no output reads padding, so that an offset in the input moves all alike."""
        window = self.window
        if window is None:
            return self.spec.kind == "dense"
        return not window.same_padding or max(window.size) == 1

    @property
    def sums_rows(self) -> bool:
        """Whether each output is the same weighted sum of a row of inputs, plus a constant bias."""
        multiplies = WeightLayer.multiplying(self.node) is not None
        return multiplies and self.node.optional_input(self.spec.bias) is not None

    def pinned_steps(self, model: Model) -> Array | None:
        """The matrix of integers that the source brought, if it did and TFLite can hold them."""
        pin = model.constant_pins.of(self.weights)
        return pin.steps(self.matrix) if pin else None

    def parameter(self, work: WorkingCopy) -> Parameter:
        return work.parameters.of(self.node.input(self.spec.input))

    def response(self, weights: Array, level: Array) -> Array:
        """Each output of these grouped weights, when each input channel holds one level."""
        levels = level.reshape(len(weights), -1, 1).astype(np.float32)
        return (weights.sum(2) @ levels).reshape(-1)

    def set_bias(self, work: WorkingCopy, bias: Array) -> None:
        assert self.spec.bias is not None
        work.set_constant(self.node, self.spec.bias, bias)

    def as_reader(
        self, work: WorkingCopy, channels: Array, variance: Array, importance: Array | None = None
    ) -> Reader:
        """For the noise model. `importance` weighs the noise in each output channel."""
        grouped = self.grouped
        groups, outputs, taps, _ = grouped.shape
        weight = np.ones(groups * outputs) if importance is None else importance
        sensitivity = np.einsum(
            "goti,goti,go->gi", grouped, grouped, weight.reshape(groups, -1).astype(np.float32)
        ).reshape(-1)
        # Noise counts by its share of the layer's signal.
        signal = float(sensitivity @ variance) or 1.0
        stored = work.precision(self.node).weights
        peaks, stride = None, max(1, outputs // 256)
        if groups == 1 and stored.integer:
            share = np.sqrt(weight[::stride] * stride / signal)
            peaks = np.abs(grouped[0, ::stride]).max(1) * share[:, None]
        largest = numerics.weight_limits(stored.bits)[1] if peaks is not None else 0
        return Reader(channels, variance, sensitivity / np.float64(signal), peaks, taps, largest)


@dataclass(eq=False)
class TiedLayers:
    """All the layers that multiply by one parameter, in any signature. Often there is only one.

    A method pools its statistics over them, and changes the parameter once.
    """

    layers: list[WeightLayer]
    # The lookups that read it as their table, and must be told of a change.
    lookups: list[Node]
    # Why no method may change it; empty if one may.
    obstacle: str = ""

    @property
    def nodes(self) -> list[Node]:
        return [layer.node for layer in self.layers]

    def set_matrix(self, work: WorkingCopy, matrix: Array) -> None:
        inputs = [(node, WEIGHTS[node.op].input) for node in self.nodes + self.lookups]
        work.parameters.assign(inputs, self.layers[0].from_matrix(matrix), work.names)

    def absorb_input(
        self, work: WorkingCopy, gain: Array, offsets: Mapping[Tensor, Array] | None = None
    ) -> None:
        """Keep the outputs as they are, now that each input arrives as x * gain + its offset."""
        grouped = self.layers[0].grouped
        grouped = grouped / gain.astype(np.float32).reshape(len(grouped), 1, 1, -1)
        self.set_matrix(work, grouped)
        for layer in self.layers:
            if offsets:
                layer.set_bias(work, layer.bias - layer.response(grouped, offsets[layer.source]))

    def scale_output(self, work: WorkingCopy, gain: Array) -> None:
        self.set_matrix(work, self.layers[0].matrix * gain.astype(np.float32)[:, None])
        for layer in self.layers:
            if layer.bias.any():
                layer.set_bias(work, layer.bias * gain)


def tied_layers(work: WorkingCopy) -> list[TiedLayers]:
    """Every multiplying layer of the model, by parameter, in the order of first use."""
    by_parameter: dict[Parameter, list[WeightLayer]] = {}
    for layer in filter(None, map(WeightLayer.multiplying, work.model.nodes())):
        by_parameter.setdefault(layer.parameter(work), []).append(layer)
    return [_tie(work, parameter, layers) for parameter, layers in by_parameter.items()]


def _tie(work: WorkingCopy, parameter: Parameter, layers: list[WeightLayer]) -> TiedLayers:
    own = {(layer.node, layer.spec.input) for layer in layers}
    others = [use[0] for use in parameter.uses if use not in own and isinstance(use[0], Node)]
    lookups = [node for node in others if node.op in WEIGHTS and WEIGHTS[node.op].kind == "lookup"]
    # Beside an integer kernel, any other reader has a copy of its own in the file anyway.
    precisions = [work.precision(layer.node) for layer in layers]
    copied = all(precision.static or precision.dynamic for precision in precisions)
    if layers[0].pinned_steps(work.model) is not None:
        return TiedLayers(layers, lookups, "the source has quantized its weights")
    if len({(layer.spec.layout, layer.grouped.shape) for layer in layers}) > 1:
        return TiedLayers(layers, lookups, "the layers that share its weights read them unalike")
    if len(others) > len(lookups) and not copied:
        return TiedLayers(layers, lookups, "another kind of op shares its stored weights")
    return TiedLayers(layers, lookups)
