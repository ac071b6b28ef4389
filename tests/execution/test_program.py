import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from quantkit.errors import QuantkitError
from quantkit.execution import LITERT, MICRO, Program, RuntimeFailure
from quantkit.ir import GraphBuilder, Model
from tests.execution.models import (
    KEY,
    WEIGHTS,
    X,
    accumulator,
    dense,
    endless_loop,
    integer_sum,
    saved,
)

ZERO = {"x": np.zeros(1, np.float32)}


@pytest.fixture(scope="module", params=[LITERT, MICRO], ids=lambda runtime: runtime.name)
def session(request):
    with Program(request.param) as isolated:
        yield isolated


def test_one_child_runs_one_file_after_another(session, tmp_path):
    session.load_file(saved(dense(), tmp_path))
    child = session._worker
    np.testing.assert_allclose(session.run(KEY, {"x": X})["y"], X @ WEIGHTS.T, atol=1e-6)
    assert 0 < session.latency_ms(KEY, {"x": X}) < np.inf
    session.load_file(saved(accumulator(), tmp_path))
    np.testing.assert_allclose(session.run(KEY, {"x": X})["total"], 1 + X)
    assert session._worker is child


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_quantized_inputs_and_outputs_are_real_values(session, tmp_path, dtype):
    session.load_file(saved(integer_sum(dtype), tmp_path))
    y = session.run(KEY, {"a": X * 0.5, "b": X * -1.5})["y"]
    assert y.dtype == session.zeros(KEY)["a"].dtype == np.float32
    np.testing.assert_allclose(y, -X, atol=3 / np.iinfo(dtype).max)


@pytest.mark.parametrize("dtype", ["float32", "int8", "int16"])
def test_variables_carry_over_until_reset(session, tmp_path, dtype):
    session.load_file(saved(accumulator(dtype), tmp_path))
    feed = {"x": np.full((1, 8), 0.5, np.float32)}
    assert [session.run(KEY, feed)["total"][0, 0] for _ in range(3)] == [1.5, 2.0, 2.5]
    session.reset()
    assert session.run(KEY, feed)["total"][0, 0] == 1.5


def test_wrong_names_are_explained(session, tmp_path):
    path = saved(dense(), tmp_path)
    session.load_file(path)
    with pytest.raises(RuntimeFailure, match=r"inputs are \['x'\], but it was given \['z'\]"):
        session.run(KEY, {"z": X})
    session.load_file(path)
    with pytest.raises(RuntimeFailure, match="no signature 'other'"):
        session.run("other", {"x": X})


@pytest.mark.parametrize("content", [None, b"", b"not a model at all"])
def test_a_file_that_is_no_model_is_named(tmp_path, content):
    path = tmp_path / "broken.tflite"
    if content is not None:
        path.write_bytes(content)
    with Program() as session, pytest.raises(RuntimeFailure, match=r"loading broken\.tflite"):
        session.load_file(path)


def test_a_runtime_error_quotes_the_runtime_and_prints_nothing(tmp_path, capfd):
    builder = GraphBuilder()
    y = builder.add("GELU", [builder.input("x", (1, 8))], (1, 8))
    with Program(MICRO) as session, pytest.raises(RuntimeFailure, match="GELU"):
        session.load_file(saved(Model.of(builder.finish(y)), tmp_path))
    assert capfd.readouterr() == ("", "")


def test_a_crash_is_an_error_and_the_next_load_starts_again(tmp_path):
    path = saved(dense(), tmp_path)
    with Program() as session:
        session.load_file(path)
        session._worker._process.send_signal(signal.SIGSEGV)
        with pytest.raises(RuntimeFailure, match=r"LiteRT crashed .* Segmentation fault"):
            session.run(KEY, {"x": X})
        with pytest.raises(RuntimeFailure, match="No file is loaded"):
            session.run(KEY, {"x": X})
        session.load_file(path)
        assert session.run(KEY, {"x": X})["y"].shape == (1, 4)


def test_an_endless_loop_times_out(tmp_path, monkeypatch):
    monkeypatch.setattr("quantkit.execution.program._LEAST_PATIENCE_S", 0.1)
    with Program() as session:
        session.load_file(saved(endless_loop(), tmp_path))
        session.limit_loops(1e-4)
        with pytest.raises(RuntimeFailure, match=r"hung while running.*0\.2 seconds.*recipe rule"):
            session.run(KEY, ZERO)


def test_ctrl_c_stops_a_busy_child(tmp_path):
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with Program() as session:
        session.load_file(saved(endless_loop(), tmp_path))
        process, thread = session._worker._process, threading.get_ident()
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, signal.pthread_kill, (thread, signal.SIGUSR1)).start()
            session.run(KEY, ZERO)
        assert process.poll() is not None
    signal.signal(signal.SIGUSR1, previous)


def _is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("runtime, start", [("micro", "run"), ("litert", "start")])
def test_a_busy_child_dies_with_an_unguarded_script(tmp_path, runtime, start):
    script = f"""
import os, threading
from quantkit.execution import LITERT, MICRO, Program

def work():
    session = Program({runtime.upper()})
    session.load_file({str(saved(endless_loop(), tmp_path))!r})
    print(session._worker._process.pid, flush=True)
    threading.Timer(0.2, os._exit, (0,)).start()
    session.run({KEY!r}, session.zeros({KEY!r}))

threading.Thread(target=work).{start}()
"""
    child = int(subprocess.check_output([sys.executable, "-c", script]))
    for _ in range(600):
        if not _is_running(child):
            return
        time.sleep(0.05)
    os.kill(child, signal.SIGKILL)
    pytest.fail("the child outlived its parent")


def test_the_working_folder_does_not_shadow_modules(tmp_path, monkeypatch):
    path = saved(dense(), tmp_path)
    (tmp_path / "numpy.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    with Program() as session:
        session.load_file(Path(path.name))
        assert session.run(KEY, {"x": X})["y"].shape == (1, 4)


def test_large_and_empty_arrays_cross_and_peak_memory_is_per_file(tmp_path):
    big = np.random.default_rng(0).random((1_000_000, 8), np.float32)
    with Program() as session:
        session.load_file(saved(dense(batch=-1), tmp_path))
        for x in big, big[::-1000], big[:0]:
            y = session.run(KEY, {"x": x})["y"]
            np.testing.assert_allclose(y, x @ WEIGHTS.T, atol=1e-5)
            assert y.flags.writeable
        peak = session.peak_memory()
        session.load_file(saved(dense(), tmp_path))
        assert peak > big.nbytes
        assert sys.platform != "linux" or session.peak_memory() < peak - big.nbytes
        assert session.arena_bytes() is None


@pytest.mark.parametrize("constants", ["appended", "separate"])
def test_constants_outside_the_flatbuffer(tmp_path, constants):
    path = saved(dense(batch=-1), tmp_path, constants)
    with Program() as session:
        session.load_file(path)
        for x in X, np.repeat(X, 3, axis=0), X:
            np.testing.assert_allclose(session.run(KEY, {"x": x})["y"], x @ WEIGHTS.T, atol=1e-6)
    with Program(MICRO) as session, pytest.raises(RuntimeFailure, match="only inline constants"):
        session.load_file(path)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_separate_constants_with_quantized_inputs_and_state(tmp_path, dtype):
    with Program() as session:
        session.load_file(saved(accumulator(dtype), tmp_path, "separate"))
        feed = {"x": np.full((1, 8), 0.5, np.float32)}
        assert [session.run(KEY, feed)["total"][0, 0] for _ in range(2)] == [1.5, 2.0]


@pytest.mark.parametrize("model", [integer_sum(size=5000), accumulator("int8")])
def test_the_arena_size_is_the_smallest_that_works(tmp_path, model):
    path = saved(model, tmp_path)
    with Program(MICRO) as session:
        session.load_file(path)
        feed, arena = session.zeros(KEY), session.arena_bytes()
        expected = session.run(KEY, feed)
        assert arena > sum(value.size for value in (*feed.values(), *expected.values()))
        session.load_file(path, None, arena)
        np.testing.assert_equal(session.run(KEY, feed), expected)
        with pytest.raises(RuntimeFailure):
            session.load_file(path, None, arena - 16)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tflite_micro", None)
    with pytest.raises(QuantkitError, match=r'pip install "\.\[micro\]"'):
        Program(MICRO)


def test_a_platform_with_no_wheel_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tflite_micro", None)
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    with pytest.raises(
        QuantkitError, match="only for Linux on x86_64, and this is Darwin on arm64"
    ):
        Program(MICRO)


def test_a_model_is_loaded_from_a_file_that_is_then_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with Program() as program:
        program.load(accumulator())
        program.load(dense())
        assert len(list(tmp_path.rglob("*.tflite"))) == 1
        np.testing.assert_allclose(program.run(KEY, {"x": X})["y"], X @ WEIGHTS.T, atol=1e-6)
    assert list(tmp_path.iterdir()) == []
