"""Each mistake gets one line, and leaves the files as they were."""

import numpy as np
import pytest

from quantkit.api import quantization
from quantkit.ir import Quantization
from tests.front import models

GOOD = "quantize model.tflite -o old.tflite"
DATA = f"{GOOD} --data data.npz"


@pytest.fixture
def refused(run, folder):
    """Runs a command that must fail without touching any file, and gives its message."""
    (folder / "old.tflite").write_bytes(b"earlier output")

    def refused(line):
        before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        message = run(line).error
        assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before
        return message

    return refused


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quantize model.tflite", "Missing option '-o'"),
        (f"{GOOD} --recipy int8", "--recipe"),
        (f"{GOOD} --target tpu", "'cpu', 'gpu', 'micro', 'ethos-u'"),
        (f"{GOOD} --recipe int4", "The recipes are float"),
        (f"{DATA} --recipe fp16 --io int8", "needs integer activations"),
        (f"{DATA} --recipe dynamic-int8 --integer-only", "needs integer activations"),
        (f"{DATA} --recipe dynamic-int8 --target micro", "cannot run the recipe dynamic-int8"),
        (f"{DATA} --target micro --constants appended", "cannot load appended constants"),
        (f"{DATA} --accelerator u55", "--target ethos-u"),
        (f"{DATA} --target ethos-u --accelerator u45", "no accelerator 'u45'"),
        (f"{DATA} --c-source model.cc", "--target micro"),
        (f"{DATA} --min-sqnr nan", "finite number"),
        (f"{DATA} --max-drop -1 --eval-data data.npz", "at least 0"),
        (f"{DATA} --max-drop 1", "Add --eval-data"),
        (f"{DATA} --eval-data data.npz", "Add --max-drop"),
        (f"{DATA} --min-sqnr 9 --max-drop 1 --eval-data data.npz", "not both"),
        (f"{GOOD} --min-sqnr 9", "Add --data"),
        (f"{DATA} --max-arena 9000", "--target micro"),
        (f"{DATA} --max-size big", "not a size"),
        (f"{DATA} --optimize size", "meet a budget"),
        (f"{DATA} --plan plan.json --recipe int8", "Leave out --recipe"),
        (f"{DATA} --plan plan.json", "Cannot read the plan plan.json"),
        (f"{DATA} --workers 0", "above 0"),
        (f"{DATA} --workers 2 --scheduler here", "not both"),
        (f"{DATA} --input-shape 1,32", "NAME=1,64"),
        (f"{DATA} --input-shape x=one", "not a shape"),
        (f"{DATA} --custom-op-library ops.so", "no custom op library ops.so"),
        (f"{DATA} --preset imagenett", "no preset 'imagenett'"),
        (f"{GOOD} --stats data.npz", "data.npz"),
        ("quantize model.tflite -o nowhere/q.tflite", "there is no folder nowhere"),
        ("quantize model.tflite -o .", "it is a folder"),
        ("quantize model.tflite -o ./model.tflite", "one of the inputs"),
        (f"{DATA} --report data.npz", "one of the inputs"),
        (f"{DATA} --report old.tflite", "Two outputs"),
        ("calibrate model.tflite --data data.npz -o data.npz", "one of the inputs"),
        ("compare model.tflite old.tflite --data data.npz", "old.tflite"),
        ("compare model.tflite old.tflite --data data.npz --report old.tflite", "of the inputs"),
    ],
)
def test_refused_before_the_model_is_loaded(refused, monkeypatch, line, message):
    monkeypatch.setattr("quantkit.api.source.load_model", lambda *_: pytest.fail("loaded"))
    assert message in refused(line)


@pytest.mark.parametrize("option", ["--recipe int8", "--target micro", "--io int8"])
def test_a_model_with_no_ranges_of_its_own_needs_samples(refused, option):
    assert "Give --data or --stats" in refused(f"{GOOD} {option}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{DATA} --state y=nothing", "outputs ['y'] and inputs ['x']"),
        (f"{DATA} --state y=x", "float32 [1, 8] to float32 [1, 32]"),
        (f"{DATA} --reset-signature", "no resource variable"),
        (f"{DATA} --signature train", "'serving_default'"),
        (f"{DATA} --max-drop 1 --eval-data data.npz", "has no class number"),
        (f"{GOOD} --data missing.npz", "missing.npz"),
        ("quantize missing -o old.tflite", "missing"),
        ("inspect data.npz", "data.npz"),
    ],
)
def test_refused_before_planning(refused, monkeypatch, line, message):
    monkeypatch.setattr(quantization, "make_plan", lambda *_: pytest.fail("planned"))
    assert message in refused(line)


def test_a_link_to_an_input_is_not_written_through(refused, folder):
    (folder / "link.tflite").symlink_to("model.tflite")
    assert "one of the inputs" in refused("quantize model.tflite -o link.tflite")


def test_a_saved_models_own_files_are_not_outputs(refused, folder):
    (folder / "saved").mkdir()
    (folder / "saved/saved_model.pb").write_bytes(b"graph")
    assert "one of the inputs" in refused("quantize saved -o saved/saved_model.pb")


def test_a_truncated_model(refused, folder):
    (folder / "cut.tflite").write_bytes((folder / "model.tflite").read_bytes()[:9000])
    assert "cut.tflite" in refused("quantize cut.tflite -o old.tflite")


def test_a_quantized_model(refused, folder):
    model = models.classifier()
    weights = model.graphs[0].nodes[0].input(1)
    weights.data, weights.dtype = np.ones(weights.shape, np.int8), "int8"
    weights.quantization = Quantization.per_tensor(0.1)
    models.write(model, folder / "done.tflite")
    assert "already quantized" in refused("quantize done.tflite -o old.tflite")


def test_statistics_of_another_model(run, refused, folder):
    run("calibrate model.tflite --data data.npz -o m.stats")
    models.write(models.recurrent(), folder / "model.tflite")
    assert "model" in refused(f"{GOOD} --stats m.stats")


def with_nan(row):
    x = models.samples(100)
    x[row, 3] = np.nan
    return {"x": x}


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"a": models.samples(9), "b": models.samples(9)}, ["'x'", "'a'"]),
        ({"x": models.samples(9, 31)}, ["32", "31"]),
        ({"x": np.full((9, 32), "text")}, ["float32"]),
        ({"x": models.samples(0)}, ["no samples"]),
        (with_nan(57), ["NaN", "57", "'x'"]),
    ],
)
def test_bad_data(refused, arrays, words):
    np.savez("bad.npz", **arrays)
    message = refused(f"{GOOD} --data bad.npz")
    assert all(word in message for word in words), message


def test_a_late_failure_replaces_none_of_the_outputs(refused, folder, monkeypatch):
    def fill_the_disk(self, path):
        raise OSError(28, "No space left on device")

    (folder / "old.html").write_text("earlier report")
    monkeypatch.setattr("quantkit.exporter.Exported.save", fill_the_disk)
    assert "No space left" in refused(f"{GOOD} --report old.html")


def test_a_bug_is_one_line_unless_debugging(run, monkeypatch):
    monkeypatch.setattr(quantization, "make_plan", lambda *_: {}["key"])
    result = run(GOOD)
    assert result.status == 1
    assert result.stderr.splitlines()[-1].startswith("Error: KeyError: 'key'. This is a bug")
    monkeypatch.setenv("QUANTKIT_DEBUG", "1")
    with pytest.raises(KeyError):
        run(GOOD)
