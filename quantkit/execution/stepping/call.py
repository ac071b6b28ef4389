"""One call of a model, with its control flow and state stepped from Python."""

from collections import Counter
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from quantkit.execution.stepping.segment import Observation, ProbeError, Segment
from quantkit.execution.stepping.state import STATE_OPS, State, initial_value
from quantkit.execution.stepping.steps import FUSED_LSTM, Step
from quantkit.ir import Graph, Node, Tensor

MAX_ITERATIONS = 100_000

# Yields observations, and returns the results of a graph or an op.
Run = Generator[Observation, None, list[Any]]


class Arm(NamedTuple):
    """One side of an IF: 0 is `then` and 1 is `else`."""

    node: Node
    side: int

    @property
    def graph(self) -> Graph:
        return self.node.subgraphs[self.side]


@dataclass(frozen=True)
class Detour:
    """Take an arm, whatever the condition says, the time that its IF is reached as number `at`.

    With `rehearse`, the arm also runs each earlier time, and its results are thrown away.
    """

    side: int
    at: int
    rehearse: bool


class _Values(dict[Tensor, Any]):
    def __missing__(self, tensor: Tensor) -> Any:
        return initial_value(tensor)


@dataclass
class SteppedCall:
    """Changes `state`, and notes the way that it went."""

    steps: Mapping[Graph, list[Step]]
    wanted: Collection[Tensor]
    state: State
    detours: Mapping[Node, Detour] = field(default_factory=dict)
    max_iterations: int = field(default_factory=lambda: MAX_ITERATIONS)
    iterations: int = 0
    visits: Counter[Node] = field(default_factory=Counter)
    taken: set[Arm] = field(default_factory=set)

    def run(self, graph: Graph, operands: list[Any], results: Iterable[Tensor]) -> Run:
        values = _Values(self.state.variable_tensors)
        values.update(zip(graph.inputs, operands, strict=True))
        yield from self._observe(graph.inputs, values)
        for step in self.steps[graph]:
            if isinstance(step, Node):
                outputs = yield from self._node(step, [values[t] for t in step.operands])
                values.update(zip(step.outputs, outputs, strict=True))
                yield from self._observe(step.outputs, values)
            elif step.nodes[-1].op == FUSED_LSTM:
                yield from self._lstm(step, values)
            else:
                yield from self._segment(step, values)
        return [values[tensor] for tensor in results]

    def _observe(self, tensors: Iterable[Tensor], values: _Values) -> Iterator[Observation]:
        return (Observation(t, partial(np.asarray, values[t])) for t in tensors if t in self.wanted)

    def _segment(self, segment: Segment, values: _Values) -> Iterator[Observation]:
        observations = segment.run(values)
        self.state.variable_tensors.update((t, values[t]) for t in segment.variables)
        yield from observations
        yield from self._observe(segment.variables, values)

    def _lstm(self, segment: Segment, values: _Values) -> Iterator[Observation]:
        """Feed one time step at a time, as the kernel leaves only the last cell state behind."""
        node = segment.nodes[-1]
        source, output = node.input(0), node.outputs[0]
        axis = 0 if node.options.get("time_major") else 1
        sequence = values[source]
        watched = any(tensor in self.wanted for tensor in segment.variables)
        if not watched or source not in segment.inputs or sequence.shape[axis] < 2:
            yield from self._segment(segment, values)
            return
        pieces = []
        for frame in np.split(sequence, sequence.shape[axis], axis):
            values[source] = np.ascontiguousarray(frame)
            yield from (x for x in self._segment(segment, values) if x.tensor is not output)
            pieces.append(values[output])
        values[source], values[output] = sequence, np.concatenate(pieces, axis)
        yield from self._observe([output], values)

    def _node(self, node: Node, operands: list[Any]) -> Run:
        if node.op == "WHILE":
            return (yield from self._while(node, operands))
        if node.op == "IF":
            return (yield from self._if(node, operands))
        if node.op != "CALL_ONCE":
            return STATE_OPS[node.op](self.state, node, *operands)
        if node.subgraphs[0] not in self.state.initialized:
            self.state.initialized.add(node.subgraphs[0])
            yield from self._enter(node.subgraphs[0], [])
        return []

    def _enter(self, graph: Graph, operands: list[Any]) -> Run:
        return self.run(graph, operands, graph.outputs)

    def _while(self, node: Node, carried: list[Any]) -> Run:
        condition, body = node.subgraphs
        while _is_true(node, (yield from self._enter(condition, carried))[0]):
            self.iterations += 1
            if self.iterations > self.max_iterations:
                raise ProbeError(
                    f"WHILE {node.name!r} had not ended after {self.max_iterations:,} iterations,"
                    " the limit for one call. Check the inputs that its condition depends on."
                )
            carried = yield from self._enter(body, carried)
        return carried

    def _if(self, node: Node, operands: list[Any]) -> Run:
        side = 0 if _is_true(node, operands[0]) else 1
        visit = self.visits[node]
        self.visits[node] += 1
        if detour := self.detours.get(node):
            if visit == detour.at:
                side = detour.side
            elif visit < detour.at and detour.rehearse:
                state, self.state = self.state, self.state.copy()
                yield from self._enter(node.subgraphs[detour.side], operands[1:])
                self.state = state
        self.taken.add(Arm(node, side))
        return (yield from self._enter(node.subgraphs[side], operands[1:]))


def _is_true(node: Node, condition: Any) -> bool:
    if condition.size != 1:
        raise ProbeError(f"The condition of {node.op} {node.name!r} is not a single value.")
    return bool(condition.item())
