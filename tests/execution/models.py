"""Small models that the runtime tests share."""

from pathlib import Path

import numpy as np

from quantkit.exporter import export
from quantkit.ir import Graph, GraphBuilder, Model, Names, Node, Quantization, Tensor

KEY = "serving_default"
X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(1, 8)
WEIGHTS = np.random.default_rng(0).uniform(-1, 1, (4, 8)).astype(np.float32)


def saved(model: Model, folder: Path, constants: str = "inline") -> Path:
    path = folder / f"model{len(list(folder.iterdir()))}.tflite"
    export(model, constants).write(path)
    return path


def quantized(tensor: Tensor, scale: float, zero_point: int = 0) -> Tensor:
    tensor.quantization = Quantization.per_tensor(scale, zero_point)
    return tensor


def dense(batch: int = 1) -> Model:
    """y = x @ WEIGHTS.T"""
    builder = GraphBuilder()
    x = builder.input("x", (batch, 8))
    y = builder.add("FULLY_CONNECTED", [x, WEIGHTS, None], (batch, 4), name="y")
    return Model.of(builder.finish(y))


def integer_sum(dtype: str = "int8", size: int = 8) -> Model:
    """y = b + a, with quantized inputs and output."""
    builder, step = GraphBuilder(), 2 / np.iinfo(dtype).max
    zero_point = 5 if dtype == "int8" else 0
    b = quantized(builder.input("b", (1, size), dtype), step, zero_point)
    a = quantized(builder.input("a", (1, size), dtype), step / 2)
    y = builder.add("ADD", [b, a], (1, size), dtype, name="y")
    return Model.of(builder.finish(quantized(y, step * 1.5, -zero_point)))


def accumulator(dtype: str = "float32") -> Model:
    """total += x in a resource variable that starts at 1."""
    names = Names()
    initializer, main = GraphBuilder("initialize", names), GraphBuilder("main", names)

    def held(tensor: Tensor) -> Tensor:
        return tensor if dtype == "float32" else quantized(tensor, 1 / 16)

    def handle(builder: GraphBuilder) -> Tensor:
        return builder.add("VAR_HANDLE", [], (), "resource", shared_name="total", container="")

    one = held(initializer.constant(np.full((1, 8), 1 if dtype == "float32" else 16, dtype)))
    variable = handle(initializer)
    initializer.graph.append(Node("ASSIGN_VARIABLE", [variable, one], []))
    x = held(main.input("x", (1, 8), dtype))
    main.graph.append(Node("CALL_ONCE", [], [], subgraphs=[initializer.finish()]))
    variable = handle(main)
    before = held(main.add("READ_VARIABLE", [variable], (1, 8), dtype))
    total = held(main.add("ADD", [before, x], (1, 8), dtype, name="total"))
    main.graph.append(Node("ASSIGN_VARIABLE", [variable, total], []))
    return Model.of(main.finish(total))


def endless_loop() -> Model:
    """while x < 1: x = |x|, which never ends for x = 0."""
    names = Names()

    def graph(name: str, op: str, *extra: np.generic, dtype: str = "float32") -> Graph:
        builder = GraphBuilder(name, names)
        return builder.finish(builder.add(op, [builder.input("v", (1,)), *extra], (1,), dtype))

    main = GraphBuilder("main", names)
    y = main.add("WHILE", [main.input("x", (1,))], (1,), name="y")
    condition = graph("condition", "LESS", np.float32(1), dtype="bool")
    main.graph.nodes[0].subgraphs = [condition, graph("body", "ABS")]
    return Model.of(main.finish(y))
