"""What the samples show of a layer's inputs, and how far that can be trusted.

Weights have shape (groups, outputs, columns). Columns are a window's taps, each with its channels.
"""

import math
from collections.abc import Callable, Hashable
from functools import partial

import numpy as np

from quantkit.numerics import Array

# A covariance has the square of this many values. A wider layer is taken in spans of its channels.
LONGEST_SPAN, _SHORTEST_SPAN = 3072, 64
# The covariances of a layer's spans hold at most so many values, or twice as many as its weights.
_MOST_VALUES = 11_000_000
# Each times the scarcity, which is the columns for each independent row.
# The damping of what a layer does to undo the error that it inherits.
_INHERITED_DAMPING = 3.0
# How much is added to the covariance of what it is on one channel at a time, and at most.
_OWN_CHANNEL, _MOST_OWN_CHANNEL = 2.0, 3.0
# And of what the weights suggest.
_FROM_WEIGHTS, _MOST_FROM_WEIGHTS = 2.0, 1.5


class _Means:
    """The mean input row of one use of the weights, in each network."""

    def __init__(self, noisy: Array) -> None:
        # Products about a point near the mean keep their precision in float32.
        self.origin = noisy.mean(1, keepdims=True)
        self.count = 0
        self.exact_sum, self.noisy_sum = np.zeros((2, len(noisy), noisy.shape[2]))


class Moments:
    """Sums over the rows that some weights multiply, in the float network and the quantized one.

    Each use of the weights has a bias of its own, so means are kept apart and the rest is pooled.
    """

    def __init__(self, weights: Array, taps: int = 1, span: int = LONGEST_SPAN) -> None:
        """No covariance has more than `span` columns. With 0, there are only means."""
        groups, outputs, columns = weights.shape
        self.weights, self._taps = weights, taps
        self.uses: dict[Hashable, _Means] = {}
        channels = np.arange(columns).reshape(taps, -1)
        span = min(max(_MOST_VALUES // columns, 2 * outputs, _SHORTEST_SPAN), span)
        count = min(math.ceil(columns / span), channels.shape[1]) if span else 0
        self._spans = [x.ravel() for x in np.array_split(channels, count, 1)] if span else []
        self._grams = [np.zeros((groups, len(x), len(x)), np.float32) for x in self._spans]
        self._crosses = [np.zeros((groups, len(x), outputs), np.float32) for x in self._spans]
        # For each channel, the covariance of its taps' means over a call, times its weight.
        self._coherent = np.zeros((groups, columns // taps, taps, taps), np.float32)
        self._redundant = 0.0

    @property
    def count(self) -> int:
        return sum(means.count for means in self.uses.values())

    def add(self, exact: Array, noisy: Array, use: Hashable = None) -> None:
        """Both have shape (groups, rows, columns). With no inherited error they are one array."""
        means = self.uses[use] = self.uses.get(use) or _Means(noisy)
        means.count += exact.shape[1]
        noisy_sum = noisy.sum(1, dtype=np.float64)
        means.noisy_sum += noisy_sum
        means.exact_sum += noisy_sum if exact is noisy else exact.sum(1, dtype=np.float64)
        for span, gram, cross in zip(self._spans, self._grams, self._crosses, strict=True):
            inputs = self._within(noisy, span)
            centered = inputs - self._within(means.origin, span)
            gram += centered.mT @ centered
            if exact is noisy:
                continue
            error = self._within(exact, span) - inputs
            weights = self._within(self.weights, span).mT
            rows, columns, outputs = error.shape[1], *weights.shape[1:]
            if columns * (rows + outputs) < 2 * rows * outputs:
                cross += (centered.mT @ error) @ weights
            else:
                cross += centered.mT @ (error @ weights)

    def merge(self, other: "Moments") -> "Moments":
        """Take in the sums of other rows for the same weights, and return these moments."""
        for ours, theirs in zip(self._sums, other._sums, strict=True):
            ours += theirs
        self._redundant += other._redundant
        for use, more in other.uses.items():
            if (means := self.uses.setdefault(use, more)) is not more:
                self._recentre(more, means.origin)
                means.count += more.count
                means.exact_sum += more.exact_sum
                means.noisy_sum += more.noisy_sum
        return self

    @property
    def _sums(self) -> list[Array]:
        return [*self._grams, *self._crosses, self._coherent]

    def _within(self, rows: Array, span: Array) -> Array:
        if len(self._spans) == 1:
            return rows
        by_tap = rows.reshape(*rows.shape[:2], self._taps, -1)
        channels = slice(span[0], span[0] + len(span) // self._taps)
        return by_tap[..., channels].reshape(*rows.shape[:2], -1)

    def _recentre(self, rows: _Means, origin: Array) -> None:
        """The products of some rows were taken about their own origin. Make it this one."""
        shift = rows.origin - origin
        half = rows.noisy_sum[:, None] - rows.count * (rows.origin - shift.astype(np.float64) / 2)
        both = np.concatenate([shift, half], 1, dtype=np.float32)
        error = (rows.exact_sum - rows.noisy_sum).astype(np.float32)[:, None]
        for span, gram, cross in zip(self._spans, self._grams, self._crosses, strict=True):
            pair = self._within(both, span)
            gram += pair.mT @ pair[:, ::-1].copy()
            cross += pair[:, :1].mT * (
                self._within(error, span) @ self._within(self.weights, span).mT
            )

    def add_calls(self, means: Array, rows: int, independent: float, coherence: float) -> None:
        """Say that `rows` of those added came from calls with these mean rows.

        The calls are worth so many `independent` rows. An error that all positions of a call share
        counts `coherence` times as much as one that averages out. `means` has shape (groups, calls,
        columns).
        """
        groups, calls, _ = means.shape
        self._redundant += max(rows - independent, 0)
        if self._taps > 1 and self._spans:
            centered = (means - means.mean(1, keepdims=True)).reshape(groups, calls, self._taps, -1)
            by_channel = centered.transpose(0, 3, 1, 2)
            self._coherent += by_channel.mT @ by_channel * ((coherence - 1) * rows / calls)

    def is_finite(self) -> bool:
        sums: list[Array] = [
            x for means in self.uses.values() for x in (means.exact_sum, means.noisy_sum)
        ]
        return all(np.isfinite(values).all() for values in (*sums, *self._grams, *self._crosses))

    def mean_error(self, rounded: Array, use: Hashable = None) -> Array:
        """What a use's bias must gain for its mean output to be the float network's."""
        means = self.uses[use]
        wanted = self.weights @ (means.exact_sum / means.count).astype(np.float32)[..., None]
        found = rounded @ (means.noisy_sum / means.count).astype(np.float32)[..., None]
        return (wanted - found).reshape(-1)

    def covariances(self, span: int = 0) -> tuple[Array, Array]:
        """Of a span's inputs with each other, and with the error that the outputs inherit."""
        count, columns = self.count, self._spans[span]
        inputs, inherited = self._grams[span] / count, self._crosses[span] / count
        for means in self.uses.values():
            mean = (means.noisy_sum / means.count - means.origin[:, 0])[:, columns, None]
            drift = ((means.exact_sum - means.noisy_sum) / means.count)[:, None, columns]
            weighted = (mean * (means.count / count)).astype(np.float32)
            inputs -= weighted * mean.mT.astype(np.float32)
            inherited -= weighted * (drift.astype(np.float32) @ self.weights[..., columns].mT)
        return inputs, inherited

    @property
    def span_count(self) -> int:
        return len(self._spans)

    def objective(self, span: int) -> tuple[Array, Callable[[], Array], Array]:
        """A span's columns, what finds the weights to aim at, and H: an error e costs e H e'.

        With few rows to a column, most of a fit would be to the samples' noise. So H leans towards
        what needs few samples to be known.
        """
        scarcity = self.weights.shape[2] / max(self.count - self._redundant, 1)
        columns = self._spans[span]
        weights, (hessian, inherited) = self.weights[..., columns], self.covariances(span)
        damping = 0.02 + _INHERITED_DAMPING * scarcity
        inputs = damped(hessian, damping, 0) if inherited.any() else None
        aim = partial(_undoing, weights, inputs, inherited)
        variance = np.maximum(np.diagonal(hessian, axis1=1, axis2=2), 0)
        groups, channels = len(hessian), len(columns) // self._taps
        by_tap = hessian.reshape(groups, self._taps, channels, self._taps, channels)
        own = np.einsum("gacbc->gcab", by_tap)
        coherent = self._coherent[:, columns[:channels]] / self.count
        own += _steadied(own * min(_OWN_CHANNEL * scarcity, _MOST_OWN_CHANNEL) + coherent)
        if self._taps == 1:
            share = min(_FROM_WEIGHTS * scarcity, _MOST_FROM_WEIGHTS)
            hessian += _as_weights_suggest(weights, share * variance)
        return columns, aim, hessian


def _undoing(weights: Array, covariance: Array | None, inherited: Array) -> Array:
    return weights if covariance is None else weights + np.linalg.solve(covariance, inherited).mT


def _steadied(blocks: Array) -> Array:
    """Halfway from each channel's covariance of taps to the shape that all channels' have."""
    traces = np.einsum("gcaa->gc", blocks)[..., None, None]
    usual = blocks.sum(1, keepdims=True) / np.maximum(traces.sum(1, keepdims=True), 1e-30)
    return (blocks + traces * usual) / 2


def _as_weights_suggest(weights: Array, variance: Array) -> Array:
    """A covariance with these variances. Training turns weights to where the inputs vary."""
    lengths = np.maximum(np.linalg.norm(weights, axis=1), 1e-15)
    scaled = weights * (np.sqrt(variance) / lengths)[:, None]
    return scaled.mT @ scaled


def damped(covariance: Array, by_mean: float, by_own: float) -> Array:
    """With its diagonal raised by shares of the mean variance and of each one's own."""
    variance = np.maximum(np.diagonal(covariance, axis1=1, axis2=2), 0)
    mean = variance.mean(1, keepdims=True)
    # A group whose inputs never vary has nothing to fit, and rounds to nearest.
    floor = np.where(mean > 1e-30, by_mean * mean, 1.0)
    result = covariance.copy()
    index = np.arange(variance.shape[1])
    result[:, index, index] = variance * (1 + by_own) + floor
    return result
