"""Statistics that follow a tensor through rescaling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from quantkit.calibrator import TensorStatistics
from quantkit.ir import Array
from quantkit.numerics import Interval


@dataclass(frozen=True)
class Channels:
    """Along the last axis."""

    low: Array
    high: Array
    mean: Array
    variance: Array

    def affine(self, gain: Array | float, offset: Array | float = 0.0) -> "Channels":
        """After multiplying by a positive gain and adding an offset."""
        low, high, mean = (x * gain + offset for x in (self.low, self.high, self.mean))
        return Channels(low, high, mean, self.variance * np.square(gain))

    @classmethod
    def pooled(cls, parts: Sequence["Channels"]) -> "Channels":
        """Of several tensors together, each counting alike."""
        means = np.stack([part.mean for part in parts])
        return cls(
            np.min([part.low for part in parts], axis=0),
            np.max([part.high for part in parts], axis=0),
            means.mean(0),
            np.mean([part.variance for part in parts], axis=0) + means.var(0),
        )

    def at_least(self, deviations: float) -> "Channels":
        """With each channel reaching so many standard deviations to either side of its mean."""
        reach = deviations * np.sqrt(self.variance)
        low, high = (
            np.minimum(self.low, self.mean - reach),
            np.maximum(self.high, self.mean + reach),
        )
        return Channels(low, high, self.mean, self.variance)

    def cautious(self) -> "Channels":
        """With each channel given the long tails that some of the others showed.

        A class that calibration never met has shown no peak, and will have one all the same.
        """
        deviation = np.sqrt(self.variance) + 1e-30
        below, above = (
            np.maximum(reach, 1.15 * np.quantile(reach / deviation, 0.98) * deviation)
            for reach in (self.mean - self.low, self.high - self.mean)
        )
        low = np.maximum(self.mean - below, self.low.min())
        return Channels(
            low, np.minimum(self.mean + above, self.high.max()), self.mean, self.variance
        )


@dataclass(frozen=True)
class Observed:
    interval: Interval
    channels: Channels | None = None
    # Rescaling loses the histogram, until the model is probed again.
    histogram: Callable[[], tuple[Array, Array]] | None = None

    def crest(self) -> float:
        """The largest magnitude over the median of those that are not zero."""
        if self.histogram is None:
            return 1.0
        edges, counts = self.histogram()
        sizes = np.abs(edges[:-1] + edges[1:]) / 2
        counts = np.where(sizes > 1e-30, counts, 0)
        if not counts.any():
            return 1.0
        return float(sizes.max() / np.quantile(sizes, 0.5, weights=counts, method="inverted_cdf"))

    def spread_as(self, part: "Observed", weight: float) -> "Observed":
        """With the histogram of one in `weight` of its values, stretched to its own extremes."""

        def histogram() -> tuple[Array, Array]:
            assert part.histogram is not None
            (edges, counts), (low, high) = part.histogram(), self.interval
            counts = counts * weight
            # Each far end gets a bin of no width, with an empty one between.
            if low < edges[0]:
                edges, counts = np.r_[low, low, edges], np.r_[1, 0, counts]
            if high > edges[-1]:
                edges, counts = np.r_[edges, high, high], np.r_[counts, 0, 1]
            return edges, counts

        return replace(self, histogram=cache(histogram))

    @classmethod
    def of(cls, seen: TensorStatistics) -> "Observed":
        low, high = seen.channel_min, seen.channel_max
        mean, square = seen.channel_mean, seen.channel_mean_square
        channels = None
        if low is not None and high is not None and mean is not None and square is not None:
            variance = np.maximum(square - mean**2, 0)
            channels = Channels(low.astype(np.float64), high.astype(np.float64), mean, variance)
        return cls((seen.min, seen.max), channels, cache(seen.histogram))

    @classmethod
    def of_channels(cls, channels: Channels) -> "Observed":
        return cls((float(channels.low.min()), float(channels.high.max())), channels)

    @classmethod
    def of_constant(cls, data: Array) -> "Observed":
        return cls((float(data.min(initial=0)), float(data.max(initial=0))))
