"""Encode the weights and biases of each layer."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from quantkit import numerics
from quantkit.ir import Array, Node, Quantization
from quantkit.methods.rounding import Grid, Rounded, round_to_nearest
from quantkit.plan import Encoding, Plan
from quantkit.planner.choices import BIAS_CORRECTION, SCALE_SEARCH, Choices
from quantkit.planner.draft import Draft
from quantkit.planner.kernel import Kernel
from quantkit.precision import DYNAMIC_INT4
from quantkit.targets.conditions import INT4_BLOCK

# Kernels cannot shift further, and weights below it could not move the output by a step.
_SMALLEST_MULTIPLIER = 2.0**-28


@dataclass(frozen=True)
class Fitted:
    """A layer's rounded weights, and the bias that goes with them."""

    rounded: Rounded
    bias: Array
    methods: tuple[str, ...] = ()


class WeightEncoder:
    """Layers that read the same weights in the same way get one encoding, stored once."""

    def __init__(self, plan: Plan, draft: Draft, choices: Choices) -> None:
        self._plan, self._draft, self._choices = plan, draft, choices
        self._sharing: dict[Hashable, list[Kernel]] = {}
        self._nearest: dict[Hashable, Rounded] = {}
        self._encodings: dict[Hashable, Encoding] = {}
        self.kernels: dict[Node, Kernel] = {}
        for node, layer in draft.layers.items():
            if layer.precision.weights in numerics.LIMITS and (kernel := Kernel.of(node)):
                self.kernels[node] = kernel
                self._sharing.setdefault(self._key(kernel), []).append(kernel)

    def is_shared(self, kernel: Kernel) -> bool:
        return len(self._sharing[self._key(kernel)]) > 1

    def grid(self, kernel: Kernel) -> Grid:
        floors = [self._smallest_scale(k) for k in self._sharing[self._key(kernel)]]
        return replace(self._plain_grid(kernel), smallest_scale=np.max(floors, axis=0))

    def nearest(self, kernel: Kernel) -> Fitted:
        methods = (SCALE_SEARCH,) * self._searches_scales(kernel)
        return self._corrected(
            kernel, Fitted(self.rounded_to_nearest(kernel), kernel.bias, methods)
        )

    def rounded_to_nearest(self, kernel: Kernel) -> Rounded:
        if (key := self._key(kernel)) not in self._nearest:
            search = self._searches_scales(kernel)
            self._nearest[key] = round_to_nearest(kernel.matrix, self.grid(kernel), search)
        return self._nearest[key]

    def can_reuse(self, kernel: Kernel, fitted: Fitted) -> bool:
        """Whether weights fitted beside other activation scales are legal beside these."""
        scale = fitted.rounded.scale
        return (
            not self.is_shared(kernel)
            and np.all(self.grid(kernel).legal(scale) <= 1.5 * scale).item()
        )

    def store(self, kernel: Kernel, fitted: Fitted) -> None:
        node, precision = kernel.node, self._draft.precision(kernel.node)
        key = self._key(kernel)
        if key not in self._encodings:
            self._encodings[key] = self._weights_encoding(kernel, fitted.rounded)
        encoding = self._encodings[key]
        dequantized = not (precision.static or precision.dynamic)
        self._plan.read[node, kernel.spec.input] = replace(encoding, dequantized=dequantized)
        bias = node.optional_input(kernel.spec.bias)
        if kernel.spec.bias is not None and bias is not None and bias.data is not None:
            if precision.static:
                self._plan.read[node, kernel.spec.bias] = self._bias_encoding(kernel, fitted.bias)
            elif not np.array_equal(fitted.bias, kernel.bias):
                values = fitted.bias.astype(np.float32).reshape(bias.data.shape)
                self._plan.read[node, kernel.spec.bias] = Encoding("float32", values=values)
        for method in fitted.methods:
            self._draft.credit(node, method)

    def _searches_scales(self, kernel: Kernel) -> bool:
        return SCALE_SEARCH in self._choices.methods and self._plain_grid(kernel).dtype == "int4"

    def _plain_grid(self, kernel: Kernel) -> Grid:
        precision, target = self._draft.precision(kernel.node), self._draft.request.target
        per_tensor = self._draft.rule(kernel.node).per_tensor_weights
        if per_tensor or not target.per_channel(kernel.node, precision):
            return Grid(precision.weights, per_tensor=True)
        return Grid(precision.weights, INT4_BLOCK * (precision == DYNAMIC_INT4))

    def _key(self, kernel: Kernel) -> Hashable:
        return id(kernel.weights), kernel.spec.axis, self._plain_grid(kernel)

    def _input_scale(self, kernel: Kernel) -> float:
        assert kernel.spec.source is not None
        return self._plan.read[kernel.node, kernel.spec.source].scale

    def _bias_type(self, kernel: Kernel) -> str:
        return "int64" if self._draft.precision(kernel.node).activations == "int16" else "int32"

    def _smallest_scale(self, kernel: Kernel) -> Array:
        if not self._draft.precision(kernel.node).static:
            return np.zeros(len(kernel.bias))
        # Half of the accumulator is left for the products, and for corrections to the bias.
        for_bias = np.abs(kernel.bias) / np.float64(numerics.LIMITS[self._bias_type(kernel)][1] / 2)
        for_multiplier = self._plan.written[kernel.output].scale * _SMALLEST_MULTIPLIER
        return np.maximum(for_bias, for_multiplier) / self._input_scale(kernel)

    def _corrected(self, kernel: Kernel, fitted: Fitted) -> Fitted:
        """Take the mean effect of the weights' error out through the bias (Nagel et al., 2019)."""
        if BIAS_CORRECTION not in self._choices.methods or not can_fit(kernel):
            return fitted
        channels = self._draft.channels(kernel.source)
        if channels is None or len(channels.mean) != kernel.input_channels:
            return fitted
        grouped = kernel.grouped
        error = grouped - fitted.rounded.real().reshape(grouped.shape)
        bias = fitted.bias + kernel.response(error, channels.mean)
        return Fitted(fitted.rounded, bias, (*fitted.methods, BIAS_CORRECTION))

    def _weights_encoding(self, kernel: Kernel, rounded: Rounded) -> Encoding:
        grid = self._plain_grid(kernel)
        # Dynamic depthwise and grouped kernels are wrong with one scale, so theirs is repeated.
        dynamic = self._draft.precision(kernel.node).dynamic and kernel.window is not None
        if grid.block_size:
            scale = rounded.scale.astype(np.float16)
            quantization = Quantization(scale, np.zeros(1, np.int64), block_size=grid.block_size)
        elif grid.per_tensor and not (dynamic and len(kernel.grouped) > 1):
            quantization = Quantization.per_tensor(rounded.scale.max())
        else:
            scale = rounded.scale.reshape(-1)
            quantization = Quantization(scale, np.zeros(len(scale), np.int64), kernel.spec.axis)
        return Encoding(grid.dtype, quantization, kernel.from_matrix(rounded.integers))

    def _bias_encoding(self, kernel: Kernel, bias: Array) -> Encoding:
        weights = self._encodings[self._key(kernel)].quantization
        assert weights is not None
        scale, dtype = (
            weights.scale * np.float32(self._input_scale(kernel)),
            self._bias_type(kernel),
        )
        values = numerics.quantize(bias, scale, 0, dtype)
        return Encoding(dtype, Quantization(scale, weights.zero_point), values)


def can_fit(kernel: Kernel) -> bool:
    """Whether each output is the same weighted sum of a row of inputs, plus a constant bias."""
    node = kernel.node
    has_bias = node.optional_input(kernel.spec.bias) is not None
    return has_bias and node.op != "TRANSPOSE_CONV" and Kernel.multiplying(node) is not None
