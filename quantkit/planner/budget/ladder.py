"""The precisions that each layer may take, and what each is expected to cost."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np

from quantkit.ir import Array, Node
from quantkit.ir.parameters import Parameter
from quantkit.ops import MULTIPLYING, real_activations, weight_tensor
from quantkit.planner.assign.precisions import settle
from quantkit.planner.choices import LayerKey
from quantkit.precision import (
    DYNAMIC_INT8,
    FLOAT,
    FP16,
    INT8,
    INT16X8,
    WEIGHTS_INT8,
    Precision,
)
from quantkit.working.copy import WorkingCopy
from quantkit.working.request import Budget


def ladder(work: WorkingCopy, budget: Budget) -> list[Precision]:
    """The precisions worth trying, from least to most accurate."""
    request = work.request
    size_matters = budget.max_size is not None or budget.optimize == "size"
    # Where int16 is slower than float, it is of use only when float is forbidden.
    own, known = request.precision, request.target.precisions
    rungs = [INT8, *[INT16X8] * (request.integer_only or request.target.slow_float)]
    rungs = rungs if own.static else [DYNAMIC_INT8]
    if size_matters or own.weights.narrow:
        narrow = [p for p in known if p.weights.narrow and p.without_narrow_weights == rungs[0]]
        # Tables need an op that the app must register, so the recipe must be one that has them.
        narrow = [p for p in narrow if own.weights.table or not p.weights.table]
        rungs = sorted(narrow, key=lambda precision: precision.weights.stored_bits) + rungs
    if not request.integer_only:
        rungs += [WEIGHTS_INT8] * size_matters + [FP16, FLOAT]
    return [precision for precision in rungs if precision in known]


class Units:
    """Layers with the same weights, or runs of those. Other ops follow their neighbours.

    Tables have a row for each unit, and a column for each precision of the ladder.
    """

    def __init__(self, work: WorkingCopy, rungs: list[Precision], most_units: int) -> None:
        self.work, self.rungs = work, rungs
        free = [node for node in work.layers if not work.rule(node).precision]
        layers: dict[Parameter, list[Node]] = {}
        for node in free:
            if (weights := weight_tensor(node)) and node.op in MULTIPLYING:
                layers.setdefault(work.parameters.of(weights), []).append(node)
        self.nodes = _runs(list(layers.values()) or [[node] for node in free], most_units)
        self.followers = [node for node in free if layers and not weight_tensor(node)]
        self.latency = np.array([[self._latency(u, p) for p in rungs] for u in self.nodes])
        self.size = np.array([[self._size(u, p) for p in rungs] for u in self.nodes])

    def precisions(self, columns: Sequence[int]) -> dict[LayerKey, Precision]:
        """Every layer's precision, when each unit takes one column."""
        pairs = zip(self.nodes, columns, strict=True)
        chosen = {node: self.rungs[column] for unit, column in pairs for node in unit}
        coarsest = min(chosen.values(), key=_width, default=FLOAT)
        for node in self.followers:
            # An op that was widened for a reason stays so.
            layer = self.work.layers[node]
            before = [t.producer for t in real_activations(node.operands)]
            around = [layer.precision] * bool(layer.reason) + [
                chosen[n] for n in before if n in chosen
            ]
            chosen[node] = max([*around, coarsest], key=_width)
        for node in reversed(self.followers):
            after = [user for tensor in node.outputs for user in tensor.readers]
            readers = [chosen[user] for user in after if user in chosen]
            chosen[node] = max(chosen[node], min(readers, key=_width, default=coarsest), key=_width)
        for node in self.followers:
            own = self.work.precision(node)
            if _width(chosen[node]) == _width(own):
                chosen[node] = own
            elif not chosen[node].static:
                chosen[node] = FLOAT
        layers = self.work.layers
        return {(layers[n].name, layers[n].op): precision for n, precision in chosen.items()}

    def wide_bytes(self, unit: int) -> int:
        """Ranks units by the memory that their activations take."""
        return max(
            sum(math.prod(t.allocated_shape) for t in real_activations(node.tensors))
            for node in self.nodes[unit]
        )

    def settled(self, node: Node, precision: Precision) -> Precision:
        return settle(self.work, node, precision).precision

    def _latency(self, unit: list[Node], precision: Precision) -> float:
        target = self.work.request.target
        total = sum(target.cost(node, self.settled(node, precision)) for node in unit)
        if precision.activations != self.work.request.precision.activations:
            edges = real_activations([*unit[0].operands, *unit[-1].outputs])
            total += sum(map(target.conversion_cost, edges))
        return total

    def _size(self, unit: list[Node], precision: Precision) -> float:
        readers = {self.work.parameters.of(t): node for node in unit if (t := weight_tensor(node))}
        target = self.work.request.target
        return sum(target.weight_bytes(n, self.settled(n, precision)) for n in readers.values())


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


def relative_cost(work: WorkingCopy, precisions: Mapping[Node, Precision]) -> float:
    """The target's estimate of latency, with the float model at 1."""
    target = work.request.target
    plain = sum(target.cost(node, FLOAT) for node in precisions)
    return sum(target.cost(node, precision) for node, precision in precisions.items()) / (
        plain or 1
    )


def _width(precision: Precision) -> int:
    return np.dtype(precision.activations).itemsize


def _runs(groups: list[list[Node]], most: int) -> list[list[Node]]:
    length = max(1, math.ceil(len(groups) / most))
    return [list(chain(*groups[at : at + length])) for at in range(0, len(groups), length)]
