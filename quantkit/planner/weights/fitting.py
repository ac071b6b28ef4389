"""Fit each parameter to the rows that it multiplies in all its uses, first layer to last."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from quantkit import journal, progress
from quantkit.data import Dataset
from quantkit.data.splits import at_most
from quantkit.ir import Array, Graph, Node
from quantkit.mathematics.moments import LONGEST_SPAN, Moments
from quantkit.methods.method import Method
from quantkit.partition import Partition
from quantkit.planner.search.effort import Effort
from quantkit.planner.weights.encoder import Fitted, Stored, WeightEncoder
from quantkit.planner.weights.recurrent import RECURRENT_OPS
from quantkit.planner.weights.replay import Replay
from quantkit.planner.weights.rows import RowSampler
from quantkit.working.weight_layers import WeightLayer

# For all the uses of a parameter together, and the fewest for one, which has a bias of its own.
_ROWS, _ROWS_FOR_DEPTHWISE, _ROWS_OF_A_USE = 24_000, 8_000, 2_000
# A depthwise layer has few columns, and at 8 bits little to gain.
_ROWS_FOR_WIDE_DEPTHWISE = 1_000
# In a brief fit, a layer's rows times its weights are kept near this.
_WORK_OF_BRIEF_ROWS, _FEWEST_BRIEF_ROWS = 3e9, 4_000
# Most of what a window's errors can cancel is on their own channel, so its spans can be short.
_BRIEF_SPAN_OF_WINDOWS = 576
# Measured by gradient in classifiers, it is 5 to 20, and near the root of the positions.
_MOST_COHERENCE = 16
# So many steps of a stream tell little more than one, and its state adds their errors up.
_ALIKE_STEPS = 16
# For the activations of all replays together.
_MEMORY_BYTES = 2 << 30


class WeightFitter:
    """With `independently`, only narrow layers are fitted, and none makes up for those before."""

    def __init__(
        self,
        encoder: WeightEncoder,
        method: Method,
        data: Dataset,
        independently: bool,
        varier: Method | None,
    ) -> None:
        self._encoder, self._method = encoder, method
        self._data, self._independently = data, independently
        self._varier = varier
        self._thorough = encoder.work.request.effort == "max"
        self._has_state = encoder.plan.model.has_state()
        self._stored = {
            layer.node: (stored, layer)
            for stored, layers in encoder.readers.items()
            for layer in layers
            if layer.sums_rows and (stored.format.narrow or not independently)
        }
        self._total = len({stored for stored, _ in self._stored.values()})
        effort = Effort(encoder.plan.model, encoder.work.request)
        narrow = any(stored.format.narrow for stored, _ in self._stored.values())
        # A brief fit leaves inherited error alone, since undoing that takes a second network.
        self._brief = effort.fits_briefly and not narrow
        if self._brief:
            self._data = at_most(data, effort.for_a_brief_fit)
        self._moments: dict[Stored, Moments] = {}
        self._fitted: dict[Stored, Fitted] = {}

    def run(self) -> dict[Stored, Fitted]:
        """Stores the weights of each layer that the samples reach, and returns them."""
        journal.step(self._causes, self._fit_all, lambda _: self._encoded(), self._recall)
        progress.report("Rounding weights", self._total, self._total)
        for stored, layers in self._encoder.readers.items():
            multiplying = [layer for layer in layers if layer.spec.source is not None]
            if stored not in self._fitted and multiplying and not self._independently:
                self._step_aside(stored, self._obstacle(stored) or "no sample reaches it")
        work = self._encoder.work
        if fused := [n for n in work.layers if n.op in RECURRENT_OPS and work.precision(n).static]:
            work.step_aside(self._method.name, fused, "it is a fused recurrent op")
        return self._fitted

    def _fit_all(self) -> None:
        graphs = Partition[Graph]()
        for graph in self._encoder.plan.model.graphs:
            graphs.find(graph)
        for layers in self._encoder.readers.values():
            graphs.join(layer.node.graph for layer in layers if layer.node in self._stored)
        for sharing in graphs.sets():
            self._fit_together(sharing)

    def _causes(self) -> object:
        how = self._method.name, self._varier and self._varier.name, self._independently
        return "fit", how, self._encoder.causes(), self._data.fingerprint()

    def _encoded(self) -> list[Any]:
        return [self._encoder.encoded(stored, fitted) for stored, fitted in self._fitted.items()]

    def _recall(self, entries: list[Any]) -> None:
        for entry in entries:
            self._store(*self._encoder.decoded(entry))

    def _fit_together(self, graphs: list[Graph]) -> None:
        """Graphs that share weights advance in step, each waiting at a layer for its other uses.

        Where waiting cannot help, as for two uses in one graph, the earlier passes on in float.
        """
        vary = self._varier.vary if self._varier else None
        alone = self._independently or self._brief
        replays, unseen = [], dict[Stored, int]()
        for graph in graphs:
            if wanted := [node for node in graph.nodes if node in self._stored]:
                plan, memory = self._encoder.plan, _MEMORY_BYTES // len(graphs)
                replay = Replay(plan, graph, wanted, self._data, memory, alone, vary)
                for stored, _ in map(self._stored.__getitem__, wanted if replay.calls else ()):
                    unseen[stored] = unseen.get(stored, 0) + 1
                replays += [self._walk(replay)] if replay.calls else []
        waiting: dict[Iterator[Stored], Stored] = {}
        while replays:
            for walk in replays:
                if (reached := next(walk, None)) is not None:
                    waiting[walk] = reached
                    unseen[reached] -= 1
            first = min(waiting.values(), key=lambda stored: unseen[stored] > 0, default=None)
            if first is not None and not unseen[first]:
                self._fit(first)
            replays = [walk for walk, stored in waiting.items() if stored == first]
            waiting = {walk: stored for walk, stored in waiting.items() if stored != first}

    def _walk(self, replay: Replay) -> Iterator[Stored]:
        """Pauses at each layer, once its rows are counted and before it runs."""
        for node in replay:
            stored, layer = self._stored[node]
            self._count_rows(stored, layer, replay)
            yield stored

    def _count_rows(self, stored: Stored, layer: WeightLayer, replay: Replay) -> None:
        readers, plan = self._encoder.readers[stored], self._encoder.plan
        groups, outputs, taps, inputs = layer.grouped.shape
        earlier = self._moments.get(stored)
        if earlier and earlier.weights.shape != (groups, outputs, taps * inputs):
            return
        rows = _ROWS_FOR_DEPTHWISE if stored.format.narrow else _ROWS_FOR_WIDE_DEPTHWISE
        rows, span = _ROWS if groups == 1 else rows, LONGEST_SPAN
        if self._brief:
            affordable = max(int(_WORK_OF_BRIEF_ROWS / layer.weights.size), _FEWEST_BRIEF_ROWS)
            rows, span = min(rows, affordable), _BRIEF_SPAN_OF_WINDOWS if taps > 1 else span
        rows *= 4 if self._thorough else 1
        rows = max(rows // len(readers), min(rows, _ROWS_OF_A_USE))
        per_call, span = math.ceil(rows / replay.calls), 0 if self._obstacle(stored) else span
        parts = replay.rows(RowSampler(plan, layer, per_call, span, readers.index(layer)))
        moments = reduce(Moments.merge, (part.moments for part in parts))
        means = np.concatenate([part.means for part in parts], axis=1)
        if positions := sum(part.positions for part in parts):
            coherence = _coherence(layer.node.graph, positions / means.shape[1])
            alike = _ALIKE_STEPS if self._has_state else 1
            moments.add_calls(means, moments.count, positions / coherence / alike, coherence)
        self._moments[stored] = earlier.merge(moments) if earlier else moments

    def _fit(self, stored: Stored) -> None:
        progress.report("Rounding weights", len(self._fitted), self._total)
        moments, encoder = self._moments.pop(stored), self._encoder
        usable, obstacle = moments.count >= 2 and moments.is_finite(), self._obstacle(stored)
        fitted = None
        if usable and not obstacle and (fit := self._method.fit_weights):
            # Inputs that never vary can leave a covariance of nothing but rounding error.
            with suppress(np.linalg.LinAlgError):
                fitted = Fitted(
                    fit(moments, encoder.grid(stored), self._thorough), self._method.name
                )
        if fitted is None:
            fitted = encoder.without_samples(stored)
        if usable:
            fitted = replace(fitted, corrections=self._corrections(stored, moments, fitted))
        self._store(stored, fitted)

    def _store(self, stored: Stored, fitted: Fitted) -> None:
        self._fitted[stored], encoder = fitted, self._encoder
        encoder.store(stored, fitted)
        if fitted.method != self._method.name:
            obstacle = self._obstacle(stored)
            self._step_aside(stored, obstacle or "its inputs were too few, constant or not finite")
        elif self._varier:
            for layer in encoder.readers[stored]:
                encoder.work.credit(layer.node, self._varier.name)

    def _corrections(self, stored: Stored, moments: Moments, fitted: Fitted) -> dict[Node, Array]:
        """The fit leaves the mean error to the bias, so a use with no samples takes the others'."""
        real = fitted.rounded.real().reshape(moments.weights.shape)
        measured = {use: moments.mean_error(real, use) for use in moments.uses}
        typical: Array = np.mean(list(measured.values()), axis=0)
        uses = enumerate(self._encoder.readers[stored])
        return {layer.node: measured.get(use, typical) for use, layer in uses if layer.sums_rows}

    def _obstacle(self, stored: Stored) -> str:
        """Why the weights cannot be bent to suit the samples."""
        layers = self._encoder.readers[stored]
        kinds = {layer.spec.kind for layer in layers}
        if "lookup" in kinds:
            return "its weights are also a lookup table, whose rows must stay close to float"
        if not all(layer.sums_rows for layer in layers):
            return "its bias is computed at run time, or its input is a constant"
        if len({layer.grouped.shape for layer in layers}) > 1:
            return "the layers that share its weights read them unalike"
        return ""

    def _step_aside(self, stored: Stored, reason: str) -> None:
        layers = self._encoder.readers[stored]
        nodes = (layer.node for layer in layers if layer.spec.source is not None)
        self._encoder.work.step_aside(self._method.name, nodes, reason)


def _coherence(graph: Graph, positions: float) -> float:
    """How much more the outputs suffer from an error that all positions share."""
    shapes = [tensor.typical_shape for tensor in graph.outputs if tensor.is_float]
    pooled = shapes and all(math.prod(shape[1:-1]) == 1 for shape in shapes)
    return min(math.sqrt(positions), _MOST_COHERENCE) if pooled else 1.0
