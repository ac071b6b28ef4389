"""Several workers for one model, and one worker for several programs."""

import numpy as np
import pytest

from quantkit.data import Sample
from quantkit.execution import LITERT, MICRO, Program, RuntimeFailure, lanes, threads
from quantkit.execution.spares import keeping_spares, start_spares
from tests.execution.models import KEY, WEIGHTS, X, accumulator, dense, endless_loop


def samples(count):
    return [Sample(KEY, {"x": X * (index + 1)}, index=index) for index in range(count)]


@pytest.fixture
def heavy(monkeypatch):
    monkeypatch.setattr(threads, "_WORTH_THREADS", 0)
    monkeypatch.setattr(lanes, "usable_cores", lambda: 3)


@pytest.mark.parametrize("runtime", [LITERT, MICRO], ids=lambda runtime: runtime.name)
def test_lanes_give_each_sample_its_outputs_in_order(heavy, runtime):
    with lanes.on_all_cores(dense(), runtime) as program:
        program.load(dense())
        found = list(program.stream(samples(40)))
        workers = [lane._worker for lane in program._lanes]
        assert sum(lane.slowest_run_s > 0 for lane in program._lanes) > 1
    assert [sample.index for sample, _ in found] == list(range(40))
    for sample, outputs in found:
        assert outputs["y"].dtype == np.float32
        np.testing.assert_allclose(outputs["y"], sample.feed["x"] @ WEIGHTS.T, atol=1e-4)
    assert [worker.is_alive() for worker in workers] == [False] * 3


@pytest.mark.parametrize("model", [accumulator, endless_loop])
def test_a_model_with_state_or_a_loop_has_one_worker(heavy, model):
    assert not isinstance(lanes.on_all_cores(model(), LITERT), lanes.Lanes)


def test_a_dead_lane_is_one_error_and_the_next_load_replaces_it(heavy):
    with lanes.on_all_cores(dense(), LITERT) as program:
        program.load(dense())
        program._lanes[-1]._worker._process.kill()
        with pytest.raises(RuntimeFailure, match="killed"):
            list(program.stream(samples(40)))
        program.load(dense())
        assert len(list(program.stream(samples(40)))) == 40


def test_lanes_that_were_left_in_a_stream_give_no_worker_back(heavy):
    with keeping_spares():
        with lanes.on_all_cores(dense(), LITERT) as program:
            program.load(dense())
            workers = [lane._worker for lane in program._lanes]
            next(stream := program.stream(samples(40)))
        assert not any(worker.is_alive() for worker in workers)
        stream.close()


def test_lanes_share_out_every_core(heavy):
    shares = [threads.lanes_for(dense(), cores) for cores in (1, 3, 6, 7)]
    assert shares == [[1], [1, 1, 1], [1, 1, 2, 2], [1, 2, 2, 2]]


def worker_of(runtime=LITERT):
    with Program(runtime) as program:
        program.load(accumulator())
        np.testing.assert_allclose(program.run(KEY, {"x": X})["total"], 1 + X)
        return program._worker


def test_a_spare_serves_the_next_program_afresh_and_ends_with_the_block():
    with keeping_spares():
        start_spares()
        first = worker_of()
        with keeping_spares():
            assert worker_of() is first
        assert first.is_alive()
    assert not first.is_alive()


def test_a_spare_that_has_died_or_has_hosted_another_runtime_is_not_used():
    with keeping_spares():
        first = worker_of()
        first._process.kill()
        first._process.wait()
        assert worker_of() is not first
        assert not worker_of(MICRO).is_alive()
