"""The float model runs once on each sample."""

from collections import Counter

import pytest

import quantkit
from quantkit.calibrator import outputs
from quantkit.calibrator.gathering.collector import Lane
from quantkit.execution import Program, lanes, threads
from quantkit.ir import GraphBuilder, Model
from tests.front import models
from tests.front.test_next_step import detector, prepare
from tests.front.test_resuming import interrupt_at


@pytest.fixture
def float_runs(monkeypatch):
    counts, run, observe = Counter(), Program.run, Lane.observe

    def counted_run(program, signature, feed):
        if program._path.name == "float.tflite":
            counts["whole", feed["x"].tobytes()] += 1
        return run(program, signature, feed)

    def counted_observe(lane, sample):
        counts["calibrated", sample.feed["x"].tobytes()] += 1
        observe(lane, sample)

    monkeypatch.setattr(Program, "run", counted_run)
    monkeypatch.setattr(Lane, "observe", counted_observe)
    return counts


def times(counts, how):
    return [count for (kind, _), count in counts.items() if kind == how]


def test_outputs_from_calibration_give_the_same_file_and_figures(folder, float_runs, monkeypatch):
    def quantize():
        float_runs.clear()
        result = quantkit.quantize("model.tflite", models.samples(200), recipe="int8")
        return result, sum(times(float_runs, "whole"))

    sharing, few = quantize()
    monkeypatch.setattr(outputs, "_MOST_BYTES", 0)
    running, many = quantize()
    assert few == 20 and many > 128
    assert sharing.to_bytes() == running.to_bytes()
    assert sharing.report.sqnr_db == pytest.approx(running.report.sqnr_db, abs=1e-3)


def test_a_checkpoint_holds_the_outputs_too(folder, float_runs):
    interrupt_at("Planning")
    float_runs.clear()
    result = quantkit.quantize("model.tflite", "data.npz", recipe="w4a8", checkpoint="saved")
    held_out = result.report.to_dict()["samples"]["count"]
    assert len(times(float_runs, "whole")) == held_out


def test_lanes_give_the_same_file_and_figures(folder, monkeypatch):
    def quantize(cores):
        monkeypatch.setattr(lanes, "usable_cores", lambda: cores)
        result = quantkit.quantize("model.tflite", "data.npz", recipe="int8")
        return result.to_bytes(), result.report.sqnr_db, result.report.verdict

    monkeypatch.setattr(threads, "_WORTH_THREADS", 0)
    assert quantize(1) == quantize(3)


def test_advice_is_tried_on_the_calibration_of_the_run(folder, float_runs):
    x = prepare(detector())
    result = quantkit.quantize("float.tflite", x, recipe="int8", io="int8", effort="fast")
    assert "When tried" in result.report.to_text()
    assert times(float_runs, "calibrated") == [1] * 180


def test_a_verdict_takes_no_output_from_a_respelled_model(folder, float_runs):
    b = GraphBuilder()
    hidden = models.dense(b, b.input("x", (1, 32)), 8, "hidden")
    model = Model.of(b.finish(b.add("GELU", [hidden], (1, 8), name="y")))
    path = models.write(model, folder / "gelu.tflite")
    result = quantkit.quantize(path, models.samples(200), target="micro", effort="fast")
    assert "GELU" not in {layer.op for layer in result.report.layers}
    assert len(times(float_runs, "whole")) > 100
