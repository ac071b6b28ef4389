"""The precisions that each layer may take, and what each is expected to cost."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from quantkit.ir import Array, Node
from quantkit.ops import weight_tensor
from quantkit.planner.draft import Draft
from quantkit.planner.precisions import real_activations, settle
from quantkit.planner.request import Budget
from quantkit.precision import (
    DYNAMIC_INT4,
    DYNAMIC_INT8,
    FLOAT,
    FP16,
    INT8,
    INT16X8,
    W4A8,
    WEIGHTS_INT8,
    Precision,
)

_BITS = {"int4": 4, "int8": 8, "float16": 16, "float32": 32}


def ladder(draft: Draft, budget: Budget) -> list[Precision]:
    """The precisions worth trying, from least to most accurate."""
    request = draft.request
    size_matters = budget.max_size is not None or budget.optimize == "size"
    # Where int16 is slower than float, it is of use only when float is forbidden.
    slow_float = request.integer_only or request.target.static_shapes
    rungs = [W4A8, INT8, *[INT16X8] * slow_float]
    if not request.precision.static:
        rungs = [DYNAMIC_INT4, DYNAMIC_INT8]
    if not request.integer_only:
        rungs += [WEIGHTS_INT8] * size_matters + [FP16, FLOAT]
    if not size_matters and request.precision.weights != "int4":
        del rungs[0]
    return [precision for precision in rungs if precision in request.target.precisions]


class Options:
    """Units are weight layers, or runs of them. Other ops follow their neighbours.

    Tables have a row for each unit, and a column for each precision of the ladder.
    """

    def __init__(self, draft: Draft, rungs: list[Precision], most_units: int) -> None:
        self._draft, self.rungs = draft, rungs
        free = [node for node in draft.layers if not draft.rule(node).precision]
        layers = [node for node in free if weight_tensor(node) and node.op != "EMBEDDING_LOOKUP"]
        self.units = _runs(layers or free, most_units)
        self._followers = [node for node in free if layers and not weight_tensor(node)]
        self.latency = np.array([[self._latency(u, p) for p in rungs] for u in self.units])
        self.size = np.array([[self._size(u, p) for p in rungs] for u in self.units])

    def precisions(self, columns: Sequence[int]) -> dict[str, Precision]:
        """Every layer's precision, when each unit takes one column."""
        pairs = zip(self.units, columns, strict=True)
        chosen = {node: self.rungs[column] for unit, column in pairs for node in unit}
        coarsest = min(chosen.values(), key=_width, default=FLOAT)
        for node in self._followers:
            # An op that was widened for a reason stays so.
            layer = self._draft.layers[node]
            before = [t.producer for t in real_activations(node.operands)]
            around = [layer.precision] * bool(layer.reason) + [
                chosen[n] for n in before if n in chosen
            ]
            chosen[node] = max([*around, coarsest], key=_width)
        for node in reversed(self._followers):
            after = [user for tensor in node.outputs for user in tensor.readers]
            readers = [chosen[user] for user in after if user in chosen]
            chosen[node] = max(chosen[node], min(readers, key=_width, default=coarsest), key=_width)
        for node in self._followers:
            own = self._draft.precision(node)
            if _width(chosen[node]) == _width(own):
                chosen[node] = own
            elif not chosen[node].static:
                chosen[node] = FLOAT
        return {node.name: precision for node, precision in chosen.items()}

    def wide_bytes(self, unit: int) -> int:
        """Ranks units by the memory that their activations take."""
        return max(
            sum(math.prod(t.allocated_shape) for t in real_activations(node.tensors))
            for node in self.units[unit]
        )

    def _settled(self, node: Node, precision: Precision) -> Precision:
        return settle(self._draft, node, precision).precision

    def _latency(self, unit: list[Node], precision: Precision) -> float:
        target = self._draft.request.target
        total = sum(target.cost(node, self._settled(node, precision)) for node in unit)
        if precision.activations != self._draft.request.precision.activations:
            edges = real_activations([*unit[0].operands, *unit[-1].outputs])
            total += sum(map(target.conversion_cost, edges))
        return total

    def _size(self, unit: list[Node], precision: Precision) -> float:
        total = 0.0
        for node in unit:
            if tensor := weight_tensor(node):
                settled = self._settled(node, precision)
                bits = _BITS[settled.weights] + 0.5 * (settled == DYNAMIC_INT4)
                total += math.prod(tensor.allocated_shape) * bits / 8
        return total


def cheapest(price: Array, size: Array, room: float) -> tuple[int, ...]:
    """For each row, a column, such that the prices are low and the sizes fit in `room`.

    If nothing fits, the smallest.
    """
    rows = np.arange(len(price))
    columns = price.argmin(1)
    while (excess := size[rows, columns].sum() - room) > 0:
        saved = np.minimum(size[rows, columns][:, None] - size, excess)
        with np.errstate(divide="ignore", invalid="ignore"):
            rate = np.where(saved > 0, (price - price[rows, columns][:, None]) / saved, np.inf)
        if not np.isfinite(rate.min()):
            break
        row, column = np.unravel_index(rate.argmin(), rate.shape)
        columns[row] = column
    return tuple(columns.tolist())


def relative_cost(draft: Draft, precisions: Mapping[Node, Precision]) -> float:
    """The target's estimate of latency, with the float model at 1."""
    target = draft.request.target
    plain = sum(target.cost(node, FLOAT) for node in precisions)
    return sum(target.cost(node, precision) for node, precision in precisions.items()) / (
        plain or 1
    )


def _width(precision: Precision) -> int:
    return np.dtype(precision.activations).itemsize


def _runs(nodes: list[Node], most: int) -> list[list[Node]]:
    length = max(1, math.ceil(len(nodes) / most))
    return [nodes[start : start + length] for start in range(0, len(nodes), length)]
