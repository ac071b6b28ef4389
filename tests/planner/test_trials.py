"""Candidates run on the target's runtime, and only their own faults count against them."""

import math
import signal
from collections import Counter

import numpy as np
import pytest

from quantkit.data import open_dataset
from quantkit.execution import LITERT, MICRO, Program
from quantkit.execution.failure import HostFailure
from quantkit.fidelity import LIMIT_DB
from quantkit.planner.search import methods, trial
from quantkit.working.request import Budget
from tests.planner.kit import Net, mlp, noise, offset_chain, quantized


@pytest.fixture
def on_load(monkeypatch):
    def on_load(action):
        load = Program.load

        def watched(program, model, name="model.tflite", file=None):
            load(program, model, name, file)
            action(program, name)

        monkeypatch.setattr(Program, "load", watched)

    return on_load


@pytest.mark.parametrize(("target", "runtime"), [("cpu", LITERT), ("micro", MICRO)])
def test_trials_and_budgets_run_on_the_runtime_of_the_target(target, runtime, on_load):
    runtimes = {}
    on_load(lambda program, name: runtimes.setdefault(name, set()).add(program.runtime))
    result = quantized(mlp(16), target=target, budget=Budget(min_sqnr=20))
    assert runtimes == {"float.tflite": {LITERT}, "candidate.tflite": {runtime}}
    assert result.matrix_types == {("int8", "int8")}


def test_a_killed_trial_is_an_error_and_not_a_score(on_load):
    on_load(lambda program, name: name == "candidate.tflite" and program._worker._process.kill())
    with pytest.raises(HostFailure, match="killed"):
        quantized(mlp(16))


def test_a_stalled_trial_is_an_error_unless_the_model_has_a_loop(on_load):
    def stall(program, name):
        if name == "candidate.tflite":
            program._timeout_s = 0.05
            program._worker._process.send_signal(signal.SIGSTOP)

    on_load(stall)
    with pytest.raises(HostFailure, match="hung"):
        quantized(mlp(16))


@pytest.fixture
def runs(monkeypatch):
    """How often each file ran on each input. Trials go in laps, as for a large model."""
    counts, run = Counter(), Program.run

    def counted(program, signature, feed):
        counts[program._path.name, program._path.read_bytes(), feed["x"].tobytes()] += 1
        return run(program, signature, feed)

    monkeypatch.setattr(Program, "run", counted)
    monkeypatch.setattr(trial, "_WORK_FOR_LAPS", 0)
    return counts


def uneven_mlp():
    net, gains = Net(), np.geomspace(1, 300, 32, dtype=np.float32)
    x = net.dense(net.input("x", (1, 4, 32)), 32, "hidden", "RELU")
    x = net.dense(x, 32, "uneven", "RELU", weights=net.normal(32, 32, std=0.2) * gains[:, None])
    return net.model(net.dense(x, 8, "head", weights=net.normal(8, 32, std=0.2) / gains))


def test_a_trial_that_has_lost_is_stopped_and_the_winner_is_the_same(runs, monkeypatch):
    model = uneven_mlp()
    stopping = quantized(model, data=noise(model, 200))
    lengths = Counter(file for name, file, _ in runs if name == "candidate.tflite")
    assert min(lengths.values()) < 20 <= 40 <= max(lengths.values())
    stopped_early = runs.total()
    runs.clear()
    monkeypatch.setattr(methods, "_BEHIND_DB", (math.inf, math.inf))
    whole = quantized(model, data=noise(model, 200))
    assert stopped_early < runs.total()
    assert "equalization" in stopping.methods
    assert stopping.matrix_types == {("int8", "int8")}
    assert stopping.methods == whole.methods
    assert stopping.sqnr() == pytest.approx(whole.sqnr(), abs=0.5)


def test_methods_that_need_no_trial_are_dropped_if_they_lose_the_extremes(runs, monkeypatch):
    def standouts_db(tried, plan=None):
        layers = (plan or latest[-1]).layers.values()
        return 0.0 if any("bias-correction" in layer.methods for layer in layers) else 30.0

    def noted(tried, plan, bars=()):
        latest.append(plan)
        return pace(tried, plan, bars)

    latest, pace = [], trial.Trial.pace
    monkeypatch.setattr(trial.Trial, "pace", noted)
    monkeypatch.setattr(trial.Trial, "standouts_db", standouts_db)
    model = uneven_mlp()
    result = quantized(model, data=noise(model, 200))
    assert "equalization" in result.methods and "bias-correction" not in result.methods


def test_a_gain_on_later_samples_is_waited_for():
    """The leader read 30 dB until a rare sample took it to 10. No bar may ask for 36."""
    assert max(methods._bars([30.0, 30.0, 10.0], least=16.0)) < 16
    assert methods._bars([20.0, 22.0, 22.0], least=23.0) == [19.5, 22.25]


def test_the_trials_of_the_default_share_their_runs(runs):
    model = mlp(16)
    quantized(model, data=noise(model, 200), chooses=True)
    # An extreme sample may be a tuning sample too, or one of the fitted that are checked.
    tuning = Counter((name, file) for (name, file, _), count in runs.items() if count > 1)
    # The float model's outputs are those that calibration saw.
    assert {name for name, _, _ in runs} == {"candidate.tflite"}
    assert max(tuning.values(), default=0) <= 8


@pytest.mark.parametrize(("gain", "expected_db"), [(1, 0), (2, 0), (9, 10), (1e12, LIMIT_DB)])
def test_one_loud_sample_is_known_to_flatter_a_score(gain, expected_db):
    net = Net()
    model = net.model(net.dense(net.input("x", (1, 8)), 8, weights=np.eye(8), bias=np.zeros(8)))
    x = np.ones((10, 8), np.float32)
    x[3] *= gain
    with trial.open_trial(model, LITERT, open_dataset(x, model)) as tried:
        assert tried.flattery_db == pytest.approx(expected_db)


def test_a_flattered_score_does_not_end_the_widening_to_int16(monkeypatch):
    def int16_layers(flattery_db):
        monkeypatch.setattr(trial.Trial, "flattery_db", flattery_db)
        result = quantized(model, data=noise(model, 100), integer_only=True)
        assert result.float_ops == []
        return sum(types[0] == "int16" for types in result.matrix_types), result.sqnr()

    model = offset_chain(25)
    (none, plain_db), (some, wider_db) = int16_layers(0), int16_layers(20)
    assert none == 0 < some and wider_db > plain_db
