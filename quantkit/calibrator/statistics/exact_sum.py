"""Sums of floats that come out the same in any order, because they are kept as integers."""

from dataclasses import dataclass

import numpy as np

from quantkit.ir import Array

# A term's level is the first 8 of the 11 bits of its float64 exponent.
LEVELS = 256
_LEVEL_SHIFT = 55
_STEPS_PER_UNIT = np.ldexp(1.0, np.minimum(23 + 1023 - 8 * np.arange(LEVELS), 1023))


@dataclass(frozen=True, eq=False)
class ExactSum:
    """One sum for each column.

    A term is rounded to an integer of 24 to 31 bits, which loses nothing of a float32, on a grid
    that only its own size chooses. `levels[i]` adds up the integers on grid number `first + i`,
    and has room for 2**32 terms.
    """

    first: int
    levels: Array

    @classmethod
    def of(cls, terms: Array) -> "ExactSum":
        """Sum a matrix, of fewer than 2**21 rows, down its columns."""
        terms = terms.astype(np.float64, copy=False)
        # Zeros go with the ones, so that they do not stretch the span of levels.
        level = (np.abs(terms) + (terms == 0)).view(np.int64) >> _LEVEL_SHIFT
        integers = np.rint(terms * _STEPS_PER_UNIT.take(level))
        first, columns = int(level.min()), terms.shape[1]
        cells = level * columns + np.arange(-first * columns, (1 - first) * columns)
        size = (int(level.max()) - first + 1) * columns
        totals = np.bincount(cells.ravel(), integers.ravel(), size)
        return cls(first, totals.astype(np.int64).reshape(-1, columns))

    def __add__(self, other: "ExactSum") -> "ExactSum":
        first = min(self.first, other.first)
        end = max(part.first + len(part.levels) for part in (self, other))
        levels = np.zeros((end - first, self.levels.shape[1]), np.int64)
        for part in (self, other):
            levels[part.first - first :][: len(part.levels)] += part.levels
        return ExactSum(first, levels)

    def total(self) -> Array:
        total = np.zeros(self.levels.shape[1])
        for level, integers in enumerate(self.levels, self.first):
            total += integers / _STEPS_PER_UNIT[level]
        return total
