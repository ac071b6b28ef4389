"""Weight rounding that minimises a layer's output error.

Each column's rounding error is passed on to the columns not yet rounded, as in GPTQ (Frantar et
al., 2022), in the form that needs one Cholesky factor and no inverse (LDLQ; Chee et al., 2023).
Coordinate descent then revisits every weight. The layer is fed the quantized network's inputs and
aimed at the float network's outputs, so it also undoes some of the error that it inherits.

Weights have shape (groups, outputs, columns): a depthwise convolution has a group per channel.
"""

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from quantkit.mathematics.rounding import Grid, Rounded, choose_scales
from quantkit.numerics import Array
from quantkit.precision import WeightFormat

_BLOCK = 64
_DAMPING = 0.005
_WORTH_THREADS = 512
# Rows are rounded in so many groups when they pass their error on, and at most so many at once.
_ROW_GROUPS, _MOST_ROWS = 8, 8192


def one_blas_thread() -> AbstractContextManager[Any]:
    """Over many small products BLAS threads mostly wait, and on a busy machine for very long."""
    return _thread_pools().limit(limits=1, user_api="blas")


_thread_pools = cache(ThreadpoolController)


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

    def __init__(self, weights: Array, second_order: bool) -> None:
        groups, outputs, columns = weights.shape
        self.weights = weights
        self.second_order = second_order
        self.uses: dict[Hashable, _Means] = {}
        if second_order:
            self._gram = np.zeros((groups, columns, columns), np.float32)
            self._cross = np.zeros((groups, columns, outputs), np.float32)

    @property
    def count(self) -> int:
        return sum(means.count for means in self.uses.values())

    def add(self, exact: Array, noisy: Array, use: Hashable = None) -> None:
        """Both have shape (groups, rows, columns)."""
        means = self.uses[use] = self.uses.get(use) or _Means(noisy)
        means.count += exact.shape[1]
        means.exact_sum += exact.sum(1, dtype=np.float64)
        means.noisy_sum += noisy.sum(1, dtype=np.float64)
        if self.second_order:
            centered = noisy - means.origin
            with one_blas_thread() if exact.shape[2] < _WORTH_THREADS else nullcontext():
                self._gram += centered.mT @ centered
                self._cross += centered.mT @ ((exact - noisy) @ self.weights.mT)

    def is_finite(self) -> bool:
        sums: list[Array] = [
            x for means in self.uses.values() for x in (means.exact_sum, means.noisy_sum)
        ]
        sums += [self._gram, self._cross] if self.second_order else []
        return all(np.isfinite(values).all() for values in sums)

    def mean_error(self, rounded: Array, use: Hashable = None) -> Array:
        """What a use's bias must gain for its mean output to be the float network's."""
        means = self.uses[use]
        wanted = self.weights @ (means.exact_sum / means.count).astype(np.float32)[..., None]
        found = rounded @ (means.noisy_sum / means.count).astype(np.float32)[..., None]
        return (wanted - found).reshape(-1)

    def covariances(self) -> tuple[Array, Array]:
        """Of the inputs with each other, and with the error that the outputs inherit."""
        count = self.count
        inputs, inherited = self._gram / count, self._cross / count
        for use, means in self.uses.items():
            mean = means.noisy_sum[..., None] / means.count - means.origin.mT
            drift = self.mean_error(self.weights, use).reshape(len(mean), 1, -1)
            weighted = mean * (means.count / count)
            inputs, inherited = inputs - weighted * mean.mT, inherited - weighted * drift
        return inputs, inherited


def round_compensating(moments: Moments, grid: Grid, thorough: bool = False) -> Rounded:
    """Round for the least output error, given that the bias will absorb the mean."""
    with one_blas_thread():
        return _round(moments, grid, thorough)


def _round(moments: Moments, grid: Grid, thorough: bool) -> Rounded:
    covariance, inherited = moments.covariances()
    scarcity = covariance.shape[-1] / moments.count
    # With few rows to a column, most of a fit would be to the samples' noise.
    correction = np.linalg.solve(_damped(covariance, 0.02 + scarcity, 0), inherited)
    target = (moments.weights + correction.mT).astype(np.float32)
    hessian = _damped(covariance, _DAMPING, min(0.3 * scarcity, 1.0))
    variance = np.diagonal(hessian, axis1=1, axis2=2)
    importance = np.repeat(variance, target.shape[1], axis=0) if len(target) > 1 else variance
    scale = choose_scales(target.reshape(-1, target.shape[2]), grid, importance)

    problem = _Problem(target, hessian, grid)
    best, least = problem.solve(scale, sweeps=3 if thorough else 1)
    for share in _scale_shares(target, grid, thorough):
        other, error = problem.solve(grid.legal(scale * share), sweeps=3 if thorough else 1)
        better = error < least
        best.integers[better], best.scale[better] = other.integers[better], other.scale[better]
        least = np.minimum(error, least)
    return best


class WeightedRounding:
    """Rounds one matrix for the least tr(G E H E'), where E is its error, for a layer with no bias.

    H is the second moment of its inputs, from `count` rows. G is that of the gradients of its
    outputs: with it, groups of rows pass their error on as columns do (Tseng et al., 2025).
    """

    def __init__(self, matrix: Array, inputs: Array, outputs: Array | None, count: int) -> None:
        self._matrix = matrix
        # With few rows to a column, most of a fit would be to the samples' noise.
        self.hessian = _damped(inputs[None], _DAMPING, min(len(inputs) / count, 1.0))[0]
        self._columns = _Problem(matrix[None, :0], self.hessian[None], Grid(WeightFormat(8)))
        self._order, self._feedback, self._group = np.arange(len(matrix)), None, _MOST_ROWS
        if outputs is not None:
            self._order = np.argsort(-np.diag(outputs) * np.square(matrix).mean(1), kind="stable")
            self._feedback = _feedback(
                _damped(outputs[None, self._order][..., self._order], 0.01, 0.5)
            )[0]
            self._group = -(-len(matrix) // _ROW_GROUPS)

    def round(self, grid: Grid, sweeps: int) -> Rounded:
        matrix, feedback = self._matrix, self._feedback
        blocks = matrix.shape[1] // (grid.format.block or matrix.shape[1])
        whole = Rounded(
            np.empty(matrix.shape, np.int8), np.empty((len(matrix), blocks), np.float32)
        )
        error = np.empty(matrix.shape if feedback is not None else 0, np.float32)
        for start in range(0, len(matrix), self._group):
            group = slice(start, start + self._group)
            rows = self._order[group]
            target = matrix[rows]
            if feedback is not None:
                target += feedback[group, :start] @ error[:start]
            scale = choose_scales(target, grid, np.diag(self.hessian))
            part, _ = self._columns.aimed_at(target[None], grid).solve(scale, sweeps)
            whole.integers[rows], whole.scale[rows] = part.integers, part.scale
            if feedback is not None:
                error[group] = matrix[rows] - part.real()
        return whole


def _scale_shares(target: Array, grid: Grid, thorough: bool) -> tuple[float, ...]:
    """Other scales to try, as shares of the first. Small layers can afford more."""
    if grid.format.per_tensor or grid.format.block:
        return ()
    many = thorough or target.size * target.shape[2] < 2e8
    if not grid.format.narrow:
        return (0.99, 0.98, 1.01, 1.02) if many and target.shape[2] <= 64 else ()
    return (0.88, 0.94, 1.06, 1.12, 1.2, 1.3) if many else (1.12,)


def _damped(covariance: Array, by_mean: float, by_own: float) -> Array:
    variance = np.maximum(np.diagonal(covariance, axis1=1, axis2=2), 0)
    mean = variance.mean(1, keepdims=True)
    # A group whose inputs never vary has nothing to fit, and rounds to nearest.
    floor = np.where(mean > 1e-30, by_mean * mean, 1.0)
    damped = covariance.copy()
    index = np.arange(variance.shape[1])
    damped[:, index, index] = variance * (1 + by_own) + floor
    return damped


def _feedback(hessian: Array) -> Array:
    """Row k says how much of each earlier column's error column k takes on."""
    upper = np.linalg.cholesky(hessian[:, ::-1, ::-1])[:, ::-1, ::-1]
    feedback = upper.mT / np.diagonal(upper, axis1=1, axis2=2)[..., None]
    return np.ascontiguousarray(feedback, np.float32)


class _Problem:
    """One layer, with columns in order of falling variance, held as (groups, columns, outputs)."""

    def __init__(self, target: Array, hessian: Array, grid: Grid) -> None:
        self.order = np.argsort(-np.diagonal(hessian, axis1=1, axis2=2).sum(0), kind="stable")
        self.grid = grid
        self.target = np.ascontiguousarray(target.mT[:, self.order])
        hessian = hessian[:, self.order[:, None], self.order]
        hessian /= hessian.max((1, 2), keepdims=True)
        self.feedback = _feedback(hessian)
        self.hessian = hessian.astype(np.float32)

    def aimed_at(self, target: Array, grid: Grid) -> "_Problem":
        """For other weights that read the same inputs."""
        other = copy(self)
        other.target, other.grid = np.ascontiguousarray(target.mT[:, self.order]), grid
        return other

    def solve(self, scale: Array, sweeps: int) -> tuple[Rounded, Array]:
        """The rounding at these scales, and each row's output error."""
        groups, columns, outputs = self.target.shape
        blocks = self.order // (self.grid.format.block or columns)
        steps = scale.reshape(groups, outputs, -1).mT[:, blocks]
        error = self._round_in_order(steps)
        for _ in range(sweeps):
            self._descend(error, steps)
        integers = np.empty(self.target.shape, np.int8)
        integers[:, self.order] = np.rint((self.target - error) / steps)
        cost = (error * (self.hessian @ error)).sum(1).reshape(-1)
        return Rounded(integers.mT.reshape(-1, columns).copy(), scale.copy()), cost

    def _nearest(self, values: Array, step: Array) -> Array:
        first, last = self.grid.limits
        return np.minimum(np.maximum(np.rint(values / step), first), last) * step

    def _round_in_order(self, steps: Array) -> Array:
        error = np.zeros_like(self.target)
        for start in range(0, error.shape[1], _BLOCK):
            block = slice(start, start + _BLOCK)
            wanted = self.target[:, block] + self.feedback[:, block, :start] @ error[:, :start]
            for k in range(start, start + wanted.shape[1]):
                recent = (self.feedback[:, k : k + 1, start:k] @ error[:, start:k])[:, 0]
                value = self._nearest(wanted[:, k - start] + recent, steps[:, k])
                error[:, k] = self.target[:, k] - value
        return error

    def _descend(self, error: Array, steps: Array) -> None:
        for start in range(0, error.shape[1], _BLOCK):
            slope = self.hessian[:, start : start + _BLOCK] @ error
            moved = np.zeros_like(slope)
            for i in range(slope.shape[1]):
                k = start + i
                pull = slope[:, i] - (self.hessian[:, k : k + 1, start:k] @ moved[:, :i])[:, 0]
                value = self.target[:, k] - error[:, k]
                wanted = value + pull / self.hessian[:, k, k, None]
                moved[:, i] = self._nearest(wanted, steps[:, k]) - value
                error[:, k] -= moved[:, i]
