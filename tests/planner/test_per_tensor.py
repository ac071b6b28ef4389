"""--per-tensor: one scale for each weight tensor, and equalization that aims at it."""

import numpy as np
import pytest

from quantkit.exporter import export
from quantkit.mathematics.gains import Activation, Reader, SharedScale, choose_gains
from quantkit.precision import DYNAMIC_INT8
from quantkit.working.request import LayerRule
from tests.planner.kit import (
    Net,
    Quantized,
    f32,
    i32,
    mlp,
    noise,
    quantized,
    quantized_with,
    small_cnn,
)

GAINS = f32(np.geomspace(1, 100, 16))


def uneven():
    """As batch norms leave them: each layer undoes the gains of the one before."""
    net = Net()
    x = net.conv(net.input("x", (1, 6, 6, 8)), 16, 1, "expand", "RELU", GAINS[:, None, None, None])
    x = net.depthwise(x, activation="RELU", gain=GAINS[::-1] / GAINS)
    return net.model(net.conv(x, 8, name="project", gain=1 / GAINS[::-1]))


def with_table():
    net = Net()
    ids = net.add("ARG_MAX", [net.input("x", (1, 4, 40)), i32(2)], (1, 4), "int32", output_type=2)
    return net.model(net.dense(net.add("GATHER", [net.normal(40, 64), ids], (1, 4, 64)), 64))


def scales(result):
    stored = (t for t in result.model.tensors() if t.data is not None and t.quantization)
    return [t.quantization.scale for t in stored if t.dtype in ("int8", "int4")]


@pytest.mark.parametrize(
    "build, recipe",
    [(small_cnn, recipe) for recipe in ("weights-int8", "dynamic-int8", "int8", "int16x8", "w4a8")]
    + [(mlp, "dynamic-int4"), (with_table, "dynamic-int8"), (with_table, "dynamic-int4")],
)
def test_each_weight_tensor_has_one_scale(build, recipe):
    result = quantized(build(), recipe, effort="fast", per_tensor=True)
    assert {scale.size for scale in scales(result)} == {1}
    assert result.sqnr() > (10 if "4" in recipe else 26)


def test_a_dynamic_depthwise_layer_repeats_its_one_scale():
    rules = {"depthwise": LayerRule("the test", DYNAMIC_INT8)}
    result = quantized(small_cnn(), "dynamic-int8", None, rules=rules, per_tensor=True)
    assert max(scale.size for scale in scales(result)) == 32
    assert all(np.ptp(scale) == 0 for scale in scales(result))
    assert result.sqnr() > 30


@pytest.mark.parametrize("recipe", ["int8", "int16x8", "weights-int8"])
def test_equalization_wins_back_what_one_scale_loses(recipe):
    model, options = uneven(), {"recipe": recipe, "per_tensor": True}
    plain, equalized = (
        quantized_with(method, model, noise(model), **options).sqnr()
        for method in ("bias-correction", "equalization")
    )
    assert plain < 12 and equalized > 30


def test_it_needs_no_samples_and_no_search():
    assert quantized(uneven(), "weights-int8", None, per_tensor=True).sqnr() > 30
    assert quantized(uneven(), "int8", effort="fast", per_tensor=True).sqnr() > 30


def test_aiming_at_one_scale_beats_gains_that_expect_one_for_each_channel():
    model = uneven()
    rules = {node.name: LayerRule("", per_tensor_weights=True) for node in model.nodes()}
    by_rule, aimed = (
        quantized_with("equalization", model, noise(model), **options).sqnr()
        for options in ({"rules": rules}, {"per_tensor": True})
    )
    assert aimed > by_rule + 2


def test_the_gains_split_a_spread_between_the_writer_and_the_reader():
    index, ones = np.arange(16), np.ones(16)
    weights = [SharedScale(index, GAINS, ones, 1), SharedScale(index, ones, ones, -1)]
    activation, reader = (
        Activation(index, -ones, ones, 2**24),
        Reader(index, ones, ones, None, 1, 0),
    )
    fixed = index == 0
    gains = choose_gains([activation], [reader], fixed, ones * np.inf, weights)
    assert gains.values[0] == 1 and gains.values[-1] < 0.9
    assert gains.noise < 0.9 * gains.plain_noise


@pytest.mark.parametrize(
    "recipe, data, target",
    [("int8", "noise", "cpu"), ("int16x8", "noise", "micro"), ("weights-int8", None, "cpu")],
)
def test_the_limit_of_a_relu6_follows_the_gains(recipe, data, target):
    """Every channel is near 6, so none could take a gain under a fixed limit."""
    net = Net()
    weights = net.normal(16, 16, std=0.02) * GAINS[:, None]
    x = net.dense(net.input("x", (1, 4, 16)), 16, "first", "RELU6", weights, np.full(16, 5.9))
    x = net.dense(x, 8, weights=net.normal(8, 16) / GAINS, bias=np.zeros(8))
    model = net.model(net.op("SUB", x, x.producer.input(1).data.sum(1) * 5.9))
    result = quantized(model, recipe, data, "fast", per_tensor=True, target=target)
    assert Quantized(model, result.plan, export(result.plan.model).to_bytes()).sqnr() > 90
    rules = {node.name: LayerRule("", per_tensor_weights=True) for node in model.nodes()}
    by_rule = quantized(model, recipe, data, "fast", rules=rules, target=target)
    assert result.sqnr() > by_rule.sqnr() + 8
    (minimum,) = result.nodes("MINIMUM")
    assert minimum.outputs[0].dtype == {"int8": "int8", "int16x8": "int16"}.get(recipe, "float32")


def test_a_relu6_stays_where_one_scale_costs_little():
    net = Net()
    model = net.model(net.dense(net.dense(net.input("x", (1, 4, 32)), 32, "first", "RELU6"), 8))
    assert quantized(model, effort="fast", per_tensor=True).nodes("MINIMUM") == []


def test_one_scale_for_4_bits_is_searched():
    plain, searched = (
        quantized_with(method, mlp(), noise(mlp()), recipe="w4a8", per_tensor=True).sqnr()
        for method in ("pool-as-mean", "scale-search")
    )
    assert searched > plain + 1
