"""Small models with control flow and state, and ways to run them."""

from collections import defaultdict

import numpy as np

from quantkit.calibrator import calibrate
from quantkit.data import Sample, open_dataset
from quantkit.execution.stepping import Probe
from quantkit.ir import GraphBuilder, Model, Names, Node
from quantkit.ir.running import run_with

ROW = (1, 4)


def f32(value):
    return np.asarray(value, np.float32)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def sample(stream=0, signature="serving_default", **feed):
    return Sample(signature, feed, stream)


def seen(probe: Probe, *samples):
    """Every value of every tensor, by name."""
    values = defaultdict(list)
    for one in samples:
        for name, value in probe.run(one):
            values[name].append(value)
    return dict(values)


def statistics(model, data, state_pairs=None, custom_op_libraries=(), **options):
    model = run_with(model, state_pairs, custom_op_libraries)
    return calibrate(model, open_dataset(data, model), **options)


def unary(op, *constants, shape=ROW):
    b = GraphBuilder()
    y = b.add(op, [b.input("x", shape), *map(f32, constants)], shape, name="y")
    return Model.of(b.finish(y))


def dense(seed=0):
    b = GraphBuilder()
    operands = [b.input("x", (-1, 4)), normal(3, 4, seed=seed), None]
    hidden = b.add("FULLY_CONNECTED", operands, (-1, 3), name="hidden")
    return Model.of(b.finish(b.add("TANH", [hidden], (-1, 3), name="y")))


def convolutions():
    """Large enough for threads, subsampling and reductions inside the probe."""
    b = GraphBuilder()
    x = b.input("x", (1, 96, 96, 3))
    for name, channels in (("wide", 64), ("narrow", 5)):
        operands = [x, normal(channels, 1, 1, x.shape[-1]), normal(channels)]
        options = {"padding": "SAME", "stride_w": 1, "stride_h": 1}
        x = b.add("CONV_2D", operands, (1, 96, 96, channels), name=name, **options)
    return Model.of(b.finish(b.add("MEAN", [x, np.int32([1, 2])], (1, 5), name="y")))


def call(b, op, operands, graphs, name):
    """Append an IF or a WHILE, whose last result is named `name`."""
    results = graphs[-1].outputs
    names = [f"{name}/{i}" for i in range(len(results) - 1)] + [name]
    outputs = [b.tensor(n, t.shape, t.dtype) for n, t in zip(names, results, strict=True)]
    b.graph.append(Node(op, operands, outputs, subgraphs=graphs))
    return outputs[-1]


def loop(b, x, count, step, name):
    """Apply `step(builder, value)` `count` times."""
    test, body = GraphBuilder(f"{name}/test", b.names), GraphBuilder(f"{name}/body", b.names)
    going = test.add("LESS", [test.input("i", (), "int32"), np.int32(count)], (), "bool")
    test.input(f"{name}/tested", x.shape)
    counter = body.add("ADD", [body.input(f"{name}/i", (), "int32"), np.int32(1)], (), "int32")
    result = step(body, body.input(f"{name}/carried", x.shape))
    graphs = [test.finish(going), body.finish(counter, result)]
    return call(b, "WHILE", [b.constant(np.int32(0)), x], graphs, name)


def branch(b, x, threshold, then, otherwise, name="if"):
    """`then(builder, x)` if the sum of x is above the threshold, else `otherwise`."""
    total = b.add("SUM", [x, np.int32([0, 1])], (), name=f"{name}/sum")
    condition = b.add("GREATER", [total, f32(threshold)], (), "bool")
    arms = []
    for label, build in (("then", then), ("else", otherwise)):
        arm = GraphBuilder(f"{name}/{label}", b.names)
        arms.append(arm.finish(build(arm, arm.input(f"{name}/{label}/x", x.shape))))
    return call(b, "IF", [condition, x], arms, name)


def times(factor, name):
    return lambda b, x: b.add("MUL", [x, f32(factor)], x.shape, name=name)


def model_of(build):
    b = GraphBuilder()
    return Model.of(b.finish(build(b, b.input("x", ROW))))


def handle(b):
    return b.add("VAR_HANDLE", [], (), "resource", shared_name="memory")


def read(b, name):
    return b.add("READ_VARIABLE", [handle(b)], ROW, name=name)


def assign(b, value):
    b.graph.append(Node("ASSIGN_VARIABLE", [handle(b), value], []))
    return value


def initializer(names: Names, value):
    b = GraphBuilder("initializer", names)
    assign(b, b.constant(np.full(ROW, value, np.float32)))
    return b.finish()


def initialize(b, graph):
    b.graph.append(Node("CALL_ONCE", [], [], subgraphs=[graph]))


def add_to_memory(b, x):
    return assign(b, b.add("ADD", [read(b, "before"), x], ROW, name="after"))


def running_sum():
    def build(b, x):
        initialize(b, initializer(b.names, 10))
        return add_to_memory(b, x)

    return model_of(build)


def remembering_branch():
    """An arm that ordinary samples never take writes to a variable that the next call reads."""

    def build(b, x):
        initialize(b, initializer(b.names, 0))
        echo = times(2, "echo")(b, read(b, "recalled"))
        chosen = branch(b, x, 1e6, lambda b, x: assign(b, times(50, "big")(b, x)), add_to_memory)
        return b.add("ADD", [echo, chosen], ROW, name="y")

    return model_of(build)


def fused_lstm(steps, time_major=False):
    b = GraphBuilder()
    leading = (steps, 1) if time_major else (1, steps)
    x = b.input("x", (*leading, 3))
    hidden, cell = b.tensor("hidden", ROW), b.tensor("cell", ROW)
    hidden.is_variable = cell.is_variable = True
    weights = [normal(4, 3 if i < 4 else 4, seed=i) for i in range(8)]
    biases = [normal(4, seed=i) for i in range(8, 12)]
    operands = [x, *weights, None, None, None, *biases, None, None, hidden, cell, *[None] * 4]
    options = {"fused_activation_function": "TANH", "time_major": time_major}
    y = b.add("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, (*leading, 4), name="y", **options)
    return Model.of(b.finish(y))
