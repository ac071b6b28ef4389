"""`dynamic-int4` gives each matrix a scale for each channel, blocks or 8 bits."""

import json

import numpy as np
import pytest

import quantkit
from quantkit.errors import QuantkitError
from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.importer.tflite import read_tflite
from quantkit.plan import FOR_SPEED
from quantkit.planner.speed import estimated_cost, precisions_of
from quantkit.planner.stored.plan_file import load_plan, save_plan
from quantkit.precision import DYNAMIC_INT4, DYNAMIC_INT4_PER_CHANNEL
from quantkit.targets import target_named
from quantkit.working.request import LayerRule
from tests.front import models
from tests.planner.kit import Net, mlp, noise, quantized, quantized_with
from tests.planner.test_patches import run
from tests.planner.test_shared_weights import samples, signatures, stored_weights

ROWS, WIDTH = 32, 128


def formats(model):
    """Of each layer with integer weights, by its name."""
    weights = {n.name: n.input(1) for n in model.nodes() if n.op == "FULLY_CONNECTED"}
    return {
        name: "blocks" if tensor.quantization.block_size else tensor.dtype
        for name, tensor in weights.items()
        if tensor.quantization
    }


def one_layer(spike=0.0, units=WIDTH):
    net = Net()
    weights = net.normal(units, WIDTH)
    weights[np.arange(units), net.random.integers(0, WIDTH, units)] += spike
    return net.model(net.dense(net.input("x", (1, ROWS, WIDTH)), units, weights=weights))


def branches(count=8, loud=5):
    """A sum of like layers, one of which is far louder than the others."""
    net = Net()
    x = total = net.input("x", (1, ROWS, WIDTH))
    for index in range(count):
        weights = net.normal(WIDTH, WIDTH, std=1 if index == loud else 0.1)
        total = net.op("ADD", total, net.dense(x, WIDTH, f"branch{index}", weights=weights))
    return net.model(total)


@pytest.fixture(scope="module")
def searched():
    return quantized(branches(), "dynamic-int4", noise(branches(), 32))


def test_the_layer_that_harms_most_gets_8_bits_and_the_rest_lose_their_blocks(searched):
    found = formats(searched.model)
    assert found.pop("branch5") == "int8"
    assert set(found.values()) == {"int4"}
    assert searched.layer("branch0").reason == FOR_SPEED
    assert "harm" in searched.layer("branch5").reason
    assert LiteRTSession(searched.content).division() == (1, {})


def test_that_is_faster_than_8_bits_and_as_small_and_accurate_as_blocks(searched):
    model, rule = branches(), LayerRule("rule 1", DYNAMIC_INT4)
    rules = {f"branch{index}": rule for index in range(8)}
    blocks = quantized(model, "dynamic-int4", noise(model, 32), rules=rules)
    assert set(formats(blocks.model).values()) == {"blocks"}
    assert len(searched.content) < 1.1 * len(blocks.content)
    assert searched.sqnr() > blocks.sqnr() + 3
    own, wide = (
        estimated_cost(target_named("cpu"), x.plan.model, precisions_of(x.plan))
        for x in (searched, quantized(model, "dynamic-int8", None))
    )
    assert own < wide


def test_a_saved_plan_gives_the_same_file(searched, tmp_path):
    save_plan(searched.plan, path := tmp_path / "plan.json")
    again = quantized(branches(), "float", noise(branches(), 32), saved=load_plan(path))
    assert again.content == searched.content


def test_a_plan_that_says_dynamic_int4_means_blocks(searched, tmp_path):
    document = searched.plan.saved() | {"for_speed": {}}
    for layer in document["layers"]:
        if layer["precision"].startswith("dynamic"):
            layer["precision"] = "dynamic-int4"
    (path := tmp_path / "plan.json").write_text(json.dumps(document))
    again = quantized(branches(), "float", noise(branches(), 32), saved=load_plan(path))
    assert set(formats(again.model).values()) == {"blocks"}


@pytest.mark.parametrize(("spike", "expected"), [(0, "int4"), (20, "blocks")])
def test_with_no_samples_outliers_keep_their_blocks(spike, expected):
    result = quantized(one_layer(spike), "dynamic-int4", None)
    assert formats(result.model) == {"dense": expected}
    assert result.sqnr() > 14


def test_layers_too_small_to_gain_time_keep_their_blocks():
    assert set(formats(quantized(mlp(), "dynamic-int4", None).model).values()) == {"blocks"}


def test_shared_weights_take_one_format():
    model = signatures(lambda net, x: net.dense(x, WIDTH), a=(1, 1, WIDTH), b=(1, ROWS, WIDTH))
    result = quantized(model, "dynamic-int4", samples(model, 16))
    assert {layer.precision for layer in result.plan.layers.values()} == {DYNAMIC_INT4_PER_CHANNEL}
    assert stored_weights(result) == 1


def test_a_scale_for_each_channel_is_right_without_xnnpack():
    model = one_layer()
    content, x = quantized(model, "dynamic-int4-per-channel", None).content, noise(model, 1)["x"]
    expected = run(content, x)
    np.testing.assert_allclose(run(content, x, xnnpack=False), expected, atol=0.05 * expected.std())


@pytest.mark.parametrize(
    ("release", "expected", "first"),
    [("litert-2.3", "blocks", "litert-1.3"), (None, "int4", "litert-2.4")],
)
def test_an_older_release_keeps_blocks(release, expected, first, tmp_path):
    source = models.write(one_layer(), tmp_path / "model.tflite")
    result = quantkit.quantize(source, recipe="dynamic-int4", oldest_runtime=release)
    assert formats(read_tflite(result.to_bytes())) == {"dense": expected}
    assert result.report.to_dict()["oldest_runtime"] == first
    result.save(tmp_path / "q.tflite")
    rows = quantkit.compare(source, tmp_path / "q.tflite", noise(one_layer(), 4)).layers
    assert rows[-1].precision == "dynamic-int4" + "-per-channel" * (expected == "int4")


def test_an_older_release_refuses_the_recipe_without_blocks(tmp_path):
    source = models.write(one_layer(), tmp_path / "model.tflite")
    with pytest.raises(QuantkitError, match=r"--oldest-runtime litert-2\.4"):
        quantkit.quantize(source, recipe="dynamic-int4-per-channel", oldest_runtime="litert-2.3")


@pytest.mark.parametrize(("units", "rotated"), [(1024, True), (512, False)])
def test_light_rotation_spreads_the_outliers_of_wide_layers_only(units, rotated):
    model, recipe = one_layer(20, units), "dynamic-int4-per-channel"
    plain, light = (
        quantized_with(method, model, noise(model, 8), recipe=recipe)
        for method in ("bias-correction", "light-rotation")
    )
    assert (("float32", "float32") in light.matrix_types) == rotated
    assert (light.sqnr() > plain.sqnr() + 3) == rotated
    assert LiteRTSession(light.content).division() == (1, {})
