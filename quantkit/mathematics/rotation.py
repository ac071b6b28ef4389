"""Change the basis of a layer's input, so that neither it nor the weights have outliers.

Each channel is multiplied by a gain, and each run of channels by a Hadamard matrix. The weights
take the inverse. Hadamard matrices are used as in QuaRot (Ashkboos et al., 2024).
"""

import math
from collections.abc import Iterable

import numpy as np

from quantkit.numerics import Array

# A run of this many divides an outlier by 8, and costs a few percent of the layer that follows.
_LONGEST_RUN = 64
# A channel that is nearly dead in the samples may not be on other inputs.
_LEAST_INPUT = 0.3
_LEAST_COLUMN = 1e-3
# By the bits of the weights. Inputs are rounded to 8 bits, so narrower weights need more help.
FOR_INPUTS_BESIDE = {8: 0.5, 4: 0.25}


def hadamard_for(channels: int) -> Array:
    """For the longest run that divides them. It is its own transpose and its own inverse."""
    run = math.gcd(channels, _LONGEST_RUN)
    signs = (-1.0) ** np.bitwise_count(np.arange(run)[:, None] & np.arange(run))
    return (signs / math.sqrt(run)).astype(np.float32)


def mixed(x: Array, mixer: Array | None) -> Array:
    """Each run along the last axis, times a square matrix."""
    return x if mixer is None else (x.reshape(-1, len(mixer)) @ mixer.T).reshape(x.shape)


def column_power(matrices: Iterable[Array]) -> Array:
    """The mean square of each column, with every row of every matrix counting alike."""
    shares = []
    for matrix in matrices:
        squares = np.square(matrix)
        shares.append(1 / (squares.mean(1) + 1e-30) @ squares / len(matrix))
    return np.asarray(np.mean(shares, axis=0))


def balancing_gains(weight_power: Array, input_power: Array, for_inputs: float) -> Array:
    """Gains for the input channels, by which the weights' columns are then divided.

    With `for_inputs` at 0 the columns become alike, and at 1 the inputs do.
    """
    columns = _relative_size(weight_power, _LEAST_COLUMN)
    inputs = _relative_size(input_power, _LEAST_INPUT)
    return (columns ** (1 - for_inputs) / inputs**for_inputs).astype(np.float32)


def _relative_size(power: Array, least: float) -> Array:
    size = np.sqrt(power)
    typical = np.median(size)
    return np.maximum(size / typical, least) if typical > 0 else np.ones_like(size)
