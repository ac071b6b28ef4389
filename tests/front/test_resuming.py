"""`quantize --checkpoint`, and what a long run shows on its way."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit import progress
from quantkit.calibrator.gathering.collector import Collector
from quantkit.cli import display
from quantkit.planner.search.trial import Trial
from quantkit.planner.weights.fitting import WeightFitter
from tests.front import models

QUANTIZE = "quantize model.tflite --data data.npz -o q.tflite --recipe w4a8"


def quantize(**options):
    return quantkit.quantize("model.tflite", "data.npz", **{"recipe": "w4a8"} | options)


def interrupt_at(wanted, **options):
    def listener(stage, done, total):
        if stage == wanted:
            raise KeyboardInterrupt

    with progress.listen(listener), pytest.raises(KeyboardInterrupt):
        quantize(checkpoint="saved", **options)


@pytest.fixture
def work(monkeypatch):
    """How often each slow step has run."""
    counts = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: counts.update([name]) or original(*a))

    for step in (Collector, "observe"), (Trial, "_pace"), (WeightFitter, "_fit_all"):
        count(*step)
    return counts


def test_a_resumed_run_redoes_no_finished_step_and_gives_the_same_file(folder, work):
    whole, steps = quantize(), Counter(work)
    assert len(steps) == 3
    work.clear()
    interrupt_at("Rounding weights")
    assert work["observe"] and work["_pace"]
    work["_fit_all"] = 0
    interrupt_at("Verifying")
    assert work <= steps
    work.clear()
    resumed = quantize(checkpoint="saved")
    assert not work
    assert (resumed.to_bytes(), resumed.report.notes) == (whole.to_bytes(), whole.report.notes)
    resumed.save("q.tflite")
    assert not Path("saved").exists()


def test_a_checkpoint_outlasts_an_unmet_requirement_and_a_damaged_step(run):
    assert "--require" in run(f"{QUANTIZE} --checkpoint saved --require good").stderr
    Path("saved").write_bytes(Path("saved").read_bytes()[:-50] + bytes(50))
    resumed = quantize(checkpoint="saved")
    resumed.save("saved")
    assert Path("saved").read_bytes() == quantize().to_bytes()


def test_half_a_step_is_dropped_and_other_options_take_only_what_holds(folder):
    interrupt_at("Verifying")
    Path("saved").write_bytes(Path("saved").read_bytes()[:-20])
    interrupt_at("Verifying", per_tensor=True)
    assert (
        quantize(checkpoint="saved", recipe="int8").to_bytes() == quantize(recipe="int8").to_bytes()
    )


def test_a_checkpoint_of_other_work_is_refused_and_kept(run):
    interrupt_at("Planning")
    np.savez("data.npz", x=models.samples(100, seed=1))
    Path("notes").write_text("Not a checkpoint, and of some length. " * 9)
    Path("empty").touch()
    for name, cause in {
        "saved": "differs in the data",
        "notes": "is not a quantkit",
        "empty": "is not a quantkit",
        "data.npz": "one of the inputs",
    }.items():
        before = Path(name).read_bytes()
        assert cause in run(f"{QUANTIZE} --checkpoint {name}").error
        assert Path(name).read_bytes() == before
    assert "Two outputs" in run(f"{QUANTIZE} --checkpoint q.tflite").error


def test_a_long_stage_shows_its_share_and_its_time_left(monkeypatch, capsys):
    clock = iter([100, 101, 140, 200, 300, 340])
    monkeypatch.setattr(display, "monotonic", lambda: next(clock))
    show = display.ProgressDisplay(live=False)
    # The first is resumed, and the last begins the stage anew.
    for done in 20, 21, 30, 95, 0, 50:
        show("Calibrating", done, 100)
    assert capsys.readouterr().err.splitlines() == [
        "Calibrating",
        "Calibrating 30/100 (30%), about 5 min left",
        "Calibrating 95/100 (95%), about 7 s left",
        "Calibrating 0/100 (0%)",
        "Calibrating 50/100 (50%), about 40 s left",
    ]
