"""Turn a tensor's values into statistics, quickly.

What a value contributes depends on that value alone, and contributions add exactly. So the result
does not depend on their order, or on when they are folded together.
"""

import math
import zlib
from collections import defaultdict
from functools import lru_cache, reduce
from operator import add
from typing import NamedTuple

import numpy as np

from quantkit.calibrator.statistics.exact_sum import ExactSum
from quantkit.calibrator.statistics.histogram import Histogram, bins_of
from quantkit.calibrator.statistics.tensor import ChannelSums, TensorStatistics
from quantkit.ir import Array

# About how many elements of one value go into its histogram, and into its means.
_HISTOGRAM_ELEMENTS = 4096
_MOMENT_ELEMENTS = 16384
_LEAST_MOMENT_ROWS = 24
# numpy reduces a matrix fastest when its rows are about this long.
_ROW_LENGTH = 4096
# Folding has a fixed cost, so contributions wait until they fill this much memory.
_PENDING_BYTES = 192 << 10
_OVERHEAD_BYTES = 512
# Above this, a float32 sum of squares could overflow.
_LARGE = 2.0**40


class _Digest(NamedTuple):
    size: int
    # Rows of minima, maxima, sums and sums of squares; the sums stand for `rows` values.
    channels: Array
    rows: int
    bins: Array
    bin_weight: int
    peak: float


class Accumulator:
    def __init__(self) -> None:
        self._folded: TensorStatistics | None = None
        self._width = 0
        # The largest magnitude among the values that were added last.
        self.peak = 0.0
        self._rows: list[Array] = []
        self._digests: list[_Digest] = []
        self._pending_bytes = 0

    def add(self, values: Array, reductions: Array | None = None) -> bool:
        """Count float32 values, without keeping them. If any is not finite, only return False.

        `reductions` are each channel's minimum, maximum and perhaps sum, if the runtime found them.
        """
        self.peak = 0.0
        if not values.size:
            return True
        width = values.shape[-1] if values.ndim else 1
        if width != self._width or self._pending_bytes > _PENDING_BYTES:
            self._fold()
            self._width = width
        if values.size == width <= _HISTOGRAM_ELEMENTS:
            # One short row, as in a recurrent cell: cheaper to summarize many at once.
            self.peak = float(np.abs(values).max())
            if not math.isfinite(self.peak):
                return False
            self._rows.append(values.flatten())
            self._pending_bytes += values.nbytes + _OVERHEAD_BYTES
            return True
        digest = _digest(values.reshape(-1, width), reductions)
        if digest is not None:
            self.peak = digest.peak
            self._digests.append(digest)
            self._pending_bytes += digest.channels.nbytes + digest.bins.nbytes + _OVERHEAD_BYTES
        return digest is not None

    def statistics(self) -> TensorStatistics | None:
        self._fold()
        return self._folded

    def _fold(self) -> None:
        parts = [_of_rows(np.stack(self._rows))] if self._rows else []
        parts += [_of_digests(self._digests)] if self._digests else []
        for part in parts:
            self._folded = self._folded.merge(part) if self._folded else part
        self._rows, self._digests, self._pending_bytes = [], [], 0


def _digest(matrix: Array, reductions: Array | None) -> _Digest | None:
    rows, width = matrix.shape
    # The runtime's minimum and maximum pass over NaN, but its sum does not.
    reduced = None if reductions is None else reductions.reshape(-1, width)
    if reduced is not None and (peaks := np.abs(reduced).max(1).tolist())[-1] < _LARGE:
        low, high, peak = reduced[0], reduced[1], max(peaks[:2])
    else:
        low, high = _extremes(matrix)
        peak = max(-float(low.min()), float(high.max()))
    if not math.isfinite(peak):
        return None
    flat = matrix.reshape(-1)
    # Seeding by content makes the subsample the same wherever and whenever this value is met.
    seed = zlib.crc32(flat[:: flat.size // 29 + 1].tobytes(), hash(float(high[0])) & 0xFFFFFFFF)
    row_stride = _stride(rows, max(_MOMENT_ELEMENTS // width, _LEAST_MOMENT_ROWS))
    # One copy brings the rows into the cache for all that follows.
    picked = np.ascontiguousarray(matrix[seed % row_stride :: row_stride])
    stride = _stride(picked.size, _HISTOGRAM_ELEMENTS)
    bins = bins_of(picked.reshape(-1)[seed // row_stride % stride :: stride])
    if peak >= _LARGE:
        picked = picked.astype(np.float64)
    sums, squares = np.einsum("ij->j", picked), np.einsum("ij,ij->j", picked, picked)
    channels = np.array([low, high, sums, squares])
    channels[2:] *= row_stride
    return _Digest(flat.size, channels, len(picked) * row_stride, bins, row_stride * stride, peak)


def _extremes(matrix: Array) -> tuple[Array, Array]:
    """Each column's minimum and maximum; NaN where it holds one."""
    rows, width = matrix.shape
    joined = min(_ROW_LENGTH // width, math.isqrt(rows))
    if joined < 4:
        return np.minimum.reduce(matrix), np.maximum.reduce(matrix)
    whole = rows - rows % joined
    long_rows, rest = matrix[:whole].reshape(-1, joined * width), matrix[whole:]
    low, high = (
        pick.reduce(np.concatenate([pick.reduce(long_rows).reshape(joined, width), rest]))
        for pick in (np.minimum, np.maximum)
    )
    return low, high


@lru_cache(maxsize=4096)
def _stride(total: int, wanted: int) -> int:
    """A step that takes about `wanted` of `total` items, and keeps to no channel or column."""
    stride = max(total // wanted, 1)
    while math.gcd(stride, total) > 1:
        stride += 1
    return stride


def _of_rows(rows: Array) -> TensorStatistics:
    terms = rows.astype(np.float64)
    histogram = Histogram.of(bins_of(rows.reshape(-1)))
    return _assemble(rows.size, histogram, len(rows), rows, rows, terms, terms * terms)


def _of_digests(digests: list[_Digest]) -> TensorStatistics:
    by_weight = defaultdict(list)
    for digest in digests:
        by_weight[digest.bin_weight].append(digest.bins)
    histogram = reduce(add, (Histogram.of(np.concatenate(b), w) for w, b in by_weight.items()))
    count, rows = sum(d.size for d in digests), sum(d.rows for d in digests)
    return _assemble(count, histogram, rows, *np.stack([d.channels for d in digests], axis=1))


def _assemble(
    count: int,
    histogram: Histogram,
    rows: int,
    lows: Array,
    highs: Array,
    sums: Array,
    squares: Array,
) -> TensorStatistics:
    # Adding zero turns -0.0 into 0.0: which of the two a minimum picks depends on the order.
    low, high = (x.astype(np.float32) + 0 for x in (lows.min(axis=0), highs.max(axis=0)))
    channels = ChannelSums(low, high, rows, ExactSum.of(sums), ExactSum.of(squares))
    return TensorStatistics(float(low.min()), float(high.max()), count, histogram, channels)
