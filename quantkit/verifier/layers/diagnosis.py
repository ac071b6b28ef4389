"""How one tensor's values sit in the range that was chosen for it, and why its layer adds error."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from quantkit import numerics
from quantkit.fidelity import energy
from quantkit.ir import Array, Tensor

_BINS = 48
# Enough for a histogram and for shares of a hundredth of a percent.
_MOST_VALUES = 1 << 17
# A spread of channel ranges that costs the narrowest most of its 8 bits.
UNEVEN = 30

Cause = Literal["clipping", "rounding", "weights", "uneven input", "kernel"]


@dataclass(frozen=True)
class QuantizedRange:
    """The values that a quantized tensor can hold."""

    low: float
    high: float
    step: float

    @classmethod
    def of(cls, tensor: Tensor) -> "QuantizedRange | None":
        parameters = tensor.quantization
        if not parameters or parameters.scale.size != 1 or tensor.dtype not in numerics.LIMITS:
            return None
        step, zero_point = float(parameters.scale[0]), int(parameters.zero_point[0])
        low, high = numerics.covered_interval(step, zero_point, tensor.dtype)
        return cls(low, high, step) if 0 < step < np.inf else None


@dataclass(frozen=True)
class Distribution:
    """The float model's values: `counts` in equal bins from `low` to `high`."""

    low: float
    high: float
    counts: list[int]
    # The largest magnitude.
    peak: float
    grid: QuantizedRange | None
    # The share of values outside the grid, and of non-zero values that round to zero.
    clipped: float
    flushed: float
    # The widest channel's largest magnitude, over the narrowest live channel's.
    channel_spread: float
    # The part of each of `counts` that is clipped, or empty if nothing is.
    clipped_counts: list[int]


def distribution(runs: list[Array], grid: QuantizedRange | None) -> Distribution | None:
    values = _flat(runs)
    values = values[np.isfinite(values)]
    if not values.size:
        return None
    low, high = float(values.min()), float(values.max())
    peak, outside, flushed = max(-low, high), values[:0], 0.0
    if grid:
        half = grid.step / 2
        outside = values[(values < grid.low - half) | (values > grid.high + half)]
        live = values[values != 0]
        flushed = float(np.mean(np.abs(live) < half)) if live.size else 0.0
        low, high = min(low, grid.low), max(high, grid.high)
    margin = max(abs(low), 1.0) / 2 if high - low <= 1e-6 * abs(low) else 0.0
    low, high = low - margin, high + margin
    counts, cut = (np.histogram(v, _BINS, (low, high))[0].tolist() for v in (values, outside))
    clipped, spread = outside.size / values.size, channel_spread(runs)
    return Distribution(
        low, high, counts, peak, grid, clipped, flushed, spread, cut if clipped else []
    )


def cause(
    exact: list[Array], actual: list[Array], grid: QuantizedRange | None, has_weights: bool
) -> Cause:
    """The largest source of `actual - exact`, where both were computed from the same inputs."""
    ideal, found = _flat(exact), _flat(actual)
    rest: Cause = "weights" if has_weights else "kernel"
    if grid is None:
        return rest
    clipped = np.clip(ideal, grid.low - grid.step / 2, grid.high + grid.step / 2)
    rounding = energy(np.rint(clipped / grid.step) * grid.step - clipped)
    off = np.abs(found - clipped)
    # With no weights to blame, a result within a step is only an integer kernel's rounding.
    other = energy(off) - rounding if has_weights else energy(np.maximum(off - grid.step, 0))
    noise: dict[Cause, float] = {"rounding": rounding, "clipping": energy(ideal - clipped)}
    noise[rest] = other
    return max(noise, key=noise.__getitem__)


def _flat(runs: list[Array]) -> Array:
    """All values in float64, or a seeded sample that is the same for runs of the same sizes."""
    values = np.concatenate([run.reshape(-1) for run in runs])
    if values.size > _MOST_VALUES:
        values = values[np.random.default_rng(0).integers(values.size, size=_MOST_VALUES)]
    return values.astype(np.float64)


def channel_spread(runs: list[Array]) -> float:
    if len({run.shape[-1:] for run in runs}) > 1 or not runs[0].ndim or not runs[0].shape[-1]:
        return 1.0
    peaks = np.max([np.abs(r).reshape(-1, r.shape[-1]).max(0, initial=0) for r in runs], axis=0)
    live = peaks[(peaks > 0) & np.isfinite(peaks)].astype(np.float64)
    return float(live.max() / live.min()) if live.size else 1.0
