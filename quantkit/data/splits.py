"""Which samples serve which purpose. They are chosen by position, without being read."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from quantkit.data.dataset import Dataset, Sample
from quantkit.ir import Array, Tensor

R = TypeVar("R")
# Ranges from fewer samples clip fresh ones in ways that the few held out do not show.
ENOUGH_TO_GRADE = 60
# Fewer say too little to be worth taking from calibration.
_FEWEST_HELD = 4
# A step of a stream comes with so many before it, in which state builds up.
_LEAD_IN = 24
_FEW, _MOST_BYTES_HELD = 128, 256 << 20
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Share:
    """A fraction of each signature's samples: at `most` so many, or so many steps of streams."""

    fraction: float
    most: int
    most_steps: int
    # With `ENOUGH_TO_GRADE` samples, it is raised toward this many while that leaves two thirds.
    wanted: int = 0

    def of(self, count: int) -> int:
        wanted = min(self.wanted, count // 3) if count >= ENOUGH_TO_GRADE else 0
        return max(int(count * self.fraction), wanted)


@dataclass(frozen=True)
class Splits:
    """Weights are fitted to `fit`, choices are made on `tune`, and only a verdict reads `hold`.

    With too few samples to set some apart, `tune` is `fit` and `hold` is None.
    """

    # `fit` and `tune` together, in their order.
    seen: Dataset
    fit: Dataset
    tune: Dataset
    hold: Dataset | None = None

    @classmethod
    def of(cls, data: Dataset, hold: Share | None = None) -> "Splits":
        seen, held = _divide(data, hold) if hold else (data, None)
        return cls(seen, seen, seen, held)

    def tuning_on(self, share: Share) -> "Splits":
        fit, tune = _divide(self.seen, share)
        return replace(self, fit=fit, tune=tune or fit)


class BoundedSamples:
    """Up to `most` samples of each signature, within a bound on what is kept of them.

    The first pass ends when what is kept of its results takes `most_bytes`: only a run shows how
    large dynamic shapes are. Later passes give the same samples as the first.
    """

    def __init__(self, data: Dataset, most: int, most_bytes: int, kept: Iterable[Tensor]) -> None:
        each = 4 * sum(math.prod(tensor.allocated_shape) for tensor in kept)
        self._data = at_most(data, max(1, min(most, most_bytes // max(each, 1))))
        self._allowance = most_bytes // max(1, len(set(data.signatures)))
        self._taken: list[int] = []

    def __len__(self) -> int:
        return len(self._taken)

    def __iter__(self) -> Iterator[Sample]:
        return iter(self._data.subset(self._taken))

    def first_pass(
        self,
        stream: Callable[[Iterable[Sample]], Iterable[tuple[Sample, R]]],
        kept: Callable[[R], Iterable[Array]],
    ) -> Iterator[tuple[Sample, R]]:
        """Each sample with its result. If the `stream` runs ahead, that adds no sample."""
        spent, positions = Counter[str](), deque[int]()

        def offered() -> Iterator[Sample]:
            for position, sample in enumerate(self._data):
                if spent[sample.signature] < self._allowance:
                    positions.append(position)
                    yield sample
                elif self._data.stateful:
                    return

        for sample, result in stream(offered()):
            position = positions.popleft()
            if spent[sample.signature] < self._allowance:
                spent[sample.signature] += sum(values.nbytes for values in kept(result))
                self._taken.append(position)
                yield sample, result


def regardless_of_order(data: Dataset) -> Dataset:
    """Among few samples it matters which are set apart, so that is not left to their order."""
    if data.stateful or len(data) > _FEW:
        return data
    each = sum(values.nbytes for values in next(iter(data)).feed.values())
    return data.in_order_of_content() if each * len(data) <= _MOST_BYTES_HELD else data


def spread(total: int, count: int) -> Array:
    """One position from each of `count` equal stretches, since data may be sorted by class.

    The place within a stretch varies, since data may also cycle through its classes.
    """
    if count >= total:
        return np.arange(total)
    edges = np.arange(count + 1) * total // max(count, 1)
    offsets = np.diff(edges) * (np.arange(1, count + 1) * _GOLDEN_RATIO % 1)
    return edges[:-1] + offsets.astype(np.int64)


def at_most(data: Dataset, count: int) -> Dataset:
    """Up to `count` samples of each signature. Streams keep their beginnings."""
    groups = by_signature(data.signatures)
    chosen = [g[:count] if data.stateful else g[spread(len(g), count)] for g in groups]
    return data.subset(np.sort(np.concatenate(chosen))) if chosen else data


def with_indices(data: Dataset, indices: Sequence[int]) -> Dataset:
    """The samples that have these indices, each with its lead-in if they are steps of a stream."""
    positions = np.flatnonzero(np.isin(data.indices, indices))
    if data.empty_caches:
        streams = np.asarray(data.streams)
        last = np.full(streams.max(initial=0) + 1, -1)
        last[streams[positions]] = positions
        return data.subset(np.flatnonzero(np.arange(len(data)) <= last[streams]))
    lead_in = np.arange(_LEAD_IN + 1 if data.stateful else 1)
    return data.subset(np.unique(np.maximum(positions[:, None] - lead_in, 0)))


def _divide(data: Dataset, share: Share) -> tuple[Dataset, Dataset | None]:
    """The rest, and the share unless that would be too few."""
    most = share.most_steps if data.stateful else share.most
    held = _held_out(data, share, most)
    if not held.any():
        return data, None
    return data.subset(np.flatnonzero(~held)), data.subset(np.flatnonzero(held))


def _held_out(data: Dataset, share: Share, most: int) -> Array:
    held, groups = np.zeros(len(data), bool), by_signature(data.signatures)
    counts = [min(most, share.of(len(group))) for group in groups]
    if not groups or min(counts) < max(1, min(_FEWEST_HELD, most)):
        return held
    if data.stateful:
        whole = _whole_streams(np.asarray(data.streams), sum(counts), most * len(groups))
        if all(0 < whole[group].sum() < len(group) for group in groups):
            return whole
    if data.empty_caches:
        return held
    for group, count in zip(groups, counts, strict=True):
        held[group[-count:] if data.stateful else group[spread(len(group), count)]] = True
    return held


def _whole_streams(streams: Array, wanted: int, most: int) -> Array:
    """Streams that together hold about `wanted` samples, or none if they are too long for that."""
    names, lengths = np.unique(streams, return_counts=True)
    room = min(most, 2 * wanted, len(streams) // 2)
    chosen = spread(len(names), max(1, round(wanted / lengths.mean())))
    chosen = chosen[np.cumsum(lengths[chosen]) <= room]
    if 2 * lengths[chosen].sum() < wanted:
        return np.zeros(len(streams), bool)
    return np.isin(streams, names[chosen])


def by_signature(signatures: Sequence[str]) -> list[Array]:
    numbers = {key: number for number, key in enumerate(dict.fromkeys(signatures))}
    numbered = np.fromiter(map(numbers.__getitem__, signatures), np.int64, len(signatures))
    return [np.flatnonzero(numbered == number) for number in numbers.values()]
