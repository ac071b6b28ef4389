"""Write any curve of one tensor as straight segments, over the range that the tensor takes.

One dense layer makes a ramp for each segment, which RELU6 holds level before and after it. Another
adds up the ramps. Only one ramp is ever part-way up, so rounding errors do not add up.
"""

from collections.abc import Callable

import numpy as np

from quantkit.ir import Array, Node, Tensor
from quantkit.numerics import Interval
from quantkit.passes.fusion.editor import Editor
from quantkit.passes.respelling.draft import Draft, count, shape_of
from quantkit.passes.respelling.runs import Curve, curves_ending_in, is_step

MOST_SEGMENTS = 96
# As a share of the result's range. Rounding the knots to int8 weights takes up part of it.
ERROR, _TOLERANCE = 1 / 400, 1 / 640
RAMP = (0.0, 6.0)
# The shortest segment, as a share of the input's range. A steeper ramp would overflow a multiplier.
_SHORTEST = 1 / 14000
# Ranges may be padded, so the segments reach this share beyond what was seen.
_MARGIN = 0.25
_LARGEST_RISE, _LARGEST_WEIGHT = 0.2, 127
_CLAMPS = ("ABS", "MAXIMUM", "MINIMUM", "RELU", "RELU6")


def lacking_curves(editor: Editor, lacks: Callable[[Node], bool]) -> list[Curve]:
    """The longest curves that have an op which the target lacks, from the last to the first."""
    lacking, affected = set(filter(lacks, editor.model.nodes())), dict[Node, None]()
    for node in editor.model.nodes() if lacking else ():
        follows = any(x.producer in affected for x in node.operands)
        if (follows or node in lacking) and is_step(node):
            affected[node] = None
    found, covered, sources = [], set[Node](), set[Tensor]()
    for node in reversed(affected):
        if node in covered:
            result = node.outputs[0]
            if covered >= {*result.readers} and not (result.is_returned or result in sources):
                continue
            covered.remove(node)
        curves = list(curves_ending_in(editor, node))
        # A clamp in front of a curve tells how little of its input's range matters.
        while len(curves) > 1 and _only_clamps_more(curves[-1], curves[-2]):
            curves.pop()
        if curves and not lacking.isdisjoint(curves[-1].nodes):
            found.append(curves[-1])
            covered.update(curves[-1].nodes)
            sources.add(curves[-1].source)
    return found


def _only_clamps_more(longer: Curve, shorter: Curve) -> bool:
    return all(node.op in _CLAMPS for node in longer.nodes if node not in shorter.nodes)


def knots(curve: Curve, source: Interval, result: Interval) -> tuple[Array, Array] | None:
    """The ends of the segments. None if that takes too many, or the curve has no values there."""
    low, high = _with_margin(source)
    # A root or a logarithm has no values across zero, and nor has a quantized range.
    low, high = max(low, 0) if source[0] >= 0 else low, min(high, 0) if source[1] < 0 else high
    if not np.isfinite([low, high, *result]).all():
        return None
    step = _SHORTEST * _width(source)
    x = step * np.arange(np.floor(low / step), np.ceil(high / step) + 1)
    y = np.clip(curve.at(x), *_with_margin(result))
    if np.isnan(y).all():
        return None
    y = np.interp(x, x[~np.isnan(y)], y[~np.isnan(y)])
    span, ends = _width(result), [0]
    while ends[-1] < len(x) - 1:
        ends.append(ends[-1] + _reach(y[ends[-1] :], span))
    return (x[ends], y[ends]) if np.count_nonzero(np.diff(y[ends])) <= MOST_SEGMENTS else None


def _width(interval: Interval) -> float:
    """Of the quantized range, which holds zero."""
    return max(interval[1], 0) - min(interval[0], 0) or 1.0


def _with_margin(interval: Interval) -> Interval:
    margin = _MARGIN * (interval[1] - interval[0] or _width(interval))
    return interval[0] - margin, interval[1] + margin


def _reach(y: Array, span: float) -> int:
    """The furthest of evenly spaced points to which a straight line from the first will do."""
    rise, run = y[1:] - y[0], np.arange(1, len(y))
    least = np.maximum.accumulate((rise - _TOLERANCE * span) / run)
    most = np.minimum.accumulate((rise + _TOLERANCE * span) / run)
    fits = (least <= rise / run) & (rise / run <= most) & (np.abs(rise) <= _LARGEST_RISE * span)
    return int(run[fits].max(initial=1))


def write_segments(draft: Draft, source: Tensor, x: Array, y: Array) -> Tensor:
    # The rises are whole multiples of one step, so int8 weights hold them exactly.
    step = np.abs(np.diff(y)).max() / _LARGEST_WEIGHT or 1.0
    rises = step * np.diff(np.floor((y - y[0]) / step + 0.5))
    kept = np.flatnonzero(rises) if rises.any() else np.array([0])
    slopes = RAMP[1] / np.diff(x)[kept]
    column = draft.reshape(source, (count(shape_of(source)), 1))
    ramps = draft.dense(
        column, slopes[:, None], -slopes * x[kept], fused_activation_function="RELU6"
    )
    return draft.reshape_like(draft.dense(ramps, rises[None, kept] / RAMP[1], y[:1]), source)
