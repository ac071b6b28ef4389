"""Choose positions in a dataset without reading it."""

from collections.abc import Sequence

import numpy as np

from quantkit.ir import Array

# Fewer than this say too little to be worth taking from calibration.
_FEWEST_HELD = 4
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def spread(total: int, count: int) -> Array:
    """One position from each of `count` equal stretches, since data may be sorted by class.

    The place within a stretch varies, since data may also cycle through its classes.
    """
    if count >= total:
        return np.arange(total)
    edges = np.arange(count + 1) * total // max(count, 1)
    offsets = np.diff(edges) * (np.arange(1, count + 1) * _GOLDEN_RATIO % 1)
    return edges[:-1] + offsets.astype(np.int64)


def at_most(signatures: Sequence[str], count: int, stateful: bool) -> Array:
    """Positions of up to `count` samples of each signature. Streams keep their beginnings."""
    groups = _by_signature(signatures)
    chosen = [group[:count] if stateful else group[spread(len(group), count)] for group in groups]
    return np.sort(np.concatenate(chosen))


def held_out(
    signatures: Sequence[str], streams: Sequence[int], fraction: float, most: int, stateful: bool
) -> Array:
    """A mask of the positions to hold out."""
    held = np.zeros(len(signatures), bool)
    groups = _by_signature(signatures)
    counts = [min(most, int(len(group) * fraction), len(group) - 1) for group in groups]
    if not groups or min(counts) < max(1, min(_FEWEST_HELD, most)):
        return held
    if stateful:
        whole = _whole_streams(np.asarray(streams), sum(counts), most * len(groups))
        if all(0 < whole[group].sum() < len(group) for group in groups):
            return whole
    for group, count in zip(groups, counts, strict=True):
        held[group[-count:] if stateful else group[spread(len(group), count)]] = True
    return held


def taking_turns(signatures: Sequence[str], streams: Sequence[int]) -> Array:
    """An order for signatures that share state, where the data does not say how they are called.

    In each stream, the first half of a signature's samples is one run, in which state builds up.
    The rest take turns, so that each signature meets many of the states that the others leave.
    """
    turns, numbers = np.zeros(len(signatures)), np.asarray(streams)
    for group in _by_signature(signatures):
        for stretch in np.split(group, np.flatnonzero(np.diff(numbers[group])) + 1):
            later = stretch[len(stretch) // 2 :]
            turns[later] = np.arange(1, len(later) + 1) / len(later)
    return np.lexsort((turns, numbers))


def _whole_streams(streams: Array, wanted: int, most: int) -> Array:
    """Streams that together hold about `wanted` samples, or none if they are too long for that."""
    names, lengths = np.unique(streams, return_counts=True)
    room = min(most, 2 * wanted, len(streams) // 2)
    chosen = spread(len(names), max(1, round(wanted / lengths.mean())))
    chosen = chosen[np.cumsum(lengths[chosen]) <= room]
    if 2 * lengths[chosen].sum() < wanted:
        return np.zeros(len(streams), bool)
    return np.isin(streams, names[chosen])


def _by_signature(signatures: Sequence[str]) -> list[Array]:
    numbers = {key: number for number, key in enumerate(dict.fromkeys(signatures))}
    numbered = np.fromiter(map(numbers.__getitem__, signatures), np.int64, len(signatures))
    return [np.flatnonzero(numbered == number) for number in numbers.values()]
