"""Faults of the runtimes that the targets steer around. When one is fixed, lift the restriction."""

import numpy as np
import pytest

from quantkit.execution import MICRO, Program, RuntimeFailure
from quantkit.execution.runtimes.litert import LiteRTSession, open_interpreter
from quantkit.exporter import export
from quantkit.ir import GraphBuilder, Model, Quantization, Tensor
from quantkit.targets.vela import compile_for_npu
from tests.execution.models import KEY, X, accumulator, quantized, saved


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("facts")
    with Program() as litert, Program(MICRO) as micro:

        def run(runtime, model, x):
            session = litert if runtime == "litert" else micro
            session.load_file(saved(model, folder))
            return session.run(KEY, {"x": x})["y"]

        yield run


def _held(name, shape, dtype="float32", scale=None, zero_point=0):
    tensor = Tensor(name, dtype, shape)
    return tensor if scale is None else quantized(tensor, scale, zero_point)


def _constant(values, dtype, scales, axis=0):
    tensor = Tensor.constant(f"{dtype} constant", np.asarray(values, dtype.replace("4", "8")))
    scales = np.array(scales, np.float32, ndmin=1)
    tensor.dtype = dtype
    tensor.quantization = Quantization(scales, np.zeros(scales.size, np.int64), axis)
    return tensor


def _model(op, inputs, y, **options):
    builder = GraphBuilder()
    builder.graph.inputs = [t for t in inputs if isinstance(t, Tensor) and t.name == "x"]
    builder.add(op, inputs, y.shape, **options)
    builder.graph.nodes[0].outputs = [y]
    return Model.of(builder.finish(y))


def test_int16_dense_overflows_on_litert_unless_it_has_an_int64_bias(run):
    x, y = _held("x", (1, 1024), "int16", 1 / 32767), _held("y", (1, 2), "int16", 1 / 16)
    weights, ones = _constant(np.full((2, 1024), 127), "int8", 1 / 127), np.ones((1, 1024))
    bias = quantized(Tensor.constant("bias", np.zeros(2, np.int64)), 1 / 32767 / 127)
    assert run("litert", _model("FULLY_CONNECTED", [x, weights, bias], y), ones)[0, 0] == 1024
    assert run("litert", _model("FULLY_CONNECTED", [x, weights, None], y), ones)[0, 0] < 512


def test_hybrid_depthwise_needs_a_scale_for_each_channel(run):
    def result(scales):
        weights = _constant(np.full((1, 1, 1, 64), 100), "int8", scales, axis=3)
        inputs = [_held("x", (1, 2, 2, 64)), weights, np.zeros(64, np.float32)]
        options = {"stride_w": 1, "stride_h": 1, "depth_multiplier": 1}
        model = _model("DEPTHWISE_CONV_2D", inputs, _held("y", (1, 2, 2, 64)), **options)
        return run("litert", model, np.ones((1, 2, 2, 64)))

    assert np.allclose(result([0.01] * 64), 1, atol=0.02)
    with pytest.raises(RuntimeFailure, match="DEPTHWISE_CONV_2D"):
        result(0.01)


@pytest.mark.parametrize("scale, right", [(2.0**-9, True), (0.99, True), (5.0, False)])
def test_int8_comparisons_need_a_scale_below_one(run, scale, right):
    x, values = _held("x", (1, 8), "int8", scale), X * 100 * scale
    model = _model("LESS", [x, _constant(40, "int8", scale / 2)], _held("y", (1, 8), "bool"))
    assert (run("litert", model, values) == (values < 20 * scale)).all() == right


def test_int8_div_fails_on_a_divisor_at_its_zero_point(run):
    x, y = _held("x", (1, 8), "int8", 0.1), _held("y", (1, 8), "int8", 0.1)
    model = _model("DIV", [_constant(np.full((1, 8), 10), "int8", 0.1), x], y)
    np.testing.assert_allclose(run("litert", model, np.full((1, 8), 2.0)), 0.5, atol=0.01)
    with pytest.raises(RuntimeFailure, match="DIV"):
        run("litert", model, np.full((1, 8), 0.04))


def test_int8_neg_ignores_the_zero_point(run):
    x, y = (_held(name, (1, 8), "int8", 0.02, 50) for name in "xy")
    assert np.abs(run("litert", _model("NEG", [x], y), X) + X).min() > 1


def test_relu6_does_not_rescale_on_micro(run):
    x, y = _held("x", (1, 8), "int8", 0.02), _held("y", (1, 8), "int8", 0.01)
    model = _model("RELU6", [x], y)
    assert [round(run(runtime, model, X)[0, -1], 2) for runtime in ("litert", "micro")] == [1, 0.5]


def test_a_lookup_uses_the_first_rows_scale_on_micro(run):
    inputs = [_held("x", (1,), "int32"), _constant(np.ones((2, 4)), "int8", [1, 3])]
    model, row = _model("EMBEDDING_LOOKUP", inputs, _held("y", (1, 4))), np.ones(1, np.int32)
    assert [run(runtime, model, row)[0, 0] for runtime in ("litert", "micro")] == [3, 1]


def test_dequantize_uses_the_first_channels_scale_on_micro(run):
    builder = GraphBuilder()
    real = builder.add("DEQUANTIZE", [_constant(np.ones((2, 1)), "int8", [1, 3])], (2, 1))
    y = builder.add("ADD", [builder.input("x", (2, 1)), real], (2, 1), name="y")
    model, x = Model.of(builder.finish(y)), np.zeros((2, 1))
    assert [run(runtime, model, x)[1, 0] for runtime in ("litert", "micro")] == [3, 1]


def test_int4_dense_takes_one_scale_on_micro_and_stops_vela(run, tmp_path):
    def model(scales):
        x, y = _held("x", (1, 8), "int8", 0.01), _held("y", (1, 2), "int8", 0.1)
        return _model("FULLY_CONNECTED", [x, _constant(np.ones((2, 8)), "int4", scales), None], y)

    np.testing.assert_allclose(run("micro", model(1), np.ones((1, 8))), 8, atol=0.1)
    with pytest.raises(RuntimeFailure, match="FULLY_CONNECTED"):
        run("micro", model([1, 1]), X)
    with pytest.raises(RuntimeFailure, match="Vela could not compile"):
        compile_for_npu(saved(model(1), tmp_path))


def test_reset_all_variables_does_not_reach_resource_variables():
    content = export(accumulator()).to_bytes()
    interpreter = open_interpreter(content)
    call = interpreter.get_signature_runner()
    first = call(x=X)["total"]
    del call
    interpreter.reset_all_variables()
    np.testing.assert_array_equal(first, LiteRTSession(content).run(KEY, {"x": X})["total"])
    np.testing.assert_allclose(interpreter.get_signature_runner()(x=X)["total"], first + X)
