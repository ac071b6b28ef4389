"""The error on the samples that set the extremes of the ranges.

Clipping such a sample is harmless where the float model shrugs it off. It matters where the float
outputs stand out from those of ordinary samples, as for a rare class, so those values count apart.
"""

from collections.abc import Mapping

import numpy as np

from quantkit.fidelity.decibels import decibels, energy
from quantkit.fidelity.tally import PartTally, Tally
from quantkit.ir import Array

# A value stands out if it is beyond its column's usual range by this share of that range, and by
# this share of the whole part's range. So does a probability this high.
_OF_ITS_COLUMN, _OF_THE_PART, _CONFIDENT = 0.5, 0.1, 0.9


class Extremes:
    """`ordinary` is a tally of other samples, with columns."""

    def __init__(self, ordinary: Tally) -> None:
        self._ordinary, self.tally = ordinary, ordinary.emptied()
        # For each part, in the sample whose outstanding values fared worst.
        self.standouts_db: list[float | None] = [None] * len(ordinary.parts)

    @property
    def worst_db(self) -> float:
        return min((db for db in self.standouts_db if db is not None), default=np.inf)

    def add(self, key: str, expected: Mapping[str, Array], actual: Mapping[str, Array]) -> None:
        self.tally.add(key, expected, actual)
        for number, usual in enumerate(self._ordinary.parts):
            if usual.signature == key:
                found = _standouts_db(usual, expected[usual.part.output], actual[usual.part.output])
                known = (db for db in (found, self.standouts_db[number]) if db is not None)
                self.standouts_db[number] = min(known, default=None)


def _standouts_db(usual: PartTally, expected: Array, actual: Array) -> float | None:
    columns, part = usual.columns, usual.part
    if columns is None or expected.shape != actual.shape:
        return None
    expected, actual = np.atleast_1d(part.select(expected), part.select(actual))
    if expected.shape[-1] != columns.width:
        return None
    whole = 1.0 if part.bounded else columns.high.max() - columns.low.min()
    margin = np.maximum(_OF_ITS_COLUMN * (columns.high - columns.low), _OF_THE_PART * whole)
    standing = (expected > columns.high + margin) | (expected < columns.low - margin)
    departure = expected - columns.mean.astype(np.float32)
    if part.bounded:
        departure = np.where(standing, departure, expected)
        standing |= expected > _CONFIDENT
    standing &= np.isfinite(expected)
    if not standing.any():
        return None
    return decibels(energy(departure[standing]), energy(actual[standing] - expected[standing]))
