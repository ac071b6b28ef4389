"""Convert between integers and real numbers with no float op, for --integer-only.

At a scale of 1, a quantized tensor holds the very integers that it stands for. So the CAST stays,
and its real side is int16 or int8 at that scale. The ops around it keep a value from wrapping.
"""

import math
from typing import Any

import numpy as np

from quantkit.ir import Node, Tensor
from quantkit.numerics import LIMITS, hull
from quantkit.ops import picked_from, selects
from quantkit.plan import Layer
from quantkit.precision import INT8, INT16X8
from quantkit.working.copy import WorkingCopy
from quantkit.working.observed import Observed

_MOST = LIMITS["int16"][1]
# The room that is left for values beyond those that calibration saw.
_HEADROOM = 2
_FINEST_STEPS = 2**12
_FIT_INT16 = ("bool", "int8", "uint8", "int16")
# For each type that may not fit int16, one that MINIMUM and MAXIMUM take.
_CLAMPED_AS = {"uint16": "int32", "int32": "int32", "uint32": "int64", "int64": "int64"}
_EXACT = "it holds whole numbers, at a scale of 1"


def spell_casts(work: WorkingCopy) -> set[str]:
    """Give each cast its layer. Returns the names of the other ops that must be int16 for them."""
    wide: set[str] = set()
    for node in [node for node in work.model.nodes() if node.op == "CAST"]:
        source, result = node.input(0), node.outputs[0]
        real = result if result.is_float else source
        asked = work.rule(node).precision or work.request.precision
        if source.is_float == result.is_float or real.name not in work.observed or not asked.static:
            continue
        # A microcontroller has no CAST of uint8 at all.
        on_micro = work.request.target.slow_float
        if not (work.request.integer_only or (on_micro and _is_byte_input(work, source))):
            continue
        other = source if real is result else result
        if result.dtype == "bool":
            node.op, node.options, node.carried = "NOT_EQUAL", {}, {}
            node.inputs = [source, work.constant(result, 0)]
        elif other.dtype in (*_FIT_INT16, *_CLAMPED_AS):
            wide |= (_to_real if real is result else _to_integer)(_Chain(work, node))
    return wide


class _Chain:
    """The ops that take a cast's place, each reading the one before."""

    def __init__(self, work: WorkingCopy, cast: Node) -> None:
        self.work, self.cast, self.last = work, cast, cast.input(0)
        self.nodes: list[Node] = []

    def add(self, op: str, operand: Any = None, dtype: str | None = None) -> Node:
        result = self.work.like(self.cast.outputs[0], op.lower(), dtype=dtype or self.last.dtype)
        inputs = [self.last]
        if operand is not None:
            inputs.append(self.work.constant(result, operand, np.dtype(self.last.dtype).type))
        self.nodes.append(Node(op, inputs, [result]))
        self.last = result
        return self.nodes[-1]

    def convert(self, dtype: str) -> None:
        if dtype != self.last.dtype:
            self.add("CAST", dtype=dtype)

    def clamp(self, low: int, high: int) -> None:
        self.add("MAXIMUM", low)
        self.add("MINIMUM", high)

    def finish(self, exact: Node, in_int8: bool = False) -> None:
        """`exact` is the CAST that has a real side."""
        self.nodes[-1].outputs = self.cast.outputs
        self.cast.graph.replace_node(self.cast, self.nodes)
        precision, reason = (INT8, "") if in_int8 else (INT16X8, _EXACT)
        self.work.layers[exact] = Layer(exact.name, exact.op, precision, reason)


def _to_real(chain: _Chain) -> set[str]:
    work, source, result = chain.work, chain.last, chain.cast.outputs[0]
    low, high = seen = work.interval(result)
    step, as_quantize = 1, _is_byte_input(work, source)
    if source.dtype in _CLAMPED_AS:
        step = 2 ** max(0, math.ceil(math.log2(max(-low, high, 1) / _MOST)))
        if step * _MOST > LIMITS["int32"][1]:
            return set()
        chain.convert(_CLAMPED_AS[source.dtype])
        chain.clamp(-step * _MOST, step * _MOST)
    if step > 1:
        chain.convert("int32")
        chain.add("DIV", step)
    exact = chain.add("CAST", dtype="float32")
    if step > 1:
        work.observed[exact.name] = Observed((low / step, high / step))
        chain.add("MUL", step)
    elif high < 1:
        # It was always 0 or less, and a 1 must not round away or overflow the multiplier.
        work.observed[result.name] = Observed(hull(seen, (0, 1)))
    if low == high or (source.dtype not in _FIT_INT16 and seen != (0, 1)):
        work.unseen_integers[result.name] = seen
    chain.finish(exact, in_int8=source.dtype in ("bool", "int8") or as_quantize)
    return set()


def _is_byte_input(work: WorkingCopy, tensor: Tensor) -> bool:
    """Whether the file can declare it as quantized, so that its cast is a QUANTIZE."""
    only_cast = all(node.op == "CAST" and node.outputs[0].is_float for node in tensor.readers)
    fed = any(tensor in signature.graph.inputs for signature in work.model.signatures)
    return tensor.dtype == "uint8" and only_cast and fed and not tensor.is_returned


def _to_integer(chain: _Chain) -> set[str]:
    """The cast drops a fraction where quantizing rounds it, so an integer DIV drops finer steps."""
    work, source, result = chain.work, chain.last, chain.cast.outputs[0]
    low, high = seen = work.interval(source)
    if (reach := max(-low, high, 1)) > _MOST:
        return set()
    steps, wide = 1, _moves_before(source)
    if not _is_whole(work.observed[source.name]):
        steps = min(2 ** max(0, math.floor(math.log2(_MOST / _HEADROOM / reach))), _FINEST_STEPS)
    if steps > 1:
        wide.add(chain.add("MUL", steps).name)
        work.observed[chain.last.name] = Observed((low * steps, high * steps))
    exact = chain.add("CAST", dtype="int32")
    if steps > 1:
        chain.add("DIV", steps)
    if (limits := np.iinfo(result.dtype)).min > -_MOST:
        chain.clamp(limits.min, min(limits.max, _MOST))
    chain.convert(result.dtype)
    work.unseen_integers[result.name] = seen
    chain.finish(exact)
    return wide


def _is_whole(seen: Observed) -> bool:
    """Whether every value may have been a whole number, as ids that are fed as floats are."""
    if seen.histogram is None or any(end != round(end) for end in seen.interval):
        return False
    edges, counts = seen.histogram()
    return bool(np.all((np.ceil(edges[:-1]) <= edges[1:]) | (counts == 0)))


def _moves_before(tensor: Tensor) -> set[str]:
    """The ops that only carry values to it, and in 8 bits would lose which integers they are."""
    nodes = (source.producer for source in picked_from(tensor))
    return {node.name for node in nodes if node and selects(node)}
