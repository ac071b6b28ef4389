"""The error in what varies: each column of an output, with its mean taken out.

A column is one index of the last axis. Beside an offset or a larger neighbour, one can be lost
while the output as a whole reads well.
"""

from dataclasses import dataclass

import numpy as np

from quantkit.ir import Array

# Past this width, the last axis is likelier to be time or a vocabulary than a list of quantities.
_MOST_COLUMNS = 4096
# Among more columns than this, a few are quiet by chance, so this share is passed over.
MANY_COLUMNS, _PASSED_OVER = 128, 0.02
# What the fewest samples that get an interval leave, when one is left out.
FEWEST_ROWS = 7
# A spread under this share of the column's mean is the float model's own rounding.
_FLOAT_NOISE = 2e-6
# Beside a column that varies a hundred times more, one is near constant if its spread is under this
# share of its mean, or under this in any case.
_BESIDE_THE_WIDEST, _OF_ITS_MEAN, _NEGLIGIBLE = 0.01, 1e-4, 1e-5
# Nor does it count if it is zero in more rows than this, or a probability that varies less.
_MOSTLY_ZERO, _LEAST_SWING = 0.75, 0.1


@dataclass
class ColumnSums:
    rows: int
    # Rows of each column's sum, sum of squares, squared error and count of zeros.
    sums: Array
    low: Array
    high: Array

    @classmethod
    def of(cls, expected: Array, actual: Array) -> "ColumnSums":
        """Both have shape (rows, columns)."""
        error = actual - expected
        sums = [
            expected.sum(0, dtype=np.float64),
            np.einsum("rc,rc->c", expected, expected, dtype=np.float64),
            np.einsum("rc,rc->c", error, error, dtype=np.float64),
            np.count_nonzero(expected == 0, axis=0),
        ]
        return cls(len(expected), np.stack(sums), expected.min(0), expected.max(0))

    def merged(self, other: "ColumnSums") -> "ColumnSums":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return ColumnSums(self.rows + other.rows, self.sums + other.sums, low, high)

    @property
    def width(self) -> int:
        return len(self.low)

    @property
    def mean(self) -> Array:
        return self.sums[0] / self.rows

    def ratios(self, bounded: bool) -> dict[int, float]:
        """Noise over variance in each column that varies. `bounded` ones are probabilities."""
        variance, noise, varies = self._judged(bounded)
        judged = np.flatnonzero(varies & (self.width <= _MOST_COLUMNS))
        return {int(column): float(noise[column] / variance[column]) for column in judged}

    def worst_ratio(self, bounded: bool) -> float | None:
        """None if nothing varies."""
        variance, noise, varies = self._judged(bounded)
        if not varies.any():
            return None
        if self.width > _MOST_COLUMNS:
            return float(noise[varies].sum() / variance[varies].sum())
        ratios = np.sort(noise[varies] / variance[varies])
        passed_over = int(_PASSED_OVER * len(ratios)) if self.width > MANY_COLUMNS else 0
        return float(ratios[-1 - passed_over])

    def _judged(self, bounded: bool) -> tuple[Array, Array, Array]:
        mean, square, noise, zeros = self.sums / self.rows
        variance = np.maximum(square - mean**2, 0)
        spread = np.sqrt(variance)
        small = np.maximum(_OF_ITS_MEAN * np.abs(mean), _NEGLIGIBLE)
        least = np.maximum(
            _FLOAT_NOISE * np.abs(mean), np.minimum(small, _BESIDE_THE_WIDEST * spread.max())
        )
        varies = (spread > (_LEAST_SWING if bounded else least)) & (zeros <= _MOSTLY_ZERO)
        return variance, noise, varies & (self.rows >= FEWEST_ROWS)
