"""Cross-layer equalization: gains that one layer puts on its channels and the next takes off."""

import numpy as np

from quantkit import numerics
from quantkit.ir import Array, Graph, Tensor
from quantkit.methods.gains import Activation, Reader, choose_gains
from quantkit.ops import OPS
from quantkit.partition import Partition
from quantkit.planner.choices import EQUALIZATION
from quantkit.planner.draft import Draft
from quantkit.planner.kernel import Kernel
from quantkit.planner.observed import Channels, Observed
from quantkit.planner.transforms.channel_flow import FIXED, ChannelFlow

# The share of the predicted noise that may remain, for a region to be worth changing.
_WITH_STATISTICS, _FROM_WEIGHTS_ALONE = 0.9, 0.25
# A channel that came closer than this to RELU6's limit keeps its gain, or stays this far below.
_CAP = 4.0
# A channel that was above zero less often than about this is rarely active.
_RARELY_ACTIVE = 0.05
# Rescaled weights are copies in memory, where the originals are mapped from a file.
_LARGEST_MODEL = 1 << 30


def equalize(draft: Draft) -> None:
    if sum(t.data.nbytes for t in draft.model.tensors() if t.data is not None) > _LARGEST_MODEL:
        return
    for graph in draft.model.graphs:
        _Equalizer(draft, graph).run()


class _Equalizer:
    def __init__(self, draft: Draft, graph: Graph) -> None:
        self.draft = draft
        self.flow = ChannelFlow(draft, graph)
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
        writers = [kernel for kernel in self.flow.writers if kernel.output in index]
        kernels = [kernel for kernel in self.flow.readers if kernel.source in index]
        measured = {t: known for t in tensors if (known := self.draft.channels(t))}
        capped = [tensor for tensor in self.flow.capped if tensor in index]
        guessed = len(measured) < len(tensors)
        if not kernels or (guessed and capped):
            return
        channels = _guess(writers, index, len(numbers)) if guessed else measured

        fixed, ceiling = numbers == FIXED, np.full(len(numbers), np.inf)
        for tensor in capped:
            fixed[index[tensor][channels[tensor].high > _CAP]] = True
            plausible = self.plausible_high(tensor, channels[tensor])
            np.minimum.at(ceiling, index[tensor], np.maximum(_CAP / plausible, 1.0))
        readers = [self.reader(k, index[k.source], channels[k.source]) for k in kernels]
        activations = [self.activation(t, index[t], channels[t], kernels) for t in tensors]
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
            self.apply(writers, kernels, {tensor: values[index[tensor]] for tensor in tensors})

    def plausible_high(self, tensor: Tensor, channels: Channels) -> Array:
        """A rarely active channel has not shown its peak, so it gets the most it could reach."""
        square = channels.mean**2
        rare = square <= _RARELY_ACTIVE * (square + channels.variance)
        swing: Array | float = _CAP
        kernel = tensor.producer and Kernel.multiplying(tensor.producer)
        inputs = kernel and self.draft.channels(kernel.source)
        if kernel and inputs and len(inputs.variance) == kernel.input_channels:
            # Any input may be as high as the highest, since it too may be rarely active.
            weights, level = kernel.grouped, np.ones(kernel.input_channels)
            swing = kernel.bias + kernel.response(np.maximum(weights, 0), level * inputs.high.max())
            swing += kernel.response(np.minimum(weights, 0), level * inputs.low.min())
        return np.maximum(channels.high, np.where(rare, swing, 0)).clip(1e-30)

    def reader(self, kernel: Kernel, index: Array, channels: Channels) -> Reader:
        importance = self.importance.get(kernel.output)
        return kernel.as_reader(self.draft, index, channels.variance, importance)

    def activation(
        self, tensor: Tensor, index: Array, channels: Channels, readers: list[Kernel]
    ) -> Activation:
        producer = tensor.producer
        assert producer is not None
        steps = 2**24
        if self.draft.precision(producer).static and not OPS[producer.op].selects:
            first, last = numerics.LIMITS[self.draft.precision(producer).activations]
            steps = last - first
        elif any(k.source is tensor and self.draft.precision(k.node).dynamic for k in readers):
            steps = 255
        return Activation(index, channels.low, channels.high, steps)

    def apply(
        self, writers: list[Kernel], readers: list[Kernel], gains: dict[Tensor, Array]
    ) -> None:
        for kernel in writers:
            kernel.scale_output(self.draft, gains[kernel.output])
        for kernel in readers:
            kernel.absorb_input(self.draft, gains[kernel.source])
        for kernel in writers + readers:
            self.draft.credit(kernel.node, EQUALIZATION)
        for tensor, gain in gains.items():
            if channels := self.draft.channels(tensor):
                self.draft.observed[tensor.name] = Observed.of_channels(channels.affine(gain))


def _guess(writers: list[Kernel], index: dict[Tensor, Array], count: int) -> dict[Tensor, Channels]:
    """With no statistics, a channel is taken to be as large as the weights that make it."""
    spread = np.zeros(count)
    for kernel in writers:
        norms = np.sqrt(np.einsum("oc,oc->o", kernel.matrix, kernel.matrix))
        np.maximum.at(spread, index[kernel.output], norms + np.abs(kernel.bias) / 3)
    return {
        tensor: Channels(-3 * spread[i], 3 * spread[i], np.zeros(len(i)), spread[i] ** 2)
        for tensor, i in index.items()
    }
