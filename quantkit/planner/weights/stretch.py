"""Take some calls of a graph through some of its ops, as float and as they will be quantized."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby

import numpy as np

from quantkit import numerics
from quantkit.cores import usable_cores
from quantkit.execution.stepping.segment import Segment
from quantkit.execution.threads import is_heavy
from quantkit.ir import Array, Graph, Node, Tensor
from quantkit.plan import Encoding, Plan

# By a tensor's name, its value in each call.
Values = Mapping[str, list[Array]]


@dataclass(frozen=True)
class Calls:
    """What is live at one place in the graph, in the float network and in the quantized one."""

    count: int
    exact: Values
    noisy: Values

    def __sizeof__(self) -> int:
        """Dask goes by this when it weighs moving work to another worker."""
        networks = [self.exact] if self.noisy is self.exact else [self.exact, self.noisy]
        return sum(x.nbytes for values in networks for x in chain(*values.values()))

    def __add__(self, other: "Calls") -> "Calls":
        exact = {name: values + other.exact[name] for name, values in self.exact.items()}
        noisy = exact
        if self.noisy is not self.exact:
            noisy = {name: values + other.noisy[name] for name, values in self.noisy.items()}
        return Calls(self.count + other.count, exact, noisy)


class Stretch:
    """It holds copies of the nodes, and nothing else of the plan, so it can go to a worker.

    Only the `live` tensors are kept. With `float_only`, the quantized network is the float one.
    So many `shards` of the calls pass through it side by side.
    """

    def __init__(
        self,
        plan: Plan,
        nodes: Sequence[Node],
        live: Iterable[Tensor],
        float_only: bool,
        shards: int,
    ) -> None:
        self._live, self._shards = [tensor.name for tensor in live], shards
        self._exact, self._noisy = Graph.excerpt((), (), nodes), None
        if not float_only:
            twins = [twin for node in nodes for twin in _as_quantized(plan, node)]
            self._noisy = Graph.excerpt((), (), twins)

    def passed(self, calls: Calls) -> Calls:
        exact = self._run(self._exact, calls.exact, calls.count)
        noisy = self._run(self._noisy, calls.noisy, calls.count) if self._noisy else exact
        return Calls(calls.count, exact, noisy)

    def joined(self, calls: Calls, late: Calls) -> Calls:
        """The `late` calls pass, and join those that have."""
        return calls + self.passed(late)

    def _run(self, graph: Graph, given: Values, count: int) -> Values:
        threads = max(usable_cores() // self._shards, 1) if is_heavy(graph.nodes) else 1
        segments = _segments(graph.nodes, self._live, threads)
        inputs = [t for segment in segments for t in segment.inputs if t.producer is None]
        outputs = (tensor for node in graph.nodes for tensor in node.outputs)
        results = {tensor: list[Array]() for tensor in outputs if tensor.name in self._live}
        for call in range(count):
            values = {tensor: given[tensor.name][call] for tensor in inputs}
            for segment in segments:
                segment.run(values)
            for tensor, arrays in results.items():
                arrays.append(values[tensor])
        known = {**given, **{tensor.name: arrays for tensor, arrays in results.items()}}
        return {name: known[name] for name in self._live}


def rounded(values: Array, encoding: Encoding | None) -> Array:
    if encoding is None:
        return values
    return numerics.round_trip(values, encoding.scale, encoding.zero_point, encoding.dtype)


def as_written(plan: Plan, tensor: Tensor) -> Encoding | None:
    return plan.written.get(tensor) if tensor.is_float else None


def as_read(plan: Plan, node: Node, index: int) -> Encoding | None:
    """How an activation is rounded again for this reader, if it is."""
    wanted, written = plan.read.get((node, index)), plan.written.get(node.input(index))
    if wanted and written and _parameters(wanted) == _parameters(written):
        return None
    return wanted if node.input(index).is_float else None


def _parameters(encoding: Encoding) -> tuple[float, int, str]:
    return encoding.scale, encoding.zero_point, encoding.dtype


def _as_quantized(plan: Plan, node: Node) -> list[Node]:
    """The node in float, on the values that its stored constants and rounded inputs stand for."""
    twin, before, after = node.copy({}), list[Node](), list[Node]()
    for index, tensor in enumerate(node.inputs):
        if tensor and tensor.data is not None:
            twin.set_input(index, _as_stored(tensor, plan.read.get((node, index))))
        elif tensor and (encoding := as_read(plan, node, index)):
            twin.set_input(index, replace(tensor, name=""))
            before += _round_trip(tensor, encoding, twin.input(index))
    outputs = list(node.outputs)
    for index, tensor in enumerate(node.outputs):
        if encoding := as_written(plan, tensor):
            outputs[index] = replace(tensor, name="")
            after += _round_trip(outputs[index], encoding, tensor)
    twin.outputs = outputs
    return [*before, twin, *after]


def _round_trip(source: Tensor, encoding: Encoding, result: Tensor) -> list[Node]:
    steps = replace(source, name="", dtype=encoding.dtype, quantization=encoding.quantization)
    return [Node("QUANTIZE", [source], [steps]), Node("DEQUANTIZE", [steps], [result])]


def _as_stored(tensor: Tensor, encoding: Encoding | None) -> Tensor:
    if encoding is None or encoding.values is None:
        return tensor
    values, q = encoding.values, encoding.quantization
    return Tensor.constant(tensor.name, q.real(values) if q else values.astype(np.float32))


def _segments(nodes: Sequence[Node], live: Collection[str], threads: int) -> list[Segment]:
    """Ops that read only constants run apart, as XNNPACK would not write what they give."""
    segments = []
    for _, group in groupby(nodes, lambda node: all(t.data is not None for t in node.operands)):
        line = dict.fromkeys(group)
        kept = [
            tensor
            for node in line
            for tensor in node.outputs
            if tensor.name in live or any(reader not in line for reader in tensor.readers)
        ]
        segments += [Segment(list(line), kept, [], threads)] if kept else []
    return segments
