"""If, Loop and Scan."""

from functools import partial

from quantkit.importer.onnx.arithmetic import cast
from quantkit.importer.onnx.call import Call, translates
from quantkit.importer.onnx.control import branch, loop
from quantkit.importer.onnx.indexing import END, gather, reverse, sizes_in
from quantkit.importer.onnx.layout import move_axis, reshape
from quantkit.importer.onnx.scope import current
from quantkit.importer.onnx.sizes import at_least, maximum
from quantkit.importer.onnx.values import Value, known


@translates("If", limits="both branches give the same ranks")
def _if(call: Call) -> list[Value]:
    names = ("then_branch", "else_branch")
    arms = [partial(call.run_graph, call.attribute(name), []) for name in names]
    if call[0].scalar is not None:
        return arms[0 if call[0].scalar else 1]()
    return branch(call[0], arms)


@translates("Loop", limits="carries tensors, not sequences")
def _loop(call: Call) -> list[Value]:
    body, limit, condition = call.attribute("body"), call.optional(0), call.optional(1)
    initial = [call[index] for index in range(2, len(call.inputs))]
    count = maximum(sizes_in(limit)[0], 0) if limit else None
    if count is not None and at_least(count, END):
        count = None
    label, stopping = current().shared.label, current().shared.stopping_loops
    if condition is not None and not condition.scalar:
        stopping.add(label)

    def counted(index: Value, carried: list[Value]) -> tuple[list[Value], list[Value]]:
        going, *results = call.run_graph(body, [cast(index, "int64"), known(True), *carried])
        if condition is not None and not going.scalar:
            stopping.add(label)
        return results[: len(initial)], results[len(initial) :]

    def conditional(index: Value, carried: list[Value]) -> tuple[list[Value], list[Value]]:
        results = call.run_graph(body, [cast(index, "int64"), *carried])
        return results[: len(carried)], results[len(carried) :]

    # Exporters spell a `for` loop with a condition that is always true.
    if label not in stopping and count is not None:
        carried, collected = loop(counted, initial, count)
        if label not in stopping:
            return carried + collected
    start = [reshape(condition or known(True), ()), *initial]
    carried, collected = loop(conditional, start, count, stops_early=condition is not None)
    return carried[1:] + collected


@translates("Scan")
def _scan(call: Call) -> list[Value]:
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
