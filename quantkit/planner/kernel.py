"""One view of the weights of convolutions, dense layers and lookups."""

from dataclasses import dataclass

import numpy as np

from quantkit import numerics
from quantkit.ir import Array, Node, Tensor
from quantkit.methods.gains import Reader
from quantkit.methods.patches import Window
from quantkit.ops import OPS, Weights, weight_tensor
from quantkit.planner.draft import Draft


@dataclass(frozen=True)
class Kernel:
    node: Node
    spec: Weights

    @classmethod
    def of(cls, node: Node) -> "Kernel | None":
        """None unless the node's weights are a float constant."""
        spec = OPS[node.op].weights if weight_tensor(node) else None
        return cls(node, spec) if spec else None

    @classmethod
    def multiplying(cls, node: Node) -> "Kernel | None":
        """None unless the node multiplies an activation by constant weights and bias."""
        kernel = cls.of(node)
        if kernel is None or kernel.spec.source is None or kernel.source.data is not None:
            return None
        bias = node.optional_input(kernel.spec.bias)
        return kernel if bias is None or bias.data is not None else None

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
        inputs = 1 if self.spec.axis else self.weights.shape[-1]
        channels = (self.source.shape or (-1,))[-1]
        if channels < 0 or self.node.op == "FULLY_CONNECTED":
            channels = len(matrix) if self.spec.axis else inputs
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
        if self.node.op not in ("CONV_2D", "DEPTHWISE_CONV_2D"):
            return None
        option = self.node.options.get
        return Window(
            (self.weights.shape[1], self.weights.shape[2]),
            (option("stride_h", 1), option("stride_w", 1)),
            (option("dilation_h_factor", 1), option("dilation_w_factor", 1)),
            option("padding", "SAME") == "SAME",
        )

    @property
    def reads_only_input(self) -> bool:
        """Whether no output reads padding, so that an offset in the input moves all alike."""
        window = self.window
        if window is None:
            return self.node.op == "FULLY_CONNECTED"
        return not window.same_padding or window.size == (1, 1)

    def response(self, weights: Array, level: Array) -> Array:
        """Each output of these grouped weights, when each input channel holds one level."""
        levels = level.reshape(len(weights), -1, 1).astype(np.float32)
        return (weights.sum(2) @ levels).reshape(-1)

    def set(self, draft: Draft, matrix: Array | None = None, bias: Array | None = None) -> None:
        if matrix is not None:
            draft.set_constant(self.node, self.spec.input, self.from_matrix(matrix))
        if bias is not None and self.spec.bias is not None:
            draft.set_constant(self.node, self.spec.bias, bias)

    def absorb_input(self, draft: Draft, gain: Array, offset: Array | None = None) -> None:
        """Keep the output as it is, now that the input arrives as x * gain + offset."""
        grouped = self.grouped
        grouped = grouped / gain.astype(np.float32).reshape(len(grouped), 1, 1, -1)
        bias = None if offset is None else self.bias - self.response(grouped, offset)
        self.set(draft, grouped, bias)

    def scale_output(self, draft: Draft, gain: Array) -> None:
        bias = self.bias
        scaled = self.matrix * gain.astype(np.float32)[:, None]
        self.set(draft, scaled, bias * gain if bias.any() else None)

    def as_reader(
        self, draft: Draft, channels: Array, variance: Array, importance: Array | None = None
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
        stored = draft.precision(self.node).weights
        peaks, stride = None, max(1, outputs // 256)
        if groups == 1 and stored in numerics.LIMITS:
            share = np.sqrt(weight[::stride] * stride / signal)
            peaks = np.abs(grouped[0, ::stride]).max(1) * share[:, None]
        largest = numerics.LIMITS[stored][1] if peaks is not None else 0
        return Reader(channels, variance, sensitivity / np.float64(signal), peaks, taps, largest)
