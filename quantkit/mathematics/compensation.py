"""Weight rounding that minimises a layer's output error.

Each column's rounding error is passed on to the columns not yet rounded, as in GPTQ (Frantar et
al., 2022), in the form that needs one Cholesky factor and no inverse (LDLQ; Chee et al., 2023).
Coordinate descent then revisits every weight. The layer is fed the quantized network's inputs and
aimed at the float network's outputs, so it also undoes some of the error that it inherits.

Weights have shape (groups, outputs, columns): a depthwise convolution has a group per channel.
"""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import partial, reduce
from operator import call
from typing import Any, NamedTuple

import numpy as np

from quantkit.cores import one_blas_thread, side_by_side
from quantkit.mathematics import tables
from quantkit.mathematics.moments import Moments, damped
from quantkit.mathematics.rounding import Grid, Rounded, choose_scales, first_tables
from quantkit.numerics import Array

_BLOCK = 64
_DAMPING = 0.005
# Rows are rounded in so many groups when they pass their error on, and at most so many at once.
_ROW_GROUPS, _MOST_ROWS = 8, 8192
# Times that tables are fitted to their indices, and indices to their tables.
_TABLE_ROUNDS = 3
# The power of a row's shrinkage that is undone. The next layer undoes some of it too.
_UNSHRINK = 0.75
# With fewer weights, threads would only wait for Python's lock.
_WORTH_THREADS = 1 << 19


class _Solution(NamedTuple):
    rounded: Rounded
    # Of each row's output.
    error: Array

    def or_better(self, other: "_Solution") -> "_Solution":
        """With each row from whichever has less error in it."""
        better = other.error < self.error
        integers = np.where(better[:, None], other.rounded.integers, self.rounded.integers)
        scale = np.where(better[:, None], other.rounded.scale, self.rounded.scale)
        return _Solution(Rounded(integers, scale), np.minimum(other.error, self.error))


def round_compensating(moments: Moments, grid: Grid, thorough: bool = False) -> Rounded:
    """Round for the least output error, given that the bias will absorb the mean."""
    with one_blas_thread():
        layer = _Layer(moments, grid, thorough)
        return layer.unshrunk(layer.round())


class _Layer:
    """The spans of one matrix, which share its scales and pass no error to each other."""

    def __init__(self, moments: Moments, grid: Grid, thorough: bool) -> None:
        # At 8 bits a sweep gains little, and a layer that is taken in spans is slow to sweep.
        sweeps = int(grid.format.narrow or moments.span_count == 1)
        self._grid, self._sweeps = grid, 3 if thorough else sweeps
        self._threaded = moments.weights.size >= _WORTH_THREADS
        target, variance = np.empty_like(moments.weights), np.empty_like(moments.weights[:, :1])

        def problem_of(span: int) -> _Problem:
            columns, find_aim, hessian = moments.objective(span)
            hessian = damped(hessian, _DAMPING, 0)
            # Each factors a matrix of its own.
            steps = find_aim, partial(_Problem, hessian, columns)
            aim, problem = self._map(call, steps)
            target[..., columns] = aim
            variance[:, 0, columns] = np.diagonal(hessian, axis1=1, axis2=2)
            return problem.aimed_at(aim, grid)

        self._problems = side_by_side(problem_of, range(moments.span_count))
        self._target = target.reshape(-1, target.shape[2])
        self._importance = np.broadcast_to(variance, target.shape).reshape(self._target.shape)
        self._shares = _scale_shares(target, grid, thorough)

    def round(self) -> Rounded:
        grid = self._grid
        if not grid.format.table:
            return self._search(choose_scales(self._target, grid, self._importance), None).rounded
        best = latest = self._search(*first_tables(self._target, grid, self._importance))
        for _ in range(_TABLE_ROUNDS):
            levels = tables.levels_of(latest.rounded.integers, grid.format)
            parts = (problem.table_equations(latest.rounded, levels) for problem in self._problems)
            normal, moment = (np.sum(each, 0) for each in zip(*parts, strict=True))
            real = tables.least_squares(normal, moment, latest.rounded.scale, levels, grid.format)
            latest = self._search(*tables.in_int8(*real, grid.legal))
            # Rows that share a table cannot come from different rounds.
            if not grid.format.one_table:
                best = best.or_better(latest)
            elif latest.error.sum() < best.error.sum():
                best = latest
        return best.rounded

    def unshrunk(self, rounded: Rounded) -> Rounded:
        """Clipping for the least error shrinks a row, and layer after layer the signal fades."""
        if self._grid.format.per_tensor or not self._grid.format.narrow:
            return rounded
        weighted = self._target * self._importance
        whole, kept = np.vecdot(weighted, self._target), np.vecdot(weighted, rounded.real())
        gain = np.clip(whole / np.maximum(kept, 1e-30), 0.9, 1.2)[:, None] ** _UNSHRINK
        scale = self._grid.legal(rounded.scale * gain)
        return Rounded(rounded.integers, scale)

    def _search(self, scale: Array, levels: Array | None) -> _Solution:
        scales = [scale, *(self._grid.legal(scale * share) for share in self._shares)]
        solve = partial(_solve, self._problems, sweeps=self._sweeps, levels=levels)
        return reduce(_Solution.or_better, self._map(solve, scales))

    def _map(self, function: Callable[..., Any], items: Sequence[Any]) -> Iterable[Any]:
        return side_by_side(function, items) if self._threaded else map(function, items)


def _solve(
    problems: Sequence["_Problem"], scale: Array, sweeps: int, levels: Array | None = None
) -> _Solution:
    integers = np.empty((len(scale), sum(len(p.columns) for p in problems)), np.int8)
    error = np.zeros(len(scale))
    for problem in problems:
        integers[:, problem.columns], part = problem.solve(scale, levels, sweeps=sweeps)
        error += part
    return _Solution(Rounded(integers, scale.copy()), error)


class WeightedRounding:
    """Rounds one matrix for the least tr(G E H E'), where E is its error, for a layer with no bias.

    H is the second moment of its inputs, from `count` rows. G is that of the gradients of its
    outputs: with it, groups of rows pass their error on as columns do (Tseng et al., 2025).
    """

    def __init__(self, matrix: Array, inputs: Array, outputs: Array | None, count: int) -> None:
        self._matrix = matrix
        # With few rows to a column, most of a fit would be to the samples' noise.
        self.hessian = damped(inputs[None], _DAMPING, min(len(inputs) / count, 1.0))[0]
        self._columns = _Problem(self.hessian[None])
        self._order, self._feedback, self._group = np.arange(len(matrix)), None, _MOST_ROWS
        if outputs is not None:
            self._order = np.argsort(-np.diag(outputs) * np.square(matrix).mean(1), kind="stable")
            self._feedback = _feedback(
                damped(outputs[None, self._order][..., self._order], 0.01, 0.5)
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
            part = _solve([self._columns.aimed_at(target[None], grid)], scale, sweeps).rounded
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


def _feedback(hessian: Array) -> Array:
    """Row k says how much of each earlier column's error column k takes on."""
    upper = np.linalg.cholesky(hessian[:, ::-1, ::-1])[:, ::-1, ::-1]
    feedback = upper.mT / np.diagonal(upper, axis1=1, axis2=2)[..., None]
    return np.ascontiguousarray(feedback, np.float32)


class _Problem:
    """Some columns of a layer, in order of falling variance, held as (groups, columns, outputs)."""

    target: Array
    grid: Grid

    def __init__(self, hessian: Array, columns: Array | None = None) -> None:
        self.order = np.argsort(-np.diagonal(hessian, axis1=1, axis2=2).sum(0), kind="stable")
        # Their places in the whole layer.
        self.columns = self.order if columns is None else columns[self.order]
        hessian = hessian[:, self.order[:, None], self.order]
        self.unit = hessian.max((1, 2), keepdims=True)
        hessian /= self.unit
        self.feedback = _feedback(hessian)
        self.hessian = hessian.astype(np.float32, copy=False)

    def aimed_at(self, target: Array, grid: Grid) -> "_Problem":
        """For some weights that read these inputs. Only then can it be solved."""
        other = copy(self)
        other.target, other.grid = np.ascontiguousarray(target.mT[:, self.order]), grid
        return other

    def solve(self, scale: Array, levels: Array | None, sweeps: int) -> tuple[Array, Array]:
        """Each row's integers at these scales, out of its `levels` if given, and its error."""
        groups, columns, outputs = self.target.shape
        block = self.grid.format.block
        blocks = self.columns // block if block else np.zeros(columns, int)
        steps = scale.reshape(groups, outputs, -1).mT[:, blocks]
        levels = None if levels is None else levels.reshape(groups, outputs, -1)
        error = self._round_in_order(steps, levels)
        for _ in range(sweeps):
            self._descend(error, steps, levels)
        integers = np.rint((self.target - error) / steps).astype(np.int8)
        cost = (error * (self.hessian @ error)).sum(1, keepdims=True) * self.unit
        return integers.mT.reshape(-1, columns), cost.reshape(-1)

    def table_equations(self, rounded: Rounded, levels: Array) -> tuple[Array, Array]:
        """For each row, the normal equations of its table's real values, with its indices fixed."""
        groups, columns, outputs = self.target.shape
        indices = tables.indices(rounded.integers[:, self.columns], levels[:, None])
        indices = indices.reshape(groups, outputs, columns)
        chosen = [(indices == k).astype(np.float32) for k in range(levels.shape[1])]
        normal = np.empty((groups, outputs, len(chosen), len(chosen)))
        moment = np.empty(normal.shape[:3])
        for k, mask in enumerate(chosen):
            weighted = mask @ self.hessian * self.unit
            moment[..., k] = np.vecdot(weighted, self.target.mT)
            normal[..., k] = np.stack([np.vecdot(weighted, other) for other in chosen], -1)
        return normal.reshape(-1, *normal.shape[2:]), moment.reshape(-1, len(chosen))

    def _nearest(self, values: Array, step: Array, levels: Array | None) -> Array:
        if levels is not None:
            return tables.nearest(values / step, levels) * step
        first, last = self.grid.limits
        return np.minimum(np.maximum(np.rint(values / step), first), last) * step

    def _round_in_order(self, steps: Array, levels: Array | None) -> Array:
        error = np.zeros_like(self.target)
        for start in range(0, error.shape[1], _BLOCK):
            block = slice(start, start + _BLOCK)
            wanted = self.target[:, block] + self.feedback[:, block, :start] @ error[:, :start]
            for k in range(start, start + wanted.shape[1]):
                recent = (self.feedback[:, k : k + 1, start:k] @ error[:, start:k])[:, 0]
                value = self._nearest(wanted[:, k - start] + recent, steps[:, k], levels)
                error[:, k] = self.target[:, k] - value
        return error

    def _descend(self, error: Array, steps: Array, levels: Array | None) -> None:
        for start in range(0, error.shape[1], _BLOCK):
            slope = self.hessian[:, start : start + _BLOCK] @ error
            moved = np.zeros_like(slope)
            for i in range(slope.shape[1]):
                k = start + i
                pull = slope[:, i] - (self.hessian[:, k : k + 1, start:k] @ moved[:, :i])[:, 0]
                value = self.target[:, k] - error[:, k]
                wanted = value + pull / self.hessian[:, k, k, None]
                moved[:, i] = self._nearest(wanted, steps[:, k], levels) - value
                error[:, k] -= moved[:, i]
