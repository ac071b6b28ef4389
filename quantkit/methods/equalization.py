"""Cross-layer equalization: gains that one layer puts on its channels and the next takes off."""

import numpy as np

from quantkit import numerics
from quantkit.ir import Array, Tensor
from quantkit.mathematics.gains import Activation, Reader, choose_gains
from quantkit.methods.method import Method
from quantkit.ops import OPS
from quantkit.partition import Partition
from quantkit.working.channel_flow import FIXED, ChannelFlow
from quantkit.working.copy import WorkingCopy
from quantkit.working.observed import Channels, Observed
from quantkit.working.weight_layers import WeightLayer, tied_layers

# The share of the predicted noise that may remain, for a region to be worth changing.
_WITH_STATISTICS, _FROM_WEIGHTS_ALONE = 0.9, 0.25
# A channel that came closer than this to RELU6's limit keeps its gain, or stays this far below.
_CAP = 4.0
# A channel that was above zero less often than about this is rarely active.
_RARELY_ACTIVE = 0.05
# Rescaled weights are copies in memory, where the originals are mapped from a file.
_LARGEST_MODEL = 1 << 30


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

    def run(self) -> None:
        regions, first_with = Partition[Tensor](), dict[int, Tensor]()
        for tensor, numbers in self.flow.channels.items():
            free = np.unique(numbers[numbers != FIXED]).tolist()
            if free:
                regions.join({tensor: 0, **{first_with.setdefault(n, tensor): 0 for n in free}})
        # A layer's outputs are settled before its inputs, whose worth depends on them.
        for region in reversed(regions.sets()):
            self.equalize(region)

    def equalize(self, tensors: list[Tensor]) -> None:
        numbers = np.unique(np.concatenate([self.flow.channels[t] for t in tensors]))
        index = {t: np.searchsorted(numbers, self.flow.channels[t]) for t in tensors}
        writers = [layer for layer in self.flow.writers if layer.output in index]
        layers = [layer for layer in self.flow.readers if layer.source in index]
        measured = {t: known for t in tensors if (known := self.work.channels(t))}
        capped = [tensor for tensor in self.flow.capped if tensor in index]
        guessed = len(measured) < len(tensors)
        if layers and guessed and capped:
            reason = "without statistics, a gain could push it into a RELU6's limit"
            self.work.step_aside(EQUALIZATION.name, (w.node for w in writers), reason)
        if not layers or (guessed and capped):
            return
        channels = _guess(writers, index, len(numbers)) if guessed else measured

        fixed, ceiling = numbers == FIXED, np.full(len(numbers), np.inf)
        for tensor in capped:
            fixed[index[tensor][channels[tensor].high > _CAP]] = True
            plausible = self.plausible_high(tensor, channels[tensor])
            np.minimum.at(ceiling, index[tensor], np.maximum(_CAP / plausible, 1.0))
        readers = [self.reader(k, index[k.source], channels[k.source]) for k in layers]
        activations = [self.activation(t, index[t], channels[t], layers) for t in tensors]
        gains = choose_gains(activations, readers, fixed, ceiling)
        worthwhile = gains.noise < gains.plain_noise * (
            _FROM_WEIGHTS_ALONE if guessed else _WITH_STATISTICS
        )
        values = gains.values if worthwhile else np.ones(len(numbers))

        sensitivity = np.zeros(len(numbers))
        for reader in readers:
            np.add.at(sensitivity, reader.channels, reader.sensitivity)
        self.importance |= {t: (sensitivity / values**2)[index[t]] for t in tensors}
        if worthwhile:
            self.apply(writers, layers, {tensor: values[index[tensor]] for tensor in tensors})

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
        return layer.as_reader(self.work, index, channels.variance, importance)

    def activation(
        self, tensor: Tensor, index: Array, channels: Channels, readers: list[WeightLayer]
    ) -> Activation:
        producer = tensor.producer
        assert producer is not None
        steps = 2**24
        selects = producer.op in OPS and OPS[producer.op].selects
        if self.work.precision(producer).static and not selects:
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
