"""Shrink the huge constants that mask a softmax to the least that still masks.

Beside -1e9, every real score would round to the same integer.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from quantkit.ir import Node, Tensor
from quantkit.numerics import Interval
from quantkit.ops import OPS
from quantkit.planner.choices import CONSUMER_LIMITS
from quantkit.planner.draft import Draft
from quantkit.planner.observed import Observed

_HUGE = 1000.0
# A masked score lands this far below the least real one, where it has no weight left.
_MARGIN = 8.0


@dataclass
class _Mask:
    """What lies behind one softmax. Each tensor comes with its gain on the way to the softmax."""

    # The tensors that hold masked values, with whether they hold scores too.
    carriers: dict[Tensor, tuple[float, bool]] = field(default_factory=dict)
    constants: dict[tuple[Node, int], float] = field(default_factory=dict)
    nodes: set[Node] = field(default_factory=set)
    scores: Interval = (0.0, 0.0)


def soften_masks(draft: Draft) -> None:
    for graph in draft.model.graphs:
        masks = {}
        for node in graph.nodes:
            if node.op == "SOFTMAX" and draft.interval(node.input(0))[0] <= -_HUGE:
                mask = _Mask(nodes={node})
                if _trace(draft, node, 0, node.options.get("beta") or 1.0, mask):
                    masks[node] = mask
        if masks and _only_masks(list(masks.values())):
            _soften(draft, masks)


def _trace(draft: Draft, user: Node, index: int, gain: float, mask: _Mask) -> bool:
    """Follow an input that holds masked values back to their source. False if it is no mask."""
    tensor = user.input(index)
    if tensor.data is not None:
        mask.constants[user, index] = gain
        return True
    node = tensor.producer
    if node is None or tensor in mask.carriers:
        mask.carriers.setdefault(tensor, (gain, False))
        return True
    if node.op not in ("ADD", "SUB", "MUL") and not (node.op in OPS and OPS[node.op].selects):
        return False
    inputs = {i: draft.interval(t) for i, t in enumerate(node.inputs) if t and t.is_float}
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
    if not inner_gain or not all(_trace(draft, node, i, inner_gain, mask) for i in huge):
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


def _soften(draft: Draft, masks: dict[Node, _Mask]) -> None:
    # One mask often serves every layer, so it must be deep enough for the widest scores.
    depth = max(high - low for low, high in (mask.scores for mask in masks.values())) + 2 * _MARGIN
    if not math.isfinite(depth) or depth >= _HUGE:
        return
    for softmax, mask in masks.items():
        if not draft.precision(softmax).static:
            continue
        for (node, index), gain in mask.constants.items():
            data = node.input(index).data
            assert data is not None
            softened = np.where(np.abs(data) >= _HUGE, np.copysign(depth / gain, data), data)
            draft.set_constant(node, index, softened.reshape(data.shape))
        for tensor, (gain, has_scores) in mask.carriers.items():
            low, high = draft.interval(tensor)
            floor = (mask.scores[0] - _MARGIN if has_scores else -depth) / gain
            draft.limits[tensor.name] = (floor, depth / gain if high >= _HUGE else math.inf)
            draft.observed[tensor.name] = Observed(
                (max(low, floor), min(high, draft.limits[tensor.name][1]))
            )
        for node in mask.nodes:
            draft.credit(node, CONSUMER_LIMITS)
