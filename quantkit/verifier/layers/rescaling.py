"""See through the per-channel rescaling that a tool may have folded into a file's weights.

After equalization a tensor keeps its name but not its values, which would read as a large error
that the next layer takes back.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from quantkit.fidelity import LIMIT_DB, decibels, energy
from quantkit.ir import Array, Tensor

_MOST_ROWS = 64


@dataclass(frozen=True)
class Rescaling:
    """Along the last axis, the file's value = gain * the float model's + offset."""

    gain: Array
    offset: Array

    def apply(self, runs: list[Array]) -> list[Array]:
        return [run * self.gain + self.offset for run in runs]

    def undo(self, runs: list[Array]) -> list[Array]:
        return [(run - self.offset) / self.gain for run in runs]


def weights_were_rescaled(pairs: Iterable[tuple[Tensor, Tensor]]) -> bool:
    """Whether some weights differ from the float ones by more than rounding can explain.

    Rounding leaves the largest weights nearly as they were, at any width.
    """
    for before, after in filter(None, (_real_values(*pair) for pair in pairs)):
        large = (np.abs(before) > np.abs(before).max(initial=0) / 3) & (after != 0)
        if large.any() and np.median(np.abs(after[large] / before[large] - 1)) > 0.15:
            return True
    return False


def weight_sqnr(original: Tensor, stored: Tensor) -> float:
    """How well the stored weights match; as low as can be where they have another shape."""
    values = _real_values(original, stored)
    return decibels(energy(values[0]), energy(values[1] - values[0])) if values else -LIMIT_DB


def fit_rescaling(expected: list[Array], actual: list[Array]) -> Rescaling | None:
    """A gain and offset per channel, if they explain most of the difference."""
    width = {run.shape[-1] if run.ndim else 0 for run in expected}
    if len(width) > 1 or not (channels := width.pop()):
        return None
    x, y = (np.concatenate([r.reshape(-1, channels) for r in runs]) for runs in (expected, actual))
    stride = 1 + len(x) // 4096
    x, y = x[::stride].astype(np.float64), y[::stride].astype(np.float64)
    if len(x) < 4:
        return None
    covariance = np.mean((x - x.mean(0)) * (y - y.mean(0)), axis=0)
    # A channel that no longer follows the float one was lost, not rescaled.
    follows = covariance**2 > 0.25 * x.var(0) * y.var(0) + 1e-60
    gain = np.divide(covariance, x.var(0), out=np.ones(channels), where=follows)
    offset = np.where(follows, y.mean(0) - gain * x.mean(0), 0)
    left = np.sum((y - gain * x - offset) ** 2) * len(x) / (len(x) - 2)
    if not left < np.sum((y - x) ** 2) / 2:
        return None
    return Rescaling(gain.astype(np.float32), offset.astype(np.float32))


def _real_values(original: Tensor, stored: Tensor) -> tuple[Array, Array] | None:
    if stored.data is None or not stored.data.ndim or stored.data.shape != original.shape:
        return None
    return _leading_rows(original), _leading_rows(stored)


def _leading_rows(tensor: Tensor) -> Array:
    """As real values. A few rows tell as much as all of a large table."""
    assert tensor.data is not None
    values, q = tensor.data[:_MOST_ROWS], tensor.quantization
    if q and q.block_size:
        q = replace(q, scale=q.scale.reshape(len(tensor.data), -1)[:_MOST_ROWS])
    elif q and not q.axis:
        q = replace(q, scale=q.scale[:_MOST_ROWS], zero_point=q.zero_point[:_MOST_ROWS])
    return q.real(values) if q else values.astype(np.float32)
