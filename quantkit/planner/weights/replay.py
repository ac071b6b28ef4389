"""Run a graph one op at a time over many calls, as float and as it will be quantized.

What comes from outside the graph's straight line (its inputs, variables, the results of loops and
custom ops) is recorded from the float model. So a loop body or a streaming model replays like any
other graph.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator

import numpy as np

from quantkit import numerics
from quantkit.data import Dataset
from quantkit.data.splits import spread
from quantkit.execution.stepping import Probe
from quantkit.execution.stepping.segment import Segment
from quantkit.execution.threads import threads_for
from quantkit.ir import Array, Graph, Node, Tensor
from quantkit.plan import Encoding, Plan

_MEMORY_BYTES = 3 << 30
_MOST_CALLS = 2048
# So many samples are made out of each, counting itself.
_VIEWS = 4

_Values = dict[Tensor, list[Array]]


class Replay:
    """Holds each live tensor's value in every call. Only what `wanted` nodes need is computed.

    Calls for which the large early tensors leave no room join once there is some, since the later
    layers have more weights and fewer positions.
    """

    def __init__(
        self,
        plan: Plan,
        graph: Graph,
        wanted: Collection[Node],
        data: Dataset,
        float_only: bool = False,
        held_at_once: int = 1,
        vary: Callable[[Array, np.random.Generator], Array] | None = None,
    ) -> None:
        """With `float_only`, each layer is quantized alone, and inherits no error.

        So many replays are `held_at_once`, and divide the memory between them. `vary` makes more
        calls out of the graph's inputs.
        """
        self._plan, self._float_only = plan, float_only
        self._nodes, self._sources = _ancestors(graph, set(wanted))
        self._room = _calls_that_fit(self._nodes, self._sources, _MEMORY_BYTES // held_at_once)
        spare = _MEMORY_BYTES // (4 * held_at_once * max(sum(map(_bytes, self._sources)), 1))
        most = min(self._room[-1], self._room[0] + spare)
        recorded = record(plan, self._sources, most, data)
        calls = list(zip(*recorded.values(), strict=False))
        first = spread(len(calls), self._room[0])
        self._waiting = [calls[i] for i in (*first, *np.setdiff1d(range(len(calls)), first))]
        generator = np.random.default_rng(0)
        for call in (calls * (_VIEWS - 1))[: most - len(calls)] if vary else ():
            pairs = zip(self._sources, call, strict=True)
            self._waiting.append(
                tuple(vary(x, generator) if vary and t in graph.inputs else x for t, x in pairs)
            )
        self._start(self._room[0])

    def __iter__(self) -> Iterator[Node]:
        """Yields each node when its inputs are ready, and runs it when the caller is done."""
        for position, node in enumerate(self._nodes):
            if self._waiting and self._room[position] >= self.calls + len(self._waiting):
                self._catch_up(position)
            yield node
            self._pass(node)

    def _start(self, count: int) -> None:
        """With so many of the calls that wait."""
        calls, self._waiting[:count] = self._waiting[:count], []
        self.calls, self._pending = len(calls), _reads(self._nodes)
        self.exact: _Values = {t: [call[i] for call in calls] for i, t in enumerate(self._sources)}
        self._noisy = {t: [self._written(t, x) for x in self.exact[t]] for t in self._sources}

    def _catch_up(self, position: int) -> None:
        """Bring the calls that wait to this node, a few at a time."""
        while self._waiting:
            late = copy.copy(self)
            late._start(max(self._room[0] // 4, 1))
            for node in self._nodes[:position]:
                late._pass(node)
            self.calls += late.calls
            self.exact = {t: values + late.exact[t] for t, values in self.exact.items()}
            self._noisy = {t: values + late._noisy[t] for t, values in self._noisy.items()}

    def _pass(self, node: Node) -> None:
        if any(self._pending[tensor] for tensor in node.outputs):
            self._run(node)
        for tensor in node.operands:
            self._pending[tensor] -= 1
            if not self._pending[tensor]:
                del self.exact[tensor], self._noisy[tensor]

    def noisy(self, node: Node, index: int) -> list[Array]:
        """An input as the quantized node will read it."""
        tensor = node.input(index)
        wanted, written = self._plan.read.get((node, index)), self._plan.written.get(tensor)
        if wanted is None or (written and _parameters(written) == _parameters(wanted)):
            return self._noisy[tensor]
        return [numerics.round_trip(x, *_parameters(wanted)) for x in self._noisy[tensor]]

    def _run(self, node: Node) -> None:
        activations = {i: t for i, t in enumerate(node.inputs) if t and t.data is None}
        exact = {tensor: self.exact[tensor] for tensor in activations.values()}
        results = self._results(node, exact, rounded=False)
        self.exact |= results
        if self._float_only:
            self._noisy |= results
            return
        inputs = [
            tensor and _as_stored(tensor, self._plan.read.get((node, index)))
            for index, tensor in enumerate(node.inputs)
        ]
        twin = node.copy({})
        twin.inputs = inputs
        noisy = {tensor: self.noisy(node, index) for index, tensor in activations.items()}
        self._noisy |= self._results(twin, noisy, rounded=True)

    def _results(
        self, node: Node, operands: dict[Tensor, list[Array]], rounded: bool
    ) -> dict[Tensor, list[Array]]:
        segment = Segment([node], list(node.outputs), [], threads_for([node]))
        results: dict[Tensor, list[Array]] = {t: [] for t in node.outputs if self._pending[t]}
        for call in range(self.calls):
            values = {tensor: arrays[call] for tensor, arrays in operands.items()}
            segment.run(values)
            for tensor, arrays in results.items():
                arrays.append(self._written(tensor, values[tensor]) if rounded else values[tensor])
        return results

    def _written(self, tensor: Tensor, value: Array) -> Array:
        encoding = self._plan.written.get(tensor) if tensor.is_float else None
        return numerics.round_trip(value, *_parameters(encoding)) if encoding else value


def _reads(nodes: list[Node]) -> Counter[Tensor]:
    return Counter(tensor for node in nodes for tensor in node.operands if tensor.data is None)


def _calls_that_fit(nodes: list[Node], sources: list[Tensor], memory: int) -> list[int]:
    """From each node to the last."""
    pending, live, peaks = _reads(nodes), sum(map(_bytes, sources)), []
    for node in nodes:
        live += sum(_bytes(tensor) for tensor in node.outputs if pending[tensor])
        peaks.append(max(live, 1))
        for tensor in node.operands:
            pending[tensor] -= 1
            live -= _bytes(tensor) * (not pending[tensor])
    from_each = np.maximum.accumulate(peaks[::-1])[::-1]
    return list(np.clip(memory // (2 * from_each), 1, _MOST_CALLS).tolist())


def _ancestors(graph: Graph, wanted: Collection[Node]) -> tuple[list[Node], list[Tensor]]:
    """The nodes to replay in order, and the tensors that they need recorded."""
    nodes, needed = [], dict[Tensor, None]()
    for node in reversed(graph.nodes):
        opaque = node.has_effects() or node.subgraphs
        if node in wanted or (not opaque and any(tensor in needed for tensor in node.outputs)):
            nodes.append(node)
            needed = {tensor: None for tensor in needed if tensor not in node.outputs}
            needed |= dict.fromkeys(tensor for tensor in node.operands if tensor.data is None)
    return nodes[::-1], list(needed)


def record(
    plan: Plan, sources: list[Tensor], most: int, data: Dataset
) -> dict[Tensor, list[Array]]:
    """A fair choice of up to `most` of the calls that the samples cause."""
    names = {tensor.name: tensor for tensor in sources}
    probe = Probe(plan.model, names)
    kept: dict[Tensor, dict[int, Array]] = {tensor: {} for tensor in sources}
    seen, generator = Counter[str](), np.random.default_rng(0)
    # A reservoir: each call draws the place that it takes, once, for all its tensors.
    places: dict[int, int] = {}
    for sample in data:
        for name, value in probe.run(sample):
            call = seen[name]
            seen[name] += 1
            if call not in places:
                places[call] = call if call < most else int(generator.integers(call + 1))
            if places[call] < most:
                kept[names[name]][places[call]] = value
        places.clear()
    return {tensor: [found[place] for place in sorted(found)] for tensor, found in kept.items()}


def _bytes(tensor: Tensor) -> int:
    return 4 * math.prod(tensor.typical_shape)


def _parameters(encoding: Encoding) -> tuple[float, int, str]:
    return encoding.scale, encoding.zero_point, encoding.dtype


def _as_stored(tensor: Tensor, encoding: Encoding | None) -> Tensor:
    """A constant with the values that its encoding stands for."""
    if encoding is None or encoding.values is None:
        return tensor
    values, q = encoding.values, encoding.quantization
    return Tensor.constant(tensor.name, q.real(values) if q else values.astype(np.float32))
