"""If, Loop and Scan."""

from collections.abc import Sequence
from functools import partial

import onnx

from quantkit.importer.onnx.ops.table import OnnxCall, translates
from quantkit.importer.values.arithmetic import cast
from quantkit.importer.values.control import Step, branch, loop
from quantkit.importer.values.indexing import END, gather, reverse, sizes_in
from quantkit.importer.values.layout import move_axis, reshape
from quantkit.importer.values.scope import current
from quantkit.importer.values.sizes import at_least, maximum
from quantkit.importer.values.value import Value, known


@translates("If", limits="both branches give the same ranks")
def _if(call: OnnxCall) -> list[Value]:
    names = ("then_branch", "else_branch")
    arms = [partial(call.run_graph, call.attribute(name), []) for name in names]
    if call[0].scalar is not None:
        return arms[0 if call[0].scalar else 1]()
    return branch(call[0], arms)


@translates("Loop", limits="carries tensors, not sequences")
def _loop(call: OnnxCall) -> list[Value]:
    body = call.attribute("body")
    initial = [call[index] for index in range(2, len(call.inputs))]
    # tf2onnx carries the weights through the loop. Read directly, they stay constants.
    changing = [i for i in range(len(initial)) if _origin(body, i + 1) != body.input[i + 2].name]

    def with_fixed(values: Sequence[Value]) -> list[Value]:
        given = dict(zip(changing, values, strict=True))
        return [given.get(index, x) for index, x in enumerate(initial)]

    def step(index: Value, carried: list[Value]) -> tuple[list[Value], list[Value]]:
        going, *rest = call.run_graph(
            body, [cast(index, "int64"), carried[0], *with_fixed(carried[1:])]
        )
        return [going, *(rest[i] for i in changing)], rest[len(initial) :]

    carried, collected = _run_loop(call, step, [initial[index] for index in changing])
    return with_fixed(carried) + collected


def _origin(graph: onnx.GraphProto, output: int) -> str:
    """The name that an output of a graph is a copy of."""
    name = graph.output[output].name
    for node in reversed(graph.node):
        if node.op_type == "Identity" and node.output[0] == name:
            name = node.input[0]
    return str(name)


def _run_loop(call: OnnxCall, step: Step, initial: list[Value]) -> tuple[list[Value], list[Value]]:
    """`step` carries the loop's condition in front of the other values."""
    limit, condition = call.optional(0), call.optional(1)
    count = maximum(sizes_in(limit)[0], 0) if limit else None
    if count is not None and at_least(count, END):
        count = None
    label, stopping = current().shared.label, current().shared.stopping_loops
    if condition is not None and not condition.scalar:
        stopping.add(label)

    def counted(index: Value, carried: list[Value]) -> tuple[list[Value], list[Value]]:
        (going, *results), collected = step(index, [known(True), *carried])
        if condition is not None and not going.scalar:
            stopping.add(label)
        return results, collected

    # Exporters spell a `for` loop with a condition that is always true.
    if label not in stopping and count is not None:
        results = loop(counted, initial, count)
        if label not in stopping:
            return results
    start = [reshape(condition or known(True), ()), *initial]
    carried, collected = loop(step, start, count, stops_early=condition is not None)
    return carried[1:], collected


@translates("Scan")
def _scan(call: OnnxCall) -> list[Value]:
    body, states = call.attribute("body"), len(call.inputs) - call.attribute("num_scan_inputs")

    def settings(name: str, count: int) -> list[tuple[int, int]]:
        axes, directions = (
            call.attribute(f"{name}_{key}", [0] * count) for key in ("axes", "directions")
        )
        return list(zip(axes, directions, strict=True))

    scanned = call.operands[states:]
    for i, (axis, backwards) in enumerate(settings("scan_input", len(scanned))):
        scanned[i] = move_axis(reverse(scanned[i], axis) if backwards else scanned[i], axis, 0)

    def step(index: Value, carried: list[Value]) -> tuple[list[Value], list[Value]]:
        results = call.run_graph(body, [*carried, *(gather(x, index, 0) for x in scanned)])
        return results[:states], results[states:]

    results, collected = loop(step, call.operands[:states], scanned[0].shape[0])
    for x, (axis, backwards) in zip(
        collected, settings("scan_output", len(collected)), strict=True
    ):
        results.append(move_axis(reverse(x, 0) if backwards else x, 0, axis))
    return results
