"""Move per-channel offsets and outliers out of a layer's quantized inputs and outputs.

Where a layer borders on float or int16 ops, those can apply a gain and an offset to each channel
at no loss, and the layer takes the inverse into its weights and bias: SmoothQuant (Xiao et al.,
2023) with the shift of Outlier Suppression+ (Wei et al., 2023).
"""

from dataclasses import replace

import numpy as np

from quantkit import numerics
from quantkit.ir import Array, Node, Tensor
from quantkit.mathematics.gains import Activation, Gains, choose_gains
from quantkit.methods.method import Method, Price
from quantkit.partition import Partition
from quantkit.plan import Layer
from quantkit.precision import FLOAT
from quantkit.working.affine import affine_ops, fold_affine
from quantkit.working.copy import TensorLimits, WorkingCopy
from quantkit.working.observed import Channels, Observed
from quantkit.working.weight_layers import TiedLayers, WeightLayer, tied_layers

# The share of the predicted noise that may remain, for an extra op to be worth its time.
_WORTHWHILE = 0.6
_REASON = "it rescales the channels of a quantized layer"
# A channel this many times narrower than the widest has lost half of its 8 bits.
_UNLIKE = 16
# No channel is raised further than from this share of the widest.
_NARROWEST = 1e-5
# An output may have one value a sample, too few to have shown its extremes.
_DEVIATIONS_RETURNED = 4.5
_NARROW_EDGES = ("int8", "uint8")


def _smooth(work: WorkingCopy) -> None:
    if work.measure:
        new = [t.name for tied in tied_layers(work) for t in _split_common_row(work, tied)]
        work.observed |= work.measure(work, new)
        work.wide.update(new)
    limits, everything = work.limits(), tied_layers(work)
    writers = {tied: [x for x in tied.layers if _writes_to_wide(work, x)] for tied in everything}
    for group in _sharing_inputs(work, everything):
        _smooth_inputs(work, group)
    for tied, layers in writers.items():
        if layers == tied.layers and not (tied.obstacle or tied.lookups):
            _smooth_outputs(work, layers, limits, tied)
        else:
            for layer in layers:
                _smooth_outputs(work, [layer], limits, None)


def _added(work: WorkingCopy) -> Layer:
    """The account of the ops that smoothing adds."""
    if work.request.precision.static:
        return Layer("", "", work.request.wide, _REASON, [SMOOTHING.name])
    return Layer("", "", FLOAT, methods=[SMOOTHING.name])


def _is_narrow(work: WorkingCopy, node: Node) -> bool:
    precision = work.precision(node)
    return precision.dynamic or (precision.static and precision != work.request.wide)


def _reads_from_wide(work: WorkingCopy, layer: WeightLayer) -> bool:
    """A dynamic layer always does."""
    source, producer = layer.source, layer.source.producer
    if producer and work.precision(producer).static and _is_narrow(work, producer):
        return False
    if source in layer.node.graph.inputs and work.request.input_type in _NARROW_EDGES:
        return False
    borders = source.name in work.wide or work.precision(layer.node).dynamic
    return borders and _is_narrow(work, layer.node)


def _writes_to_wide(work: WorkingCopy, layer: WeightLayer) -> bool:
    """Whether it is a static layer whose quantized output only wider ops read."""
    return (
        layer.output.name in work.wide
        and _is_narrow(work, layer.node)
        and work.precision(layer.node).static
        and layer.node.activation == "NONE"
        and not work.rule(layer.node).output_range
        and not (layer.output.is_returned and work.request.output_type in _NARROW_EDGES)
        and not any(_is_narrow(work, reader) for reader in layer.output.readers)
    )


def _sharing_inputs(work: WorkingCopy, everything: list[TiedLayers]) -> list[list[TiedLayers]]:
    """Layers that read one tensor, or one parameter, must take the same gains."""
    groups = Partition[TiedLayers | Tensor]()
    for tied in everything:
        sources = [layer.source for layer in tied.layers if _reads_from_wide(work, layer)]
        if sources and (tied.obstacle or len(sources) < len(tied.layers)):
            reason = tied.obstacle or "it shares its weights with a layer that borders no wider op"
            work.step_aside(SMOOTHING.name, tied.nodes, reason)
        elif sources:
            groups.join([tied, *sources])
    return [[x for x in members if isinstance(x, TiedLayers)] for members in groups.sets()]


def _smooth_inputs(work: WorkingCopy, group: list[TiedLayers]) -> None:
    layers = [layer for tied in group for layer in tied.layers]
    channels = {x.source: known for x in layers if (known := work.channels(x.source))}
    if any(layer.source not in channels for layer in layers):
        work.step_aside(SMOOTHING.name, (x.node for x in layers), "no sample reached all its uses")
        return
    if any(layer.input_channels != len(channels[layer.source].low) for layer in layers):
        return
    gains, shifts = _input_gains(work, layers, channels)
    if gains.noise > _WORTHWHILE * gains.plain_noise:
        return
    offsets: dict[Tensor, Array] = {}
    for source in channels:
        readers = [layer for layer in layers if layer.source is source]
        offset = shifts[source] * gains.values if shifts else None
        result = _rescaled(work, source, readers, gains.values, offset)
        offsets |= {} if offset is None else {result: offset}
    for tied in group:
        tied.absorb_input(work, gains.values, offsets)
        _restore_rows(work, tied, gains.values, None)
    for layer in layers:
        work.credit(layer.node, SMOOTHING.name)


def _input_gains(
    work: WorkingCopy, layers: list[WeightLayer], channels: dict[Tensor, Channels]
) -> tuple[Gains, dict[Tensor, Array]]:
    """The gains, and for each input the shift that goes before them if shifts help."""
    precision, index = work.precision(layers[0].node), np.arange(layers[0].input_channels)
    extents = {}
    for source, seen in channels.items():
        # A dynamic layer scales each row, so what counts is a typical row and not the extremes.
        reach = 4 * np.sqrt(seen.variance) if precision.dynamic else np.inf
        extents[source] = (
            np.maximum(seen.low, seen.mean - reach),
            np.minimum(seen.high, seen.mean + reach),
        )
    first, last = numerics.LIMITS[precision.activations if precision.static else "int8"]
    readers = [layer.as_reader(work, index, channels[layer.source].variance) for layer in layers]
    free, unbounded = np.zeros(len(index), bool), np.full(len(index), np.inf)

    def solve(shifts: dict[Tensor, Array]) -> Gains:
        activations = [
            Activation(index, low + shifts.get(x, 0.0), high + shifts.get(x, 0.0), last - first)
            for x, (low, high) in extents.items()
        ]
        return choose_gains(activations, readers, free, unbounded)

    plain = solve({})
    if all(layer.reads_only_input for layer in layers):
        shifts = {source: -(low + high) / 2 for source, (low, high) in extents.items()}
        if (shifted := solve(shifts)).noise < _WORTHWHILE * plain.noise:
            return replace(shifted, plain_noise=plain.plain_noise), shifts
    return plain, {}


def _rescaled(
    work: WorkingCopy, source: Tensor, layers: list[WeightLayer], gain: Array, offset: Array | None
) -> Tensor:
    """Have the layers read source * gain + offset, and return the tensor that holds that."""
    nodes = [layer.node for layer in layers]
    if fold_affine(work, source, nodes, gain, offset):
        return source
    result, graph = work.like(source, "smoothed"), nodes[0].graph
    first = min(nodes, key=graph.nodes.index)
    graph.insert_before(first, affine_ops(work, source, result, gain, offset, _added(work)))
    for layer in layers:
        assert layer.spec.source is not None
        layer.node.set_input(layer.spec.source, result)
    return result


def _restore_rows(
    work: WorkingCopy, tied: TiedLayers, gain: Array | None, offset: Array | None
) -> None:
    """The lookups now read changed weights, which give the old rows as new * gain + offset."""
    for node in tied.lookups:
        output, rows = node.outputs[0], work.divert(node, "stored")
        node.graph.insert_after(node, affine_ops(work, rows, output, gain, offset, _added(work)))


def _smooth_outputs(
    work: WorkingCopy, layers: list[WeightLayer], limits: TensorLimits, tied: TiedLayers | None
) -> None:
    """Centre each channel, and even out their spans too if the weights of `tied` may change."""
    clipped = []
    for layer in layers:
        channels = work.channels(layer.output)
        if channels is None or len(channels.low) != len(layer.bias):
            return
        channels, limit = channels.cautious(), limits[layer.output]
        if layer.output.is_returned:
            channels = channels.at_least(_DEVIATIONS_RETURNED)
        low, high = np.clip(channels.low, *limit), np.clip(channels.high, *limit)
        clipped.append(replace(channels, low=low, high=high))
    pooled = Channels.pooled(clipped)
    middle, half = (pooled.low + pooled.high) / 2, (pooled.high - pooled.low) / 2
    span = np.maximum(half, (_NARROWEST if tied else 1.0) * half.max())
    plain = (max(pooled.high.max(), 0) - min(pooled.low.min(), 0)) / 2
    # A channel that the app reads counts by itself, however small it is.
    unlike = span.min() < plain / _UNLIKE and any(layer.output.is_returned for layer in layers)
    if not half.any() or (np.mean(span**2) > _WORTHWHILE * plain**2 and not unlike):
        return
    gain = half.max() / span
    for layer, channels in zip(layers, clipped, strict=True):
        layer.set_bias(work, layer.bias - middle)
        output, inner = layer.output, work.divert(layer.node, "smoothed")
        work.observed[inner.name] = Observed.of_channels(channels.affine(gain, -middle * gain))
        work.known_limits[inner] = (-half.max(), half.max())
        work.credit(layer.node, SMOOTHING.name)
        undo = affine_ops(work, inner, output, 1 / gain, middle, _added(work))
        layer.node.graph.insert_after(layer.node, undo)
    if tied and np.ptp(gain):
        tied.scale_output(work, gain)


def _split_common_row(work: WorkingCopy, tied: TiedLayers) -> list[Tensor]:
    """Compute what all outputs of a dense layer have in common apart, if that is most of them.

    A language model's logits all move together from token to token, by far more than they differ.
    The rest then gets a finer scale. Returns the new tensors, which have no statistics yet.
    """
    weights, inputs = tied.layers[0].matrix, []
    for layer in tied.layers:
        read, written = work.channels(layer.source), work.channels(layer.output)
        if layer.spec.kind != "dense" or not _writes_to_wide(work, layer) or not layer.output.shape:
            return []
        if not read or not written or (len(written.low), len(read.low)) != weights.shape:
            return []
        inputs.append(read)
    row, variance = weights.mean(0), Channels.pooled(inputs).variance
    shared = variance @ row**2
    own = variance @ np.einsum("oc,oc->c", weights, weights) / len(weights) - shared
    if tied.obstacle or len(weights) < 16 or shared <= own:
        return []

    tied.set_matrix(work, weights - row)
    _restore_rows(work, tied, None, row)
    new: list[Tensor] = []
    for layer in tied.layers:
        node, output = layer.node, layer.output
        common = work.like(output, "common", shape=(*(output.shape or ())[:-1], 1))
        twin = Node(
            node.op, [layer.source, work.constant(common, row[None])], [common], node.options
        )
        total = Node("ADD", [work.divert(node, "rest"), common], [output])
        node.graph.insert_after(node, [twin, total])
        work.credit(node, SMOOTHING.name)
        work.add_layers([total], _added(work))
        work.add_layers([twin], work.layers[node])
        new += total.operands
    return new


SMOOTHING: Method = Method(
    "smoothing",
    Price.SMALL_OPS,
    applies=lambda work: work.request.precision.dynamic or bool(work.wide),
    with_wide_types=True,
    rescale=_smooth,
)
