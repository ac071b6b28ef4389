"""The weight layers that are most likely to repay int16 activations."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from quantkit import numerics
from quantkit.ir import Tensor
from quantkit.ir.flow import Dependencies
from quantkit.ops import SHAPE_READERS
from quantkit.working.copy import TensorLimits, WorkingCopy
from quantkit.working.weight_layers import WeightLayer

# Of the model's multiply-accumulates, for one set of layers.
_LARGEST_SHARE = 0.125
_NOISY_SETS = 2


def int16_candidates(
    work: WorkingCopy, plain: WorkingCopy
) -> Iterator[tuple[frozenset[str], float]]:
    """Sets of layers by name, each with its share of the arithmetic. `plain` was not rescaled.

    First come the ends of the model: no later layer averages out the errors of the last layers, and
    all inherit those of the first. Then come the layers that add the most noise for their cost.
    """
    nodes, limits, costs = list(work.model.nodes()), work.limits(), dict[WeightLayer, float]()
    for layer in filter(None, map(WeightLayer.multiplying, nodes)):
        # Calibration counted the values, where shapes may be unknown or a loop may repeat them.
        seen = plain.observed.get(work.layers[layer.node].name)
        if seen and seen.histogram:
            costs[layer] = float(seen.histogram()[1].sum()) * layer.matrix.shape[1]
    layers, total = list(costs), sum(costs.values())
    shares = {layer: cost / total for layer, cost in costs.items()}
    flow = Dependencies(node for node in nodes if node.op not in SHAPE_READERS)
    feeding, fed = flow.before(x.source for x in layers), flow.after(x.output for x in layers)
    ends = [layer for layer in layers if layer.output not in feeding or layer.source not in fed]
    ends.sort(key=shares.__getitem__)
    noisy = sorted(layers, key=lambda layer: -_noise(work, layer, limits) / shares[layer])
    taken: list[WeightLayer] = []
    for ranked in ends, *[noisy] * _NOISY_SETS:
        ranked = [x for x in ranked if x not in taken and shares[x] <= _LARGEST_SHARE]
        sums = accumulate(shares[layer] for layer in ranked)
        if chosen := [x for x, share in zip(ranked, sums, strict=True) if share <= _LARGEST_SHARE]:
            taken += chosen
            yield (
                frozenset(work.layers[x.node].name for x in chosen),
                sum(shares[x] for x in chosen),
            )


def _noise(work: WorkingCopy, layer: WeightLayer, limits: TensorLimits) -> float:
    """What rounding its input and its output to int8 adds, as a share of the output's variance."""

    def rounding(tensor: Tensor) -> float:
        interval = numerics.clamp(work.interval(tensor), limits[tensor])
        return numerics.activation_parameters(interval, "int8")[0] ** 2 / 12

    written = work.channels(layer.output)
    if written is None or not written.variance.any():
        return 0.0
    gain = np.square(layer.matrix).sum(1).mean()
    return float((rounding(layer.source) * gain + rounding(layer.output)) / written.variance.mean())
