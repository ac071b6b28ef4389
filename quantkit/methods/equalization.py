"""Cross-layer equalization: gains that one layer puts on its channels and the next takes off."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from quantkit import numerics
from quantkit.ir import Array, Tensor
from quantkit.mathematics.gains import Activation, Gains, Reader, SharedScale, choose_gains
from quantkit.methods.method import Method
from quantkit.ops import selects
from quantkit.partition import Partition
from quantkit.working.channel_flow import FIXED, ChannelFlow
from quantkit.working.copy import WorkingCopy
from quantkit.working.observed import Channels, Observed
from quantkit.working.relu6_limits import can_move_limit, move_limit
from quantkit.working.weight_layers import WeightLayer, tied_layers

# The share of the predicted noise that may remain, for a region to be worth changing.
_WITH_STATISTICS, _FROM_WEIGHTS_ALONE = 0.9, 0.25
# A channel that came closer than this to RELU6's limit keeps its gain, or stays this far below.
_CAP = 4.0
# A channel that was above zero less often than about this is rarely active.
_RARELY_ACTIVE = 0.05
# Rescaled weights are copies in memory, where the originals are mapped from a file.
_LARGEST_MODEL = 1 << 30
# One scale ties a layer's input gains to its output gains, so the regions are settled repeatedly.
_ROUNDS_FOR_ONE_SCALE = 3
# With one scale, a RELU6's channels get gains only if that saves this much noise, as a share of
# the signal. The noise model counts a step's square, which is 12 times its noise.
_WORTH_AN_OP = 12 * 10**-3.5
# Its limits move only if no more than this share of the noise is then left.
_LEFT_BY_AN_OP = 0.5
# Such a channel is expected to reach this many times as high as it was seen to.
_ROOM = 3.0


def _equalize(work: WorkingCopy) -> None:
    tied = tied_layers(work)
    if sum(group.layers[0].weights.nbytes for group in tied) > _LARGEST_MODEL:
        reason = f"it would copy over {_LARGEST_MODEL / 2**30:g} GiB of weights"
        work.step_aside(EQUALIZATION.name, (n for group in tied for n in group.nodes), reason)
        return
    flow = ChannelFlow(work, [group for group in tied if not (group.obstacle or group.lookups)])
    for group in tied:
        layer = group.layers[0]
        between_layers = layer.source in flow.channels or not layer.output.is_returned
        if layer.node not in flow.tied and between_layers:
            reason = group.obstacle or "its weights are also a lookup table"
            work.step_aside(EQUALIZATION.name, group.nodes, reason)
    _Equalizer(work, flow).run()


class _Equalizer:
    def __init__(self, work: WorkingCopy, flow: ChannelFlow) -> None:
        self.work, self.flow = work, flow
        # The output noise that unit noise in each channel causes, for the regions already done.
        self.importance: dict[Tensor, Array] = {}
        # The results of RELU6s whose limits are to follow the gains, with their gains so far.
        self.uncapped: dict[Tensor, Array] = {}

    def run(self) -> None:
        regions, first_with = Partition[Tensor](), dict[int, Tensor]()
        for tensor, numbers in self.flow.channels.items():
            free = np.unique(numbers[numbers != FIXED]).tolist()
            if free:
                regions.join({tensor: 0, **{first_with.setdefault(n, tensor): 0 for n in free}})
        # A layer's outputs are settled before its inputs, whose worth depends on them.
        for _ in range(_ROUNDS_FOR_ONE_SCALE if self.work.request.per_tensor else 1):
            for region in reversed(regions.sets()):
                self.equalize(region)
        for tensor, gain in self.uncapped.items():
            if (gain != 1).any():
                move_limit(self.work, tensor, gain, EQUALIZATION.name)

    def equalize(self, tensors: list[Tensor]) -> None:
        numbers = np.unique(np.concatenate([self.flow.channels[t] for t in tensors]))
        index = {t: np.searchsorted(numbers, self.flow.channels[t]) for t in tensors}
        writers = [layer for layer in self.flow.writers if layer.output in index]
        layers = [layer for layer in self.flow.readers if layer.source in index]
        measured = {t: known for t in tensors if (known := self.work.channels(t))}
        capped = [t for t in self.flow.capped if t in index and t not in self.uncapped]
        guessed, per_tensor = len(measured) < len(tensors), self.work.request.per_tensor
        if layers and guessed and capped and not per_tensor:
            reason = "without statistics, a gain could push it into a RELU6's limit"
            self.work.step_aside(EQUALIZATION.name, (w.node for w in writers), reason)
            return
        if not layers:
            return
        channels = _guess(writers, index, len(numbers)) if guessed else measured
        if per_tensor and not guessed:
            channels |= {t: self.with_room(t, channels[t]) for t in self.flow.capped if t in index}

        free = numbers == FIXED, np.full(len(numbers), np.inf)
        fixed, ceiling = (limit.copy() for limit in free)
        for tensor in capped:
            fixed[index[tensor][guessed | (channels[tensor].high > _CAP)]] = True
            plausible = self.plausible_high(tensor, channels[tensor])
            np.minimum.at(ceiling, index[tensor], np.maximum(_CAP / plausible, 1.0))
        readers = [self.reader(k, index[k.source], channels[k.source]) for k in layers]
        activations = [self.activation(t, index[t], channels[t], layers) for t in tensors]
        sensitivity = np.zeros(len(numbers))
        for reader in readers:
            np.add.at(sensitivity, reader.channels, reader.sensitivity)
        shared = [
            self.written_scale(layer, index[layer.output], sensitivity)
            for layer in filter(self.has_one_scale, writers)
        ] + [
            self.read_scale(layer, index[layer.source], channels[layer.source].variance)
            for layer in filter(self.has_one_scale, layers)
        ]
        within = partial(choose_gains, activations, readers, weights=shared)
        gains = within(fixed, ceiling)
        if capped and per_tensor:
            gains = self.past_limits(capped, gains, partial(within, *free))
        worthwhile = gains.noise < gains.plain_noise * (
            _FROM_WEIGHTS_ALONE if guessed else _WITH_STATISTICS
        )
        values = gains.values if worthwhile else np.ones(len(numbers))

        self.importance |= {t: (sensitivity / values**2)[index[t]] for t in tensors}
        if worthwhile:
            self.apply(writers, layers, {tensor: values[index[tensor]] for tensor in tensors})

    def past_limits(
        self, capped: list[Tensor], below: Gains, unlimited: Callable[[], Gains]
    ) -> Gains:
        """Gains `below` the limits risk that unseen values reach them. Moving those adds ops."""
        movable = all(can_move_limit(self.work, tensor) for tensor in capped)
        if movable and below.noise > _WORTH_AN_OP:
            gains = unlimited()
            if gains.noise < min(below.noise - _WORTH_AN_OP, below.noise * _LEFT_BY_AN_OP):
                self.uncapped |= {tensor: np.ones(tensor.allocated_shape[-1]) for tensor in capped}
                return gains
        if below.noise < below.plain_noise - _WORTH_AN_OP:
            return below
        return Gains(np.ones(len(below.values)), below.plain_noise, below.plain_noise)

    def with_room(self, tensor: Tensor, channels: Channels) -> Channels:
        """A RELU6's range covers what calibration missed, and gains must not give that away."""
        limit = 6 * self.uncapped.get(tensor, np.ones(1))
        high = np.minimum(_ROOM * self.plausible_high(tensor, channels), limit)
        return replace(channels, high=high)

    def plausible_high(self, tensor: Tensor, channels: Channels) -> Array:
        """A rarely active channel has not shown its peak, so it gets the most it could reach."""
        square = channels.mean**2
        rare = square <= _RARELY_ACTIVE * (square + channels.variance)
        swing: Array | float = _CAP
        layer = tensor.producer and WeightLayer.multiplying(tensor.producer)
        inputs = layer and self.work.channels(layer.source)
        if layer and inputs and len(inputs.variance) == layer.input_channels:
            # Any input may be as high as the highest, since it too may be rarely active.
            weights, level = layer.grouped, np.ones(layer.input_channels)
            swing = layer.bias + layer.response(np.maximum(weights, 0), level * inputs.high.max())
            swing += layer.response(np.minimum(weights, 0), level * inputs.low.min())
        return np.maximum(channels.high, np.where(rare, swing, 0)).clip(1e-30)

    def reader(self, layer: WeightLayer, index: Array, channels: Channels) -> Reader:
        importance = self.importance.get(layer.output)
        reader = layer.as_reader(self.work, index, channels.variance, importance)
        return replace(reader, peaks=None) if self.has_one_scale(layer) else reader

    def has_one_scale(self, layer: WeightLayer) -> bool:
        """A rule's one scale is left out, or the plans that were saved with it would change."""
        return self.work.request.per_tensor and self.work.precision(layer.node).weights.integer

    def steps(self, layer: WeightLayer) -> Array:
        """The scale that each of its grouped weights needs."""
        largest = numerics.weight_limits(self.work.precision(layer.node).weights.bits)[1]
        return np.abs(layer.grouped) / largest

    def written_scale(self, layer: WeightLayer, index: Array, sensitivity: Array) -> SharedScale:
        """An output channel gets the error of each of its weights, times the input of that."""
        groups, outputs, taps, inputs = layer.grouped.shape
        known = self.work.channels(layer.source)
        fits = known and len(known.variance) == groups * inputs
        variance = known.variance if known and fits else np.ones(groups * inputs)
        energy = np.repeat(taps * variance.reshape(groups, -1).sum(1, np.float64), outputs)
        steps = self.steps(layer).max((2, 3)).reshape(-1)
        return SharedScale(index, steps, sensitivity[index] * energy, 1)

    def read_scale(self, layer: WeightLayer, index: Array, variance: Array) -> SharedScale:
        """An input channel carries the error of its weights to each output of its group."""
        groups, outputs, taps, inputs = layer.grouped.shape
        importance = self.importance.get(layer.output, np.ones(groups * outputs))
        # As for a `Reader`, noise counts by its share of the layer's signal.
        signal = float(importance @ layer.response(layer.grouped**2, variance)) or 1.0
        reached = np.repeat(importance.reshape(groups, -1).sum(1), inputs)
        steps = self.steps(layer).max((1, 2)).reshape(-1)
        return SharedScale(index, steps, taps * variance * reached / signal, -1)

    def activation(
        self, tensor: Tensor, index: Array, channels: Channels, readers: list[WeightLayer]
    ) -> Activation:
        producer = tensor.producer
        assert producer is not None
        steps = 2**24
        if self.work.precision(producer).static and not selects(producer):
            first, last = numerics.LIMITS[self.work.precision(producer).activations]
            steps = last - first
        elif any(k.source is tensor and self.work.precision(k.node).dynamic for k in readers):
            steps = 255
        return Activation(index, channels.low, channels.high, steps)

    def apply(
        self, writers: list[WeightLayer], readers: list[WeightLayer], gains: dict[Tensor, Array]
    ) -> None:
        for tied, output in {self.flow.tied[w.node]: w.output for w in writers}.items():
            tied.scale_output(self.work, gains[output])
        for tied, source in {self.flow.tied[r.node]: r.source for r in readers}.items():
            tied.absorb_input(self.work, gains[source])
        for layer in writers + readers:
            self.work.credit(layer.node, EQUALIZATION.name)
        for tensor, gain in gains.items():
            if tensor in self.uncapped:
                self.uncapped[tensor] *= gain
            if channels := self.work.channels(tensor):
                self.work.observed[tensor.name] = Observed.of_channels(channels.affine(gain))


def _guess(
    writers: list[WeightLayer], index: dict[Tensor, Array], count: int
) -> dict[Tensor, Channels]:
    """With no statistics, a channel is taken to be as large as the weights that make it."""
    spread = np.zeros(count)
    for layer in writers:
        norms = np.sqrt(np.einsum("oc,oc->o", layer.matrix, layer.matrix))
        np.maximum.at(spread, index[layer.output], norms + np.abs(layer.bias) / 3)
    return {
        tensor: Channels(-3 * spread[i], 3 * spread[i], np.zeros(len(i)), spread[i] ** 2)
        for tensor, i in index.items()
    }


EQUALIZATION: Method = Method(
    "equalization", safe_untried=lambda precision: not precision.static, rescale=_equalize
)
