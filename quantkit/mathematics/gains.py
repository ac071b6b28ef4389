"""Choose a gain for each channel that trades activation error against weight error.

Multiplying a channel by a gain, and dividing the weights that read it, leaves a float model as it
was. Cross-layer equalization (Nagel et al., 2019) and SmoothQuant (Xiao et al., 2023) each fix the
gains by a formula. Here a family of such formulas is scored by a model of the rounding noise.
"""

from dataclasses import dataclass

import numpy as np

from quantkit.numerics import Array

_LARGEST_GAIN = 1e4


@dataclass(frozen=True)
class Activation:
    """A tensor that is rounded to `steps` levels. `channels` index the gains."""

    channels: Array
    low: Array
    high: Array
    steps: int


@dataclass(frozen=True)
class Reader:
    """A layer that reads the channels and takes the inverse gains into its weights."""

    channels: Array
    variance: Array
    # The output noise that unit noise in each channel causes.
    sensitivity: Array
    # The largest weight by (output, channel), scaled by the output's importance. It is None for a
    # depthwise layer, whose scales follow the gains.
    peaks: Array | None
    taps: int
    largest_integer: int


@dataclass(frozen=True)
class Gains:
    values: Array
    # The noise that the model predicts with them, and with none.
    noise: float
    plain_noise: float


def choose_gains(
    activations: list[Activation], readers: list[Reader], fixed: Array, ceiling: Array
) -> Gains:
    """Channels marked `fixed` keep a gain of 1, and no gain passes its `ceiling`."""
    reach, sensitivity = np.zeros(len(fixed)), np.zeros(len(fixed))
    for activation in activations:
        np.maximum.at(reach, activation.channels, np.maximum(activation.high, -activation.low))
    for reader in readers:
        np.add.at(sensitivity, reader.channels, reader.sensitivity)
    best = np.ones(len(fixed))
    plain = least = _noise(best, activations, readers, sensitivity)
    if not np.isfinite(plain) or not np.any(reach * sensitivity > 0):
        return Gains(best, plain, plain)
    for shape in _candidates(reach, sensitivity):
        gains = shape * reach.max() / (reach * shape).max()
        gains = np.clip(gains, 1 / _LARGEST_GAIN, np.minimum(ceiling, _LARGEST_GAIN))
        gains = np.where(fixed, 1.0, gains)
        noise = _noise(gains, activations, readers, sensitivity)
        # Bolder candidates come later and leave less room for unseen values, so they must earn it.
        if noise < 0.95 * least:
            best, least = gains, noise
    return Gains(best, least, plain)


def _candidates(reach: Array, sensitivity: Array) -> list[Array]:
    """From gains that even out the weights, towards gains that even out the activations.

    A channel that contributes little is raised no further than a typical one: calibration may have
    seen too little of it to know its range.
    """
    weight = np.sqrt(np.maximum(sensitivity, sensitivity.max() * 1e-12))
    contribution = reach * weight
    levels = np.quantile(contribution[contribution > 0], [0.9, 0.7, 0.5, 0.25])
    return [weight] + [
        weight / np.maximum(contribution, level) ** power
        for level in levels
        for power in (0.5, 0.75, 1.0)
    ]


def _noise(
    gains: Array, activations: list[Activation], readers: list[Reader], sensitivity: Array
) -> float:
    noise = 0.0
    for activation in activations:
        gain = gains[activation.channels]
        width = max((activation.high * gain).max(), 0) - min((activation.low * gain).min(), 0)
        noise += (width / activation.steps) ** 2 * (
            sensitivity[activation.channels] / gain**2
        ).sum()
    for reader in readers:
        if reader.peaks is not None:
            gain = gains[reader.channels]
            steps = (reader.peaks / gain).max(1) / reader.largest_integer
            energy = reader.taps * (reader.variance * gain**2).sum()
            noise += np.sum(steps**2) * energy
    return float(noise)
