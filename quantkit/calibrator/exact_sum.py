"""Sums of floats that come out the same in any order, because they are kept as integers."""

from dataclasses import dataclass

import numpy as np

from quantkit.ir import Array

_BITS_PER_LEVEL = 8
_PRECISION = 24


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
        """Sum a float64 matrix, of fewer than 2**22 rows, down its columns."""
        level = np.frexp(terms)[1] // _BITS_PER_LEVEL
        integers = np.rint(np.ldexp(terms, _PRECISION - _BITS_PER_LEVEL * level))
        first, columns = int(level.min()), terms.shape[1]
        cells = (level - first) * columns + np.arange(columns)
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
            total += np.ldexp(integers.astype(np.float64), _BITS_PER_LEVEL * level - _PRECISION)
        return total
