"""Run a graph from layer to layer over many calls, as float and as it will be quantized.

What comes from outside the graph's straight line (its inputs, variables, the results of loops and
custom ops) is recorded from the float model. So a loop body or a streaming model replays like any
other graph.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from quantkit.data import Dataset
from quantkit.data.splits import spread
from quantkit.execution.crew import current_crew
from quantkit.execution.stepping import Probe
from quantkit.execution.threads import is_heavy
from quantkit.ir import Array, Graph, Node, Tensor
from quantkit.plan import Plan
from quantkit.planner.weights.rows import Rows, RowSampler
from quantkit.planner.weights.stretch import Calls, Stretch, as_written, rounded

_MOST_CALLS = 2048
# So many samples are made out of each, counting itself.
_VIEWS = 4
# Sums depend on how the calls are divided, so that must not follow the number of cores.
_SHARDS = 4


class Replay:
    """Holds each live tensor's value in every call. Only what `wanted` nodes need is computed.

    Calls for which the large early tensors leave no room in `memory` join once there is some, since
    the later layers have more weights and fewer positions.
    """

    def __init__(
        self,
        plan: Plan,
        graph: Graph,
        wanted: Collection[Node],
        data: Dataset,
        memory: int,
        float_only: bool = False,
        vary: Callable[[Array, np.random.Generator], Array] | None = None,
    ) -> None:
        """With `float_only`, each layer is quantized alone, and inherits no error.

        `vary` makes more calls out of the graph's inputs.
        """
        self._plan, self._float_only, self._crew = plan, float_only, current_crew()
        self._nodes, self._sources = _ancestors(graph, set(wanted))
        self._live = _live_before(self._nodes, self._sources, set(wanted))
        self._room = _calls_that_fit(list(self._live.values()), memory)
        spare = memory // (4 * max(sum(map(_bytes, self._sources)), 1))
        most = min(self._room[-1], self._room[0] + spare)
        calls = list(zip(*record(plan, self._sources, most, data).values(), strict=False))
        first = spread(len(calls), self._room[0])
        self._waiting = [calls[i] for i in (*first, *np.setdiff1d(range(len(calls)), first))]
        if vary:
            generator = np.random.default_rng(0)
            for call in (calls * (_VIEWS - 1))[: most - len(calls)]:
                pairs = zip(self._sources, call, strict=True)
                self._waiting.append(
                    tuple(vary(x, generator) if t in graph.inputs else x for t, x in pairs)
                )
        self._count, self.calls = _SHARDS if is_heavy(self._nodes) else 1, 0
        self._shards = self._admit(self._room[0])

    def __iter__(self) -> Iterator[Node]:
        """Yields each wanted node once its inputs are ready, and runs it after the caller."""
        start, keep = 0, self._crew.keep
        for (end, live), room in zip(self._live.items(), self._room, strict=True):
            self._shards = keep(self._stretch(start, end, live).passed, self._shards)
            if self._waiting and room >= self.calls + len(self._waiting):
                late = self._admit(len(self._waiting))
                self._shards = keep(self._stretch(0, end, live).joined, self._shards, late)
            yield self._nodes[end]
            start = end

    def rows(self, sampler: RowSampler) -> list[Rows]:
        """For each shard, at the node that was yielded last."""
        return self._crew.map(sampler.rows, self._shards, range(self._count))

    def _stretch(self, start: int, end: int, live: list[Tensor]) -> Stretch:
        return Stretch(self._plan, self._nodes[start:end], live, self._float_only, self._count)

    def _admit(self, count: int) -> list[Calls]:
        """So many of the calls that wait, in shards."""
        calls, self._waiting[:count] = self._waiting[:count], []
        self.calls += len(calls)
        return [self._started(calls[shard :: self._count]) for shard in range(self._count)]

    def _started(self, calls: Sequence[tuple[Array, ...]]) -> Calls:
        exact = {t.name: [call[i] for call in calls] for i, t in enumerate(self._sources)}
        if self._float_only:
            return Calls(len(calls), exact, exact)
        noisy = {
            tensor.name: [rounded(x, as_written(self._plan, tensor)) for x in exact[tensor.name]]
            for tensor in self._sources
        }
        return Calls(len(calls), exact, noisy)


def _live_before(
    nodes: list[Node], sources: list[Tensor], wanted: Collection[Node]
) -> dict[int, list[Tensor]]:
    """By the position of each wanted node: what has been computed, and is yet to be read."""
    pending = Counter(tensor for node in nodes for tensor in node.operands)
    live, found = dict.fromkeys(sources), {}
    for position, node in enumerate(nodes):
        if node in wanted:
            found[position] = list(live)
        pending.subtract(node.operands)
        live |= dict.fromkeys(node.outputs)
        for tensor in node.tensors:
            if not pending[tensor]:
                live.pop(tensor, None)
    return found


def _calls_that_fit(live: list[list[Tensor]], memory: int) -> list[int]:
    """From each stop to the last. On the way to the next, both stops' tensors are held."""
    pairs = zip(live, [*live[1:], []], strict=True)
    peaks = [max(sum(map(_bytes, {*here, *there})), 1) for here, there in pairs]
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
