"""Move per-channel offsets and outliers out of a layer's quantized inputs and outputs.

Where a layer borders on float or int16 ops, those can apply a gain and an offset to each channel
at no loss, and the layer takes the inverse into its weights and bias: SmoothQuant (Xiao et al.,
2023) with the shift of Outlier Suppression+ (Wei et al., 2023).
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from quantkit import numerics
from quantkit.ir import Array, Graph, Node, Tensor
from quantkit.methods.gains import Activation, Gains, choose_gains
from quantkit.plan import Layer
from quantkit.planner.choices import SMOOTHING
from quantkit.planner.draft import Draft
from quantkit.planner.kernel import Kernel
from quantkit.planner.needs import Needs
from quantkit.planner.observed import Channels, Observed
from quantkit.planner.precisions import wider
from quantkit.planner.transforms.affine import append_affine, fold_affine
from quantkit.planner.transforms.tied import Table, split_common_row
from quantkit.precision import FLOAT

# The share of the predicted noise that may remain, for an extra op to be worth its time.
_WORTHWHILE = 0.6
_REASON = "it rescales the channels of a quantized layer"


def split_common_rows(draft: Draft, wide: Collection[str]) -> list[str]:
    """Returns the names of the new tensors, which need statistics before smoothing."""
    return [
        tensor.name
        for graph in draft.model.graphs
        for kernel in _writers_to_wide(draft, graph, wide)
        for tensor in split_common_row(draft, graph, kernel, _extra_layer(draft))
    ]


def smooth(draft: Draft, needs: Needs, wide: Collection[str]) -> None:
    """`wide` names the tensors of widened islands. Dynamic layers always border on float."""
    layer = _extra_layer(draft)
    for graph in draft.model.graphs:
        writers, readers = _writers_to_wide(draft, graph, wide), dict[Tensor, list[Kernel]]()
        for kernel in _narrow_kernels(draft, graph):
            if kernel.source.name in wide or draft.precision(kernel.node).dynamic:
                readers.setdefault(kernel.source, []).append(kernel)
        for source, group in readers.items():
            _smooth_input(draft, graph, source, group, layer)
        for kernel in writers:
            _smooth_output(draft, graph, kernel, needs.limit(kernel.output), layer)


def _extra_layer(draft: Draft) -> Layer:
    if draft.request.precision.static:
        return Layer("", "", wider(draft.request), _REASON, [SMOOTHING])
    return Layer("", "", FLOAT, methods=[SMOOTHING])


def _narrow_kernels(draft: Draft, graph: Graph) -> list[Kernel]:
    return [k for k in map(Kernel.multiplying, graph.nodes) if k and _is_narrow(draft, k.node)]


def _writers_to_wide(draft: Draft, graph: Graph, wide: Collection[str]) -> list[Kernel]:
    """The static layers whose quantized output only wider ops read."""
    narrow_edge = draft.request.output_type in ("int8", "uint8")
    return [
        kernel
        for kernel in _narrow_kernels(draft, graph)
        if kernel.output.name in wide
        and draft.precision(kernel.node).static
        and kernel.node.activation == "NONE"
        and not draft.rule(kernel.node).output_range
        and not (narrow_edge and kernel.output in graph.outputs)
        and not any(_is_narrow(draft, user) for user in kernel.output.readers)
    ]


def _is_narrow(draft: Draft, node: Node) -> bool:
    precision = draft.precision(node)
    return precision.dynamic or (precision.static and precision != wider(draft.request))


def _smooth_input(
    draft: Draft, graph: Graph, source: Tensor, kernels: list[Kernel], layer: Layer
) -> None:
    channels, producer = draft.channels(source), source.producer
    tables = [Table.of(draft, kernel) for kernel in kernels]
    if channels is None or not all(tables):
        return
    if any(kernel.input_channels != len(channels.low) for kernel in kernels):
        return
    if producer and draft.precision(producer).static and _is_narrow(draft, producer):
        return
    if source in graph.inputs and draft.request.input_type in ("int8", "uint8"):
        return
    gains, shift = _input_gains(draft, kernels, channels)
    if gains.noise > _WORTHWHILE * gains.plain_noise:
        return
    offset = None if shift is None else shift * gains.values
    nodes = [kernel.node for kernel in kernels]
    result = source
    if not fold_affine(draft, source, nodes, gains.values, offset):
        result = draft.like(source, "smoothed")
        graph.insert_before(
            nodes[0], append_affine(draft, source, result, gains.values, offset, layer)
        )
    for kernel, table in zip(kernels, tables, strict=True):
        assert kernel.spec.source is not None and table is not None
        kernel.node.set_input(kernel.spec.source, result)
        kernel.absorb_input(draft, gains.values, offset)
        table.follow(draft, kernel, gains.values, None, layer)
        draft.credit(kernel.node, SMOOTHING)


def _input_gains(
    draft: Draft, kernels: list[Kernel], channels: Channels
) -> tuple[Gains, Array | None]:
    """The gains, and the shift that goes before them if one helps."""
    precision = draft.precision(kernels[0].node)
    low, high, index = channels.low, channels.high, np.arange(len(channels.low))
    if precision.dynamic:
        # Each row gets its own scale, so what counts is a typical row and not the extremes.
        reach = 4 * np.sqrt(channels.variance)
        low, high = np.maximum(low, channels.mean - reach), np.minimum(high, channels.mean + reach)
    first, last = numerics.LIMITS[precision.activations if precision.static else "int8"]
    readers = [kernel.as_reader(draft, index, channels.variance) for kernel in kernels]
    free, unbounded = np.zeros(len(index), bool), np.full(len(index), np.inf)

    def solve(shift: Array | float) -> Gains:
        activation = Activation(index, low + shift, high + shift, last - first)
        return choose_gains([activation], readers, free, unbounded)

    plain = solve(0.0)
    if all(kernel.reads_only_input for kernel in kernels):
        shift = -(low + high) / 2
        if (shifted := solve(shift)).noise < _WORTHWHILE * plain.noise:
            return replace(shifted, plain_noise=plain.plain_noise), shift
    return plain, None


def _smooth_output(
    draft: Draft, graph: Graph, kernel: Kernel, limit: numerics.Interval, layer: Layer
) -> None:
    output, channels = kernel.output, draft.channels(kernel.output)
    if channels is None or len(channels.low) != len(kernel.bias):
        return
    channels = channels.cautious()
    low, high = np.clip(channels.low, *limit), np.clip(channels.high, *limit)
    middle, half = (low + high) / 2, (high - low) / 2
    span = np.maximum(half, 1e-3 * half.max())
    if draft.readers_by_constant()[id(kernel.weights)] > 1:
        span = np.full_like(span, half.max())
    plain = (max(high.max(), 0) - min(low.min(), 0)) / 2
    if not half.any() or np.mean(span**2) > _WORTHWHILE * plain**2:
        return
    gain = half.max() / span
    kernel.set(draft, bias=kernel.bias - middle)
    if np.ptp(gain):
        kernel.scale_output(draft, gain)
    inner = draft.like(output, "smoothed")
    kernel.node.outputs = [inner]
    clipped = replace(channels, low=low, high=high)
    draft.observed[inner.name] = Observed.of_channels(clipped.affine(gain, -middle * gain))
    draft.limits[inner.name] = (-half.max(), half.max())
    draft.credit(kernel.node, SMOOTHING)
    graph.insert_after(kernel.node, append_affine(draft, inner, output, 1 / gain, middle, layer))
