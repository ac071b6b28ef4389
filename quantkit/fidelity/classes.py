"""Ways to measure the error in rows of class scores. Each gives noise, and its signal."""

from collections.abc import Callable

import numpy as np

from quantkit.fidelity.decibels import energy
from quantkit.fidelity.parts import Part
from quantkit.ir import Array

ClassError = Callable[[Array, Array, Part], tuple[float, float]]

# Half a step of an int8 softmax: what a probability that reads zero may really have been.
_PROBABILITY_FLOOR = 1 / 512


def kl_divergence(expected: Array, actual: Array, part: Part) -> tuple[float, float]:
    """KL(expected || actual) summed over rows, and their number."""
    if part.kind == "values":
        return 0.0, 0.0
    if part.kind == "probabilities":
        # Where a class reads zero, allow it what could have rounded to zero.
        actual = np.where(actual > 0, actual, np.minimum(expected, _PROBABILITY_FLOOR))
        expected, actual = (np.log(np.maximum(p, 1e-30)) for p in (expected, actual))
    log_p, log_q = log_softmax(expected), log_softmax(actual)
    return max(0.0, float(np.sum(np.exp(log_p) * (log_p - log_q), dtype=np.float64))), len(log_p)


def softened_divergence(expected: Array, actual: Array, part: Part) -> tuple[float, float]:
    """Twice the KL divergence, to second order, and the logits' variance to compare it with.

    Confident rows are softened, or a few close calls would decide the whole score.
    """
    if not part.like_logits:
        return 0.0, 0.0
    logits = np.maximum(expected - expected.max(-1, keepdims=True), -100)
    variance = logits.var(-1, keepdims=True)
    weights = np.exp(logits / np.maximum(np.sqrt(variance) / 2, 1))
    weights /= weights.sum(-1, keepdims=True)
    error = np.subtract(actual, expected, out=np.zeros_like(actual), where=logits > -100)
    error -= np.einsum("...c,...c->...", weights, error)[..., None]
    noise = np.einsum("...c,...c,...c->...", weights, error, error)
    return float(noise.sum(dtype=np.float64)), float(variance.sum(dtype=np.float64))


def centred_error(expected: Array, actual: Array, part: Part) -> tuple[float, float]:
    """A shift of all logits changes no probability, and a language model's sit far from zero."""
    if not part.like_logits:
        return 0.0, 0.0
    finite = (np.nan_to_num(logits, posinf=0, neginf=0) for logits in (expected, actual))
    expected, actual = (logits - logits.mean(-1, keepdims=True) for logits in finite)
    return energy(actual - expected), energy(expected)


def log_softmax(logits: Array) -> Array:
    shifted = np.maximum(logits, -1e30)
    shifted -= shifted.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
