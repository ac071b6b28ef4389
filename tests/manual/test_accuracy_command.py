"""The commands behind the tables in docs/accuracy.md, on models whose figures can be worked out."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from onnx import helper, numpy_helper

import quantkit
from tests.released.models import variables

COMMANDS = Path(__file__).parents[2] / "calibration"
ACCURACY = runpy.run_path(str(COMMANDS / "accuracy.py"))


@pytest.fixture
def table(capsys):
    def run(*arguments) -> list[dict[str, str]]:
        ACCURACY["main"](list(map(str, arguments)))
        return rows_of(capsys.readouterr().out)

    return run


def rows_of(text: str) -> list[dict[str, str]]:
    header, _, *rows = ([x.strip() for x in line.split("|")[1:-1]] for line in text.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def figure(cell: str) -> float:
    return float(re.match(r"-?[\d.]+|inf", cell)[0])


def write_folder(folder: Path, node, weights, samples, output_shape, labels=None) -> Path:
    """A model of one op, which reads the constant `w` and writes `y`."""
    folder.mkdir()
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), (1, *x.shape[1:])
        )
        for name, x in samples.items()
    ]
    output = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, (1, *output_shape))
    constant = numpy_helper.from_array(weights.astype(np.float32), "w")
    graph = helper.make_graph([node], "net", inputs, [output], [constant])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "calib.npz", **{name: x[::-1] for name, x in samples.items()})
    np.savez(folder / "test.npz", **samples)
    if labels is not None:
        np.save(folder / "labels.npy", labels)
    return folder


@pytest.fixture
def classifier(tmp_path):
    """A quarter of its labels are wrong."""
    random = np.random.default_rng(0)
    weights, x = random.normal(size=(64, 48)), random.normal(size=(80, 64)).astype(np.float32)
    labels = ((x @ weights).argmax(1) + (np.arange(80) < 20)) % 48
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    return write_folder(tmp_path / "classifier", node, weights, {"x": x}, (48,), labels)


def outputs(file: Path, folder: Path) -> np.ndarray:
    call = Interpreter(str(file)).get_signature_runner()
    return np.concatenate([call(x=x[None])["y"] for x in np.load(folder / "test.npz")["x"]])


def sqnr(file: Path, reference: Path, folder: Path) -> float:
    expected, found = outputs(reference, folder), outputs(file, folder)
    return 20 * np.log10(np.linalg.norm(expected) / np.linalg.norm(expected - found))


def test_sqnr_top_1_and_size_are_those_of_the_kept_files(classifier, table, tmp_path):
    kept = tmp_path / "kept"
    int8, w4a8 = table(f"{classifier}:int8", f"{classifier}:w4a8:top-1", "--keep", kept)
    file = kept / "classifier-int8.tflite"
    decibels = sqnr(file, kept / "classifier-float.tflite", classifier)
    assert int8 == {
        "Model": "classifier",
        "Recipe": "`int8`",
        "Float": "",
        "quantkit": f"{decibels:.1f} dB, {file.stat().st_size / 1000:.2f} kB",
    }
    classes = outputs(kept / "classifier-w4a8.tflite", classifier).argmax(1)
    assert w4a8["Float"] == "75.00 top-1"
    right = np.mean(classes == np.load(classifier / "labels.npy"))
    assert figure(w4a8["quantkit"]) == pytest.approx(100 * right)


def test_budgets_are_met(classifier, table, tmp_path):
    settings = f"{classifier}:min-sqnr=50", f"{classifier}:max-size=4200"
    accurate, small = table(*settings, "--keep", tmp_path)
    assert (accurate["Recipe"], small["Recipe"]) == ("`--min-sqnr 50`", "`--max-size 4200`")
    assert figure(accurate["quantkit"]) > 50 > figure(small["quantkit"])
    assert (tmp_path / "classifier-max-size=4200.tflite").stat().st_size <= 4200


def test_a_peers_file_with_integer_inputs_gets_a_column(classifier, table, tmp_path):
    (peer := tmp_path / "other").mkdir()
    result = quantkit.quantize(classifier / "model.onnx", classifier / "calib.npz", io="int8")
    result.save(peer / "classifier-int8.tflite")
    int8, fp16 = table(f"{classifier}:int8", f"{classifier}:fp16", "--peer", peer)
    assert figure(int8["other"]) == pytest.approx(figure(int8["quantkit"]), abs=0.2)
    assert fp16["other"] == ""


def test_perplexity_is_of_the_next_token(table, tmp_path):
    # Each token gives its successor a chance of one half, and itself almost none.
    chances = np.full((8, 8), 0.5 / 6)
    chances[range(8), np.roll(range(8), -1)], chances[range(8), range(8)] = 0.5, 1e-9
    ids = (np.arange(40)[:, None] + np.arange(6)) % 8
    node = helper.make_node("Gather", ["w", "ids"], ["y"])
    folder = write_folder(tmp_path / "bigrams", node, np.log(chances) + 3, {"ids": ids}, (6, 8))
    (row,) = table(f"{folder}:dynamic-int8:perplexity")
    assert row["Float"] == "2.00 perplexity"
    assert figure(row["quantkit"]) == pytest.approx(2, abs=0.1)


def test_spearman_is_of_consecutive_pairs_without_their_padding(table, tmp_path):
    # Each pair is token 0 and a token that points further from it. Padding points anywhere.
    angles, random = np.linspace(0, 3, 21), np.random.default_rng(0)
    embeddings = np.stack([np.cos(angles), np.sin(angles)], 1) * random.uniform(1, 3, (21, 1))
    ids = random.integers(21, size=(40, 3))
    ids[::2, 0], ids[1::2, 0] = 0, np.arange(1, 21)
    samples = {"input_ids": ids, "attention_mask": np.tile([1, 0, 0], (40, 1))}
    node = helper.make_node("Gather", ["w", "input_ids"], ["y"])
    folder = write_folder(tmp_path / "pairs", node, embeddings, samples, (3, 2), -(angles[1:] ** 2))
    (row,) = table(f"{folder}:fp16:spearman")
    assert (row["Float"], figure(row["quantkit"])) == ("100.00 Spearman", 100)


def test_state_carries_through_the_test_samples(table, tmp_path):
    (folder := tmp_path / "stream").mkdir()
    model, random = variables(folder), np.random.default_rng(0)
    for name in ("calib", "test"):
        np.savez(folder / name, x=random.normal(size=(64, 8)).astype(np.float32))
    (row,) = table(f"{folder}:int8", "--keep", tmp_path)
    expected = sqnr(tmp_path / "stream-int8.tflite", model, folder)
    assert figure(row["quantkit"]) == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize(
    ("setting", "removed", "message"),
    [
        ("int8:top-1", "labels.npy", "has no labels.npy"),
        ("int8", "model.onnx", "must hold one model"),
        ("int8:top-5", None, "is not FOLDER:SETTING"),
        ("max-size=small", None, "is not min-sqnr=DB or max-size=BYTES"),
    ],
)
def test_a_bad_row_is_refused_before_any_work(setting, removed, message, classifier, table):
    if removed:
        (classifier / removed).unlink()
    with pytest.raises(SystemExit, match=message):
        table(f"{classifier}:int8", f"{classifier}:{setting}", "--keep", classifier / "kept")
    assert not (classifier / "kept").exists()


@pytest.mark.parametrize(
    ("size", "text"),
    [(44_912, "44.9 kB"), (999_700, "1.00 MB"), (3_999_000, "4.00 MB"), (121_300_000, "121 MB")],
)
def test_sizes_have_three_digits(size, text):
    assert ACCURACY["size_text"](size) == text


def test_the_ablation_reads_the_same_folders_and_ends_at_the_same_figure(classifier, table):
    command = [sys.executable, COMMANDS / "ablation.py", f"{classifier}:w4a8"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    first, *_, last = (figure(row["classifier `w4a8`"]) for row in rows_of(printed))
    (row,) = table(f"{classifier}:w4a8")
    assert first < last == pytest.approx(figure(row["quantkit"]), abs=0.15)
