"""The `dynamic-int4` layers that are slow in blocks, and what they would lose without them."""

from dataclasses import dataclass

import numpy as np

from quantkit.ir import Node
from quantkit.mathematics.rounding import Grid, round_to_nearest
from quantkit.precision import DYNAMIC_INT4, DYNAMIC_INT4_PER_CHANNEL, Precision
from quantkit.targets.costs import NOTICEABLE
from quantkit.working.copy import WorkingCopy
from quantkit.working.weight_layers import TiedLayers, tied_layers

FORMATS = DYNAMIC_INT4_PER_CHANNEL, DYNAMIC_INT4
# Speed is not worth more than this many times the noise of blocks, which is 3 dB.
MOST_NOISE = 2.0
# So many rows tell as much as all.
_MOST_ROWS = 64


@dataclass(frozen=True)
class SlowBlocks:
    """The layers that read one matrix. They take one format, so that it is stored once."""

    nodes: list[Node]
    weights: int
    # The error of rounding in blocks, over that of rounding per channel.
    error_ratio: float


def slow_in_blocks(work: WorkingCopy) -> list[SlowBlocks]:
    request = work.request
    if request.precision != DYNAMIC_INT4 or request.per_tensor:
        return []
    return [
        SlowBlocks(tied.nodes, tied.layers[0].weights.size, _error_ratio(work, tied))
        for tied in tied_layers(work)
        if not (tied.lookups or tied.obstacle)
        and all(_may_change(work, node) for node in tied.nodes)
        and _saving(work, tied.nodes) > NOTICEABLE / 5
    ]


def _may_change(work: WorkingCopy, node: Node) -> bool:
    free = work.precision(node) in FORMATS and not work.rule(node).origin
    return free and not any(work.request.target.refusal(node, each) for each in FORMATS)


def _saving(work: WorkingCopy, nodes: list[Node]) -> float:
    cost = work.request.target.cost
    return sum(cost(n, DYNAMIC_INT4) - cost(n, DYNAMIC_INT4_PER_CHANNEL) for n in nodes)


def _error_ratio(work: WorkingCopy, tied: TiedLayers) -> float:
    layer = tied.layers[0]
    matrix = layer.matrix[:: 1 + len(layer.matrix) // _MOST_ROWS]
    seen = work.channels(layer.source)
    known = seen is not None and seen.variance.shape == matrix.shape[1:]
    importance = seen.variance if seen and known else np.ones(matrix.shape[1])

    def error(precision: Precision) -> float:
        rounded = round_to_nearest(matrix, Grid(precision.weights), search_scales=True)
        return float(np.square(rounded.real() - matrix).sum(0) @ importance)

    per_channel, in_blocks = map(error, FORMATS)
    return in_blocks / per_channel if per_channel > 0 else 1.0
