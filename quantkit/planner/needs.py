"""The range that each activation needs: what was seen, less what no reader can tell apart."""

import math

from quantkit import numerics
from quantkit.ir import Node, Tensor
from quantkit.methods.ranges import MIN_MAX, RANGE_METHODS
from quantkit.numerics import Interval
from quantkit.ops import OPS
from quantkit.planner.choices import CONSUMER_LIMITS, Choices
from quantkit.planner.draft import Draft
from quantkit.planner.precisions import SHAPE_READERS

_ALL = (-math.inf, math.inf)
# This far below its row's maximum, a value adds less than 1/20,000 to a softmax.
_SOFTMAX_DEPTH = 10.0
# 16 bits have resolution to spare, so some goes to values that calibration did not see.
_INT16_HEADROOM = 1.5


class Needs:
    def __init__(self, draft: Draft, choices: Choices) -> None:
        self._draft, self._choices = draft, choices
        self._limits: dict[Tensor, Interval] = {}
        self._chosen: dict[tuple[Tensor, str], Interval] = {}
        if CONSUMER_LIMITS in choices.methods:
            for graph in draft.model.graphs:
                self._limits |= dict.fromkeys(graph.outputs, _ALL)
                for node in reversed(graph.nodes):
                    self._limit_inputs(node)

    def limit(self, tensor: Tensor) -> Interval:
        """Outside this interval, no reader of the tensor cares how far outside a value is."""
        known = self._draft.limits.get(tensor.name, _ALL)
        return numerics.clamp(self._limits.get(tensor, _ALL), known)

    def interval(self, tensor: Tensor, dtype: str) -> Interval:
        if (tensor, dtype) not in self._chosen:
            low, high = numerics.clamp(self._seen(tensor, dtype), self.limit(tensor))
            room = _INT16_HEADROOM if dtype == "int16" else 1.0
            self._chosen[tensor, dtype] = low * room, high * room
        return self._chosen[tensor, dtype]

    def method(self, tensor: Tensor) -> str:
        return self._choices.tensor_ranges.get(tensor.name, self._choices.ranges)

    def _seen(self, tensor: Tensor, dtype: str) -> Interval:
        observed, method = self._draft.observed.get(tensor.name), self.method(tensor)
        if observed is None or observed.histogram is None or method == MIN_MAX:
            return self._draft.interval(tensor)
        first, last = numerics.LIMITS[dtype]
        return RANGE_METHODS[method](*observed.histogram(), last - first)

    def _limit_inputs(self, node: Node) -> None:
        for index, tensor in enumerate(node.inputs):
            if tensor and tensor.is_float and tensor.data is None and node.op not in SHAPE_READERS:
                limit = self._input_limit(node, index)
                self._limits[tensor] = numerics.hull(limit, self._limits.get(tensor, limit))

    def _input_limit(self, node: Node, index: int) -> Interval:
        spec, draft = OPS.get(node.op), self._draft
        if spec is None or node.outputs[0].name not in draft.observed:
            return _ALL
        if spec.flat_outside:
            return spec.flat_outside
        if node.op == "SOFTMAX" and (channels := draft.channels(node.input(0))):
            # No row's maximum was below the largest of the channels' minima.
            depth = _SOFTMAX_DEPTH + math.log(len(channels.low))
            return float(channels.low.max()) - depth / (node.options.get("beta") or 1.0), math.inf
        if spec.selects:
            seen = (numerics.clamp(draft.interval(t), self.limit(t)) for t in node.outputs)
            return numerics.hull(*seen)
        if node.op in ("ADD", "SUB", "MUL"):
            return self._arithmetic_limit(node, index)
        return _ALL

    def _arithmetic_limit(self, node: Node, index: int) -> Interval:
        fused = OPS[node.activation].flat_outside if node.activation in OPS else None
        low, high = numerics.clamp(self.limit(node.outputs[0]), fused or _ALL)
        other = node.input(1 - index)
        least, most = self._draft.interval(other)
        if node.op == "MUL":
            if other.data is None or other.data.size != 1 or (factor := other.data.item()) <= 0:
                return _ALL
            return low / factor, high / factor
        if not math.isfinite(least + most):
            return _ALL
        if node.op == "ADD":
            return low - most, high - least
        return (low + least, high + most) if index == 0 else (least - high, most - low)
