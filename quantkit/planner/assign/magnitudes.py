"""By what power of two a tensor must be divided for float16 to hold what calibration saw."""

import math

import numpy as np

from quantkit.ir import Node, Tensor
from quantkit.passes.respelling.masks import MASKED, scores
from quantkit.working.copy import WorkingCopy

LARGEST = 65504.0
# Phones take what is smaller for zero.
SMALLEST = 2.0**-14
# As powers of two. They leave room for values 4 times those that were seen, and for their squares.
_TOP, _TOP_OF_SQUARES = 14, 12
# Below this peak, too many of a tensor's other values would vanish.
_LOW_PEAK = 2.0**-8
# A divisor is raised when it comes below the first, to the second.
_LOW_DIVISOR, _RAISED_DIVISOR = 2.0**-10, 2.0**-4
_POOLS = ("ADD", "MAXIMUM", "MEAN", "RESHAPE", "SUM")


def degree(node: Node) -> int:
    """The power that it raises its operands to, or 0."""
    if node.op == "POW":
        power = node.input(1).data
        return (
            int(power.item())
            if power is not None and power.size == 1 and power.item() in (2, 3, 4)
            else 0
        )
    is_square = node.op == "MUL" and node.input(0) is node.input(1)
    return 2 if is_square or node.op in ("SQUARE", "SQUARED_DIFFERENCE") else 0


def divisor(node: Node) -> Tensor | None:
    """The operand whose smallest values matter as much as its largest."""
    if node.op == "SQRT":
        root = node.outputs[0]
        return node.input(0) if any(r.op in ("DIV", *_POOLS) for r in root.readers) else None
    index = {"DIV": 1, "LOG": 0, "RSQRT": 0}.get(node.op)
    tensor = None if index is None else node.input(index)
    return tensor if tensor and tensor.is_float and tensor.data is None else None


class Magnitudes:
    """Of the model before any rescaling."""

    def __init__(self, work: WorkingCopy) -> None:
        self._intervals = {name: seen.interval for name, seen in work.observed.items()}
        maxima = (node for node in work.model.nodes() if node.op == "REDUCE_MAX")
        # Two masks may add up.
        deep = {n for n in maxima if self._intervals.get(n.name, (0,))[0] < -3 * MASKED}
        self._scores = scores(work.model, deep)
        # The least value that a later division, root or logarithm must tell from zero.
        self.least: dict[Tensor, float] = {}
        for node in reversed(list(work.model.nodes())):
            if (tensor := divisor(node)) and (low := self._intervals.get(tensor.name, (0,))[0]) > 0:
                self._need(tensor, low)
            elif node.op in _POOLS and (low := self.least.get(node.outputs[0], 0)):
                terms = np.prod(node.input(0).typical_shape) / np.prod(
                    node.outputs[0].typical_shape
                )
                for tensor in node.operands:
                    self._need(tensor, low / terms if node.op == "SUM" else low)

    def _need(self, tensor: Tensor, least: float) -> None:
        if tensor.is_float and tensor.data is None:
            self.least[tensor] = min(least, self.least.get(tensor, math.inf))

    def peak(self, tensor: Tensor) -> float:
        """0 if it is not known."""
        if tensor.data is not None:
            peak = float(max(tensor.data.max(initial=0), -tensor.data.min(initial=0)))
            return peak if math.isfinite(peak) else 0.0
        low, high = self._intervals.get(tensor.name, (0.0, 0.0))
        return max(high, min(-low, MASKED) if tensor in self._scores else -low)

    def is_negligible(self, tensor: Tensor, depth: int = 4) -> bool:
        """Whether it is only added to far larger values, as it is or squared."""

        def drowns_in(node: Node) -> bool:
            if node.op in ("ADD", "SUB", "SQUARED_DIFFERENCE"):
                return self.peak(node.outputs[0]) > _LOW_PEAK
            follows = depth > 0 and (degree(node) > 0 or node.op == "RESHAPE")
            return follows and self.is_negligible(node.outputs[0], depth - 1)

        return not tensor.is_returned and all(map(drowns_in, tensor.readers))

    def lowest_shift(self, tensor: Tensor) -> float:
        peak, node = self.peak(tensor), tensor.producer
        top = _TOP_OF_SQUARES if node and degree(node) else _TOP
        return math.ceil(math.log2(peak)) - top if peak > 0 else -math.inf

    def fitting(self, tensor: Tensor, shift: int) -> int:
        """`shift` if that will do, or else the nearest that does. Overflow is the greater harm."""
        peak, least = self.peak(tensor), self.least.get(tensor, 0)
        if not peak:
            return shift
        if least and least < _LOW_DIVISOR * 2.0**shift:
            shift = math.floor(math.log2(least / _RAISED_DIVISOR))
        elif peak < _LOW_PEAK * 2.0**shift and not self.is_negligible(tensor):
            shift = math.ceil(math.log2(peak))
        return int(max(shift, self.lowest_shift(tensor)))
