"""Choose a gain for each channel that trades activation error against weight error.

Multiplying a channel by a gain, and dividing the weights that read it, leaves a float model as it
was. Cross-layer equalization (Nagel et al., 2019) and SmoothQuant (Xiao et al., 2023) each fix the
gains by a formula. Here a family of such formulas is scored by a model of the rounding noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.numerics import Array

_LARGEST_GAIN = 1e4
# A descent takes the largest of some values to be their norm, of each of these orders in turn.
_NORMS, _STEPS_AT_EACH = (4, 16, 64), 20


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
class SharedScale:
    """Values whose step follows the largest of them, in whichever channel that is."""

    channels: Array
    # The step that each channel alone would need.
    steps: Array
    # The output noise that a unit step causes through each channel.
    harm: Array
    # 1 if the gains multiply the values, and -1 if they divide them.
    power: int

    def noise(self, gains: Array) -> Array:
        """Through each channel."""
        gain = gains[self.channels] ** self.power
        return (self.steps * gain).max() ** 2 * self.harm / gain**2


@dataclass(frozen=True)
class Gains:
    values: Array
    # The noise that the model predicts with them, and with none.
    noise: float
    plain_noise: float


def choose_gains(
    activations: list[Activation],
    readers: list[Reader],
    fixed: Array,
    ceiling: Array,
    weights: Sequence[SharedScale] = (),
) -> Gains:
    """Channels marked `fixed` keep a gain of 1, and no gain passes its `ceiling`.

    `weights` are those with one scale in all, of the layers that write or read the channels.
    """
    reach, sensitivity = np.zeros(len(fixed)), np.zeros(len(fixed))
    for activation in activations:
        np.maximum.at(reach, activation.channels, np.maximum(activation.high, -activation.low))
    for reader in readers:
        np.add.at(sensitivity, reader.channels, reader.sensitivity)

    def noise_of(gains: Array) -> float:
        shared = sum(float(scale.noise(gains).sum()) for scale in weights)
        return _noise(gains, activations, readers, sensitivity) + shared

    best = np.ones(len(fixed))
    plain = least = noise_of(best)
    if not np.isfinite(plain) or not np.any(reach * sensitivity > 0):
        return Gains(best, plain, plain)
    lowest = np.where(fixed, 1.0, 1 / _LARGEST_GAIN)
    highest = np.where(fixed, 1.0, np.minimum(ceiling, _LARGEST_GAIN))
    candidates = [x * reach.max() / (reach * x).max() for x in _candidates(reach, sensitivity)]
    if weights:
        rounded = [_as_shared(activation, reach, sensitivity) for activation in activations]
        candidates.append(_descend([*rounded, *weights], lowest, highest))
    for candidate in candidates:
        gains = np.clip(candidate, lowest, highest)
        noise = noise_of(gains)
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


def _as_shared(activation: Activation, reach: Array, sensitivity: Array) -> SharedScale:
    """As among the candidates, a channel that contributes little is given room to show more."""
    weight = np.sqrt(np.maximum(sensitivity, sensitivity.max() * 1e-12))
    contribution = reach * weight
    level = np.quantile(contribution[contribution > 0], 0.25)
    own = np.maximum(activation.high, -activation.low)
    room = np.clip(level / weight[activation.channels], own, own.max())
    sides = 2 if activation.low.min() < 0 else 1
    harm = sensitivity[activation.channels]
    return SharedScale(activation.channels, sides * room / activation.steps, harm, 1)


def _descend(scales: list[SharedScale], lowest: Array, highest: Array) -> Array:
    """The noise is convex in the logarithms of the gains, so it has one minimum to walk down to."""
    gains = np.ones(len(lowest))
    scales = [scale for scale in scales if scale.steps.any()]
    for order in np.repeat(_NORMS, _STEPS_AT_EACH):
        # By power: how fast the noise grows with each gain, and how fast it falls.
        slopes = {1: np.zeros(len(gains)), -1: np.zeros(len(gains))}
        for scale in scales:
            steps, noise = scale.steps * gains[scale.channels] ** scale.power, scale.noise(gains)
            blame = (steps / steps.max()) ** order
            blame *= noise.sum() / blame.sum()
            slopes[scale.power] += np.bincount(scale.channels, blame, len(gains))
            slopes[-scale.power] += np.bincount(scale.channels, noise, len(gains))
        # A channel that makes no difference either way stays where it is.
        slight = 1e-6 * slopes[1].mean() + 1e-300
        ratio = (slopes[-1] + slight) / (slopes[1] + slight)
        gains = np.clip(gains * ratio ** (1 / (order + 4)), lowest, highest)
    return gains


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
