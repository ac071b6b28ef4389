"""Divide what is left of a dataset into pieces that can be calibrated apart."""

import math
from typing import NamedTuple

import numpy as np

from quantkit.data import Dataset
from quantkit.ir import Array

# Several shards for each worker even out their speeds; small ones bound what a failure loses.
_SHARDS_PER_WORKER = 4
_LARGEST_SHARD = 512


class Shard(NamedTuple):
    """Consecutive positions. If they begin within a stream, `lead_in` is its part before them."""

    lead_in: Array
    positions: Array


def shards(dataset: Dataset, done: Array, stateful: bool, workers: int | None) -> list[Shard]:
    """Never cuts a stream of a stateful model. Without workers, cuts only around what is done."""
    remaining = np.flatnonzero(~done)
    if not remaining.size:
        return []
    size = len(remaining)
    if workers:
        size = min(math.ceil(size / (workers * _SHARDS_PER_WORKER)), _LARGEST_SHARD)
    starts = np.arange(len(dataset))
    if stateful:
        begins = np.diff(dataset.streams, prepend=dataset.streams[0]) != 0
        starts = np.maximum.accumulate(np.where(begins, starts, 0))
    cuts = [0]
    for cut in np.flatnonzero(np.diff(starts[remaining])) + 1:
        if cut - cuts[-1] >= size or remaining[cut] != remaining[cut - 1] + 1:
            cuts.append(int(cut))
    return [Shard(np.arange(starts[p[0]], p[0]), p) for p in np.split(remaining, cuts[1:])]
