"""The layers that a budget moves together, and what each precision is expected to cost them."""

import math
from collections.abc import Sequence
from itertools import chain

import numpy as np

from quantkit.ir import Model, Node
from quantkit.ir.parameters import Parameter
from quantkit.ops import MULTIPLYING, real_activations, weight_tensor
from quantkit.planner.assign.precisions import settle
from quantkit.planner.choices import LayerKey
from quantkit.precision import FLOAT, Precision
from quantkit.working.copy import WorkingCopy


class Units:
    """Layers with the same weights, or runs of those. Other ops follow their neighbours.

    Tables have a row for each unit, and a column for each precision of the ladder.
    """

    def __init__(self, work: WorkingCopy, rungs: list[Precision], most_units: int) -> None:
        self.work, self.rungs = work, rungs
        # Whether each column's activations are wider than int8.
        self.wide = [precision.activations != "int8" for precision in rungs]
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

    def to_bar_for_arena(self, columns: Sequence[int]) -> tuple[int, list[bool]] | None:
        """The unit that adds most to the arena, and the columns in which it does so."""
        wide = self.wide
        if not all(wide) and (widened := [unit for unit, c in enumerate(columns) if wide[c]]):
            return max(widened, key=self._wide_bytes), wide
        # A layer's narrow weights are expanded in the arena, beside the tensors that are live.
        live, peaks, coded = _live_values(self.work.model), dict[int, int](), []
        for unit, column in enumerate(columns):
            for node in self.nodes[unit]:
                form = self.settled(node, self.rungs[column]).weights
                if form.narrow and (weights := weight_tensor(node)):
                    peak = live[node] + math.prod(weights.allocated_shape)
                    peaks[unit] = max(peak, peaks.get(unit, 0))
                    coded += [unit] * form.table
        if coded and max(peaks.values()) <= max(live.values()):
            # No weights raise the peak, but each decode op keeps some bytes for itself.
            tables = [precision.weights.table for precision in self.rungs]
            return min(coded, key=lambda unit: self.size[unit].max()), tables
        narrow = [precision.weights.narrow for precision in self.rungs]
        return (max(peaks, key=peaks.__getitem__), narrow) if peaks else None

    def _wide_bytes(self, unit: int) -> int:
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


def _live_values(model: Model) -> dict[Node, int]:
    """How many values the activations of its graph hold while each op runs."""
    counts = {}
    for graph in model.graphs:
        live = set(real_activations(graph.outputs))
        for node in reversed(graph.nodes):
            live.update(real_activations(node.tensors))
            counts[node] = sum(math.prod(tensor.allocated_shape) for tensor in live)
            live.difference_update(node.outputs)
    return counts


def _width(precision: Precision) -> int:
    return np.dtype(precision.activations).itemsize


def _runs(groups: list[list[Node]], most: int) -> list[list[Node]]:
    length = max(1, math.ceil(len(groups) / most))
    return [list(chain(*groups[at : at + length])) for at in range(0, len(groups), length)]
