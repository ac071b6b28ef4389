"""What one tensor held, in a form that merges exactly."""

from dataclasses import dataclass, field

import numpy as np

from quantkit.calibrator.statistics.exact_sum import LEVELS, ExactSum
from quantkit.calibrator.statistics.histogram import Histogram
from quantkit.ir import Array


@dataclass(frozen=True, eq=False)
class ChannelSums:
    """Extremes and moments along the last axis. The sums stand for `rows` values each."""

    low: Array
    high: Array
    rows: int
    sums: ExactSum
    squares: ExactSum

    def merge(self, other: "ChannelSums") -> "ChannelSums | None":
        if self.low.size != other.low.size:
            return None
        return ChannelSums(
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            self.rows + other.rows,
            self.sums + other.sums,
            self.squares + other.squares,
        )


@dataclass(frozen=True, eq=False)
class TensorStatistics:
    """The `count` values that a tensor held, from `min` to `max`.

    Extremes are exact. For a large tensor, the histogram and the means are estimated from a part
    of each value's elements. The `channel_` arrays run along the last axis, and are None if its
    size varied.
    """

    min: float
    max: float
    count: int
    _histogram: Histogram = field(repr=False)
    _channels: ChannelSums | None = field(repr=False)

    @property
    def channel_min(self) -> Array | None:
        return None if self._channels is None else self._channels.low.copy()

    @property
    def channel_max(self) -> Array | None:
        return None if self._channels is None else self._channels.high.copy()

    @property
    def channel_mean(self) -> Array | None:
        channels = self._channels
        if channels is None:
            return None
        return np.clip(channels.sums.total() / channels.rows, channels.low, channels.high)

    @property
    def channel_mean_square(self) -> Array | None:
        channels = self._channels
        return None if channels is None else channels.squares.total() / channels.rows

    def histogram(self) -> tuple[Array, Array]:
        """Edges that rise from `min` to `max`, and the count between each two.

        An occupied bin is at most 1.6% as wide as its distance from zero.
        """
        return self._histogram.between(self.min, self.max)

    def merge(self, other: "TensorStatistics") -> "TensorStatistics":
        return TensorStatistics(
            min(self.min, other.min),
            max(self.max, other.max),
            self.count + other.count,
            self._histogram + other._histogram,
            self._channels and other._channels and self._channels.merge(other._channels),
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorStatistics):
            return NotImplemented
        (facts, arrays), (other_facts, other_arrays) = flatten(self), flatten(other)
        return facts == other_facts and all(map(np.array_equal, arrays, other_arrays))


def flatten(tensor: TensorStatistics) -> tuple[dict[str, float], list[Array]]:
    """The numbers and the arrays that make up the statistics."""
    facts = {"min": tensor.min, "max": tensor.max, "count": tensor.count}
    arrays = [tensor._histogram.bins, tensor._histogram.counts]
    if c := tensor._channels:
        facts |= {"rows": c.rows, "sums": c.sums.first, "squares": c.squares.first}
        arrays += [c.low, c.high, c.sums.levels, c.squares.levels]
    return facts, arrays


def unflatten(facts: dict[str, float], arrays: list[Array]) -> TensorStatistics:
    """The reverse of `flatten`. Raises ValueError if the parts do not fit together."""
    low, high, count = float(facts["min"]), float(facts["max"]), int(facts["count"])
    bins, counts, *rest = arrays
    sound = np.isfinite([low, high]).all() and low <= high and count > 0
    sound &= bins.dtype == np.uint16 and bins.shape == counts.shape == (bins.size,)
    channels = None
    if rest:
        lows, highs, sums, squares = rest
        sound &= lows.shape == highs.shape == sums.shape[1:] == squares.shape[1:] == (lows.size,)
        sound &= facts["rows"] > 0
        moments = ExactSum(int(facts["sums"]), sums), ExactSum(int(facts["squares"]), squares)
        sound &= all(m.first >= 0 and m.first + len(m.levels) <= LEVELS for m in moments)
        channels = ChannelSums(lows, highs, int(facts["rows"]), *moments)
    if not sound:
        raise ValueError("a tensor's statistics contradict each other")
    return TensorStatistics(low, high, count, Histogram(bins, counts), channels)
