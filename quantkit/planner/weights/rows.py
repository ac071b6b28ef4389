"""Take a sample of the rows that a layer multiplies, the same ones from both networks."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from quantkit.ir import Array
from quantkit.mathematics.moments import Moments
from quantkit.plan import Plan
from quantkit.planner.weights.stretch import Calls, as_read, rounded
from quantkit.working.weight_layers import WeightLayer

_VALUES_AT_ONCE = 1 << 22


class Rows(NamedTuple):
    moments: Moments
    # Each call's mean row in the quantized network, of shape (groups, calls, columns).
    means: Array
    # How many there were to choose from.
    positions: int


class RowSampler:
    """It holds a copy of the layer, so it can go to a worker. `use` names it in the moments."""

    def __init__(self, plan: Plan, layer: WeightLayer, per_call: int, span: int, use: int) -> None:
        assert layer.spec.source is not None
        self._rounding = as_read(plan, layer.node, layer.spec.source)
        self._layer = WeightLayer(layer.node.copy({}), layer.spec)
        self._per_call, self._span, self._use = per_call, span, use

    def rows(self, calls: Calls, seed: int) -> Rows:
        layer, generator = self._layer, np.random.default_rng(seed)
        groups, outputs, taps, inputs = layer.grouped.shape
        moments = Moments(layer.grouped.reshape(groups, outputs, -1), taps, self._span)
        batch, means = list[list[Array]](), [np.zeros((0, taps, groups * inputs), np.float32)]
        held = positions = 0
        places = cache(self._places)

        def by_group(parts: Sequence[Array]) -> Array:
            if groups > 1 and inputs == 1:
                return _by_channel(parts)
            joined = np.moveaxis(np.concatenate(parts).reshape(-1, taps, groups, inputs), 2, 0)
            return np.ascontiguousarray(joined).reshape(groups, -1, taps * inputs)

        sources = [calls.exact[layer.source.name], calls.noisy[layer.source.name]]
        if sources[0] is sources[1] and self._rounding is None:
            # With no inherited error, one set of rows serves for both networks.
            del sources[0]
        for call, values in enumerate(zip(*sources, strict=True)):
            table = places(values[0].shape, self._output_shape(calls, call))
            if count := math.prod(table.shape[: table.ndim // 2]):
                chosen = np.sort(generator.choice(count, min(count, self._per_call), False))
                at = table[np.unravel_index(chosen, table.shape[: table.ndim // 2])]
                taken = [_taken(x, groups * inputs, at.reshape(-1, taps)) for x in values]
                batch.append([*taken[:-1], rounded(taken[-1], self._rounding)])
                means.append(batch[-1][-1].mean(0, keepdims=True))
                positions, held = positions + count, held + taken[0].size
            if held >= _VALUES_AT_ONCE or (held and call == calls.count - 1):
                rows = [by_group(parts) for parts in zip(*batch, strict=True)]
                moments.add(rows[0], rows[-1], self._use)
                batch, held = [], 0
        return Rows(moments, by_group(means), positions)

    def _places(self, shape: tuple[int, ...], output_shape: tuple[int, ...] | None) -> Array:
        """The patches of an image whose pixels are numbered from 1, so that padding is 0."""
        if self._layer.spec.kind == "dense":
            return np.arange(1, math.prod(shape) // self._layer.input_channels + 1)[:, None]
        pixels = np.arange(1, math.prod(shape[:-1]) + 1).reshape(*shape[:-1], 1)
        return self._layer.patches(pixels, np.array(output_shape) if output_shape else None)

    def _output_shape(self, calls: Calls, call: int) -> tuple[int, ...] | None:
        """What a transposed convolution is asked for."""
        if self._layer.spec.kind != "transposed":
            return None
        shape = self._layer.node.input(0)
        return tuple(calls.exact[shape.name][call] if shape.data is None else shape.data)


def _by_channel(parts: Sequence[Array]) -> Array:
    """From (rows, taps, channels). With the rows innermost in memory, numpy's loops are long."""
    joined = np.empty((*parts[0].shape[1:], sum(map(len, parts))), np.float32)
    np.concatenate([part.transpose(1, 2, 0) for part in parts], axis=2, out=joined)
    return joined.transpose(1, 2, 0)


def _taken(values: Array, channels: int, places: Array) -> Array:
    rows = values.reshape(-1, channels).take(places - 1, axis=0)
    rows[places == 0] = 0
    return rows
