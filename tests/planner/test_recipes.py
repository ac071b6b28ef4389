"""Each recipe, rule and input type gives the types that it promises, and the right numbers."""

import numpy as np
import pytest

from quantkit.calibrator import calibrate
from quantkit.data import open_dataset
from quantkit.errors import QuantkitError
from quantkit.exporter import export
from quantkit.ir import Model, Signature
from quantkit.precision import FLOAT, INT16X8, W4A8
from quantkit.working.request import LayerRule
from tests.planner.kit import Net, f32, i32, mlp, noise, quantized, small_cnn


@pytest.mark.parametrize("effort", ["fast", "standard"])
@pytest.mark.parametrize(
    ("recipe", "types", "least_db"),
    [
        ("float", ("float32", "float32"), 120),
        ("fp16", ("float32", "float32"), 60),
        ("weights-int8", ("float32", "float32"), 38),
        ("dynamic-int8", ("float32", "int8"), 34),
        ("dynamic-int4", ("float32", "int4"), 15),
        ("int8", ("int8", "int8"), 28),
        ("int16x8", ("int16", "int8"), 38),
        ("w4a8", ("int8", "int4"), 14),
    ],
)
def test_recipe(recipe, types, least_db, effort):
    result = quantized(mlp(), recipe, effort=effort)
    assert result.unspared_types == {types}
    assert result.sqnr() > least_db
    if recipe in ("fp16", "weights-int8"):
        stored = {node.input(0).dtype for node in result.nodes("DEQUANTIZE")}
        assert stored == {"float16" if recipe == "fp16" else "int8"}


@pytest.mark.parametrize("recipe", ["weights-int8", "dynamic-int8", "dynamic-int4"])
def test_needs_no_data(recipe):
    result = quantized(small_cnn(), recipe, data=None)
    assert result.sqnr() > 15
    assert any("lack of samples" in note for note in result.plan.notes)


@pytest.mark.parametrize("recipe", ["int8", "int16x8", "w4a8"])
def test_static_recipes_leave_no_float_op(recipe):
    result = quantized(small_cnn(), recipe)
    assert result.float_ops == []
    assert [len(result.nodes(op)) for op in ("QUANTIZE", "DEQUANTIZE")] == [1, 1]
    assert result.sqnr() > 18


def test_same_inputs_give_same_bytes_and_leave_the_model_alone():
    model = small_cnn()
    before = export(model).to_bytes()
    assert quantized(model).content == quantized(model).content
    assert export(model).to_bytes() == before


def test_statistics_alone_serve():
    model = small_cnn()
    stats = calibrate(model, open_dataset(noise(model), model))
    result = quantized(model, data=None, stats=stats)
    assert result.float_ops == []
    assert result.sqnr() > 28


@pytest.mark.parametrize("recipe", ["fp16", "weights-int8"])
def test_a_constant_is_dequantized_once(recipe):
    net = Net()
    shared = net.constant(net.normal(16, 16, std=0.25))
    x = net.dense(net.dense(net.input("x", (1, 16)), 16, weights=shared), 16, weights=shared)
    result = quantized(net.model(net.op("MUL", x, shared)), recipe, data=None)
    assert len(result.nodes("DEQUANTIZE")) == 1
    assert not any(
        t.is_float and t.data is not None and t.data.ndim == 2 for t in result.model.tensors()
    )
    assert result.sqnr() > 35


def test_a_layer_kept_float_by_a_rule_does_not_share_rounded_weights():
    net = Net()
    x, shared = net.input("x", (1, 16)), net.constant(net.normal(16, 16, std=0.25))
    model = net.model(*(net.dense(x, 16, name, weights=shared) for name in ("rounded", "exact")))
    result = quantized(model, "weights-int8", None, rules={"exact": LayerRule("rule 1", FLOAT)})
    assert result.tensor("rounded").producer.input(1).producer.input(0).dtype == "int8"
    kept = result.tensor("exact").producer.input(1)
    assert kept.dtype == "float32"
    assert np.array_equal(kept.data, shared.data)


def test_a_table_is_int8_even_if_only_float_ops_read_its_rows():
    net = Net()
    rows = net.add("GATHER", [net.normal(50, 4, 8), net.input("ids", (6,), "int32")], (6, 4, 8))
    model = net.model(net.add("CUMSUM", [rows, np.int32(2)], (6, 4, 8)))
    data = {"ids": net.random.integers(0, 50, (32, 6), np.int32)}
    result = quantized(model, data=data, effort="fast")
    assert result.nodes("GATHER")[0].input(0).dtype == "int8"
    assert result.float_ops == ["CUMSUM"]
    assert result.sqnr(data) > 30


def test_a_gather_of_columns_is_no_lookup_of_rows():
    net = Net()
    inputs = [net.normal(40, 40), net.input("ids", (40,), "int32")]
    model = net.model(net.dense(net.add("GATHER", inputs, (40, 40), axis=1), 32))
    result = quantized(model, "dynamic-int8", data=None)
    assert result.matrix_types == {("float32", "int8")}
    assert result.sqnr({"ids": net.random.integers(0, 40, (4, 40), np.int32)}) > 30


@pytest.mark.parametrize("adj_x", [False, True])
@pytest.mark.parametrize("adj_y", [False, True])
def test_a_product_with_a_constant_keeps_its_transposes(adj_x, adj_y):
    net = Net()
    inputs = [net.input("x", (1, 8, 8)), net.normal(8, 8)]
    model = net.model(net.add("BATCH_MATMUL", inputs, (1, 8, 8), adj_x=adj_x, adj_y=adj_y))
    result = quantized(model, effort="fast")
    assert result.matrix_types == {("int8", "int8")}
    assert result.sqnr() > 28


def test_int16_has_room_for_larger_values_than_calibration_saw():
    model, signs = mlp(16), np.sign(Net(seed=1).normal(96, 4, 16))
    result = quantized(model, "int16x8", {"x": signs}, effort="fast")
    assert result.matrix_types == {("int16", "int8")}
    assert result.sqnr({"x": signs * f32(1.4)}) > 35


def test_per_channel_weights_never_reach_a_mul():
    net = Net()
    shared = net.constant(net.normal(16, 16, std=0.25))
    x = net.dense(net.input("x", (1, 16)), 16, weights=shared)
    result = quantized(net.model(net.op("MUL", x, shared)), effort="fast")
    assert result.nodes("MUL")[0].input(1).quantization.scale.size == 1
    assert result.nodes("FULLY_CONNECTED")[0].input(1).quantization.scale.size == 16
    assert result.sqnr() > 25


@pytest.mark.parametrize("gain", [1e6, 1e-7])
def test_weights_beyond_float16_stay_float32(gain):
    net = Net()
    x = net.dense(net.input("x", (1, 16)), 16, "odd", weights=net.normal(16, 16) * gain)
    model = net.model(net.dense(x, 16, "plain"))
    result = quantized(model, "fp16", data=None)
    assert "float16" in result.layer("odd").reason
    assert result.layer("plain").precision.name == "fp16"
    assert result.sqnr(noise(model, std=1 / gain)) > 60


def test_dead_channels_get_legal_scales_and_keep_their_bias():
    net = Net()
    gain = f32([0, 0, 1e-38, 1e-9, 1e-6, 1, 1, 1]).reshape(8, 1, 1, 1)
    x = net.input("x", (1, 6, 6, 4))
    x = net.conv(x, 8, 3, activation="RELU", gain=gain, bias=[0, 1.5, 1, 2, 2.5, 0, 0, 0])
    result = quantized(net.model(net.conv(x, 8)), effort="fast")
    scales = [t.quantization.scale.min() for t in result.model.tensors() if t.quantization]
    assert min(scales) > np.finfo(np.float32).tiny
    assert result.sqnr() > 35


def test_a_layer_that_is_always_zero_runs():
    net = Net()
    x = net.input("x", (1, 16))
    dead = net.dense(x, 16, activation="RELU", weights=net.normal(16, 16) * 100, bias=[-1e5] * 16)
    result = quantized(net.model(net.op("ADD", net.dense(dead, 16), x)))
    assert result.float_ops == []
    assert result.sqnr() > 30


def with_cumulative_sum():
    net = Net()
    x = net.dense(net.input("x", (1, 16)), 16)
    x = net.add("CUMSUM", [x, np.int32(1)], (1, 16), name="running")
    return net.model(net.dense(x, 8))


def test_an_op_with_no_kernel_stays_float_with_a_reason():
    result = quantized(with_cumulative_sum(), data={"x": Net().normal(1000, 16)}, effort="fast")
    assert result.float_ops == ["CUMSUM"]
    assert "no int8 kernel" in result.layer("running").reason
    assert result.matrix_types == {("int8", "int8")}
    assert result.sqnr() > 25


def test_ops_with_an_integer_equal_are_respelled():
    net = Net()
    x = net.input("x", (8, 8))
    y = net.op("ADD", net.op("NEG", net.op("SQUARE", x)), net.op("POW", x, 2.0))
    model = net.model(net.add("FULLY_CONNECTED", [net.op("ADD", x, y), x, None], (8, 8)))
    data = {"x": net.random.uniform(-1, 1, (32, 8, 8)).astype(np.float32)}
    result = quantized(model, data=data, integer_only=True, effort="fast")
    assert result.float_ops == []
    assert result.sqnr(data) > 30


def test_integer_only_takes_int8_where_there_is_no_int16_kernel():
    net = Net()
    x = net.op("HARD_SWISH", net.dense(net.input("x", (1, 4, 16)), 16), name="swish")
    result = quantized(net.model(net.dense(x, 8)), "int16x8", effort="fast", integer_only=True)
    assert result.layer("swish").precision.name == "int8"
    assert result.float_ops == []
    assert result.sqnr() > 28


def test_integer_only_names_the_float_op():
    net = Net()
    x = net.op("LOCAL_RESPONSE_NORMALIZATION", net.input("x", (1, 2, 2, 8)), name="norm", bias=1.0)
    with pytest.raises(QuantkitError, match="LOCAL_RESPONSE_NORMALIZATION 'norm'"):
        quantized(net.model(x), integer_only=True)


@pytest.mark.parametrize("recipe", ["int8", "int16x8"])
@pytest.mark.parametrize("input_type", ["float32", "int8", "uint8", "int16"])
@pytest.mark.parametrize("output_type", ["float32", "int8", "uint8", "int16"])
def test_input_and_output_types(recipe, input_type, output_type):
    result = quantized(
        mlp(16), recipe, effort="fast", input_type=input_type, output_type=output_type
    )
    graph = result.model.graphs[0]
    assert [(t.name, t.dtype) for t in (*graph.inputs, *graph.outputs)] == [
        ("x", input_type),
        ("head", output_type),
    ]
    assert result.sqnr() > 25


def test_outputs_that_are_tapped_repeated_or_passed_through():
    net = Net()
    x = net.input("x", (1, 16))
    hidden = net.dense(x, 16, "hidden", "RELU")
    logits = net.dense(hidden, 8, "logits")
    graph = net.finish(hidden, logits, logits, x)
    names = {"hidden": 0, "logits": 1, "copy": 2, "echo": 3}
    result = quantized(Model([Signature("serving_default", graph, {"x": 0}, names)]))
    assert len(result.nodes("DEQUANTIZE")) == 2
    assert result.sqnr() > 28


def test_a_concat_of_a_fixed_scale_and_a_free_one():
    net = Net()
    x = net.dense(net.input("x", (1, 4, 16)), 16)
    result = quantized(net.model(net.concat(net.op("LOGISTIC", x), x)), effort="fast")
    (concat,) = result.nodes("CONCATENATION")
    assert len({t.quantization.key() for t in concat.tensors}) == 1
    assert result.nodes("LOGISTIC")[0].outputs[0].quantization.scale == 1 / 256
    assert result.sqnr() > 30


def test_a_small_tensor_keeps_its_scale_beside_a_wide_concat():
    net = Net()
    x = net.input("x", (1, 4, 16))
    small, large = net.dense(x, 16), net.dense(x, 16, weights=net.normal(16, 16) * 100)
    result = quantized(net.model(net.concat(small, large), net.dense(small, 4)), effort="fast")
    assert result.sqnr() > 28


def test_a_range_fixed_on_a_reshape_spares_the_other_readers_of_its_input():
    net = Net()
    x = net.dense(net.input("x", (1, 4, 16)), 16)
    faint = net.op("MUL", net.reshape(x, 4, 16, name="view"), 1e-3)
    model = net.model(net.op("ADD", net.dense(x, 16), faint))
    rules = {"view": LayerRule("rule 1", output_range=(-127.5, 127.5))}
    result = quantized(model, effort="fast", rules=rules)
    assert result.tensor("view").quantization.scale == pytest.approx(1)
    assert result.float_ops == []
    assert result.sqnr() > 28


def test_a_dynamic_length_survives():
    net = Net()
    x = net.dense(net.input("x", (1, -1, 8)), 16, activation="RELU")
    mean = net.add("MEAN", [x, i32(1)], (1, 1, 16), keep_dims=True)
    model = net.model(net.dense(net.op("SUB", x, mean), 4))
    result = quantized(model, data={"x": net.normal(64, 12, 8)})
    assert result.model.graphs[0].inputs[0].shape == (1, -1, 8)
    assert result.float_ops == []
    assert result.sqnr({"x": net.normal(16, 40, 8)}) > 28


def test_signatures_share_one_copy_of_a_layer():
    first, second = Net("first"), Net("second")
    second.names, weights = first.names, first.normal(64, 64, std=0.125)
    signatures = [
        Signature(
            net.graph.name,
            net.finish(net.dense(net.input("x", (1, 64)), 64, weights=weights.copy())),
            {"x": 0},
            {"y": 0},
        )
        for net in (first, second)
    ]
    data = {"first/x": first.normal(64, 64, std=10), "second/x": first.normal(64, 64, std=0.1)}
    result = quantized(Model(signatures), data=data)
    addresses = {node.input(1).data.tobytes() for node in result.nodes("FULLY_CONNECTED")}
    assert len(addresses) == 1
    assert len(result.content) < 2 * weights.size
    assert result.sqnr(data) > 30


def test_rules_set_precision_range_and_symmetry():
    rules = {
        "stem": LayerRule("rule 1", per_tensor_weights=True, output_range=(0.0, 5.1)),
        "depthwise": LayerRule("rule 2", symmetric_activations=True),
        "project": LayerRule("rule 3", W4A8),
        "pool": LayerRule("rule 4", INT16X8),
        "head": LayerRule("rule 5", FLOAT),
    }
    result = quantized(small_cnn(), rules=rules)
    stem, project, _ = result.nodes("CONV_2D", "FULLY_CONNECTED")
    assert stem.input(1).quantization.scale.size == 1
    assert stem.outputs[0].quantization.scale == pytest.approx(0.02)
    assert result.tensor("depthwise").quantization.zero_point == 0
    assert project.input(1).dtype == "int4"
    assert result.tensor("pool").dtype == "int16"
    assert result.float_ops == ["FULLY_CONNECTED"]
    assert result.layer("head").reason == "set by rule 5"
    assert result.sqnr() > 25


def test_a_rule_that_cannot_apply_is_reported():
    result = quantized(with_cumulative_sum(), rules={"running": LayerRule("rule 1", INT16X8)})
    assert any("rule 1 asks for int16x8" in warning for warning in result.plan.warnings)
    net = Net()
    model = net.model(net.op("TANH", net.input("x", (1, 4)), name="gate"))
    with pytest.raises(QuantkitError, match="range of its own"):
        quantized(model, rules={"gate": LayerRule("rule 1", output_range=(0.0, 1.0))})
