"""Every source gets the fusions, after import and without orphaning what names its layers."""

import json

import numpy as np
import pytest

import quantkit
from quantkit.exporter import export
from quantkit.importer.tflite import read_tflite
from tests.planner.kit import Net, i32, noise


def saved(model, path):
    export(model).write(path)
    return path, noise(model)


@pytest.fixture
def unfused(tmp_path):
    net = Net()
    x = net.op("MUL", net.dense(net.input("x", (1, 4, 16)), 16, "hidden"), 2, name="double")
    x = net.op("RELU", x, name="relu")
    d = net.op("SUB", x, net.add("MEAN", [x, i32(2)], (1, 4, 1), keep_dims=True))
    variance = net.add("MEAN", [net.op("MUL", d, d), i32(2)], (1, 4, 1), keep_dims=True)
    x = net.op("DIV", d, net.op("SQRT", net.op("ADD", variance, 0.1)))
    return saved(net.model(net.dense(x, 8, "head")), tmp_path / "unfused.tflite")


def ops(result):
    return {node.op for node in read_tflite(result.to_bytes()).nodes()}


def test_a_tflite_file_is_fused_and_its_plan_repeats_that(unfused, tmp_path):
    result = quantkit.quantize(*unfused, integer_only=True)
    assert ops(result).isdisjoint({"RELU", "DIV", "SQRT"}) and "RSQRT" in ops(result)
    assert result.report.sqnr_db > 22
    result.save(tmp_path / "q.tflite", plan=tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text())["fusions"] == [
        "norms",
        "affine",
        "activations",
    ]
    assert quantkit.quantize(*unfused, plan=tmp_path / "plan.json").to_bytes() == result.to_bytes()
    compared = quantkit.compare(unfused[0], tmp_path / "q.tflite", unfused[1])
    assert all(row.error for row in compared.layers)


def test_the_float_recipe_only_converts(unfused):
    assert {"RELU", "DIV", "SQRT"} <= ops(quantkit.quantize(*unfused, recipe="float"))


def test_statistics_skip_a_fusion_that_needs_other_ranges(unfused):
    calibrator = quantkit.Calibrator(quantkit.load(unfused[0]))
    calibrator.observe(unfused[1])
    result = quantkit.quantize(unfused[0], stats=calibrator.statistics())
    assert "RELU" not in ops(result) and "DIV" in ops(result)
    assert any("fusion of norms was skipped" in note for note in result.report.notes)


def test_a_plan_that_fuses_norms_calibrates_again_or_asks_for_samples(unfused, tmp_path):
    model, data, plan = *unfused, tmp_path / "plan.json"
    (result := quantkit.quantize(model, data, effort="fast")).save(tmp_path / "q.tflite", plan=plan)
    calibrator = quantkit.Calibrator(quantkit.load(model))
    calibrator.observe(data)
    options = {"plan": plan, "stats": calibrator.statistics()}
    assert quantkit.quantize(model, data, **options).to_bytes() == result.to_bytes()
    with pytest.raises(quantkit.QuantkitError, match=r"fusion of norms.*Give --data"):
        quantkit.quantize(model, **options)


def test_a_layer_that_a_rule_picks_is_not_fused(unfused, tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('version = 1\n[[rule]]\nlayer = "relu"\nprecision = "float"\n')
    result = quantkit.quantize(*unfused, recipe=recipe, effort="fast")
    types = {n.name: (n.op, n.outputs[0].dtype) for n in read_tflite(result.to_bytes()).nodes()}
    assert (types["double"], types["relu"]) == (("FULLY_CONNECTED", "int8"), ("RELU", "float32"))
    assert any("not fused, since a rule" in note for note in result.report.notes)


@pytest.mark.parametrize("target", ["cpu", "micro"])
def test_a_fusion_is_skipped_where_the_target_lacks_its_op(target, tmp_path):
    net = Net()
    x = net.dense(net.input("x", (1, 16)), 16)
    cubic = net.op("ADD", x, net.op("MUL", net.op("MUL", net.op("MUL", x, x), x), 0.044715))
    gate = net.op("ADD", net.op("TANH", net.op("MUL", cubic, np.sqrt(2 / np.pi))), 1)
    model = net.model(net.op("MUL", net.op("MUL", x, 0.5), gate))
    result = quantkit.quantize(
        *saved(model, tmp_path / "gelu.tflite"), target=target, effort="fast"
    )
    assert ("GELU" in ops(result)) == (target == "cpu")
    assert any("no kernel for the GELU" in x for x in result.report.notes) == (target == "micro")
