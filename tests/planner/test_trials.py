"""Candidates run on the target's runtime, and only their own faults count against them."""

import signal

import pytest

from quantkit.execution import LITERT, MICRO, Program
from quantkit.execution.failure import HostFailure
from quantkit.working.request import Budget
from tests.planner.kit import mlp, quantized


@pytest.fixture
def on_load(monkeypatch):
    def on_load(action):
        load = Program.load

        def watched(program, model, name="model.tflite"):
            load(program, model, name)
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
