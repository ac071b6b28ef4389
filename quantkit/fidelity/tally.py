"""The one count of error, which the search, the budgets, the verdict and the analysis all read."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.fidelity.classes import ClassError
from quantkit.fidelity.decibels import LIMIT_DB, decibels, energy
from quantkit.fidelity.grades import Fidelity
from quantkit.fidelity.parts import Part
from quantkit.ir import Array

# Values worked on at once, which bounds the temporaries for a language model's logits.
_CHUNK = 1 << 18
_SCORED = ("logits", "probabilities")
# A tie broken the other way is no disaster: as a ratio, all indices wrong counts as 10 dB.
_WRONG_INDEX = 0.1


@dataclass
class PartTally:
    """Running sums for one part of an output, over any number of samples."""

    signature: str
    part: Part
    class_error: ClassError | None = None
    signal: float = 0.0
    noise: float = 0.0
    class_signal: float = 0.0
    class_noise: float = 0.0
    decisions: int = 0
    agreed: int = 0

    @property
    def ratio(self) -> float | None:
        """Noise over signal. None where the float model gave only zeros, or nothing."""
        if self.part.kind == "indices":
            return _ratio(_WRONG_INDEX * (self.decisions - self.agreed), self.decisions)
        return _ratio(self.noise, self.signal)

    @property
    def class_ratio(self) -> float | None:
        return _ratio(self.class_noise, self.class_signal)

    def add(self, expected: Array, actual: Array) -> None:
        """Count one value of the whole output, from the float model and from the other."""
        if expected.shape != actual.shape:
            self._add_misshapen(expected)
            return
        expected, actual = self.part.select(expected), self.part.select(actual)
        if not expected.size:
            return
        width = expected.shape[-1] if self.part.kind in _SCORED else 1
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
        self.noise += energy(np.where(masked, 0, actual) - finite)
        if self.part.kind != "values":
            rows = np.arange(len(expected))
            self.decisions += len(rows)
            chosen = expected[rows, actual.argmax(-1)]
            self.agreed += int(np.count_nonzero(chosen == expected.max(-1)))
        if self.part.kind != "values" and self.class_error:
            noise, signal = self.class_error(expected, actual, self.part.kind)
            self.class_noise += noise
            self.class_signal += signal

    def fidelity(self) -> Fidelity:
        """Its `kl` is the class error, so that must be `kl_divergence`."""
        kind = self.part.kind
        decided = self.decisions > 0 and (self.signal > 0 or kind == "indices")
        return Fidelity(
            self.signature,
            self.part.label,
            kind,
            decibels(self.signal, self.noise) if self.signal else None,
            self.agreed / self.decisions if decided and kind != "values" else None,
            self.class_noise / self.decisions if decided and kind in _SCORED else None,
        )


class Tally:
    """Every part of every output. `class_error` is a second measure, for rows of class scores."""

    def __init__(
        self, parts: Mapping[str, Sequence[Part]], class_error: ClassError | None = None
    ) -> None:
        self.parts = [PartTally(key, part, class_error) for key in parts for part in parts[key]]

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
