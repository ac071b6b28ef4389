import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from quantkit.errors import QuantkitError
from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.execution.stepping import Probe, call
from quantkit.exporter import export
from quantkit.ir import GraphBuilder, Model, Names, Node, Quantization, Signature, Tensor
from quantkit.ir.running import run_with
from tests.calibrator import models
from tests.calibrator.models import ROW, branch, f32, loop, model_of, normal, sample, seen, times

ONES = np.ones(ROW, np.float32)


def firsts(values):
    return [value.flat[0] for value in values]


def on_litert(model, samples, output):
    session = LiteRTSession(export(model).to_bytes())
    return [session.run(s.signature, s.feed)[output] for s in samples]


def test_gives_inputs_and_activations_in_arrays_that_stay_valid():
    x = normal(2, 1, 4)
    values = seen(Probe(models.dense()), sample(x=x[0]), sample(x=x[1]))
    assert list(values) == ["x", "hidden", "y"]
    assert values["y"][0].dtype == np.float32
    assert_allclose(values["hidden"], x @ normal(3, 4).T, atol=1e-6)
    assert_allclose(values["y"], np.tanh(x @ normal(3, 4).T), atol=1e-6)


def test_follows_changing_shapes_down_to_empty():
    values = seen(Probe(models.dense()), *(sample(x=normal(n, 4)) for n in (1, 5, 2)))
    assert [y.shape for y in values["y"]] == [(1, 3), (5, 3), (2, 3)]
    b = GraphBuilder()
    operands = [b.input("x", ROW), np.int32([0, 0]), b.input("size", (2,), "int32")]
    model = Model.of(b.finish(b.add("SLICE", operands, (1, -1), name="y")))
    values = seen(Probe(model), *(sample(x=ONES, size=np.int32([1, n])) for n in (0, 3)))
    assert [y.shape for y in values["y"]] == [(1, 0), (1, 3)]


def test_sees_every_iteration_of_nested_loops():
    def outer(b, x):
        return loop(b, x, 2, times(2, "doubled"), "inner")

    model = model_of(lambda b, x: loop(b, x, 3, outer, "y"))
    values = seen(Probe(model), sample(x=ONES))
    assert firsts(values["doubled"]) == [2, 4, 8, 16, 32, 64]
    assert firsts(values["y/carried"]) == [1, 4, 16]
    assert firsts(values["y/tested"]) == [1, 4, 16, 64]
    assert_array_equal(values["y"], on_litert(model, [sample(x=ONES)], "y"))


def test_gives_only_the_tensors_named_of_any_type():
    model = model_of(lambda b, x: loop(b, x, 3, times(2, "doubled"), "y"))
    values = seen(Probe(model, ["y/i", "no such tensor"]), sample(x=ONES))
    assert values == {"y/i": [0, 1, 2]}
    assert values["y/i"][0].dtype == np.int32


def test_sees_only_the_arm_taken():
    model = model_of(lambda b, x: branch(b, x, 0, times(3, "up"), times(5, "down")))
    values = seen(Probe(model), sample(x=ONES), sample(x=-ONES), sample(x=2 * ONES))
    assert (firsts(values["up"]), firsts(values["down"])) == ([3, 6], [-5])
    assert firsts(values["if"]) == [3, -5, 6]


def test_an_endless_loop_is_an_error(monkeypatch):
    model = model_of(lambda b, x: loop(b, x, 2**31 - 1, times(1, "same"), "y"))
    monkeypatch.setattr(call, "MAX_ITERATIONS", 1000)
    with pytest.raises(QuantkitError, match=r"WHILE 'y/0'.*1,000 iterations"):
        seen(Probe(model, []), sample(x=ONES))


def test_variables_carry_over_until_the_stream_changes():
    samples = [sample(stream, x=ONES) for stream in (0, 0, 0, 1, 1)]
    values = seen(Probe(models.running_sum()), *samples)
    assert firsts(values["before"]) == [10, 11, 12, 10, 11]


def test_a_variable_written_in_a_loop_matches_litert():
    def build(b, x):
        models.initialize(b, models.initializer(b.names, 0.5))
        loop(b, x, 3, models.add_to_memory, "loop")
        return models.read(b, "y")

    model, samples = model_of(build), [sample(x=x) for x in normal(3, *ROW)]
    values = seen(Probe(model), *samples)
    assert len(values["before"]) == 9
    assert_array_equal(values["y"], on_litert(model, samples, "y"))


def test_signatures_share_a_variable_and_its_initializer():
    names = Names()
    initializer = models.initializer(names, 10)
    writer, reader = GraphBuilder("write", names), GraphBuilder("read", names)
    for b in (writer, reader):
        models.initialize(b, initializer)
    writer.finish(models.add_to_memory(writer, writer.input("x", ROW)))
    reader.finish(models.read(reader, "y"))
    model = Model([Signature.from_tensor_names(b.graph, b.graph.name) for b in (writer, reader)])
    write, look = sample(signature="write", x=ONES), sample(signature="read")
    samples = [write, look, write, look]
    assert firsts(seen(Probe(model), *samples)["y"]) == [11, 12]


def test_a_variable_with_no_value_is_an_error():
    with pytest.raises(QuantkitError, match="READ_VARIABLE 'before'"):
        seen(Probe(model_of(models.add_to_memory)), sample(x=ONES))


def test_a_hash_table_filled_by_the_initializer_matches_litert():
    def table(b):
        return b.add("HASHTABLE", [], (1,), "resource", table_id=7, key_dtype=5, value_dtype=4)

    b = GraphBuilder()
    fill = GraphBuilder("fill", b.names)
    packed = np.frombuffer(np.int32([2, 16, 19, 23]).tobytes() + b"catfish", np.uint8)
    contents = [Tensor("keys", "string", (2,), packed), fill.constant(np.int64([3, 4]))]
    fill.graph.append(Node("HASHTABLE_IMPORT", [table(fill), *contents], []))
    models.initialize(b, fill.finish())
    operands = [table(b), b.input("x", (3,), "string"), np.int64([-1])]
    ids = b.add("HASHTABLE_FIND", operands, (3,), "int64")
    model = Model.of(b.finish(b.add("CAST", [ids], (3,), name="y")))
    words = sample(x=np.array([b"fish", b"dog", b"cat"]))
    assert_array_equal(seen(Probe(model), words)["y"], [[4, -1, 3]])
    assert_array_equal(on_litert(model, [words], "y"), [[4, -1, 3]])


def test_state_pairs_are_fed_back():
    b = GraphBuilder()
    model = Model.of(b.finish(b.add("ADD", [b.input("x", ROW), b.input("h", ROW)], ROW, name="y")))
    samples = [sample(0, x=ONES), sample(0, x=ONES), *[sample(1, x=ONES, h=5 * ONES)] * 2]
    assert firsts(seen(Probe(run_with(model, {"y": "h"}), ["h"]), *samples)["h"]) == [0, 1, 5, 6]
    with pytest.raises(QuantkitError, match=r"h=y .* outputs \['y'\]"):
        run_with(model, {"h": "y"})


@pytest.mark.parametrize("time_major", [False, True])
def test_a_fused_lstm_shows_its_cell_state_at_every_step(time_major):
    model = models.fused_lstm(5, time_major)
    x = normal(2, *model.graphs[0].inputs[0].shape)
    samples = [sample(x=x[0]), sample(x=x[1])]
    values = seen(Probe(model), *samples, sample(1, x=x[0]))
    assert_allclose(values["y"][:2], on_litert(model, samples, "y"), atol=1e-6)
    assert_array_equal(values["y"][2], values["y"][0])
    one_step = seen(Probe(models.fused_lstm(1)), *(sample(x=f) for f in x.reshape(10, 1, 1, 3)))
    assert_allclose(values["cell"][:10], one_step["cell"], atol=1e-6)
    assert_allclose(np.ravel(values["hidden"]), np.ravel(values["y"]), atol=1e-6)


def test_a_quantized_model_gives_real_values():
    b = GraphBuilder()
    x = b.input("x", ROW, "int8")
    y = b.add("ADD", [x, x], ROW, "int8", name="y")
    x.quantization, y.quantization = Quantization.per_tensor(0.5, 3), Quantization.per_tensor(1, -7)
    values = seen(Probe(Model.of(b.finish(y))), sample(x=f32([[-1, 0.1, 2.4, 900]])))
    assert values["y"][0].dtype == np.float32
    assert_array_equal(values["x"], [[[-1, 0, 2.5, 62]]])
    assert_array_equal(values["y"], [[[-2, 0, 5, 124]]])


def test_a_decoded_constant_serves_both_sides_of_a_loop_and_is_no_activation():
    def build(b, x):
        weights = b.add("DEQUANTIZE", [np.float16([[1, 2, 3, 4]])], ROW, name="weights")
        b.add("MUL", [x, weights], ROW, name="early")
        return b.add("ADD", [loop(b, weights, 1, times(2, "d"), "loop"), weights], ROW, name="y")

    values = seen(Probe(model_of(build)), sample(x=ONES))
    assert "weights" not in values
    assert_array_equal(values["early"], [[[1, 2, 3, 4]]])
    assert_array_equal(values["y"], [[[3, 6, 9, 12]]])


def test_a_failing_op_is_an_error_and_the_probe_lives_on():
    b = GraphBuilder()
    rows = b.add("GATHER", [normal(3, 4), b.input("ids", (1,), "int32")], ROW, name="rows")
    probe = Probe(Model.of(b.finish(rows)))
    with pytest.raises(QuantkitError, match=r"sample 0.*GATHER 'rows'"):
        seen(probe, sample(ids=np.int32([3])))
    assert_array_equal(seen(probe, sample(ids=np.int32([2])))["rows"], [normal(3, 4)[2:]])
