"""Choose an activation's range from its histogram."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from quantkit.numerics import Array, Interval

_ENOUGH_VALUES = 30_000


def least_error(edges: Array, counts: Array, steps: int) -> Interval:
    """The range with the least squared error from rounding and clipping together."""
    centers = (edges[:-1] + edges[1:]) / 2
    # Zeros are held exactly by any range, and after a RELU they are most of the values.
    counts = np.where(np.abs(centers) > 1e-6 * np.abs(edges).max(), counts, 0)
    shares = np.geomspace(1, 1 / 32, 61)
    lows, highs = min(edges[0], 0) * shares, max(edges[-1], 0) * shares
    below = np.maximum(lows[:, None] - centers, 0) ** 2 @ counts
    above = np.maximum(centers - highs[:, None], 0) ** 2 @ counts
    rounding = ((highs - lows[:, None]) / steps) ** 2 / 12 * counts.sum()
    error = below[:, None] + above + rounding
    low, high = np.unravel_index(np.argmin(error), error.shape)
    return float(lows[low]), float(highs[high])


def percentile(edges: Array, counts: Array, steps: int, tail: float) -> Interval:
    """The range that leaves out a share of the values at each end, at 8 bits.

    Wider types have steps to spare, and leave out less.
    """
    allowed = tail * (255 / steps) ** 2 * counts.sum()
    first = np.searchsorted(np.cumsum(counts), allowed, side="right")
    last = np.searchsorted(np.cumsum(counts[::-1]), allowed, side="right")
    return float(edges[first]), float(edges[-1 - last])


def padded(edges: Array, counts: Array, steps: int) -> Interval:
    """Min/max, widened to the extremes that more values would have shown.

    The largest of n normal values grows as the square root of log n.
    """
    factor = max(1.0, math.sqrt(math.log(_ENOUGH_VALUES) / math.log(max(counts.sum(), 4))))
    return factor * float(edges[0]), factor * float(edges[-1])


MIN_MAX, PADDED, LEAST_ERROR = "min-max", "padded-min-max", "least-error"
RANGE_METHODS: dict[str, Callable[[Array, Array, int], Interval]] = {
    PADDED: padded,
    LEAST_ERROR: least_error,
    "percentile-99.99": partial(percentile, tail=1e-4),
    "percentile-99.9": partial(percentile, tail=1e-3),
}
