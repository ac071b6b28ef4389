"""Spend what `dynamic-int4` saves by dropping blocks on the layers that harm the outputs most.

A scale for each channel is faster than int8 and smaller than blocks. The bytes saved pay for 8 bits
in some layers, and the time saved for blocks in others.
"""

import logging

import numpy as np

from quantkit import progress
from quantkit.ir import Array
from quantkit.methods.rotation import LIGHT_ROTATION
from quantkit.ops import weight_tensor
from quantkit.plan import FOR_SPEED
from quantkit.planner.assign.int4_scales import FORMATS, MOST_NOISE, SlowBlocks, slow_in_blocks
from quantkit.planner.builder import PlanBuilder
from quantkit.planner.choices import Choices
from quantkit.planner.packing import cheapest
from quantkit.planner.search.trial import Trial
from quantkit.planner.widths.harm import TOO_HARMFUL, Harm, with_precision
from quantkit.precision import DYNAMIC_INT8, FLOAT
from quantkit.working.copy import WorkingCopy

log = logging.getLogger(__name__)

# The columns of the tables, whose rows are matrices.
_WIDTHS = *FORMATS, DYNAMIC_INT8
_PER_CHANNEL, _BLOCKS, _EIGHT_BITS = range(3)
_REASONS = FOR_SPEED, "", TOO_HARMFUL
# Of the time that the same layers take in 8 bits. The estimate is good to about the rest.
_SHARE_OF_TIME = 0.96
# How much larger than in blocks all the weights may be, so that speed costs no accuracy.
_GROWTH = 0.04


def mix_formats(builder: PlanBuilder, choices: Choices, trial: Trial, trials: int) -> Choices:
    """With a precision for each layer that is slow in blocks."""
    work = builder.working_copy(choices)
    if not (matrices := slow_in_blocks(work)):
        return choices
    nodes = [node for matrix in matrices for node in matrix.nodes]
    narrow, wide = (
        with_precision(choices, work, nodes, _WIDTHS[column])
        for column in (_PER_CHANNEL, _EIGHT_BITS)
    )
    noise = _noise(Harm(builder, work, narrow, wide, trial), matrices, trials)
    if not (np.isfinite(noise).all() and noise[:, _BLOCKS].any()):
        return choices
    cost = builder.request.target.cost
    time = np.array([[sum(cost(n, p) for n in x.nodes) for p in _WIDTHS] for x in matrices])
    size = np.array([[x.weights * p.weights.stored_bits for p in _WIDTHS] for x in matrices])
    room = size[:, _BLOCKS].sum() + _GROWTH * _bits_of_weights(work)
    allowed = _SHARE_OF_TIME * time[:, _EIGHT_BITS].sum() - _time_of_mixers(work)
    columns = _mixture(noise, time / max(allowed, 1), size, room)
    for matrix, column in zip(matrices, columns, strict=True):
        choices = with_precision(choices, work, matrix.nodes, _WIDTHS[column], _REASONS[column])
    return choices


def _noise(harm: Harm, matrices: list[SlowBlocks], most: int) -> Array:
    """What each matrix adds to the outputs. Too many go in runs."""
    noise = np.zeros((len(matrices), len(_WIDTHS)))
    runs = np.array_split(np.arange(len(matrices)), min(len(matrices), most))
    for run in progress.track(runs, "Measuring each layer", len(runs)):
        added = harm.of({node for row in run for node in matrices[row].nodes})
        noise[run, _PER_CHANNEL] = added / len(run)
    noise[:, _BLOCKS] = noise[:, _PER_CHANNEL] * [matrix.error_ratio for matrix in matrices]
    log.debug("Noise per channel, in blocks and in 8 bits: %s", noise.tolist())
    return noise


def _mixture(noise: Array, time: Array, size: Array, room: float) -> tuple[int, ...]:
    """The most accurate that fits, in a time of 1. Failing that, the fastest that loses little."""
    noise = noise / noise[:, _BLOCKS].sum()
    rows, best = np.arange(len(noise)), (_BLOCKS,) * len(noise)
    for price_of_time in np.geomspace(1e-2, 1e2, 200):
        columns = cheapest(noise + price_of_time * time, size, room)
        if noise[rows, columns].sum() <= MOST_NOISE:
            best = columns
            if time[rows, columns].sum() <= 1:
                break
    log.debug("%s: noise %.2f, time %.2f", best, noise[rows, best].sum(), time[rows, best].sum())
    return best


def _time_of_mixers(work: WorkingCopy) -> float:
    """Of the ops that light rotation adds, which `dynamic-int8` would not have."""
    added = (node for node, layer in work.layers.items() if LIGHT_ROTATION.name in layer.methods)
    return sum(work.request.target.cost(n, FLOAT) for n in added if work.precision(n) == FLOAT)


def _bits_of_weights(work: WorkingCopy) -> float:
    """With each at its fewest."""
    bits = {
        work.parameters.of(weights): layer.precision.weights.bits
        for node, layer in work.layers.items()
        if (weights := weight_tensor(node))
    }
    return sum(parameter.data.size * each for parameter, each in bits.items())
