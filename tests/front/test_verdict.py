"""A file is graded "good" only where fresh samples bear that out."""

import json
import os

import numpy as np
import pytest

import quantkit
from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.exporter import export
from quantkit.importer.tflite import read_tflite
from tests.planner.kit import Net, f32, mlp, noise

# How many models the property test draws.
MODELS = int(os.environ.get("QUANTKIT_VERDICT_MODELS", 24))


def regression(net, scales=1.0, offsets=0.0, width=3, activation="NONE"):
    hidden = net.dense(net.input("x", (1, 16)), 32, activation="RELU")
    weights = net.normal(width, 32, std=0.2) * np.reshape(scales, (-1, 1))
    return net.model(net.dense(hidden, width, "y", activation, weights, np.ones(width) * offsets))


def spike_detector(net, height=30.0):
    """The last class is a spike on the first sensor."""
    first, second = net.normal(16, 16, std=0.25), net.normal(3, 16, std=0.75)
    first[:, 0], first[0], second[:, 0], second[2] = 0, np.eye(16)[0], [0, 0, 1], np.eye(16)[0]
    hidden = net.dense(net.input("x", (1, 16)), 16, activation="RELU", weights=first)
    logits = net.dense(hidden, 3, weights=second, bias=[0, 0, -height / 2])
    return net.model(net.op("SOFTMAX", logits, name="y", beta=1.0))


def inputs(net, count, spikes=0, height=30.0):
    x = net.normal(count, 16)
    x[net.random.choice(count, spikes, replace=False), 0] = (
        net.random.uniform(1, 1.4, spikes) * height
    )
    return x


def quantize(model, x, folder, **options):
    export(model).write(folder / "model.tflite")
    return quantkit.quantize(folder / "model.tflite", x, **options)


def fresh_figures(model, result, x):
    """The SQNR of the whole output, and that of its worst column with the mean taken out."""
    sessions = LiteRTSession(export(model).to_bytes()), LiteRTSession(result.to_bytes())
    expected, found = (
        np.float64([session.run("serving_default", {"x": row[None]})["y"][0] for row in x])
        for session in sessions
    )
    error, variance = np.mean((found - expected) ** 2, 0) + 1e-30, expected.var(0)
    varies = variance > (0.01 if np.allclose(expected.sum(1), 1) else 0)
    columns = min(10 * np.log10(variance[varies] / error[varies]), default=np.inf)
    return 10 * np.log10(np.mean(expected**2) / error.mean()), columns


def faulty(kind, net):
    """A model, its samples, and fresh ones among which any rare class is common."""
    count, random = int(net.random.choice([60, 90, 130, 400])), net.random
    if kind == "rare class":
        height = random.uniform(20, 200)
        x = inputs(net, count, max(1, count // 100), height)
        return spike_detector(net, height), x, inputs(net, 300, 90, height)
    width = int(random.choice([1, 3, 8, 24]))
    scales = 10 ** random.uniform(-2, 2, width) if kind == "unlike columns" else 1.0
    offsets = 10 ** random.uniform(0, 3.3, width) if kind == "offset" else 0.0
    return regression(net, scales, offsets, width), inputs(net, count), inputs(net, 300)


@pytest.mark.parametrize("seed", range(MODELS))
def test_fresh_samples_contradict_no_good_verdict(seed, tmp_path, record_property):
    net = Net(seed=seed)
    model, x, fresh = faulty(("rare class", "unlike columns", "offset")[seed % 3], net)
    options = ({}, {}, {"effort": "fast"}, {"io": "int8"})[seed // 3 % 4]
    result = quantize(model, x, tmp_path, **options)
    sqnr, columns = fresh_figures(model, result, fresh)
    record_property("verdict", result.report.verdict)
    # The bars are 20 dB and 10, and 3 dB is the most that chance may take.
    assert result.report.verdict != "good" or (sqnr > 17 and columns > 7)
    assert result.report.verdict != "ruined" or min(sqnr, columns) < 15


@pytest.mark.parametrize(
    ("scales", "offsets"),
    [
        ([1000, 1, 0.1], 0),
        ([300, 300, 300, 300, 0.1], 0),
        ([1], 1013),
        ([0.01, 0.01], [47.6, -122.3]),
        ([1] * 59 + [0.001], 0),
    ],
)
def test_the_search_mends_lost_columns_and_an_integer_output_names_them(scales, offsets, tmp_path):
    net = Net()
    model, x = regression(net, f32(scales), offsets, len(scales)), inputs(net, 400)
    result = quantize(model, x, tmp_path, recipe="int8")
    layers = [n for n in read_tflite(result.to_bytes()).nodes() if n.op == "FULLY_CONNECTED"]
    assert {tensor.dtype for node in layers for tensor in node.operands[:2]} == {"int8"}
    assert result.report.verdict == "good"
    assert fresh_figures(model, result, inputs(net, 200))[1] > 20

    report = quantize(model, x, tmp_path, io="int8").report
    (part,) = report.to_dict()["fidelity"]
    assert (report.verdict, part["lost_columns"][-1]) == ("poor", len(scales) - 1)
    assert report.sqnr_db > 25
    assert any("has lost column" in text and "--output-type" in text for text in report.warnings)


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_class_is_not_clipped_away(seed, tmp_path):
    net = Net(seed=seed)
    model = spike_detector(net)
    result = quantize(model, inputs(net, 400, 4), tmp_path)
    assert fresh_figures(model, result, inputs(net, 200, 60))[1] > 17


def test_a_file_that_loses_the_extreme_samples_is_not_good(tmp_path):
    net = Net()
    model, x = spike_detector(net), inputs(net, 400)
    x[[0, 1], 0] = 35
    quantize(model, x, tmp_path).save(tmp_path / "q.tflite", plan=(plan := tmp_path / "plan.json"))
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"ranges": "percentile-99.9"}))
    report = quantize(model, x, tmp_path, plan=plan).report
    (part,) = report.to_dict()["fidelity"]
    assert report.verdict == "poor" and part["standouts_db"] < 3 < 15 < report.sqnr_db
    assert any("sets the extreme of a range" in text for text in report.warnings)


def test_errors_that_the_few_held_out_samples_miss_lower_the_figure(tmp_path):
    net, recipe = Net(), tmp_path / "clipping.toml"
    model, x = regression(net), inputs(net, 100)
    recipe.write_text('version = 1\n[[rule]]\nlayer = "dense"\nrange = [0.0, 5.0]\n')
    x[0] *= 8
    result = quantize(model, x, tmp_path, recipe=recipe, effort="fast")
    assert result.report.sqnr_db == pytest.approx(fresh_figures(model, result, x)[0], abs=0.01)
    low, high = result.report.to_dict()["fidelity"][0]["sqnr_interval_db"]
    assert low < result.report.sqnr_db < high < 20
    assert "on 12 held-out samples, checked on 88 fitted" in result.report.to_text()


def test_a_near_constant_or_mostly_zero_column_raises_no_alarm(tmp_path):
    net = Net()
    model = regression(net, f32([1, 1, 1e-7, 0.02]), f32([2, 2, 1, -0.03]), 4, "RELU")
    assert quantize(model, inputs(net, 320), tmp_path, effort="fast").report.verdict == "good"


@pytest.mark.parametrize(
    ("count", "recipe", "said"), [(59, "int8", "at least 60"), (7, "fp16", "takes 8")]
)
def test_too_few_samples_give_no_grade(count, recipe, said, tmp_path):
    report = quantize(mlp(), noise(mlp(), count), tmp_path, recipe=recipe).report
    assert report.verdict == "not measured" and report.sqnr_db > 20
    assert said in report.to_text()
    assert (
        quantize(mlp(), noise(mlp(), count + 1), tmp_path, recipe=recipe).report.verdict == "good"
    )


def test_too_few_samples_for_a_grade_still_get_advice_for_a_poor_file(tmp_path):
    net = Net()
    model = regression(net, f32([1]), 1013, 1)
    report = quantize(model, inputs(net, 30), tmp_path, io="int8").report
    assert report.verdict == "poor" and "gave not measured" in report.next_step.text


@pytest.mark.parametrize("effort", ["fast", "standard"])
def test_an_output_of_one_value_has_room_for_fresh_extremes(effort, tmp_path):
    net = Net()
    model, x = regression(net, width=1), inputs(net, 300)
    session = LiteRTSession(export(model).to_bytes())
    y = np.abs([session.run("serving_default", {"x": row[None]})["y"].item() for row in x])
    tame = x[y < np.quantile(y, 0.9)][:60]
    assert fresh_figures(model, quantize(model, tame, tmp_path, effort=effort), x)[0] > 22


def test_repeats_of_fitted_samples_give_no_grade(tmp_path):
    net = Net()
    report = quantize(regression(net), np.tile(inputs(net, 10), (20, 1)), tmp_path).report
    assert report.verdict == "not measured" and "repeat no other" in report.to_text()


@pytest.mark.parametrize(("count", "verdict", "held"), [(60, "fair", 20), (300, "good", 100)])
def test_an_index_that_is_always_right_is_good_once_enough_are_counted(
    count, verdict, held, tmp_path
):
    net = Net()
    scores = net.dense(net.input("x", (1, 16)), 4, weights=np.eye(16)[:4], bias=np.zeros(4))
    chosen = net.add("ARG_MAX", [scores, np.int32(1)], (1,), "int32", "y", output_type=2)
    x = inputs(net, count) + 10 * f32(np.eye(16))[np.arange(count) % 4]
    report = quantize(net.model(chosen), x, tmp_path, effort="fast").report.to_dict()
    assert report["fidelity"][0]["agreement"] == 1
    assert (report["verdict"], report["samples"]["count"]) == (verdict, held)


def test_a_single_score_cannot_be_called_logits(tmp_path):
    net, recipe = Net(), tmp_path / "recipe.toml"
    recipe.write_text('version = 1\n[outputs]\ny = "logits"\n')
    with pytest.raises(quantkit.QuantkitError, match="two or more classes"):
        quantize(regression(net, width=1), inputs(net, 60), tmp_path, recipe=recipe)


def test_a_recipe_file_says_what_an_output_is_and_a_plan_keeps_that(tmp_path):
    net = Net()
    model, x, recipe = regression(net, width=12), inputs(net, 120), tmp_path / "recipe.toml"

    def kinds(result):
        return [part["kind"] for part in result.report.to_dict()["fidelity"]]

    assert kinds(quantize(model, x, tmp_path, effort="fast")) == ["values"]
    recipe.write_text('version = 1\n[outputs]\ny = "Logits"\n')
    result = quantize(model, x, tmp_path, effort="fast", recipe=recipe)
    result.save(tmp_path / "q.tflite", plan=tmp_path / "plan.json")
    again = quantize(model, x, tmp_path, plan=tmp_path / "plan.json")
    assert kinds(result) == kinds(again) == ["logits"]
    assert not any("ignored" in text for text in again.report.warnings)
    for line, message in ('Y = "logits"', "Did you mean 'y'"), ('y = "scores"', "one of values"):
        recipe.write_text(f"version = 1\n[outputs]\n{line}\n")
        with pytest.raises(quantkit.QuantkitError, match=rf"recipe\.toml.*{message}"):
            quantize(model, x, tmp_path, recipe=recipe)
