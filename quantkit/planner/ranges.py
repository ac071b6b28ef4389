"""Step 3: the range that each activation needs, from what was seen and what its readers need."""

from quantkit import numerics
from quantkit.ir import Node, Tensor
from quantkit.mathematics.ranges import MIN_MAX, RANGE_METHODS
from quantkit.methods import methods_named
from quantkit.numerics import Interval
from quantkit.planner.choices import Choices
from quantkit.working.copy import WorkingCopy

# 16 bits have resolution to spare, so some goes to values that calibration did not see.
_INT16_HEADROOM = 1.5


class Ranges:
    def __init__(self, work: WorkingCopy, choices: Choices) -> None:
        self._work, self._choices, self._limits = work, choices, work.limits()
        self._chosen: dict[tuple[Tensor, str], Interval] = {}

    def interval(self, tensor: Tensor, dtype: str) -> Interval:
        if (tensor, dtype) not in self._chosen:
            low, high = numerics.clamp(self._seen(tensor, dtype), self._limits[tensor])
            room = _INT16_HEADROOM if dtype == "int16" else 1.0
            self._chosen[tensor, dtype] = low * room, high * room
        return self._chosen[tensor, dtype]

    def _method(self, tensor: Tensor) -> str:
        return self._choices.tensor_ranges.get(tensor.name, self._choices.ranges)

    def _seen(self, tensor: Tensor, dtype: str) -> Interval:
        observed, method = self._work.observed.get(tensor.name), self._method(tensor)
        if observed is None or observed.histogram is None or method == MIN_MAX:
            return self._work.interval(tensor)
        first, last = numerics.LIMITS[dtype]
        return RANGE_METHODS[method](*observed.histogram(), last - first)

    def credit(self, node: Node) -> None:
        """Name the methods that made its outputs' ranges other than min/max."""
        limiters = [m for m in methods_named(self._choices.methods) if m.limit_ranges]
        for tensor in node.outputs:
            if (observed := self._work.observed.get(tensor.name)) is None:
                continue
            if observed.histogram and self._method(tensor) != MIN_MAX:
                self._work.credit(node, self._method(tensor))
            if numerics.clamp(observed.interval, self._limits[tensor]) != observed.interval:
                for method in limiters:
                    self._work.credit(node, method.name)
