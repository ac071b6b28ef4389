"""How close one part of an output is to the float model's, and what to call that."""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from quantkit.ir import Array
from quantkit.verifier.parts import Kind, Part

# Stands for "no difference" and its opposite, so that every figure is finite and fits in JSON.
LIMIT_DB = 200.0
# Below this, a result always comes with a warning.
WARNING_DB = 10.0
# Values worked on at once, which bounds the temporaries for a language model's logits.
_CHUNK = 1 << 18
# Half a step of an int8 softmax: what a probability that reads zero may really have been.
_PROBABILITY_FLOOR = 1 / 512
_SCORED = ("logits", "probabilities")


class Grade(IntEnum):
    """From worst to best."""

    RUINED = 0
    POOR = 1
    FAIR = 2
    GOOD = 3

    def __str__(self) -> str:
        return self.name.lower()


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return LIMIT_DB
    if not signal > 0 or not math.isfinite(noise):
        return -LIMIT_DB
    return max(-LIMIT_DB, min(LIMIT_DB, 10 * (math.log10(signal) - math.log10(noise))))


def energy(values: Array) -> float:
    """The sum of squares, in float64 and without a copy."""
    flat = values.reshape(-1)
    return float(np.einsum("i,i->", flat, flat, dtype=np.float64))


@dataclass(frozen=True)
class Fidelity:
    """`agreement` is the share of equal top-1 classes, or of equal indices. `kl` is in nats."""

    signature: str
    label: str
    kind: Kind
    # None for indices, and where the float model gave only zeros.
    sqnr_db: float | None
    agreement: float | None = None
    kl: float | None = None

    @property
    def measured(self) -> bool:
        return self.sqnr_db is not None or self.agreement is not None

    @property
    def grade(self) -> Grade:
        sqnr = LIMIT_DB if self.sqnr_db is None else self.sqnr_db
        if self.agreement is None:
            return Grade(sum(sqnr >= bar for bar in (WARNING_DB, 15, 20)))
        if self.kl is None:
            return Grade(sum(self.agreement >= bar for bar in (0.5, 0.8, 0.95)))
        # Near-ties flip the top class under any noise, so disagreement counts only beside KL.
        if sqnr < 3 or (sqnr < WARNING_DB and self.agreement < 0.75):
            return Grade.RUINED
        if self.agreement < 0.6 and self.kl > 0.5:
            return Grade.RUINED
        if sqnr < WARNING_DB or (self.agreement < 0.8 and self.kl > 0.25):
            return Grade.POOR
        agrees = (self.agreement >= 0.9, self.kl < 0.02)
        good = any(agrees) if sqnr >= 20 else sqnr >= 15 and all(agrees)
        return Grade.GOOD if good else Grade.FAIR

    def badness(self) -> tuple[int, float]:
        """Sorts the worst first."""
        return self.grade, LIMIT_DB if self.sqnr_db is None else self.sqnr_db


class Tally:
    """Running sums for one part, over any number of samples."""

    def __init__(self, part: Part, signature: str = "") -> None:
        self.part, self.signature = part, signature
        self.signal = self.noise = self.divergence = 0.0
        self.decisions = self.agreed = 0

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
            self.divergence += _divergence(expected, actual, self.part.kind)

    def fidelity(self) -> Fidelity:
        kind = self.part.kind
        decided = self.decisions > 0 and (self.signal > 0 or kind == "indices")
        return Fidelity(
            self.signature,
            self.part.label,
            kind,
            decibels(self.signal, self.noise) if self.signal else None,
            self.agreed / self.decisions if decided and kind != "values" else None,
            self.divergence / self.decisions if decided and kind in _SCORED else None,
        )


def _divergence(expected: Array, actual: Array, kind: Kind) -> float:
    """KL(expected || actual), summed over rows."""
    if kind == "probabilities":
        # Where a class reads zero, allow it what could have rounded to zero.
        actual = np.where(actual > 0, actual, np.minimum(expected, _PROBABILITY_FLOOR))
        expected, actual = (np.log(np.maximum(p, 1e-30)) for p in (expected, actual))
    log_p, log_q = _log_softmax(expected), _log_softmax(actual)
    return max(0.0, float(np.sum(np.exp(log_p) * (log_p - log_q), dtype=np.float64)))


def _log_softmax(logits: Array) -> Array:
    shifted = np.maximum(logits, -1e30)
    shifted -= shifted.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
