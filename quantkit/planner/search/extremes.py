"""Find the samples that set the extremes of the ranges."""

import numpy as np

from quantkit.calibrator import Statistics
from quantkit.calibrator.statistics.model import peaks_of
from quantkit.data import Dataset
from quantkit.mathematics.ranges import percentile

_MOST = 8
# A range method leaves out at most this share of a tensor's values.
_TAIL = 1e-3


def extreme_samples(data: Dataset, stats: Statistics | None) -> list[int]:
    """Their indices, from the one that goes furthest beyond a tensor's other values.

    Without the `stats` of this very data, only the inputs can be looked at.
    """
    reach: dict[int, float] = {}
    if stats is None:
        for sample in data:
            real = (values for values in sample.feed.values() if values.dtype.kind == "f")
            reach[sample.index] = max((np.abs(x).max(initial=0) for x in real), default=0)
    else:
        for name, peak in peaks_of(stats).items():
            if name in stats:
                usual = max(map(abs, percentile(*stats[name].histogram(), 255, _TAIL)))
                reach[peak.sample] = max(reach.get(peak.sample, 0), peak.magnitude / (usual or 1))
    return sorted(reach, key=lambda index: (-reach[index], index))[:_MOST]
