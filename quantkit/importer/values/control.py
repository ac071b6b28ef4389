"""Build IF and WHILE ops from functions on values."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from quantkit.importer.values.arithmetic import add, elementwise
from quantkit.importer.values.indexing import concatenate, full, narrow, of_sizes
from quantkit.importer.values.layout import arrange, layout_with, reshape, unsqueeze
from quantkit.importer.values.scope import Operand, Scope, current, emit
from quantkit.importer.values.sizes import Shape, Size, unknown
from quantkit.importer.values.value import Layout, Unsupported, Value, known, laid_out
from quantkit.ir import Tensor

# Takes the iteration's number and the carried values. Gives the new ones, and values to collect.
Step: TypeAlias = Callable[[Value, list[Value]], tuple[list[Value], list[Value]]]


def branch(condition: Value, arms: Sequence[Callable[[], list[Value]]]) -> list[Value]:
    """Run the first of two arms if the condition holds, and otherwise the second."""
    outer, label = current(), current().shared.label
    scopes = [Scope(f"{label}/{name}", outer) for name in ("then", "else")]
    results = []
    for scope, arm in zip(scopes, arms, strict=True):
        with scope.entered():
            results.append(arm())
    shapes = [_common_shape(a.shape, b.shape) for a, b in zip(*results, strict=True)]
    layouts = [_full_layout(x) for x in results[0]]
    for scope, values in zip(scopes, results, strict=True):
        _finish(scope, values, layouts)
    captured = _pass_captured(scopes)
    operands = [arrange(reshape(condition, [1])), *captured]
    return _call("IF", operands, scopes, results[0], shapes, layouts, [])


def loop(
    step: Step, initial: Sequence[Value], count: Size | None, stops_early: bool = False
) -> tuple[list[Value], list[Value]]:
    """Run `step` up to `count` times. With `stops_early`, only while the first value is true.

    Returns the last carried values, and the collected ones stacked along a new first axis.
    """
    outer, label = current(), current().shared.label
    starts = [known(0, "int32"), *initial]
    body, carried, results, collected = _settled_body(step, starts)
    grows = count is None or stops_early
    for row in collected:
        if not all(map(outer.sees, row.shape)):
            raise Unsupported("the shape of a scan output must be known before the loop starts")
        # WHILE cannot carry an empty tensor, so a list that grows starts with a spare row.
        starts.append(full((1 if count is None or grows else count, *row.shape), 0, row.dtype))
        with body.entered():
            shape = starts[-1].resized(0, unknown(least=1)) if grows else starts[-1].shape
            carried.append(body.input(f"{label};collected", row.dtype, shape))
            results.append(_with_row(carried[-1], row, None if grows else carried[0]))
    layouts = [x.layout for x in carried]
    _finish(body, results, layouts)
    condition = _condition(carried, count, stops_early)
    captured = _pass_captured([condition, body])
    body.graph.outputs += tuple(map(body.local, captured))
    operands = [*map(arrange, starts, layouts), *captured]
    shapes = [_common_shape(x.shape, x.shape) for x in carried]
    outputs = _call("WHILE", operands, [condition, body], carried, shapes, layouts, captured)
    stacks = [narrow(x, 0, int(grows), x.shape[0]) for x in outputs[len(initial) + 1 :]]
    return outputs[1 : len(initial) + 1], stacks


def _settled_body(
    step: Step, starts: list[Value]
) -> tuple[Scope, list[Value], list[Value], list[Value]]:
    """Build the body, again with a size unknown whenever an iteration turns out to change it."""
    outer, label = current(), current().shared.label
    varying = outer.shared.varying_sizes[label]
    while True:
        with Scope(f"{label}/body", outer).entered() as body:
            carried = []
            for i, x in enumerate(starts):
                shape = tuple(unknown() if (i, a) in varying else n for a, n in enumerate(x.shape))
                carried.append(body.input(f"{label};carried", x.dtype, shape, _full_layout(x)))
            results, collected = step(carried[0], carried[1:])
            results = [add(carried[0], 1), *results]
        changed = set()
        for i, (before, after) in enumerate(zip(carried, results, strict=True)):
            if before.rank != after.rank:
                if not {*before.shape, *after.shape} <= {1}:
                    raise Unsupported("a carried value changes its rank between iterations")
                results[i] = after = reshape(after, before.shape)
            changed |= {(i, a) for a in range(after.rank) if before.shape[a] != after.shape[a]}
        if changed <= varying:
            return body, carried, results, collected
        varying |= changed


def _with_row(rows: Value, row: Value, index: Value | None) -> Value:
    """Write a row in its place, or append it if the number of rows is not known."""
    row = unsqueeze(row, [0])
    if index is None:
        return concatenate([rows, row], 0)
    start = elementwise("MUL", index, known([1] + [0] * (row.rank - 1), "int32"))
    operands = [arrange(rows), arrange(row), arrange(start)]
    return emit("DYNAMIC_UPDATE_SLICE", operands, rows.dtype, rows.shape)


def _condition(carried: list[Value], count: Size | None, stops_early: bool) -> Scope:
    label = current().shared.label
    with Scope(f"{label}/condition", current()).entered() as scope:
        inputs = [scope.input(f"{label};carried", x.dtype, x.shape, x.layout) for x in carried]
        tests = [reshape(inputs[1], ())] if stops_early else []
        if count is not None:
            tests.append(elementwise("LESS", inputs[0], of_sizes(count, "int32")))
        if not tests:
            raise Unsupported("the loop never ends")
        result = elementwise("LOGICAL_AND", *tests) if len(tests) == 2 else tests[0]
    _finish(scope, [result], [()])
    return scope


def _full_layout(x: Value) -> Layout:
    return tuple(axis for axis in layout_with(x, range(x.rank)) if axis is not None)


def _common_shape(a: Shape, b: Shape) -> Shape:
    if len(a) != len(b):
        raise Unsupported(
            f"its branches give different ranks, {list(a)} and {list(b)}; "
            "if it tests a size, try --input-shape"
        )
    return tuple(
        x if x == y and current().sees(x) else unknown() for x, y in zip(a, b, strict=True)
    )


def _finish(scope: Scope, values: Sequence[Value], layouts: Sequence[Layout]) -> None:
    with scope.entered():
        scope.graph.outputs = [scope.local(x) for x in map(arrange, values, layouts)]


def _pass_captured(scopes: Sequence[Scope]) -> list[Tensor]:
    """TFLite subgraphs see only their inputs, and those of one op must have the same."""
    captured = list(dict.fromkeys(tensor for scope in scopes for tensor in scope.captured))
    for scope in scopes:
        scope.graph.inputs += [scope.local(tensor) for tensor in captured]
    return captured


def _call(
    op: str,
    operands: Sequence[Operand],
    scopes: Sequence[Scope],
    like: Sequence[Value],
    shapes: Sequence[Shape],
    layouts: Sequence[Layout],
    passed_through: Sequence[Tensor],
) -> list[Value]:
    outputs = [
        (x.dtype, laid_out(shape, layout))
        for x, shape, layout in zip(like, shapes, layouts, strict=True)
    ]
    outputs += [(tensor.dtype, list(tensor.shape or ())) for tensor in passed_through]
    tensors = current().add(op, operands, outputs, [scope.graph for scope in scopes])
    return list(map(current().value, tensors, shapes, layouts))
