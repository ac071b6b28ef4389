"""Encode each parameter once for all the layers that read it alike, and each layer's bias."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from quantkit import numerics
from quantkit.calibrator.fingerprint import fingerprint
from quantkit.ir import Array, Node, Quantization
from quantkit.ir.parameters import Parameter
from quantkit.mathematics.rounding import Grid, Rounded, round_to_nearest
from quantkit.methods.bias_correction import BIAS_CORRECTION
from quantkit.methods.method import Method
from quantkit.plan import Encoding, Plan
from quantkit.precision import WeightFormat
from quantkit.targets.older import OlderTarget
from quantkit.working.copy import WorkingCopy
from quantkit.working.weight_layers import WeightLayer

# Kernels cannot shift further, and weights below it could not move the output by a step.
_SMALLEST_MULTIPLIER = 2.0**-28


class Stored(NamedTuple):
    """A parameter in one of the forms that the file holds it in."""

    parameter: Parameter
    axis: int
    format: WeightFormat


@dataclass(frozen=True)
class Fitted:
    """Rounded weights, the method that rounded them, and what was measured for some biases."""

    rounded: Rounded
    method: str | None = None
    corrections: Mapping[Node, Array] = field(default_factory=dict)


class WeightEncoder:
    def __init__(self, plan: Plan, work: WorkingCopy, methods: Sequence[Method]) -> None:
        self.plan, self.work, self._methods = plan, work, methods
        self.readers: dict[Stored, list[WeightLayer]] = {}
        for node, account in work.layers.items():
            if account.precision.weights.integer and (layer := WeightLayer.of(node)):
                form = work.request.target.weight_format(node, account.precision)
                if work.request.per_tensor or work.rule(node).per_tensor_weights:
                    form = form.with_one_scale()
                stored = Stored(layer.parameter(work), layer.spec.axis, form)
                self.readers.setdefault(stored, []).append(layer)

    def grid(self, stored: Stored) -> Grid:
        floors = [self._smallest_scale(layer) for layer in self.readers[stored]]
        return Grid(stored.format, np.max(floors, axis=0), self.work.request.per_tensor)

    def without_samples(self, stored: Stored) -> Fitted:
        """Candidates share a rounding, unless a floor that their activations set has bound it."""
        grid, rounders = self.grid(stored), [m for m in self._methods if m.round_weights]
        floor, key = np.reshape(grid.smallest_scale, (-1, 1)), (stored, *rounders)
        known: Fitted | None = self.work.roundings.get(key)
        if known and np.all(known.rounded.scale > 2 * floor):
            return known
        fitted = _rounded_by(rounders, self.readers[stored][0].matrix, grid)
        if not stored.format.table and np.all(fitted.rounded.scale > 2 * floor):
            self.work.roundings[key] = fitted
        return fitted

    def can_reuse(self, stored: Stored, fitted: Fitted) -> bool:
        """Whether weights fitted beside other activation scales are legal beside these."""
        scale = fitted.rounded.scale
        return bool(np.all(self.grid(stored).legal(scale) <= 1.5 * scale))

    def store(self, stored: Stored, fitted: Fitted) -> None:
        encoding = self._weights_encoding(stored, fitted.rounded)
        for layer in self.readers[stored]:
            node, precision = layer.node, self.work.precision(layer.node)
            self.plan.read[node, layer.spec.input] = encoding
            if not (precision.static or self.work.request.target.is_hybrid(precision)):
                self.plan.dequantized.add((node, layer.spec.input))
            if fitted.method:
                self.work.credit(node, fitted.method)
            self._store_bias(layer, self._corrected_bias(layer, fitted), encoding)

    def causes(self) -> object:
        """For the journal: all that a fit of these weights depends on, but for the samples."""
        plan, request = self.plan, self.work.request
        encodings = (x for x in (*plan.written.values(), *plan.read.values()) if x.quantization)
        return (
            fingerprint(plan.model),
            [(x.dtype, x.quantization and x.quantization.key()) for x in encodings],
            [(layer.name, layer.precision.name) for layer in plan.layers.values()],
            [stored.format for stored in self.readers],
            [method.name for method in self._methods],
            (request.effort, request.per_tensor, request.target.name),
        )

    def encoded(self, stored: Stored, fitted: Fitted) -> list[Any]:
        """For the journal."""
        corrections = [fitted.corrections.get(layer.node) for layer in self.readers[stored]]
        rounded, number = fitted.rounded, list(self.readers).index(stored)
        return [number, rounded.integers, rounded.scale, fitted.method, corrections]

    def decoded(self, entry: list[Any]) -> tuple[Stored, Fitted]:
        number, integers, scale, method, corrections = entry
        stored = list(self.readers)[number]
        pairs = zip(self.readers[stored], corrections, strict=True)
        known = {layer.node: correction for layer, correction in pairs if correction is not None}
        return stored, Fitted(Rounded(integers, scale), method, known)

    def _corrected_bias(self, layer: WeightLayer, fitted: Fitted) -> Array:
        if layer.node in fitted.corrections:
            self.work.credit(layer.node, BIAS_CORRECTION.name)
            return layer.bias + fitted.corrections[layer.node]
        for method in self._methods:
            change = (
                method.correct_bias(self.work, layer, fitted.rounded)
                if method.correct_bias
                else None
            )
            if change is not None:
                self.work.credit(layer.node, method.name)
                return layer.bias + change
        return layer.bias

    def _store_bias(self, layer: WeightLayer, bias: Array, weights: Encoding) -> None:
        node, index, tensor = (
            layer.node,
            layer.spec.bias,
            layer.node.optional_input(layer.spec.bias),
        )
        if index is None or tensor is None or tensor.data is None:
            return
        if self.work.precision(node).static:
            assert weights.quantization is not None
            scale = weights.quantization.scale * np.float32(self._input_scale(layer))
            dtype = self._bias_type(layer)
            quantization = Quantization(scale, weights.quantization.zero_point)
            values = numerics.quantize(bias, scale, 0, dtype)
            self.plan.read[node, index] = Encoding(dtype, quantization, values)
        elif not np.array_equal(bias, layer.bias):
            values = bias.astype(np.float32).reshape(tensor.data.shape)
            self.plan.read[node, index] = Encoding("float32", values=values)

    def _input_scale(self, layer: WeightLayer) -> float:
        assert layer.spec.source is not None
        return self.plan.read[layer.node, layer.spec.source].scale

    def _bias_type(self, layer: WeightLayer) -> str:
        return "int64" if self.work.precision(layer.node).activations == "int16" else "int32"

    def _smallest_scale(self, layer: WeightLayer) -> Array:
        if not self.work.precision(layer.node).static:
            return np.zeros(len(layer.bias))
        # Half of the accumulator is left for the products, and for corrections to the bias.
        for_bias = np.abs(layer.bias) / np.float64(numerics.LIMITS[self._bias_type(layer)][1] / 2)
        for_multiplier = self.plan.written[layer.output].scale * _SMALLEST_MULTIPLIER
        return np.maximum(for_bias, for_multiplier) / self._input_scale(layer)

    def _weights_encoding(self, stored: Stored, rounded: Rounded) -> Encoding:
        form, layers = stored.format, self.readers[stored]
        # Dynamic depthwise and grouped kernels are wrong with one scale, so theirs is repeated.
        repeated = any(
            self.work.request.target.is_hybrid(self.work.precision(layer.node))
            and layer.window
            and len(layer.grouped) > 1
            for layer in layers
        )
        if form.per_tensor and not repeated:
            quantization = Quantization.per_tensor(rounded.scale.max())
        else:
            scale = rounded.scale
            if isinstance(target := self.work.request.target, OlderTarget):
                for layer in layers:
                    scale = target.unequal_scales(
                        layer.node, self.work.precision(layer.node), scale
                    )
            quantization = Quantization.of_rows(scale, form.block, stored.axis)
        values = layers[0].from_matrix(rounded.integers)
        return Encoding(form.dtype, quantization, values, form.bits if form.table else 0)


def _rounded_by(methods: Sequence[Method], matrix: Array, grid: Grid) -> Fitted:
    for method in methods:
        if method.round_weights and (rounded := method.round_weights(matrix, grid)):
            return Fitted(rounded, method.name)
    return Fitted(round_to_nearest(matrix, grid))
