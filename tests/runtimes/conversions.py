"""Small models, as the rewriter writes them, for conversions, variables and loops."""

from collections.abc import Iterator
from itertools import permutations, product

import numpy as np

from quantkit.data import Splits, open_dataset
from quantkit.ir import Array, GraphBuilder, Model, Node, Quantization, Tensor
from quantkit.plan import Encoding, Plan
from quantkit.planner import make_plan
from quantkit.precision import FLOAT, INT8, INT16X8, Precision
from quantkit.rewriter import add_reset_signature, rewrite
from quantkit.targets.cpu import TARGET as CPU
from quantkit.working.request import LayerRule, Request
from tests.formats.graphs import dense_model, normal
from tests.verifier.models import loop

Feeds = list[dict[str, Array]]
_SHAPE = (4, 64)
_RAMP = np.linspace(-2, 3, 256, dtype=np.float32).reshape(_SHAPE)
_ZERO_POINTS = {"int8": -26, "uint8": 102, "int16": 0}
_WHOLE = ("bool", "int8", "uint8", "int16", "int32", "int64")


def _encoding(dtype: str, coarser: float = 1) -> Encoding:
    if dtype == "float32":
        return Encoding(dtype)
    scale = coarser * (1e-4 if dtype == "int16" else 0.02)
    return Encoding(dtype, Quantization.per_tensor(scale, _ZERO_POINTS[dtype]))


def between(source: str, result: str) -> tuple[Model, Feeds]:
    """A float input is held in one type and then in the other, and returned as float."""
    builder = GraphBuilder()
    tensors = [builder.input("x", _SHAPE)]
    for name in "first", "second":
        tensors.append(builder.tensor(name, _SHAPE))
        shape = builder.constant(np.array(_SHAPE, np.int32), f"{name}/shape")
        builder.graph.append(Node("RESHAPE", [tensors[-2], shape], tensors[-1:]))
    plan = Plan(Model.of(builder.finish(tensors[-1])))
    encodings = _encoding(source), _encoding(result, 1.3)
    for node, encoding in zip(plan.model.nodes(), encodings, strict=True):
        plan.read[node, 0] = plan.written[node.outputs[0]] = encoding
    return rewrite(plan), [{"x": _RAMP}]


def _cast(source: str, result: str, quantized: str = "") -> tuple[Model, Feeds]:
    """Under --integer-only, one side is quantized at a scale of 1."""
    builder = GraphBuilder()
    x, y = builder.input("x", _SHAPE, source), builder.tensor("y", _SHAPE, result)
    if quantized:
        (x if quantized == "input" else y).quantization = Quantization.per_tensor(1.0)
    builder.graph.append(Node("CAST", [x], [y]))
    return Model.of(builder.finish(y)), [{"x": np.floor(20 * (_RAMP + 2)).astype(source)}]


def _stored(dtype: str, axis: int | None) -> tuple[Model, Feeds]:
    """A constant behind a DEQUANTIZE, with a scale for each index of an axis or only one."""
    builder, sizes = GraphBuilder(), 1 if axis is None else _SHAPE[axis]
    scales = Quantization(np.linspace(0.1, 0.2, sizes, dtype="f"), np.zeros(sizes, int), axis or 0)
    values = (_RAMP + 2).astype(dtype)
    stored = Tensor("stored", dtype, _SHAPE, values, None if dtype == "float16" else scales)
    x, real, y = (
        builder.input("x", _SHAPE),
        builder.tensor("c", _SHAPE),
        builder.tensor("y", _SHAPE),
    )
    builder.graph.append(Node("DEQUANTIZE", [stored], [real]))
    builder.graph.append(Node("ADD", [x, real], [y]))
    return Model.of(builder.finish(y)), [{"x": _RAMP}]


def _running_sum() -> Model:
    init = GraphBuilder("init")
    main = GraphBuilder("main", init.names)
    main.graph.append(Node("CALL_ONCE", [], [], subgraphs=[init.graph]))
    first, handle = (
        each.add("VAR_HANDLE", [], (), "resource", shared_name="sum", container="")
        for each in (init, main)
    )
    init.graph.append(Node("ASSIGN_VARIABLE", [first, init.constant(normal(1, 8))], []))
    before = main.add("READ_VARIABLE", [handle], (1, 8))
    total = main.add("ADD", [before, main.input("x", (1, 8))], (1, 8), name="y")
    main.graph.append(Node("ASSIGN_VARIABLE", [handle, total], []))
    return Model.of(main.finish(total))


def _planned(model: Model, precision: Precision, **others: Precision) -> tuple[Model, Feeds]:
    feeds = [{"x": normal(1, 8, seed=seed)} for seed in range(4)]
    rules = {name: LayerRule("the check", other) for name, other in others.items()}
    samples = Splits.of(open_dataset(feeds, model))
    return rewrite(make_plan(model, Request(precision, CPU, rules, "fast"), samples, None)), feeds


def conversions() -> Iterator[tuple[str, Model, Feeds]]:
    """An empty feed is a call of the reset signature."""
    for precision in FLOAT, INT8, INT16X8:
        yield f"a loop in {precision.name}", *_planned(loop(), precision)
        model, feeds = _planned(_running_sum(), precision)
        add_reset_signature(model)
        yield f"a variable in {precision.name}", model, [*feeds, {}, *feeds]
    for own, other in permutations((FLOAT, INT8, INT16X8), 2):
        pair = f"{other.name} among {own.name}"
        yield f"a layer of {pair}", *_planned(dense_model(), own, y=other)
        yield f"a loop's layer of {pair}", *_planned(loop(), own, inner2=other)
        yield f"a variable's layer of {pair}", *_planned(_running_sum(), own, y=other)
    for source, result in product(("float32", *_ZERO_POINTS), repeat=2):
        yield f"{source} to {result}", *between(source, result)
    for source, result in permutations(("float32", "float16", *_WHOLE), 2):
        if "float16" not in (source, result) or "float32" in (source, result):
            yield f"CAST of {source} to {result}", *_cast(source, result)
    for whole, real in product(_WHOLE, ("int8", "int16")):
        yield f"CAST of {whole} to quantized {real}", *_cast(whole, real, "result")
    yield "CAST of quantized int16 to int32", *_cast("int16", "int32", "input")
    yield "a float16 constant", *_stored("float16", None)
    yield "an int16 constant", *_stored("int16", None)
    for dtype, axis in product(("int8", "uint8"), (None, 0, 1)):
        yield f"a constant of {dtype}, scales along {axis}", *_stored(dtype, axis)
