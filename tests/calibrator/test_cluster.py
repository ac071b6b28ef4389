"""Against real Dask processes, all on the loopback interface."""

import json
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial

import numpy as np
import psutil
import pytest
from distributed import Client

import quantkit
from quantkit import progress
from quantkit.calibrator import checkpoint
from quantkit.calibrator.shards import shards
from quantkit.data import open_dataset
from quantkit.errors import QuantkitError
from quantkit.execution import Program, cluster
from quantkit.execution.stepping.segment import Segment
from quantkit.exporter import export
from quantkit.mathematics.moments import Moments
from quantkit.planner.weights import replay
from tests.calibrator import models
from tests.calibrator.models import normal, statistics
from tests.decoders.checkpoints import write_checkpoint
from tests.decoders.texts import prose
from tests.planner.kit import Net

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def start(self, *arguments):
        command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK]
        process = subprocess.Popen(command, cwd=self.folder, stderr=subprocess.DEVNULL)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def start_scheduler(self):
        file = self.folder / "scheduler.json"
        self.scheduler = self.start("scheduler", "--port", "0", "--scheduler-file", str(file))
        while not (file.exists() and file.read_text().endswith("}")):
            assert self.scheduler.poll() is None
            time.sleep(0.05)
        self.address = json.loads(file.read_text())["address"]

    def start_workers(self, count, beside=0):
        options = ["--no-nanny", "--nthreads", "1", "--local-directory", str(self.folder)]
        self.workers = [self.start("worker", self.address, *options) for _ in range(count)]
        with Client(self.address) as client:
            client.wait_for_workers(count + beside, timeout=120)


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("dask")) as running:
        running.start_scheduler()
        running.start_workers(2)
        yield running


def streams(folder, lengths):
    for seed, length in enumerate(lengths):
        np.save(folder / f"{seed}.npy", normal(length, 4, seed=seed))
    return [folder / f"{seed}.npy" for seed in range(len(lengths))]


def after_first_result(action):
    pending = [action]

    def listener(stage, done, total):
        if 0 < done < total and pending:
            pending.pop()()

    return progress.listen(listener)


def test_shards_cut_between_streams_and_replay_a_begun_one(tmp_path):
    dataset = open_dataset(streams(tmp_path, [6, 2, 3]), models.running_sum())

    def cut(done, stateful):
        found = shards(dataset, np.isin(np.arange(11), done), stateful, workers=2)
        return [(s.lead_in.tolist(), s.positions.tolist()) for s in found]

    assert cut([], True) == [([], [0, 1, 2, 3, 4, 5]), ([], [6, 7]), ([], [8, 9, 10])]
    assert cut([0, 1, 2, 3, 6, 7], True) == [([0, 1, 2, 3], [4, 5]), ([], [8, 9, 10])]
    assert cut([0, 4], False) == [([], p) for p in ([1, 2], [3], [5, 6], [7, 8], [9, 10])]


def test_streams_with_state_give_equal_statistics(dask, tmp_path):
    model, data = models.remembering_branch(), streams(tmp_path, [30, 2, 9, 1])
    assert statistics(model, data, scheduler=dask.address) == statistics(model, data)


def test_a_bad_sample_on_a_worker_is_named(dask):
    x = np.ones((30, 4), np.float32)
    x[17] = -1
    with pytest.raises(QuantkitError, match="Sample 17 gives NaN in tensor 'y'"):
        statistics(models.unary("SQRT"), x, scheduler=dask.address)


def test_a_checkpoint_from_the_cluster_resumes_in_one_process(dask, tmp_path, monkeypatch):
    def stop():
        raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "_INTERVAL_SECONDS", 0)
    model, x, path = models.dense(), normal(40, 4), tmp_path / "checkpoint"
    with after_first_result(stop), pytest.raises(KeyboardInterrupt):
        statistics(model, x, scheduler=dask.address, checkpoint=path)
    assert path.exists()
    assert statistics(model, x, checkpoint=path) == statistics(model, x)


@pytest.fixture
def convolutions(tmp_path):
    """With enough work for its replay to be cut into shards."""
    net = Net()
    x = net.conv(net.input("x", (1, 32, 32, 32)), 48, 3, "first", "RELU")
    x = net.conv(net.conv(x, 48, 3, "second", "RELU"), 8, name="third")
    export(net.model(x)).write(tmp_path / "model.tflite")
    return partial(quantkit.quantize, tmp_path / "model.tflite", normal(30, 32, 32, 32))


def test_trials_and_rounding_run_on_the_workers_and_give_the_same_file(
    dask, convolutions, monkeypatch
):
    alone = convolutions(recipe="w4a8")
    assert any("compensated-rounding" in layer.methods for layer in alone.report.layers)
    # The workers have their own.
    monkeypatch.setattr(Segment, "run", lambda *_: pytest.fail("It ran in this process."))
    monkeypatch.setattr(replay, "record", in_this_process(replay.record, monkeypatch))
    loaded, load = [], Program.load
    monkeypatch.setattr(Program, "load", lambda *a: loaded.append(a[2]) or load(*a))
    assert convolutions(recipe="w4a8", scheduler=dask.address).to_bytes() == alone.to_bytes()
    assert not loaded
    with Client(dask.address) as client:
        assert not any(client.run(lambda: psutil.Process().children()).values())


def in_this_process(function, monkeypatch, run=Segment.run):
    def allowed(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(Segment, "run", run)
            return function(*arguments)

    return allowed


def test_a_decoder_gives_the_same_file(dask, tmp_path):
    write_checkpoint(tmp_path / "model")
    job = partial(quantkit.quantize, tmp_path / "model", [prose(600)], recipe="dynamic-int4")
    shared = job(context=96, scheduler=dask.address)
    assert not any("No Dask cluster" in note for note in shared.report.notes)
    assert shared.to_bytes() == job(context=96).to_bytes()


def test_a_worker_that_dies_while_weights_are_rounded_costs_only_time(dask, convolutions):
    def listener(stage, done, total):
        if (stage, done) == ("Rounding weights", 1):
            doomed.kill()

    doomed = dask.workers[0]
    with progress.listen(listener):
        shared = convolutions(recipe="w4a8", scheduler=dask.address)
    assert doomed.wait(timeout=30) != 0
    dask.start_workers(1, beside=1)
    assert shared.to_bytes() == convolutions(recipe="w4a8").to_bytes()


def test_ending_a_worker_loses_no_sample_and_counts_none_twice(dask, tmp_path):
    model, path = models.convolutions(), tmp_path / "images.npy"
    np.save(path, normal(120, 96, 96, 3))
    with after_first_result(dask.workers[0].kill):
        stats = statistics(model, path, scheduler=dask.address)
    assert dask.workers[0].wait(timeout=30) != 0
    assert (stats.sample_count, stats["x"].count) == (120, 120 * 96 * 96 * 3)
    assert stats == statistics(model, path)


def test_a_scheduler_without_workers_or_that_goes_away_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_WORKERLESS_SECONDS", 0.2)
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 2)
    with Cluster(tmp_path) as dask:
        dask.start_scheduler()
        with pytest.raises(QuantkitError, match="no workers"):
            statistics(models.dense(), normal(40, 4), scheduler=dask.address)
        dask.start_workers(1)
        with after_first_result(dask.scheduler.kill), pytest.raises(QuantkitError, match="away"):
            statistics(models.dense(), normal(40, 4), scheduler=dask.address)


def test_local_workers_give_equal_statistics():
    model, x = models.convolutions(), normal(9, 96, 96, 3)
    assert statistics(model, x, workers=2) == statistics(model, x)


def test_arrays_come_back_aligned_or_their_sums_would_differ():
    shapes = [(1, 64, columns) for columns in (9, 147, 576, 577)]
    with cluster.on_cluster(1, None) as crew:
        found = crew.map(Moments, [np.ones(shape, np.float32) for shape in shapes])
    assert all(x.flags.aligned for moments in found for x in (moments.weights, *moments._sums))


def test_bad_cluster_options_are_refused(monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.2)
    model, x = models.dense(), normal(2, 4)
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unanswered.getsockname()[1]}"
        with pytest.raises(QuantkitError, match="Cannot reach"):
            statistics(model, x, scheduler=address)
        with pytest.raises(QuantkitError, match="not both"):
            statistics(model, x, scheduler=address, workers=2)
    with pytest.raises(QuantkitError, match="above 0"):
        statistics(model, x, workers=0)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(QuantkitError, match="pip install distributed"):
        statistics(model, x, workers=2)
