"""Verifying on another Python's runtime. Ours stands in for an old one, with a fault put in."""

import sys
from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit.execution import Program
from quantkit.execution.guest.program import Guest, GuestProgram
from quantkit.ir import Model, Signature
from tests.formats.graphs import dense_model, normal
from tests.front import models

QUICKLY = "quantize model.tflite -o q.tflite --data data.npz --effort fast"
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="It starts a script as a program.")
AS_VERSION_1_2 = """
import ai_edge_litert
from ai_edge_litert.interpreter import Interpreter
ai_edge_litert.__version__ = "1.2.0"
"""
WRONG = "read = Interpreter.get_tensor; Interpreter.get_tensor = lambda *a: read(*a)[..., ::-1]"


def python_with(code: str) -> Path:
    """A Python that runs this code before the script that it is given."""
    path = Path("old python").absolute()
    start = "sys.argv = sys.argv[2:]; runpy.run_path(sys.argv[0], run_name='__main__')"
    path.write_text(f"#!{sys.executable}\nimport os, runpy, sys\n{code}\n{start}\n")
    path.chmod(0o755)
    return path


def test_a_runtime_that_agrees_changes_no_figure(run):
    line = f"{QUICKLY} --recipe int8 --io int8 --json"
    usual = run(line).json
    both = run(f"{line} --oldest-runtime litert-1.2 --runtime-python '{sys.executable}'").json
    assert usual["runtime_python"] is None
    assert both["runtime_python"]["sqnr_db"] == both["sqnr_db"] == usual["sqnr_db"]
    assert any("LiteRT 1.2 itself was not run" in note for note in both["notes"])


def test_state_is_carried_and_reset_there(tmp_path):
    source = models.write(models.recurrent(), tmp_path / "recurrent.tflite")
    (signature,) = models.recurrent().signatures
    fed, state = signature.input_tensors()
    pairs = {next(name for name in signature.outputs if name != "score"): state}
    width = signature.input_tensors()[fed].shape[-1]
    streams = [{fed: models.samples(40, width, seed)} for seed in range(2)]
    options = {"recipe": "fp16", "state_pairs": pairs, "runtime_python": sys.executable}
    report = quantkit.quantize(source, streams, **options).report.to_dict()
    assert 40 < report["runtime_python"]["sqnr_db"] == report["sqnr_db"] < 200


def test_each_signature_runs_there_at_any_batch_size():
    graphs = dense_model(-1, 8).graphs[0], dense_model(-1, 4).graphs[0]
    model = Model(
        [Signature.from_tensor_names(g, key) for g, key in zip(graphs, "ab", strict=True)]
    )
    with Program() as ours, GuestProgram(Guest.at(sys.executable)) as theirs:
        ours.load(model)
        theirs.load(model)
        for signature in model.signatures:
            feed = {name: normal(3, t.shape[-1]) for name, t in signature.input_tensors().items()}
            np.testing.assert_equal(theirs.run(signature.key, feed), ours.run(signature.key, feed))


@posix_only
def test_the_verdict_is_the_worse_of_the_two(run):
    python = python_with(AS_VERSION_1_2 + WRONG)
    report = run(f"{QUICKLY} --recipe dynamic-int4 --runtime-python '{python}' --json").json
    assert (report["verdict"], report["worst_layers"]) == ("ruined", [])
    assert report["runtime_python"]["runtime"] == "ai-edge-litert 1.2.0"
    assert any("int4 weights in blocks" in warning for warning in report["warnings"])
    command = report["next_step"]["command"]
    assert "--recipe dynamic-int8" in command
    assert "--oldest-runtime litert-1.2" in command


@posix_only
@pytest.mark.parametrize(
    ("code", "flags", "words"),
    [
        (f"{AS_VERSION_1_2}Interpreter.invoke = lambda _: os.abort()", "", "1.2.0 crashed"),
        (AS_VERSION_1_2, "--oldest-runtime litert-1.4", "older than --oldest-runtime"),
        ("import importlib.util as u; u.find_spec = lambda _: None", "", "has no runtime"),
        ("sys.modules['numpy'] = None", "", "could not import a runtime"),
        ("sys.exit('not a Python')", "", "not a Python"),
    ],
)
def test_a_python_that_cannot_serve_is_one_clear_error(code, flags, words, run):
    assert words in run(f"{QUICKLY} {flags} --runtime-python '{python_with(code)}'").error
    assert not Path("q.tflite").exists()


@pytest.mark.parametrize("path", ["missing/python", ".", "data.npz"])
def test_what_is_no_program_is_refused(path, run):
    assert "is not a program" in run(f"{QUICKLY} --runtime-python {path}").error
