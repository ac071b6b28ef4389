"""Each model here is ruined by min/max ranges, and one method rescues it."""

import numpy as np
import pytest

from quantkit.data import open_dataset
from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.exporter import export
from quantkit.mathematics import compensation
from quantkit.planner.search.effort import Effort
from quantkit.precision import W4A8
from quantkit.working.request import LayerRule
from tests.planner.kit import Net, f32, i32, mlp, noise, quantized, quantized_with, request_for

GAINS = np.geomspace(1, 1000, 16, dtype=np.float32)


def rescued(model, method, least_db, data="noise", test=None, **options):
    assert quantized(model, data=data, effort="fast", **options).sqnr(test) < least_db - 6
    result = quantized(model, data=data, **options)
    assert method in result.methods
    assert result.sqnr(test) > least_db
    return result


def uneven_depthwise(activation="RELU", gains=GAINS):
    net = Net()
    x = net.conv(net.input("x", (1, 8, 8, 4)), 16, activation="RELU")
    x = net.depthwise(x, activation=activation, gain=gains)
    return net.model(net.conv(x, 8, gain=1 / gains))


@pytest.mark.parametrize(("activation", "gains"), [("RELU", GAINS), ("RELU6", GAINS / 300)])
def test_equalization_across_a_depthwise_layer(activation, gains):
    result = rescued(uneven_depthwise(activation, gains), "equalization", 24)
    assert result.float_ops == []


def test_equalization_with_no_data():
    result = quantized(uneven_depthwise(), "weights-int8", data=None)
    assert "equalization" in result.methods
    assert result.sqnr() > 35


def test_equalization_across_a_concat_and_a_flatten():
    net = Net()
    x = net.input("x", (1, 2, 2, 8))
    both = net.concat(
        net.conv(x, 8, activation="RELU"), net.conv(x, 8, activation="RELU", gain=300)
    )
    weights = net.normal(8, 4, 16, std=0.1) / np.repeat(f32([1, 300]), 8)
    model = net.model(net.dense(net.reshape(both, 1, 64), 8, weights=weights.reshape(8, 64)))
    assert rescued(model, "equalization", 24).float_ops == []


@pytest.mark.parametrize("swish", ["hard", "smooth"])
def test_equalization_across_a_swish_and_squeeze_excite(swish):
    net, gains = Net(), np.geomspace(1, 100, 16, dtype=np.float32)
    x = net.depthwise(net.conv(net.input("x", (1, 8, 8, 4)), 16), gain=gains)
    x = net.op("HARD_SWISH", x) if swish == "hard" else net.op("MUL", x, net.op("LOGISTIC", x))
    pooled = net.add("MEAN", [x, i32(1, 2)], (1, 1, 1, 16), keep_dims=True)
    gate = net.op("LOGISTIC", net.conv(pooled, 16, gain=1 / gains))
    model = net.model(net.conv(net.op("MUL", x, gate), 8, gain=1 / gains))
    assert rescued(model, "gate-splitting", 25).float_ops == []


def test_rare_outliers_are_clipped():
    net = Net()
    model = net.model(net.dense(net.op("TANH", net.dense(net.input("x", (1, 32, 16)), 32)), 8))
    data = noise(model, 128)
    data["x"][[5, 70], 3, 3] = 500
    plain, clipped = (quantized(model, data=data, effort=effort) for effort in ("fast", "standard"))
    reaches = [
        128 * q.nodes("QUANTIZE")[0].outputs[0].quantization.scale[0] for q in (plain, clipped)
    ]
    assert reaches[0] > 250 and reaches[1] < 8
    assert clipped.float_ops == []
    assert plain.sqnr() < 21 < 27 < clipped.sqnr()


@pytest.mark.parametrize("effort", ["fast", "standard"])
@pytest.mark.parametrize("form", ["multiplied", "selected", "constant", "infinite", "given"])
def test_attention_masks_do_not_swallow_the_scores(form, effort):
    net = Net()
    x, mask = net.input("x", (1, 12, 16)), net.input("mask", (1, 1, 12))
    scores = net.add("BATCH_MATMUL", [net.dense(x, 16), net.dense(x, 16)], (1, 12, 12), adj_y=True)
    scores = net.op("MUL", scores, 0.25)
    kept = f32(np.arange(12) < net.random.integers(4, 13, (96, 1, 1)))
    if form == "multiplied":
        scores = net.op("ADD", scores, net.op("MUL", net.op("SUB", 1, mask), np.finfo("f4").min))
    elif form == "selected":
        scores = net.add("SELECT_V2", [np.tri(12, dtype=bool), scores, f32(-1e9)], (1, 12, 12))
    elif form == "given":
        scores, kept = net.op("ADD", scores, mask), (kept - 1) * f32(1e9)
    else:
        scores = net.op(
            "ADD", scores, np.where(np.tri(12), 0, -1e4 if form == "constant" else -np.inf)
        )
    weights = net.op("SOFTMAX", scores, beta=1.0)
    model = net.model(net.add("BATCH_MATMUL", [weights, net.dense(x, 16)], (1, 12, 16)))
    result = quantized(model, data={"x": net.normal(96, 12, 16), "mask": kept}, effort=effort)
    assert result.float_ops == []
    assert result.sqnr({"x": net.normal(96, 12, 16), "mask": kept}) > 23


def test_a_saturating_gate_limits_its_input():
    net = Net()
    x = net.dense(net.input("x", (1, 8, 16)), 16, "wide", weights=net.normal(16, 16) * 20)
    result = quantized(net.model(net.op("TANH", net.reshape(x, 1, 128))), effort="fast")
    assert result.tensor("wide").quantization.scale == pytest.approx(8 / 255)


@pytest.mark.parametrize("subtracted", [False, True])
def test_a_limit_passes_back_through_either_side_of_a_difference(subtracted):
    net = Net()
    x = net.dense(net.input("x", (1, 8, 16)), 16)
    # One for each row, so that it cannot fold into the bias.
    level = np.linspace(0.3, 0.6, 8)[:, None]
    difference = net.op("SUB", level, x) if subtracted else net.op("SUB", x, level)
    result = quantized(net.model(net.op("RELU", difference)), effort="fast")
    assert "consumer-limits" in result.layer("dense").methods
    assert result.float_ops == []
    assert result.sqnr() > 25


def test_a_global_pool_gets_a_scale_of_its_own():
    net = Net()
    x = net.conv(net.input("x", (1, 17, 16, 4)), 8, bias=np.zeros(8))
    window = {"filter_height": 16, "filter_width": 16, "stride_h": 16, "stride_w": 16}
    model = net.model(net.add("AVERAGE_POOL_2D", [x], (1, 1, 1, 8), padding="VALID", **window))
    result = quantized(model, effort="fast")
    assert [node.outputs[0].dtype for node in result.nodes("MEAN")] == ["int8"]
    assert result.sqnr() > 28


def detector():
    net = Net()
    trunk = net.conv(net.input("x", (1, 6, 6, 3)), 16, 3, activation="RELU")
    boxes = net.op("MUL", net.op("LOGISTIC", net.conv(trunk, 4)), 640)
    return net.model(net.concat(boxes, net.op("LOGISTIC", net.conv(trunk, 3)), name="joined"))


@pytest.mark.parametrize(("integer_only", "dtype"), [(False, "float32"), (True, "int16")])
def test_a_joined_output_is_widened(integer_only, dtype):
    result = quantized(detector(), integer_only=integer_only)
    assert result.nodes("CONCATENATION")[0].outputs[0].dtype == dtype
    assert result.matrix_types == {("int8", "int8")}
    assert any("NPU" in note for note in result.plan.notes) == (not integer_only)
    assert bool(result.float_ops) == (not integer_only)


def test_a_filter_bank_before_a_log_is_widened_as_a_last_resort():
    net = Net()
    power = net.op("EXP", net.op("MUL", net.input("x", (1, 4, 16)), 3))
    bank = net.dense(power, 16, "bank", weights=np.eye(16), bias=np.full(16, 1e-6))
    result = quantized(net.model(net.dense(net.op("LOG", bank), 8, "head")))
    assert [result.layer(name).precision.name for name in ("bank", "head")] == ["float", "int8"]
    assert result.sqnr() > 28


@pytest.mark.parametrize("effort", ["fast", "standard"])
def test_ranges_allow_for_how_few_the_samples_are(effort):
    model = mlp(16)
    assert quantized(model, data=noise(model, 2), effort=effort).sqnr() > 20


def test_a_healthy_model_is_not_widened():
    assert quantized(mlp()).float_ops == []


def language_model(ids_shape=(1, 16)):
    """A residual stream with an outlier channel, and a head that is tied to the embedding."""
    net = Net()
    table = net.constant(net.normal(200, 32, std=0.3) + np.eye(32, dtype=np.float32)[5])
    ids = net.input("ids", ids_shape, "int64")
    x = net.add("GATHER", [table, ids], (*ids_shape, 32), name="embed")
    update = net.dense(net.op("GELU", net.dense(x, 64)), 32, bias=np.eye(32)[3] * 100)
    gamma, beta = 1 + 60 * np.eye(32)[5], -100 * np.eye(32)[3] + 40 * np.eye(32)[7]
    x = net.op("ADD", net.op("MUL", net.op("ADD", x, update), gamma), beta)
    logits = net.dense(x, 200, "logits", weights=table, bias=np.zeros(200))
    return net.model(logits), {"ids": net.random.integers(0, 200, (96, 16))}


def divergence(result, data):
    sessions = LiteRTSession(export(result.original).to_bytes()), LiteRTSession(result.content)
    total = 0.0
    for sample in open_dataset(data, result.original):
        p, q = (session.run(sample.signature, sample.feed)["logits"] for session in sessions)
        p, q = (x - np.logaddexp.reduce(x, axis=-1, keepdims=True) for x in (p, q))
        total += (np.exp(p) * (p - q)).sum(-1).mean()
    return total / len(data["ids"])


@pytest.mark.parametrize("recipe", ["int8", "dynamic-int8"])
@pytest.mark.parametrize("ids_shape", [(1, 16), (-1, -1)])
def test_a_tied_head_is_stored_once(recipe, ids_shape):
    model, data = language_model(ids_shape)
    result = quantized(model, recipe, data)
    tables = [t.data for t in result.model.tensors() if t.data is not None and t.shape == (200, 32)]
    assert {table.dtype.name for table in tables} == {"int8"}
    assert len({table.tobytes() for table in tables}) == 1
    assert len(result.nodes("EMBEDDING_LOOKUP")) == 1
    assert divergence(result, data) < 0.01


def test_smoothing_rescues_a_static_language_model():
    model, data = language_model()
    result = quantized(model, data=data)
    assert "smoothing" in result.methods
    assert result.matrix_types == {("int8", "int8")}
    assert (
        divergence(result, data) < divergence(quantized(model, data=data, effort="fast"), data) / 4
    )


def test_smoothing_folds_into_a_norm_before_a_dynamic_layer():
    net = Net()
    x = net.op("ADD", net.op("MUL", net.input("x", (1, 4, 16)), GAINS), 3 * GAINS)
    model = net.model(net.dense(x, 8, weights=net.normal(8, 16) / GAINS))
    result = rescued(model, "smoothing", 35, recipe="dynamic-int8")
    assert [node.op for node in result.model.nodes()] == ["MUL", "ADD", "FULLY_CONNECTED"]


@pytest.mark.parametrize("shape", [(1, 4, 64), (-1, 4, 64), (-1, -1, 64)])
def test_rotation_spreads_outliers_that_no_gain_can_remove(shape):
    net = Net()
    x = net.input("x", shape)
    # Each row has one spike, on any channel.
    rows = net.normal(144, 4, 64) + f32(60 * (net.random.integers(0, 64, (144, 4, 1)) == range(64)))
    # These weights lose nothing in 8 bits, in either basis, so the input's error shows alone.
    model = net.model(
        *(
            net.dense(x, 64, name, weights=np.eye(64)[::step])
            for name, step in (("a", 1), ("b", -1))
        )
    )
    data, test = {"x": rows[:96]}, {"x": rows[96:]}
    result = quantized_with("rotation", model, data, recipe="dynamic-int8")
    assert [x.input(1).dtype for x in result.nodes("FULLY_CONNECTED")] == [
        "float32",
        "int8",
        "int8",
    ]
    assert result.sqnr(test) > quantized(model, "dynamic-int8", data, "fast").sqnr(test) + 6


def test_rotation_rescues_four_bit_weights_with_scattered_outliers():
    net = Net()
    spikes = 8 * (net.random.integers(0, 32, (64, 2, 1)) == range(32)).reshape(64, 64)
    model = net.model(
        net.dense(net.input("x", (1, 4, 64)), 64, weights=net.normal(64, 64) + spikes)
    )
    result = rescued(model, "rotation", 21, recipe="dynamic-int4")
    assert result.matrix_types == {("float32", "float32"), ("float32", "int4")}


def test_rows_that_calibration_never_read_keep_their_range():
    net = Net()
    table = net.normal(100, 16) * f32([1] * 50 + [4] * 50)[:, None]
    model = net.model(net.add("GATHER", [table, net.input("ids", (1, 6), "int32")], (1, 6, 16)))
    result = quantized(model, data={"ids": net.random.integers(0, 50, (64, 6), np.int32)})
    assert result.nodes("GATHER")[0].input(0).dtype == "int8"
    assert result.sqnr({"ids": net.random.integers(50, 100, (64, 6), np.int32)}) > 35


@pytest.mark.parametrize("recipe", ["w4a8", "dynamic-int4"])
def test_compensated_rounding_beats_nearest_on_correlated_inputs(recipe):
    model, net = mlp(), Net(seed=3)
    mixing = net.normal(8, 64)
    data, test = ({"x": net.normal(n, 4, 8) @ mixing / 3} for n in (256, 64))
    rescued(model, "compensated-rounding", 25, data, test, recipe=recipe)


def test_a_layer_makes_up_for_the_rounded_weights_before_it():
    net = Net()
    model = net.model(net.dense(net.dense(net.input("x", (1, 16, 8)), 32, "coarse"), 8))
    rules = {"coarse": LayerRule("rule 1", W4A8)}
    result = quantized_with("compensated-rounding", model, noise(model), rules=rules)
    assert result.matrix_types == {("int8", "int4"), ("int8", "int8")}
    assert result.sqnr() > 28


def test_max_effort_tries_more_and_is_no_worse(monkeypatch):
    model, net = mlp(), Net(seed=3)
    mixing = net.normal(8, 64)
    data, test = ({"x": net.normal(n, 4, 8) @ mixing / 3} for n in (256, 64))
    solve, sweeps = compensation._Problem.solve, []

    def counted(problem, *given, **options):
        sweeps[-1] += options["sweeps"]
        return solve(problem, *given, **options)

    monkeypatch.setattr(compensation._Problem, "solve", counted)
    results = []
    for effort in "standard", "max":
        sweeps.append(0)
        results.append(quantized(model, "w4a8", data, effort))
    assert sweeps[1] >= 3 * sweeps[0] > 0
    assert results[1].unspared_types == {("int8", "int4")}
    assert results[1].sqnr(test) > results[0].sqnr(test) - 0.3
    usual, most = (Effort(model, request_for(effort=effort)) for effort in ("standard", "max"))
    assert most.refinements(50) == 4 * usual.refinements(50)


def test_the_limits_of_two_summands_do_not_count_on_each_other():
    net = Net()
    near_one = net.dense(net.input("x", (1, 8)), 8, weights=np.eye(8) / 100, bias=np.ones(8))
    model = net.model(net.op("ADD", near_one, near_one, fused_activation_function="RELU_N1_TO_1"))
    assert quantized_with("consumer-limits", model, noise(model)).sqnr() > 40
