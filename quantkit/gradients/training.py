"""Refine integers, scales and biases by gradient, so that a network follows its float self.

Each block is held to the float block's output, as in BRECQ (Li et al., 2021), and the last to the
model's, as in PD-Quant (Liu et al., 2023). All blocks learn at once, so no activations are stored
and each step can take freshly varied samples. Gradients pass straight through the rounding.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from quantkit import numerics
from quantkit.gradients.lesson import Lesson, Refined, Trainable
from quantkit.gradients.ops import ACTIVATIONS, SPELLINGS
from quantkit.ir import Array, Node, Tensor
from quantkit.mathematics import tables
from quantkit.mathematics.rounding import Rounded
from quantkit.ops import WEIGHTS

# Adam's first rates. Narrow weights move in steps of their grid, and 8-bit ones in two.
_RATE_OF_INTEGERS, _RATE_OF_8_BITS = 0.02, 0.003
# As a share of a scale, and of the deviation of a layer's outputs.
_RATE_OF_SCALES = _RATE_OF_BIASES = 5e-4
# An integer changes only if the mean gradient is over about half this share of its noise.
_PULL = 0.25
# How much the blocks' errors count together, with the outputs' at 1.
_BLOCKS = 0.2
_VARIED_SHARE = 0.6

_Constants = Mapping[tuple[Node, int], Any]


class _Matrix:
    """The variables of one matrix."""

    def __init__(self, trainable: Trainable) -> None:
        self._given, form = trainable, trainable.format
        integers, scale = trainable.rounded.integers, trainable.rounded.scale
        self._levels = tables.levels_of(integers, form) if form.table else None
        self._limits = numerics.weight_limits(8 if form.table else form.bits)
        # The variables count in strides: the mean distance between a weight's choices.
        gap = 1.0 if self._levels is None else np.diff(self._levels).mean(1, keepdims=True)
        self._stride = np.float32(np.maximum(gap, 1) if form.narrow else 2.0)
        self._scale = np.repeat(scale, form.block or 1, 1)
        self._latent = tf.Variable(integers / self._stride, dtype=tf.float32)
        self._first = trainable.rounded.real()
        self._log_gain = tf.Variable(tf.zeros((1 if form.per_tensor else len(scale), 1)))
        self._shifts = {node: tf.Variable(tf.zeros(len(scale))) for node in trainable.biases}
        self.rates = [(self._latent, _RATE_OF_INTEGERS if form.narrow else _RATE_OF_8_BITS)]
        self.rates += [(shift, _RATE_OF_BIASES) for shift in self._shifts.values()]
        # A block's scale is too coarse a number to follow small changes.
        self.rates += [] if form.block else [(self._log_gain, _RATE_OF_SCALES)]

    def constants(self, deviations: Mapping[Tensor, float]) -> _Constants:
        """The weights and the bias that each layer reads."""
        matrix, found = self._real(), {}
        for node, bias in zip(self._shifts, self._biases(matrix, deviations), strict=True):
            spec = WEIGHTS[node.op]
            assert spec.bias is not None
            shape = list(node.input(spec.input).allocated_shape)
            rows_first = tf.reshape(matrix, [shape.pop(spec.axis), *shape])
            axes = np.insert(np.arange(1, len(shape) + 1), spec.axis, 0)
            found[node, spec.input], found[node, spec.bias] = tf.transpose(rows_first, axes), bias
        return found

    def settle(self, share: Any) -> None:
        """Draw weights back to their integers, so that only a steady gradient changes one."""
        if self._given.format.narrow:
            nearest = self._nearest(self._latent * self._stride) / self._stride
            self._latent.assign_add((nearest - self._latent) * (share * _RATE_OF_INTEGERS * _PULL))

    def refined(self, deviations: Mapping[Tensor, float]) -> Refined:
        integers = self._nearest(self._latent * self._stride).numpy().astype(np.int8)
        scale = self._given.rounded.scale * np.exp(self._log_gain.numpy())
        biases = [bias.numpy() for bias in self._biases(self._real(), deviations)]
        return Refined(Rounded(integers, scale), biases)

    def _real(self) -> Any:
        latent = self._latent * self._stride
        integers = latent + tf.stop_gradient(self._nearest(latent) - latent)
        return integers * (self._scale * tf.exp(self._log_gain))

    def _biases(self, matrix: Any, deviations: Mapping[Tensor, float]) -> list[Any]:
        """Each takes up what the weights' change does to its mean, which would swamp the rest."""
        biases = []
        for node, shift in self._shifts.items():
            means = self._given.means[node]
            change = tf.reshape(matrix - self._first, [len(means), -1, means.shape[2]])
            drift = tf.reshape(tf.matmul(change, means, transpose_b=True), [-1])
            biases.append(self._given.biases[node] - drift + shift * deviations[node.outputs[0]])
        return biases

    def _nearest(self, latent: Any) -> Any:
        if self._levels is None:
            return tf.clip_by_value(tf.round(latent), *self._limits)
        middles = (self._levels[:, 1:] + self._levels[:, :-1]) / 2
        return tf.gather(self._levels, tf.searchsorted(middles, latent), batch_dims=1)


class Training:
    """The session of a worker. `begin` it, then `advance` it until it is no longer worth it."""

    def ops(self) -> set[str]:
        return set(SPELLINGS)

    def begin(self, lesson: Lesson) -> float:
        """The outputs' error on the tuning calls, as a share of their energy."""
        self._lesson, self._done, self._generator = lesson, 0, np.random.default_rng(0)
        # Shapes must be known while tracing, so what never varies is a constant.
        self._fixed = {
            tensor: rows[0]
            for tensor, rows in lesson.fit.items()
            if not tensor.is_float
            and (rows == rows[0]).all()
            and (lesson.tune[tensor] == rows[0]).all()
        }
        self._inputs = [tensor for tensor in lesson.fit if tensor not in self._fixed]
        self._matrices = [_Matrix(trainable) for trainable in lesson.trainables]
        self._rates = [pair for matrix in self._matrices for pair in matrix.rates]
        self._moments = [[tf.Variable(tf.zeros_like(v)) for _ in "mv"] for v, _ in self._rates]
        self._watched = [*lesson.ends, *lesson.block_ends]
        self._measure_teacher()
        self._step, self._errors = tf.function(self._take_step), tf.function(self._relative_errors)
        return self._tuning_error()

    def advance(self, steps: int) -> float:
        lesson, generator = self._lesson, self._generator
        for _ in range(steps):
            self._done += 1
            calls = generator.integers(len(lesson.fit[self._inputs[0]]), size=lesson.batch)
            batch = [
                np.stack([self._varied(t, lesson.fit[t][c]) for c in calls]) for t in self._inputs
            ]
            share = (1 + math.cos(math.pi * self._done / lesson.steps)) / 2
            # Adam's first steps have the same size whatever the gradient, so they are kept short.
            share *= min(1, 20 * self._done / lesson.steps)
            self._step(batch, tf.constant(share, tf.float32), tf.constant(self._done, tf.float32))
        return self._tuning_error()

    def result(self) -> list[Refined]:
        return [matrix.refined(self._deviations) for matrix in self._matrices]

    def _varied(self, tensor: Tensor, value: Array) -> Array:
        if tensor in self._lesson.graph.inputs and self._generator.random() < _VARIED_SHARE:
            return self._lesson.vary(value, self._generator)
        return value

    def _measure_teacher(self) -> None:
        """How far each layer's output and each watched tensor vary, which sets their units."""
        layers = [node.outputs[0] for x in self._lesson.trainables for node in x.biases]
        first = [self._lesson.fit[t][: self._lesson.batch] for t in self._inputs]
        found = tf.function(lambda batch: self._run(batch, None, self._watched + layers))(first)
        spreads = [float(np.std(values)) or 1.0 for values in found]
        self._deviations = dict(zip(self._watched + layers, spreads, strict=True))

    def _run(self, batch: list[Any], constants: _Constants | None, wanted: list[Tensor]) -> Any:
        """With no `constants`, the float network runs."""

        def call(inputs: list[Any]) -> list[Any]:
            values = self._fixed | dict(zip(self._inputs, inputs, strict=True))
            for node in self._lesson.nodes:
                operands = [
                    (constants or {}).get((node, index), t and values.get(t, t.data))
                    for index, t in enumerate(node.inputs)
                ]
                results = tf.nest.flatten(SPELLINGS[node.op](node, *operands))
                for tensor, result in zip(node.outputs, results, strict=True):
                    values[tensor] = ACTIVATIONS[node.activation](result)
                    # Rounding an activation adds only noise, which no weight can make up for.
                    if constants and (interval := self._lesson.intervals.get(tensor)):
                        values[tensor] = tf.clip_by_value(values[tensor], *interval)
            return [_centred(values[t]) if self._lesson.ends.get(t) else values[t] for t in wanted]

        return tf.vectorized_map(call, batch, warn=False)

    def _relative_errors(self, batch: list[Any]) -> Any:
        constants = {k: v for x in self._matrices for k, v in x.constants(self._deviations).items()}
        found, expected = (self._run(batch, each, self._watched) for each in (constants, None))
        return tf.stack(
            [
                tf.reduce_mean(tf.square(a - b)) / self._deviations[tensor] ** 2
                for tensor, a, b in zip(self._watched, found, expected, strict=True)
            ]
        )

    def _take_step(self, batch: list[Any], share: Any, number: Any) -> None:
        ends = len(self._lesson.ends)
        with tf.GradientTape() as tape:
            errors = self._relative_errors(batch)
            loss = tf.reduce_mean(errors[:ends])
            loss += _BLOCKS * tf.reduce_sum(errors[ends:]) / max(len(self._watched) - ends, 1)
        gradients = tape.gradient(loss, [v for v, _ in self._rates], unconnected_gradients="zero")
        for (variable, rate), (mean, square), gradient in zip(
            self._rates, self._moments, gradients, strict=True
        ):
            tf.raw_ops.ResourceApplyAdam(
                var=variable.handle, m=mean.handle, v=square.handle, grad=gradient, lr=rate * share,
                beta1=0.9, beta2=0.999, beta1_power=0.9**number, beta2_power=0.999**number,
                epsilon=1e-12,
            )  # fmt: skip
        for matrix in self._matrices:
            matrix.settle(share)

    def _tuning_error(self) -> float:
        tune, size, ends = self._lesson.tune, self._lesson.batch, len(self._lesson.ends)
        count = len(tune[self._inputs[0]])
        # The last batch is filled from the first, since another size would be traced anew.
        batches = np.resize(np.arange(count), (-(-count // size), size))
        errors = [self._errors([tune[t][calls] for t in self._inputs])[:ends] for calls in batches]
        return float(np.mean(errors))


def _centred(logits: Any) -> Any:
    return logits - tf.reduce_mean(logits, -1, keepdims=True)


def open_session() -> Training:
    for device in tf.config.list_physical_devices("GPU"):
        # By default TensorFlow takes all of a GPU's memory.
        tf.config.experimental.set_memory_growth(device, True)
    return Training()
