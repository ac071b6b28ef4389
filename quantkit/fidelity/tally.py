"""The one count of error, which the search, the budgets, the verdict and the analysis all read."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit.fidelity.classes import ClassError
from quantkit.fidelity.columns import MANY_COLUMNS, ColumnSums
from quantkit.fidelity.decibels import LIMIT_DB, decibels, energy
from quantkit.fidelity.parts import Part
from quantkit.ir import Array

# Values worked on at once, which bounds the temporaries for a language model's logits.
_CHUNK = 1 << 18
_SCORED = ("logits", "probabilities")
# A tie broken the other way is no disaster: as a ratio, all indices wrong counts as 10 dB.
_WRONG_INDEX = 0.1
_SUMS = ("signal", "noise", "class_signal", "class_noise", "decisions", "agreed")


@dataclass
class PartTally:
    """Running sums for one part of an output, over any number of samples."""

    signature: str
    part: Part
    class_error: ClassError | None = None
    by_column: bool = False
    signal: float = 0.0
    noise: float = 0.0
    class_signal: float = 0.0
    class_noise: float = 0.0
    decisions: int = 0
    agreed: int = 0
    # None unless `by_column`, and where the last axis changes its size.
    columns: ColumnSums | None = None

    @property
    def ratio(self) -> float | None:
        """Noise over signal. None where the float model gave only zeros, or nothing."""
        if self.part.kind == "indices":
            return _ratio(_WRONG_INDEX * (self.decisions - self.agreed), self.decisions)
        return _ratio(self.noise, self.signal)

    @property
    def class_ratio(self) -> float | None:
        return _ratio(self.class_noise, self.class_signal)

    @property
    def column_ratio(self) -> float | None:
        return columns.worst_ratio(self.part.bounded) if (columns := self.judged_columns) else None

    @property
    def judged_columns(self) -> ColumnSums | None:
        """Most of many logits are of classes that no sample has, and are judged by KL instead."""
        many = self.columns and self.columns.width > MANY_COLUMNS
        return None if many and self.part.kind == "logits" else self.columns

    def merged(self, other: "PartTally") -> "PartTally":
        total = replace(
            self, **{name: getattr(self, name) + getattr(other, name) for name in _SUMS}
        )
        total.by_column &= other.by_column
        total._add_columns(other.columns)
        return total

    def add(self, expected: Array, actual: Array) -> None:
        """Count one value of the whole output, from the float model and from the other."""
        if expected.shape != actual.shape:
            self._add_misshapen(expected)
            return
        expected, actual = self.part.select(expected), self.part.select(actual)
        if not expected.size:
            return
        width = expected.shape[-1] if expected.ndim else 1
        expected, actual = expected.reshape(-1, width), actual.reshape(-1, width)
        rows = max(1, _CHUNK // width)
        for start in range(0, len(expected), rows):
            self._add_rows(expected[start : start + rows], actual[start : start + rows])

    def _add_misshapen(self, expected: Array) -> None:
        """A size that depends on the values, as a list of detections does, came out otherwise."""
        self.decisions += 1
        if self.part.kind != "indices":
            lost = energy(self.part.select(expected))
            self.signal += lost
            self.noise += lost

    def _add_rows(self, expected: Array, actual: Array) -> None:
        if self.part.kind == "indices":
            self.decisions += expected.size
            self.agreed += int(np.count_nonzero(expected == actual))
            return
        expected, actual = expected.astype(np.float32), actual.astype(np.float32)
        # Classes that the float model rules out with -inf carry no signal.
        masked = np.isinf(expected)
        finite = np.where(masked, 0, expected)
        self.signal += energy(finite)
        found = np.where(masked, 0, actual)
        self.noise += energy(found - finite)
        if self.by_column:
            self._add_columns(ColumnSums.of(finite, found))
        if self.part.kind in _SCORED:
            rows = np.arange(len(expected))
            self.decisions += len(rows)
            chosen = expected[rows, actual.argmax(-1)]
            self.agreed += int(np.count_nonzero(chosen == expected.max(-1)))
        if self.class_error:
            noise, signal = self.class_error(expected, actual, self.part)
            self.class_noise += noise
            self.class_signal += signal

    def _add_columns(self, more: ColumnSums | None) -> None:
        if self.columns and more and self.columns.width != more.width:
            self.by_column = False
        both = self.columns.merged(more) if self.columns and more and self.by_column else None
        self.columns = (both or self.columns or more) if self.by_column else None


class Tally:
    """Every part of every output. `class_error` is a second measure, for rows of class scores."""

    def __init__(
        self,
        parts: Mapping[str, Sequence[Part]],
        class_error: ClassError | None = None,
        by_column: bool = False,
    ) -> None:
        self._given = parts
        self.parts = [
            PartTally(key, part, class_error, by_column) for key in parts for part in parts[key]
        ]

    def emptied(self) -> "Tally":
        """For the plain error of the same parts."""
        return Tally(self._given)

    def add(self, key: str, expected: Mapping[str, Array], actual: Mapping[str, Array]) -> None:
        """Count the outputs of one call of a signature."""
        for tally in self.parts:
            if tally.signature == key:
                tally.add(expected[tally.part.output], actual[tally.part.output])

    def worst_db(self) -> float:
        return decibels(1, max((tally.ratio or 0 for tally in self.parts), default=0))


def _ratio(noise: float, signal: float) -> float | None:
    if not signal:
        return None
    return noise / signal if math.isfinite(noise) else 10 ** (LIMIT_DB / 10)
