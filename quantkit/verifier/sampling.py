"""Choose the samples to measure on, within a bound on what is kept of each."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from quantkit.data import Dataset, Sample
from quantkit.ir import Tensor


class Selection:
    """The start of a stream, or else samples spread over the data, which may be sorted by class.

    The first pass tells `spend` how much it keeps, and ends when `most_bytes` are spent: only a
    run shows how large dynamic shapes are. Later passes give the same samples as the first.
    """

    def __init__(
        self, data: Dataset, stateful: bool, most: int, most_bytes: int, kept: Iterable[Tensor]
    ) -> None:
        by_signature = defaultdict(list)
        for position, signature in enumerate(data.signatures):
            by_signature[signature].append(position)
        each = 4 * sum(math.prod(tensor.allocated_shape) for tensor in kept)
        count = max(1, min(most, most_bytes // max(each, 1)))
        if stateful:
            positions = list(range(min(count, len(data))))
        else:
            positions = sorted(p for found in by_signature.values() for p in _spread(found, count))
        self._data, self._stateful = data.subset(positions), stateful
        self._allowance = most_bytes // max(1, len(by_signature))
        self._spent: Counter[str] = Counter()
        self._taken: list[int] = []
        self._signature = ""

    def __len__(self) -> int:
        return len(self._taken)

    def first_pass(self) -> Iterator[Sample]:
        for position, sample in enumerate(self._data):
            if self._spent[sample.signature] < self._allowance:
                self._taken.append(position)
                self._signature = sample.signature
                yield self._streamed(sample)
            elif self._stateful:
                return

    def spend(self, size: int) -> None:
        """Count bytes kept for the sample that the first pass gave last."""
        self._spent[self._signature] += size

    def __iter__(self) -> Iterator[Sample]:
        return map(self._streamed, self._data.subset(self._taken))

    def _streamed(self, sample: Sample) -> Sample:
        # A new stream means loading the model again, which is wasted where it has no state.
        return sample if self._stateful else replace(sample, stream=0)


def _spread(positions: list[int], count: int) -> list[int]:
    picks = np.linspace(0, len(positions), min(count, len(positions)), endpoint=False)
    return [positions[int(pick)] for pick in picks]
