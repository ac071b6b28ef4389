"""Choose a candidate for each matrix, for the least harm within a size and a time."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from quantkit.decoders.compression.candidates import DECODE_TIME, Candidate
from quantkit.decoders.decoder import Slot

_CELLS = 1 << 15
_Options = Mapping[Slot, Sequence[Candidate]]


def allocate(
    options: _Options, size: int, multiplied: Iterable[Slot], most_time: float = 1.0
) -> dict[Slot, Candidate]:
    """The smallest of all if nothing fits `size`.

    `most_time` is for the matrices that are `multiplied`, as a share of their time in 8 bits.
    """
    counts = {slot: math.prod(options[slot][0].shape) for slot in multiplied}
    shares = {slot: count / sum(counts.values()) for slot, count in counts.items()}
    worst = sum(max(each.harm for each in row) for row in options.values())
    # Time is given a price in harm, which rises until the choice is fast enough.
    for price in (0, *np.geomspace(1e-3, 1e3, 40) * worst):
        costs = {
            slot: [x.harm + price * shares.get(slot, 0) * DECODE_TIME[x.format] for x in row]
            for slot, row in options.items()
        }
        chosen = _cheapest(options, costs, size)
        time = sum(share * DECODE_TIME[chosen[slot].format] for slot, share in shares.items())
        if time <= most_time + 1e-9:
            break
    return chosen


def _cheapest(
    options: _Options, costs: Mapping[Slot, Sequence[float]], size: int
) -> dict[Slot, Candidate]:
    """A knapsack, over the bytes that each candidate takes beyond its matrix's smallest."""
    least = {slot: min(each.size for each in row) for slot, row in options.items()}
    spare = max(size - sum(least.values()), 0)
    unit = spare // _CELLS + 1
    room = spare // unit
    best, steps = np.zeros(room + 1), []
    for slot, row in options.items():
        cells = [-(-(each.size - least[slot]) // unit) for each in row]
        totals = np.full((len(row), room + 1), np.inf)
        for total, taken, cost in zip(totals, cells, costs[slot], strict=True):
            total[taken:] = best[: max(room + 1 - taken, 0)] + cost
        best = totals.min(0)
        steps.append((slot, cells, totals.argmin(0).astype(np.int8)))
    chosen = {}
    for slot, cells, picks in reversed(steps):
        chosen[slot] = options[slot][picks[room]]
        room -= cells[picks[room]]
    return chosen
