"""Drop the part of each range that no reader can tell apart.

A sigmoid is flat past 8, and a softmax ignores what is far below its maximum. The huge constants
that mask one shrink to the least that still masks: beside -1e9, every score would round alike.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from quantkit import numerics
from quantkit.ir import Node, Tensor
from quantkit.methods.method import Method, is_static
from quantkit.numerics import Interval
from quantkit.ops import OPS, SHAPE_READERS, real_activations, selects
from quantkit.working.copy import EVERYTHING, TensorLimits, WorkingCopy
from quantkit.working.observed import Observed

_HUGE = 1000.0
# A masked score lands this far below the least real one, where it has no weight left.
_MARGIN = 8.0
# This far below its row's maximum, a value adds less than 1/20,000 to a softmax.
_SOFTMAX_DEPTH = 10.0
# Below this, x * sigmoid(x) is within 0.003 of zero.
_SWISH_FLAT_BELOW = -8.0


@dataclass
class _Mask:
    """What lies behind one softmax. Each tensor comes with its gain on the way to the softmax."""

    # The tensors that hold masked values, with whether they hold scores too.
    carriers: dict[Tensor, tuple[float, bool]] = field(default_factory=dict)
    constants: dict[tuple[Node, int], float] = field(default_factory=dict)
    nodes: set[Node] = field(default_factory=set)
    scores: Interval = (0.0, 0.0)


def _soften_masks(work: WorkingCopy) -> None:
    for graph in work.model.graphs:
        masks = {}
        for node in graph.nodes:
            if node.op == "SOFTMAX" and work.interval(node.input(0))[0] <= -_HUGE:
                mask = _Mask(nodes={node})
                if _trace(work, node, 0, node.options.get("beta") or 1.0, mask):
                    masks[node] = mask
        if masks and _only_masks(list(masks.values())):
            _soften(work, masks)


def _trace(work: WorkingCopy, user: Node, index: int, gain: float, mask: _Mask) -> bool:
    """Follow an input that holds masked values back to their source. False if it is no mask."""
    tensor = user.input(index)
    if tensor.data is not None:
        mask.constants[user, index] = gain
        return True
    node = tensor.producer
    if node is None or tensor in mask.carriers:
        mask.carriers.setdefault(tensor, (gain, False))
        return True
    if node.op not in ("ADD", "SUB", "MUL") and not selects(node):
        return False
    inputs = {i: work.interval(t) for i, t in enumerate(node.inputs) if t and t.is_float}
    huge = [i for i, (low, high) in inputs.items() if max(-low, high) >= _HUGE]
    plain = [inputs[i] for i in inputs if i not in huge]
    if not huge or (node.op == "MUL" and not plain):
        return False
    inner_gain = gain
    if node.op == "MUL":
        inner_gain *= max(-plain[0][0], plain[0][1])
    elif plain:
        low, high = (-plain[0][1], -plain[0][0]) if (node.op, huge) == ("SUB", [0]) else plain[0]
        mask.scores = (mask.scores[0] + gain * low, mask.scores[1] + gain * high)
    if not inner_gain or not all(_trace(work, node, i, inner_gain, mask) for i in huge):
        return False
    inherited = any(mask.carriers.get(node.input(i), (0, False))[1] for i in huge)
    own = node.op != "MUL" and any(low < high for low, high in plain)
    mask.carriers[tensor] = (gain, inherited or own)
    mask.nodes.add(node)
    return True


def _only_masks(masks: list[_Mask]) -> bool:
    """Whether nothing but the softmaxes would see the change."""
    nodes = set().union(*(mask.nodes for mask in masks))
    return all(
        not tensor.is_returned and all(n in nodes or n.op == "SHAPE" for n in tensor.readers)
        for mask in masks
        for tensor in mask.carriers
    )


def _soften(work: WorkingCopy, masks: dict[Node, _Mask]) -> None:
    # One mask often serves every layer, so it must be deep enough for the widest scores.
    depth = max(high - low for low, high in (mask.scores for mask in masks.values())) + 2 * _MARGIN
    if not math.isfinite(depth) or depth >= _HUGE:
        return
    for softmax, mask in masks.items():
        if not work.precision(softmax).static:
            continue
        for (node, index), gain in mask.constants.items():
            data = node.input(index).data
            assert data is not None
            softened = np.where(np.abs(data) >= _HUGE, np.copysign(depth / gain, data), data)
            work.set_constant(node, index, softened.reshape(data.shape))
        for tensor, (gain, has_scores) in mask.carriers.items():
            low, high = work.interval(tensor)
            floor = (mask.scores[0] - _MARGIN if has_scores else -depth) / gain
            ceiling = depth / gain if high >= _HUGE else math.inf
            work.known_limits[tensor] = floor, ceiling
            work.observed[tensor.name] = Observed((max(low, floor), min(high, ceiling)))
        for node in mask.nodes:
            work.credit(node, CONSUMER_LIMITS.name)


def _limit_by_readers(work: WorkingCopy, limits: TensorLimits) -> None:
    """From the outputs back, so that a node's own limits are known before those of its inputs."""
    for graph in work.model.graphs:
        computed = [tensor for node in graph.nodes for tensor in node.outputs]
        for tensor in reversed(real_activations([*graph.inputs, *computed])):
            needed = [
                _input_limit(work, limits, user, index) if isinstance(user, Node) else EVERYTHING
                for user, index in tensor.uses
                if not (isinstance(user, Node) and user.op in SHAPE_READERS)
            ]
            if needed:
                limits[tensor] = numerics.clamp(numerics.hull(*needed), limits[tensor])


def _input_limit(work: WorkingCopy, limits: TensorLimits, node: Node, index: int) -> Interval:
    spec = OPS.get(node.op)
    if spec is None or node.outputs[0].name not in work.observed:
        return EVERYTHING
    if spec.flat_outside:
        return spec.flat_outside
    if node.op == "SOFTMAX" and (channels := work.channels(node.input(0))):
        # No row's maximum was below the largest of the channels' minima.
        depth = _SOFTMAX_DEPTH + math.log(len(channels.low))
        return float(channels.low.max()) - depth / (node.options.get("beta") or 1.0), math.inf
    if spec.selects:
        seen = (numerics.clamp(work.interval(t), limits[t]) for t in node.outputs)
        return numerics.hull(*seen)
    if node.op == "MUL" and _is_sigmoid_of(node.input(1 - index), node.input(index)):
        return _SWISH_FLAT_BELOW, math.inf
    if node.op in ("ADD", "SUB", "MUL"):
        return _arithmetic_limit(work, limits, node, index)
    return EVERYTHING


def _is_sigmoid_of(gate: Tensor, tensor: Tensor) -> bool:
    return any(node.op == "LOGISTIC" and gate in node.outputs for node in tensor.readers)


def _arithmetic_limit(work: WorkingCopy, limits: TensorLimits, node: Node, index: int) -> Interval:
    fused = OPS[node.activation].flat_outside if node.activation in OPS else None
    low, high = numerics.clamp(limits[node.outputs[0]], fused or EVERYTHING)
    other = node.input(1 - index)
    least, most = work.interval(other)
    if node.op == "MUL":
        if other.data is None or other.data.size != 1 or (factor := other.data.item()) <= 0:
            return EVERYTHING
        return low / factor, high / factor
    if not math.isfinite(least + most):
        return EVERYTHING
    if node.op == "ADD":
        limit = low - most, high - least
    else:
        limit = (low + least, high + most) if index == 0 else (least - high, most - low)
    # The other operand's limit counts on this one staying within what it was seen to hold.
    own_least, own_most = work.interval(node.input(index))
    return min(limit[0], own_most), max(limit[1], own_least)


CONSUMER_LIMITS: Method = Method(
    "consumer-limits",
    applies=is_static,
    safe_untried=lambda precision: precision.static,
    with_wide_types=True,
    rescale=_soften_masks,
    limit_ranges=_limit_by_readers,
)
