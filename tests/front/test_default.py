"""What `quantize` chooses when it is given samples and no recipe."""

import json

import numpy as np
import pytest

import quantkit
from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.exporter import export
from quantkit.planner.mixture import default
from tests.passes.respelling_cases import mish
from tests.planner.kit import Net, Quantized, f32, mlp, noise
from tests.planner.test_speed import between_convolutions


class Job:
    def __init__(self, folder, model, data=None):
        self.folder, self.model, self.data = folder, model, data or noise(model, 80)
        export(model).save(folder / "model.tflite")

    def run(self, data=None, **options):
        return quantkit.quantize(self.folder / "model.tflite", data or self.data, **options)

    def file(self, result):
        return Quantized(self.model, None, result.to_bytes())


def recipe_of(result):
    return result.report.to_dict()["recipe"]


def note(result):
    (found,) = (text for text in result.report.notes if text.startswith("No recipe"))
    return found


def rows_of_unlike_size(count, seed):
    """No fixed range holds both the large rows and the small, and a scale for each row does."""
    generator = np.random.default_rng(seed)
    sizes = np.float32([1, 1, 1, 200])[:, None]
    return {"x": f32(generator.normal(size=(count, 4, 64))) * sizes}


def normalizing():
    net = Net()
    x = net.dense(net.input("x", (1, 4, 64)), 64, "first", bias=np.zeros(64))
    x = net.op("L2_NORMALIZATION", x)
    return net.model(net.dense(net.dense(x, 64, "second", "RELU"), 8, "head", bias=np.zeros(8)))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("mixed"), normalizing(), rows_of_unlike_size(80, 0))
    return job, job.run(effort="fast")


def test_int8_is_kept_where_it_is_good(tmp_path):
    job = Job(tmp_path, mlp())
    result = job.run()
    assert (recipe_of(result), result.report.verdict) == ("int8", "good")
    assert not job.file(result).float_ops
    assert "kept int8" in note(result)


def test_a_model_that_int8_ruins_gets_a_good_file_of_the_same_size(mixed):
    job, result = mixed
    assert (recipe_of(result), result.report.verdict) == ("dynamic-int8", "good")
    assert job.file(result).matrix_types == {("float32", "int8")}
    assert job.file(result).sqnr(rows_of_unlike_size(32, 1)) > 25
    assert result.report.size <= 1.05 * job.run(recipe="dynamic-int8", effort="fast").report.size
    assert "int8 was not safely good" in note(result) and "--integer-only" in note(result)


def test_the_order_of_few_samples_changes_nothing(mixed):
    job, result = mixed
    order = np.random.default_rng(3).permutation(80)
    assert job.run({"x": job.data["x"][order]}, effort="fast").to_bytes() == result.to_bytes()


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "int8"},
        {"io": "int8"},
        {"integer_only": True},
        {"max_size": 10**6},
        {"target": "micro"},
    ],
)
def test_whoever_asks_for_something_starts_from_int8(mixed, options, monkeypatch):
    monkeypatch.setattr("quantkit.report.advice._MOST_TRIED", 0)
    result = mixed[0].run(effort="fast", **options)
    assert recipe_of(result) == "int8"
    assert not any(text.startswith("No recipe") for text in result.report.notes)


def test_a_recipe_file_with_no_recipe_starts_from_int8(mixed, monkeypatch):
    monkeypatch.setattr("quantkit.report.advice._MOST_TRIED", 0)
    (path := mixed[0].folder / "empty.toml").write_text("version = 1\n")
    assert recipe_of(mixed[0].run(effort="fast", recipe=path)) == "int8"


def test_a_model_that_int8_splits_runs_in_one_piece(tmp_path):
    net = Net()
    x = net.input("x", (1, 16, 16, 16))
    for _ in range(3):
        x = net.op("PRELU", net.conv(net.depthwise(x), 16), net.normal(16, std=0.2))
    job = Job(tmp_path, net.model(x))
    result = job.run(effort="fast")
    assert result.report.verdict == "good"
    assert LiteRTSession(result.to_bytes()).division() == (1, {})
    assert "slow on a CPU" in note(result)
    check_plan_gives_it_again(job, result)


def check_plan_gives_it_again(job, result):
    result.save(job.folder / "out.tflite", plan=job.folder / "plan.json")
    assert json.loads((job.folder / "plan.json").read_text())["recipe"] == recipe_of(result)
    again = job.run(plan=job.folder / "plan.json")
    assert again.to_bytes() == result.to_bytes()
    assert recipe_of(again) == recipe_of(result)


def spiked(count, seed, width=128):
    """One value in each row, in any column, is 200 times the others."""
    generator = np.random.default_rng(seed)
    x = f32(generator.normal(size=(count * 4, width)))
    x[np.arange(len(x)), generator.integers(width, size=len(x))] = 300
    return {"x": x.reshape(count, 4, width)}


def test_only_the_layer_that_needs_float_arithmetic_gets_it(tmp_path):
    net = Net()
    picked = net.dense(net.input("x", (1, 4, 128)), 128, "pick", weights=np.eye(128))
    x = net.op("TANH", picked)
    job = Job(tmp_path, net.model(net.dense(net.dense(x, 256, "wide"), 128, "head")), spiked(80, 0))
    result = job.run()
    weights = [node.input(1).dtype for node in job.file(result).nodes("FULLY_CONNECTED")]
    assert (result.report.verdict, weights) == ("good", ["float32", "int8", "int8"])
    assert job.file(result).sqnr(spiked(32, 1)) > 25
    check_plan_gives_it_again(job, result)


def test_int8_stays_in_the_part_that_it_suits(tmp_path, monkeypatch):
    # Left to itself, the search for int8 would widen this layer too.
    monkeypatch.setattr("quantkit.planner.builder.PlanBuilder.can_widen", False)
    net = Net()
    x = net.input("x", (1, 32, 32, 32))
    for _ in range(3):
        x = net.conv(x, 32, activation="RELU")
    x = net.conv(x, 8, name="head", gain=np.geomspace(1, 1000, 8).reshape(-1, 1, 1, 1))
    job = Job(tmp_path, net.model(x))
    monkeypatch.setattr(default, "_LARGEST", 1.5)
    result = job.run()
    types = [node.input(0).dtype for node in job.file(result).nodes("CONV_2D")]
    assert (recipe_of(result), result.report.verdict) == ("int8", "good")
    assert types == ["int8"] * 3 + ["float32"]
    check_plan_gives_it_again(job, result)


def test_where_no_file_is_good_the_most_accurate_is_written_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("quantkit.report.advice._MOST_TRIED", 0)
    net = Net()
    x = net.dense(net.dense(net.input("x", (1, 4, 256)), 256, "first"), 8, "second")
    job = Job(tmp_path, net.model(net.op("SIN", net.op("MUL", x, 40))))
    result = job.run()
    assert result.report.verdict != "good" and "most accurate" in note(result)
    dynamic = job.run(recipe="dynamic-int8")
    assert job.file(result).sqnr() > job.file(dynamic).sqnr() + 2
    assert result.report.size <= 1.05 * dynamic.report.size


def test_a_slow_file_is_told_the_ops_to_blame(tmp_path):
    result = Job(tmp_path, between_convolutions()).run(integer_only=True, effort="fast")
    result._verification.float_latency_ms, result._verification.latency_ms = 1.0, 3.0
    (warning,) = (text for text in result.report.warnings if "slower than float" in text)
    assert "XNNPACK declines 1 PRELU, which splits it into 2 pieces" in warning
    assert "weights-int8" not in warning


def test_slow_dynamic_layers_are_named_and_weights_int8_is_offered(tmp_path):
    job = Job(tmp_path, mlp())

    def warning(recipe):
        result = job.run(recipe=recipe, effort="fast")
        result._verification.float_latency_ms, result._verification.latency_ms = 1.0, 3.0
        return next(text for text in result.report.warnings if "slower than float" in text)

    text = warning("dynamic-int8")
    assert "3 dynamic-int8 FULLY_CONNECTED" in text and "--recipe weights-int8" in text
    assert "--recipe weights-int8" not in warning("dynamic-int4")


def test_a_plan_replays_what_only_int8_would_respell(tmp_path):
    net = Net()
    x = mish(net, net.conv(net.input("x", (1, 16, 16, 8)), 8))
    x = net.op("PRELU", net.op("SQUARE", x), net.normal(8, std=0.2))
    job = Job(tmp_path, net.model(net.conv(x, 8, name="last")))
    result = job.run(effort="fast")
    assert recipe_of(result) != "int8" and not job.file(result).nodes("EXP")
    check_plan_gives_it_again(job, result)


def test_weights_int8_wins_where_integer_layers_save_little(tmp_path):
    net = Net()
    x = net.input("x", (1, 16, 16, 8))
    for _ in range(4):
        x = net.op("PRELU", net.depthwise(x), net.normal(8, std=0.2))
    x = net.conv(net.add("MEAN", [x, np.int32([1, 2])], (1, 1, 1, 8), keep_dims=True), 2048)
    job = Job(tmp_path, net.model(x))
    result = job.run(effort="fast")
    assert (recipe_of(result), result.report.verdict) == ("weights-int8", "good")
    assert job.file(result).matrix_types == {("float32", "float32")}


def test_int8_with_float_ops_by_choice_is_held_to_the_size_of_a_mixture(tmp_path, monkeypatch):
    net = Net()
    x = net.input("x", (1, 8, 8, 32))
    for _ in range(3):
        x = net.conv(x, 32, 3, activation="RELU")
    job = Job(tmp_path, net.model(net.op("HARD_SWISH", x)))
    monkeypatch.setattr(default._Chooser, "_cost_without_ranges", 1e9)
    assert job.file(job.run(recipe="int8", effort="fast")).float_ops == ["HARD_SWISH"]
    monkeypatch.setattr(default, "_LARGEST", 1.0)
    assert recipe_of(job.run(effort="fast")) == "dynamic-int8"
    monkeypatch.setattr(default, "_LARGEST", 1.5)
    assert recipe_of(job.run(effort="fast")) == "int8"
