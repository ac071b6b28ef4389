"""Round a weight matrix to integers.

Matrices have one row for each output channel. A scale belongs to a row, or to a block of one.
"""

from dataclasses import dataclass

import numpy as np

from quantkit import numerics
from quantkit.cores import side_by_side
from quantkit.mathematics import tables
from quantkit.numerics import Array
from quantkit.precision import WeightFormat

# Rows are taken this many values at a time, so that a huge matrix needs little extra memory.
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Grid:
    """The integers that weights may take, and which weights share a scale."""

    format: WeightFormat
    # For each row, the least scale at which its bias and its multiplier fit the kernel.
    smallest_scale: Array | float = 0.0
    # Whether a scale that all rows share may clip some of them, as a row's own may.
    clips_rows: bool = False

    @property
    def limits(self) -> tuple[int, int]:
        return numerics.weight_limits(self.format.bits)

    def legal(self, scale: Array) -> Array:
        """The nearest scales, of shape (rows, blocks), that the file and the kernel can take."""
        floor = np.maximum(np.reshape(self.smallest_scale, (-1, 1)), numerics.SMALLEST_SCALE)
        scale = np.maximum(scale, floor).astype(np.float32)
        if self.format.per_tensor:
            return np.full_like(scale, scale.max())
        return numerics.block_scale(scale) if self.format.block else scale


@dataclass(frozen=True)
class Rounded:
    integers: Array  # int8, (rows, columns)
    scale: Array  # float32, (rows, blocks)

    def real(self) -> Array:
        block = self.integers.size // self.scale.size
        return numerics.dequantize(self.integers, self.scale, np.zeros(1), block_size=block)


def round_to_nearest(matrix: Array, grid: Grid, search_scales: bool = False) -> Rounded:
    if grid.format.table:
        scale, levels = first_tables(matrix, grid, np.ones(matrix.shape[1]))
        chosen = tables.indices(matrix / scale, levels[:, None])
        return Rounded(np.take_along_axis(levels.astype(np.int8), chosen, 1), scale)
    scale = choose_scales(matrix, grid, np.ones(matrix.shape[1]) if search_scales else None)
    integers = np.empty(matrix.shape, np.int8)
    for rows in row_chunks(matrix):
        steps = numerics.to_integers(
            _blocks(matrix[rows], grid), scale[rows, :, None], 0, grid.limits
        )
        integers[rows] = steps.reshape(-1, matrix.shape[1])
    return Rounded(integers, scale)


def first_tables(matrix: Array, grid: Grid, importance: Array) -> tuple[Array, Array]:
    """Scales and levels for the least error by each weight's importance."""
    real = tables.lloyd(matrix, np.broadcast_to(importance, matrix.shape), grid.format)
    return tables.in_int8(*real, grid.legal)


def choose_scales(matrix: Array, grid: Grid, importance: Array | None) -> Array:
    """Scales that cover every weight, or that give the least error by each weight's importance."""
    first, last = grid.limits
    searches = importance is not None and grid.format.narrow and not grid.format.per_tensor

    def scales_of(rows: slice) -> Array:
        blocks = _blocks(matrix[rows], grid)
        scale: Array = np.maximum(blocks.max(-1) / last, blocks.min(-1) / first)
        if importance is None or not searches:
            return scale
        weights = np.broadcast_to(importance.astype(np.float32, copy=False), matrix.shape)[rows]
        return _least_error_scales(blocks, scale, _blocks(weights, grid), grid)

    chunks = list((side_by_side if searches else map)(scales_of, row_chunks(matrix)))
    scale = np.concatenate(chunks)
    if importance is not None and grid.format.narrow and grid.clips_rows:
        some = slice(None, None, len(chunks))
        weights = np.broadcast_to(importance.astype(np.float32), matrix.shape)[some]
        together = matrix[some].reshape(1, 1, -1), scale.max(keepdims=True)
        scale[:] = _least_error_scales(*together, weights.reshape(1, 1, -1), grid)
    return grid.legal(scale)


def _least_error_scales(blocks: Array, full: Array, importance: Array, grid: Grid) -> Array:
    full = np.maximum(full, numerics.SMALLEST_SCALE)
    # A short block has no tail to clip, and a long row may have a long one. A matrix's is longer.
    shares = np.linspace(1, 0.8, 5) if grid.format.block else np.geomspace(1, 0.3, 24)
    shares = shares**2 if grid.clips_rows else shares
    errors = []
    for share in shares.astype(np.float32):
        scale = (full * share)[..., None]
        error = numerics.to_integers(blocks, scale, 0, grid.limits) * scale - blocks
        errors.append(np.einsum("rbc,rbc,rbc->rb", error, error, importance))
    return full * shares[np.argmin(errors, axis=0)]


def _blocks(matrix: Array, grid: Grid) -> Array:
    return matrix.reshape(len(matrix), -1, grid.format.block or matrix.shape[1])


def row_chunks(matrix: Array) -> list[slice]:
    step = max(1, _CHUNK // matrix.shape[1])
    return [slice(start, start + step) for start in range(0, len(matrix), step)]
