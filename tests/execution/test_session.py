import subprocess
import sys
from types import SimpleNamespace

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as fb

from quantkit.execution import RuntimeFailure
from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.execution.stream import run_stream
from quantkit.exporter import export
from quantkit.ir import GraphBuilder, Model
from tests.execution.models import KEY, WEIGHTS, X, accumulator, dense, integer_sum, saved


def _session(model):
    return LiteRTSession(export(model).to_bytes())


def _sample(stream, **feed):
    feed = {name: np.full((1, 8), value, np.float32) for name, value in feed.items()}
    return SimpleNamespace(signature=KEY, feed=feed, stream=stream)


def _running_sum():
    builder = GraphBuilder()
    x, state = builder.input("x", (1, 8)), builder.input("state", (1, 8))
    return Model.of(builder.finish(builder.add("ADD", [x, state], (1, 8), name="next")))


def test_litert_prints_nothing(tmp_path):
    script = f"""
from pathlib import Path
from quantkit.execution.runtimes.litert import LiteRTSession
session = LiteRTSession(Path({str(saved(dense(), tmp_path))!r}))
session.run({KEY!r}, session.zeros({KEY!r}))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert done.stdout + done.stderr == b""


def test_a_file_without_signatures_runs_by_tensor_names():
    file, builder = fb.ModelT.InitFromPackedBuf(export(dense(-1)).to_bytes()), flatbuffers.Builder()
    file.signatureDefs = None
    builder.Finish(file.Pack(builder), b"TFL3")
    x = np.repeat(X, 3, axis=0)
    y = LiteRTSession(bytes(builder.Output())).run(KEY, {"x": x})["y"]
    np.testing.assert_allclose(y, x @ WEIGHTS.T, atol=1e-6)


def test_an_output_that_comes_out_empty_is_returned():
    builder = GraphBuilder()
    x = builder.input("x", (1, 8))
    high = builder.add("GREATER", [x, np.float32(0.9)], (1, 8), "bool", name="high")
    found = builder.add("WHERE", [high], (-1, 2), "int64", name="found")
    session = _session(Model.of(builder.finish(found, high)))
    for x, count in (X * 0, 0), (X, 1), (X * 0, 0):
        outputs = session.run(KEY, {"x": x})
        assert (outputs["found"].shape, outputs["high"].sum()) == ((count, 2), count)


def test_inputs_out_of_range_saturate():
    y = _session(integer_sum()).run(KEY, {"a": np.full((1, 8), 50.0), "b": np.zeros((1, 8))})["y"]
    np.testing.assert_allclose(y, 1, atol=0.02)


def test_separate_constants_are_refused_in_process(tmp_path):
    with pytest.raises(RuntimeFailure, match="CompiledModel"):
        LiteRTSession(saved(dense(), tmp_path, "separate"))


def test_each_stream_starts_from_a_fresh_state():
    session, samples = _session(accumulator()), [_sample(stream, x=2) for stream in (0, 0, 1, 1)]
    for _ in range(2):
        assert [out["total"][0, 0] for _, out in run_stream(session, samples, {})] == [3, 5, 3, 5]


def test_state_pairs_start_at_zero_or_as_given_and_are_fed_back():
    samples = [_sample(0, x=2), _sample(0, x=2), _sample(1, x=1, state=7), _sample(1, x=1, state=7)]
    outputs = run_stream(_session(_running_sum()), samples, {"next": "state"})
    assert [out["next"][0, 0] for _, out in outputs] == [2, 4, 8, 9]
