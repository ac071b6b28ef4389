"""A histogram whose bins are fixed in advance: the leading bits of a float32."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from quantkit.ir import Array

# Sign, exponent and six bits of mantissa stay, so a bin is 0.8% to 1.6% as wide as its values.
_DROPPED_BITS = 17
_HALF = 1 << (31 - _DROPPED_BITS)
# The bins of each sign that lie below infinity.
_FINITE = 0x7F800000 >> _DROPPED_BITS


def bins_of(values: Array) -> Array:
    return (np.ascontiguousarray(values).view(np.uint32) >> _DROPPED_BITS).astype(np.uint16)


@dataclass(frozen=True, eq=False)
class Histogram:
    """Only the occupied bins, in rising order of their numbers, and their counts."""

    bins: Array
    counts: Array

    @classmethod
    def of(cls, bins: Array, weight: int = 1) -> "Histogram":
        """Each of the `bins` stands for `weight` values."""
        dense = np.bincount(bins)
        occupied = np.flatnonzero(dense > 0)
        return cls(occupied.astype(np.uint16), dense[occupied].astype(np.int64) * weight)

    def __add__(self, other: "Histogram") -> "Histogram":
        bins = np.concatenate([self.bins, other.bins])
        order = np.argsort(bins, kind="stable")
        bins, counts = bins[order], np.concatenate([self.counts, other.counts])[order]
        starts = np.flatnonzero(np.diff(bins, prepend=-1))
        return Histogram(bins[starts], np.add.reduceat(counts, starts))

    def between(self, low: float, high: float) -> tuple[Array, Array]:
        """Rising edges from `low` to `high`, and the counts. A run of empty bins becomes one."""
        if low == high:
            return np.array([low, high]), np.array([self.counts.sum()])
        edges = _edges()
        first = np.searchsorted(edges, low, "right") - 1
        last = np.searchsorted(edges, high, "left") - 1
        bins = self.bins.astype(np.int64)
        positions = np.where(bins < _HALF, _FINITE + bins, _FINITE - 1 - (bins - _HALF))
        dense = np.bincount(np.clip(positions, first, last), self.counts, last + 1)
        # A subsample can miss the extremes, which are known to have occurred.
        dense[[first, last]] = np.maximum(dense[[first, last]], 1)
        occupied = np.flatnonzero(dense)
        kept = np.union1d(occupied, occupied + 1)
        return np.clip(edges[kept], low, high), dense[kept[:-1]].astype(np.int64)


@cache
def _edges() -> Array:
    starts = (np.arange(_FINITE, dtype=np.uint32) << _DROPPED_BITS).view(np.float32)
    positive = np.append(starts.astype(np.float64), 2.0**128)
    return np.concatenate([-positive[:0:-1], positive])
