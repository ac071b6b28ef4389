import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from quantkit import progress
from quantkit.calibrator import Calibrator, calibration, checkpoint
from quantkit.errors import QuantkitError
from quantkit.execution.stepping import Probe
from quantkit.ir import GraphBuilder, Model
from tests.calibrator import models
from tests.calibrator.models import ROW, f32, model_of, normal, sample, seen, statistics
from tests.planner.kit import Net

LARGEST = float(np.finfo(np.float32).max)


def test_large_tensors_have_exact_extremes_on_any_number_of_cores(monkeypatch):
    model, x = models.convolutions(), normal(7, 96, 96, 3)
    results = []
    for cores in (1, 2, 8):
        monkeypatch.setattr(calibration, "usable_cores", lambda cores=cores: cores)
        results.append(statistics(model, x))
    assert results[0] == results[1] == results[2]
    for name, values in seen(Probe(model), *(sample(x=image[None]) for image in x)).items():
        rows, stats = np.reshape(values, (-1, values[0].shape[-1])), results[0][name]
        assert stats.count == rows.size
        assert_array_equal(stats.channel_min, rows.min(axis=0))
        assert_array_equal(stats.channel_max, rows.max(axis=0))
        assert_allclose(stats.channel_mean, rows.mean(axis=0), atol=0.1 * rows.std())


@pytest.mark.parametrize("shape", [(4,), (128, 128)])
@pytest.mark.parametrize(("op", "bad", "word"), [("SQRT", -1, "NaN"), ("EXP", 200, "infinity")])
def test_a_value_that_is_not_finite_names_its_sample_and_tensor(shape, op, bad, word):
    x = np.ones((5, *shape), np.float32)
    x[3].flat[-2] = bad
    with pytest.raises(QuantkitError, match=f"Sample 3 gives {word} in tensor 'y'"):
        statistics(models.unary(op, shape=(1, *shape)), x)


@pytest.mark.parametrize("mask", [-np.inf, -LARGEST])
def test_an_attention_mask_is_recorded_as_the_largest_float(mask):
    def build(b, x):
        for name in ("causal", "padded"):
            x = b.add("ADD", [x, f32([0, 0, 0, mask])], ROW, name=name)
        return b.add("SOFTMAX", [x], ROW, name="y", beta=1.0)

    stats = statistics(model_of(build), normal(3, 4))
    assert (stats["padded"].min, stats["padded"].max) == (-LARGEST, normal(3, 4)[:, :3].max())
    assert stats["y"].min == 0


def test_other_infinities_are_not_taken_for_masks():
    def overflowing(b, x):
        scores = b.add("EXP", [x], ROW, name="scores")
        masked = b.add("ADD", [scores, f32([0, 0, 0, -np.inf])], ROW)
        return b.add("SOFTMAX", [masked], ROW, beta=1.0)

    with pytest.raises(QuantkitError, match="infinity in tensor 'scores'"):
        statistics(model_of(overflowing), f32([[200, 0, 0, 0]]))
    with pytest.raises(QuantkitError, match="infinity in tensor 'y'"):
        statistics(models.unary("ADD", [0, 0, 0, -np.inf]), normal(1, 4))


def test_memory_does_not_grow_with_the_samples():
    model, peaks = models.unary("TANH", shape=(1, 64, 64)), []
    for count in (50, 500):
        x = normal(count, 64, 64)
        tracemalloc.start()
        statistics(model, x)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_batches_add_up_to_the_whole_and_snapshots_stay_put():
    model, x = models.convolutions(), normal(5, 96, 96, 3)
    calibrator = Calibrator(model)
    calibrator.observe(x[3:])
    early = calibrator.statistics()
    calibrator.observe({"x": x[:3]})
    assert calibrator.statistics() == statistics(model, x)
    assert early == statistics(model, x[3:])


def test_batches_continue_a_stream_until_it_is_reset():
    calibrator = Calibrator(models.running_sum())
    calibrator.observe(np.ones((2, 4)))
    calibrator.observe(np.ones((3, 4)))
    assert calibrator.statistics()["after"].max == 15
    calibrator.reset_state()
    calibrator.observe(-np.ones((2, 4)))
    assert calibrator.statistics()["after"].min == 8


def test_the_calibrator_feeds_state_pairs_back():
    b = GraphBuilder()
    model = Model.of(b.finish(b.add("ADD", [b.input("x", ROW), b.input("h", ROW)], ROW, name="y")))
    calibrator = Calibrator(model, state_pairs={"y": "h"})
    calibrator.observe({"x": np.ones((6, 4))})
    assert (calibrator.statistics()["h"].min, calibrator.statistics()["h"].max) == (0, 5)


def test_the_calibrator_refuses_misuse():
    with pytest.raises(QuantkitError, match=r"quantkit\.load"):
        Calibrator("saved_model/")
    calibrator = Calibrator(models.unary("SQRT"))
    with pytest.raises(QuantkitError, match="NaN"):
        calibrator.observe(f32([[1] * 4, [np.nan] * 4]))
    with pytest.raises(QuantkitError, match=r"no samples\. Call observe"):
        calibrator.statistics()
    calibrator.observe(np.ones((2, 4)))
    assert calibrator.statistics().sample_count == 2
    with pytest.raises(QuantkitError, match="Sample 2 gives NaN"):
        calibrator.observe(-np.ones((1, 4)))
    with pytest.raises(QuantkitError, match="part-way"):
        calibrator.statistics()


@pytest.mark.parametrize(("op", "weight"), [("SQRT", 1.0), ("ABS", np.nan)])
def test_one_nan_in_a_large_tensor_is_found(op, weight):
    net, weights = Net(), np.ones((8, 1, 1, 8), np.float32)
    weights[3, 0, 0, 3] = weight
    x = np.ones((2, 64, 64, 8), np.float32)
    x[1, 37, 11, 5] = -1
    model = net.model(net.conv(net.op(op, net.input("x", (1, 64, 64, 8))), 8, gain=weights))
    with pytest.raises(QuantkitError, match=f"Sample {int(op == 'SQRT')} gives (NaN|infinity)"):
        Calibrator(model).observe(x)


@pytest.fixture
def path(tmp_path, monkeypatch):
    """A checkpoint that is due after every sample."""
    monkeypatch.setattr(checkpoint, "_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "_SAVING_SHARE", np.inf)
    return tmp_path / "checkpoint"


def interrupt(model, data, path, after):
    def listener(stage, done, total):
        if done == after:
            raise KeyboardInterrupt

    with progress.listen(listener), pytest.raises(KeyboardInterrupt):
        statistics(model, data, checkpoint=path)


@pytest.mark.parametrize("build", [models.dense, models.running_sum, models.remembering_branch])
@pytest.mark.parametrize("after", [3, 5, 7])
def test_an_interrupted_calibration_resumes_to_the_same_result(build, after, path, tmp_path):
    streams = [tmp_path / "a.npy", tmp_path / "b.npy"]
    for seed, stream in enumerate(streams):
        np.save(stream, normal(5, 4, seed=seed))
    interrupt(build(), streams, path, after)
    reported = []
    with progress.listen(lambda stage, done, total: reported.append(done)):
        resumed = statistics(build(), streams, checkpoint=path)
    assert (min(reported), max(reported)) == (after, 10)
    assert resumed == statistics(build(), streams)
    assert not path.exists()


def test_a_checkpoint_of_other_work_is_refused_and_kept(path):
    interrupt(models.dense(), normal(6, 4), path, 2)
    with pytest.raises(QuantkitError, match="differs in the model"):
        statistics(models.dense(seed=1), normal(6, 4), checkpoint=path)
    with pytest.raises(QuantkitError, match="differs in the data"):
        statistics(models.dense(), normal(6, 4, seed=1), checkpoint=path)
    path.write_text("notes")
    with pytest.raises(QuantkitError, match="not a quantkit checkpoint"):
        statistics(models.dense(), normal(6, 4), checkpoint=path)
    assert path.read_text() == "notes"


def test_a_profiler_that_holds_on_to_frames_does_no_harm():
    """Dask's does so on every worker, and the frames' arguments are views of LiteRT's memory."""
    expected, frames = statistics(models.dense(), normal(3, 4)), []
    previous = sys.getprofile()
    sys.setprofile(lambda frame, event, argument: frames.append(frame))
    try:
        profiled = statistics(models.dense(), normal(3, 4))
    finally:
        sys.setprofile(previous)
    assert profiled == expected
