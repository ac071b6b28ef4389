"""Signal over noise."""

import math

import numpy as np

from quantkit.ir import Array

# Stands for "no difference" and its opposite, so that every figure is finite and fits in JSON.
LIMIT_DB = 200.0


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
