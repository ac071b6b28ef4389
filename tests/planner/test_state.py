"""Loops, branches, variables, fused state and state that the app feeds back."""

import numpy as np
import pytest

from quantkit.errors import QuantkitError
from quantkit.execution import LITERT, MICRO, Program
from quantkit.execution.runtimes.litert import LiteRTSession, open_interpreter
from quantkit.exporter import export
from quantkit.ir import Model, Signature, Tensor
from quantkit.rewriter import add_reset_signature, rewrite
from tests.calibrator.models import (
    assign,
    branch,
    call,
    fused_lstm,
    initialize,
    initializer,
    loop,
    read,
)
from tests.planner.kit import Net, f32, mlp, noise, quantized

ROW = (1, 4)


def inside(builder, seed):
    """Layers for a graph that `loop` or `branch` is building."""
    net = Net(names=builder.names, seed=seed)
    net.graph = builder.graph
    return net


def test_nested_loops_are_kept_and_quantized_inside():
    def inner(b, h):
        net = inside(b, 1)
        return net.op(
            "ADD", net.op("MUL", h, 0.7), net.op("MUL", net.dense(h, 4, activation="RELU"), 0.3)
        )

    def outer(b, h):
        return inside(b, 2).dense(loop(b, h, 3, inner, "inner"), 4)

    net = Net()
    result = quantized(net.model(loop(net, net.input("x", ROW), 2, outer, "outer")), effort="fast")
    assert len(result.nodes("WHILE")) == 2
    assert result.float_ops == []
    assert result.sqnr() > 22


def test_a_loop_that_counts_in_floats_runs_as_often():
    net = Net()
    test, body = Net("test", net.names), Net("body", net.names)
    going = test.add("LESS", [test.input("time", ()), f32(2.999)], (), "bool")
    test.input("value", ROW)
    later = body.op("ADD", body.input("time", ()), 0.005, name="later")
    moved = body.op(
        "TANH", body.dense(body.input("value", ROW), 4, weights=np.eye(4) / 2, bias=np.ones(4))
    )
    graphs = [test.finish(going), body.finish(later, moved)]
    x = call(net, "WHILE", [net.constant(f32(0)), net.input("x", ROW)], graphs, "loop")
    model = net.model(x, net.graph.nodes[-1].outputs[0])
    result = quantized(model, data=noise(model, 4), effort="fast")
    assert "when its loop ends" in result.layer("later").reason
    assert result.matrix_types == {("int8", "int8")}
    assert result.sqnr() > 20


def test_an_arm_never_taken_is_quantized_and_later_ranges_cover_it():
    net = Net()
    x = net.input("x", ROW)
    rare, usual = (
        lambda b, h, g=g: inside(b, 1).dense(h, 4, weights=np.eye(4) * g) for g in (5, 1)
    )
    model = net.model(net.dense(branch(net, x, 0.0, rare, usual), 4))
    data = {"x": -np.abs(noise(model)["x"]) - 0.1}
    data["x"][:, 1:] *= np.where(np.arange(96) % 2, 1, -0.01)[:, None].astype(np.float32)
    result = quantized(model, data=data, effort="fast")
    assert result.matrix_types == {("int8", "int8")}
    assert result.sqnr(data) > 20


def test_a_value_just_past_the_threshold_takes_the_right_arm():
    net = Net()
    arms = (lambda b, h, seed=seed: inside(b, seed).dense(h, 4) for seed in (1, 2))
    result = quantized(net.model(branch(net, net.input("x", ROW), 0.0, *arms)), effort="fast")
    assert result.matrix_types == {("int8", "int8")}
    assert result.sqnr({"x": f32([[1, -1, 1, -0.999], [1, -1, 1, -1.001]])}) > 30


def leaky_sum(in_loop=False):
    """memory = 0.5 * memory + dense(x), starting from ones."""

    def step(b, x):
        net = inside(b, 1)
        total = net.op("ADD", net.op("MUL", read(net, "before"), 0.5), net.dense(x, 4))
        assign(net, total)
        return total

    net = Net()
    initialize(net, initializer(net.names, np.ones(ROW, np.float32)))
    x = net.input("x", ROW)
    x = loop(net, x, 3, step, "loop") if in_loop else step(net, x)
    return net.model(net.dense(x, 4, "now"), net.dense(read(net, "after"), 4, "stored"))


@pytest.mark.parametrize("in_loop", [False, True])
@pytest.mark.parametrize(("recipe", "dtype"), [("int8", "int8"), ("int16x8", "int16")])
def test_a_variable_has_one_scale_for_every_use(in_loop, recipe, dtype):
    result = quantized(leaky_sum(in_loop), recipe, effort="fast")
    uses = [node.outputs[0] for node in result.nodes("READ_VARIABLE")]
    uses += [node.input(1) for node in result.nodes("ASSIGN_VARIABLE")]
    assert len(uses) == 4
    assert {(t.dtype, t.quantization.key()) for t in uses} == {(dtype, uses[0].quantization.key())}
    assert result.sqnr() > 22


def test_a_variable_is_shared_between_signatures():
    writer, reader = Net("write"), Net("read")
    reader.names, start = writer.names, initializer(writer.names, np.zeros(ROW, np.float32))
    initialize(writer, start)
    initialize(reader, start)
    value = writer.dense(writer.input("x", ROW), 4)
    assign(writer, value)
    total = reader.op("ADD", reader.input("x", ROW), read(reader, "memory"))
    signatures = [
        Signature(net.graph.name, net.finish(y), {"x": 0}, {"y": 0})
        for net, y in ((writer, value), (reader, total))
    ]
    data = {"write/x": writer.normal(64, 4), "read/x": writer.normal(64, 4)}
    result = quantized(Model(signatures), data=data, effort="fast")
    (held,) = (node.outputs[0] for node in result.nodes("READ_VARIABLE"))
    assert {n.input(1).quantization.key() for n in result.nodes("ASSIGN_VARIABLE")} == {
        held.quantization.key()
    }
    assert result.sqnr(data) > 25


def test_a_variable_written_by_a_float_op_is_as_narrow_as_its_readers():
    net = Net()
    initialize(net, initializer(net.names, np.zeros(ROW, np.float32)))
    assign(net, net.add("CUMSUM", [net.input("x", ROW), np.int32(1)], ROW))
    result = quantized(net.model(net.dense(read(net, "stored"), 4)), effort="fast")
    assert result.tensor("stored").dtype == "int8"
    assert result.float_ops == ["CUMSUM"]
    assert result.sqnr() > 22


def test_a_slow_accumulator_is_stored_wider_with_a_reason():
    net = Net()
    initialize(net, initializer(net.names, np.zeros(ROW, np.float32)))
    step = net.dense(net.input("x", ROW), 4, weights=np.eye(4), bias=np.ones(4))
    before = read(net, "before")
    total = net.op("ADD", before, step)
    assign(net, total)
    model = net.model(net.dense(net.op("SUB", total, before), 4))
    result = quantized(model, data=noise(model, 600))
    assert result.tensor("before").dtype == "float32"
    assert "variable" in result.layer("before").reason
    assert result.matrix_types == {("int8", "int8")}
    assert result.sqnr(noise(model, 300, seed=5)) > 28


def test_the_reset_signature_restores_the_first_output():
    model = rewrite(quantized(leaky_sum(), effort="fast").plan)
    add_reset_signature(model)
    assert [signature.key for signature in model.signatures] == ["serving_default", "reset"]
    session, feed = LiteRTSession(export(model).to_bytes()), {"x": np.ones(ROW, np.float32)}
    first, second = (session.run("serving_default", feed)["now"] for _ in range(2))
    session.run("reset", {})
    assert not np.array_equal(first, second)
    assert np.array_equal(session.run("serving_default", feed)["now"], first)


def test_nothing_to_reset_is_an_error():
    with pytest.raises(QuantkitError, match="no resource variable"):
        add_reset_signature(mlp())


@pytest.mark.parametrize("target", ["cpu", "micro"])
@pytest.mark.parametrize("steps", [1, 5])
def test_a_fused_lstm_over_a_stream(target, steps, tmp_path):
    model = fused_lstm(steps)
    result = quantized(model, data=noise(model, 300), target=target)
    (lstm,) = result.nodes("UNIDIRECTIONAL_SEQUENCE_LSTM")
    assert [lstm.input(i).dtype for i in (0, 1, 5, 12, 18, 19)] == ["int8"] * 3 + [
        "int32",
        "int8",
        "int16",
    ]
    path = tmp_path / "lstm.tflite"
    path.write_bytes(result.content)
    with Program(LITERT if target == "cpu" else MICRO) as runtime:
        runtime.load_file(path)
        assert result.sqnr(session=runtime) > 25

    interpreter = open_interpreter(result.content)
    call, feed = interpreter.get_signature_runner(), {k: v[:1] for k, v in noise(model).items()}
    first, second = (next(iter(call(**feed).values())) for _ in range(2))
    interpreter.reset_all_variables()
    assert not np.array_equal(first, second)
    assert np.array_equal(next(iter(call(**feed).values())), first)


@pytest.mark.parametrize("sign", [-1, 1])
def test_a_cell_state_that_grows_one_way_is_not_clipped(sign):
    model = fused_lstm(5)
    (node,) = model.nodes()
    # The biases of the input, forget, cell and output gates.
    for index, bias in enumerate([8, 8, 8 * sign, 8], 12):
        node.set_input(index, Tensor.constant(node.input(index).name, np.full(4, bias, "f4")))
    data = noise(model, 2, std=0.3)
    result = quantized(model, data=data, effort="fast")
    assert result.nodes("UNIDIRECTIONAL_SEQUENCE_LSTM")[0].input(19).dtype == "int16"
    assert result.sqnr(data) > 30


def test_the_single_step_lstm_equals_a_sequence_of_one():
    sequence, single = fused_lstm(1), fused_lstm(1)
    (node,) = single.nodes()
    node.op, node.options = "LSTM", {"fused_activation_function": "TANH"}
    node.input(0).shape, node.outputs[0].shape = (1, 3), (1, 4)
    results = [quantized(model, effort="fast") for model in (sequence, single)]
    assert results[1].float_ops == []
    assert results[1].sqnr() == pytest.approx(results[0].sqnr())


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float32"])
def test_a_state_pair_has_one_scale(dtype):
    net = Net()
    x, state = net.input("x", (1, 8)), net.input("state", (1, 8))
    following = net.op("ADD", net.op("MUL", state, f32(0.5)), net.dense(x, 8), name="next")
    model = net.model(net.dense(following, 4), following)
    types = {"input_type": dtype, "output_type": dtype}
    result = quantized(
        model, data={"x": net.normal(200, 8)}, state_pairs={"next": "state"}, **types
    )
    fed, returned = result.tensor("state"), result.tensor("next")
    assert fed.dtype == returned.dtype == dtype
    if dtype != "float32":
        assert fed.quantization.key() == returned.quantization.key()
    assert result.sqnr({"x": net.normal(64, 8)}) > 25
