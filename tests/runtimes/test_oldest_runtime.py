"""What is written for an older release. `calibration/runtimes.py` runs it on the wheels."""

import json
from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit.exporter.releases.history import KNOWN, NEWEST, OLDEST, release_of
from quantkit.exporter.releases.support import first_after, unfit_releases
from quantkit.importer.tflite import read_tflite
from quantkit.ir import Model
from quantkit.targets.older import OlderTarget
from tests.formats import graphs
from tests.formats.graphs import pack, unpack
from tests.front import models
from tests.runtimes.cases import RELEASE_CASES
from tests.runtimes.conversions import between
from tests.targets.cases import CASES

BY_NAME = {str(case): case for case in (*CASES, *RELEASE_CASES)}
QUICKLY = "quantize model.tflite -o q.tflite --data data.npz --effort fast"


def quantized(name: str, recipe: str, folder: Path, **options) -> tuple[Model, dict]:
    case = BY_NAME[name]
    source = models.write(case.model(), folder / "case.tflite")
    result = quantkit.quantize(source, case.feeds(64), recipe=recipe, effort="fast", **options)
    return read_tflite(result.to_bytes()), result.report.to_dict()


def work_of(model: Model) -> str:
    """Each op but the conversions, with the stored types of its constants of real numbers."""
    words = []
    for node in model.nodes():
        if node.op not in ("QUANTIZE", "DEQUANTIZE"):
            stored = (t.producer.input(0) if t.producer else t for t in node.operands[1:])
            real = (t for t in stored if t.data is not None and t.dtype not in ("int32", "int64"))
            words.append(":".join([node.op, *(tensor.dtype for tensor in real)]))
    return " ".join(words)


@pytest.mark.parametrize(
    ("name", "recipe", "release", "work"),
    [
        ("CONV_2D large bias", "fp16", "tflite-2.14", "CONV_2D:float16:float16"),
        ("FULLY_CONNECTED", "dynamic-int8", "tflite-2.14", "RESHAPE CONV_2D:int8:float32 RESHAPE"),
        ("CONV_2D signs", "dynamic-int8", "tflite-2.14", "CONV_2D:int8:float32"),
        ("FULLY_CONNECTED", "w4a8", "litert-1.0", "RESHAPE CONV_2D:int4 RESHAPE"),
        ("FULLY_CONNECTED", "dynamic-int4", "litert-1.3", "FULLY_CONNECTED:int4:float32 RELU"),
        ("FULLY_CONNECTED rank 3", "int16x8", "litert-1.0", "RESHAPE FULLY_CONNECTED:int8 RESHAPE"),
        (
            "FULLY_CONNECTED flattens",
            "dynamic-int8",
            "litert-1.2",
            "RESHAPE FULLY_CONNECTED:int8:float32",
        ),
        ("POW over 5 axes", "float", "litert-2.1", "RESHAPE RESHAPE POW RESHAPE"),
    ],
)
def test_another_form_keeps_the_precision_and_the_values(name, recipe, release, work, tmp_path):
    _, usual = quantized(name, recipe, tmp_path)
    model, report = quantized(name, recipe, tmp_path, oldest_runtime=release)
    assert KNOWN[report["oldest_runtime"]] <= KNOWN[release] < KNOWN[usual["oldest_runtime"]]
    assert work_of(model) == work
    assert report["sqnr_db"] > min(usual["sqnr_db"] - 3, 60)


def test_a_form_is_written_from_stored_statistics(run):
    assert run("calibrate model.tflite -o s.stats --data data.npz").status == 0
    line = "quantize model.tflite --stats s.stats --recipe w4a8 -o q.tflite"
    assert run(f"{line} --oldest-runtime tflite-2.14").status == 0
    work = work_of(read_tflite(Path("q.tflite")))
    assert "CONV_2D:int4" in work
    assert "FULLY_CONNECTED:int4" not in work
    assert "float32" not in work


def test_one_scale_needs_no_other_form(tmp_path):
    options = {"oldest_runtime": "tflite-2.14", "per_tensor": True}
    model, _ = quantized("FULLY_CONNECTED", "dynamic-int8", tmp_path, **options)
    assert work_of(model) == "FULLY_CONNECTED:int8:float32"


@pytest.mark.parametrize(
    ("name", "recipe", "precision", "reason"),
    [
        ("SUM", "int16x8", "float", "TFLite 2.14 has no int16 kernel"),
        ("TRANSPOSE_CONV", "dynamic-int8", "weights-int8", "TFLite 2.14 has no dynamic kernel"),
        ("GATHER from a table", "dynamic-int8", "weights-int8", "TFLite 2.14 lacks version 4"),
        ("LOG", "int8", "float", "TFLite 2.14 lacks version 2"),
        # An app that may have that release may have this one.
        ("BATCH_MATMUL", "int8", "float", "LiteRT 2.0 gets int8 wrong"),
    ],
)
def test_with_no_other_form_a_layer_falls_back(name, recipe, precision, reason, tmp_path):
    _, report = quantized(name, recipe, tmp_path, oldest_runtime="tflite-2.14")
    (layer,) = (layer for layer in report["layers"] if layer["op"] != "INPUT")
    assert (layer["precision"], report["oldest_runtime"]) == (precision, "tflite-2.14")
    assert reason in layer["reason"]


@pytest.mark.parametrize("source", ["int8", "uint8"])
def test_8_bits_reach_int16_through_int32_with_the_same_values(source):
    model, (feed,) = between(source, "int16")
    usual = graphs.run(model, **feed)["second"]
    assert first_after(unfit_releases(model)).name == "litert-2.2"
    OlderTarget.of(OLDEST).finish_file(model)
    steps = [(n.op, n.input(0).dtype, n.outputs[0].dtype) for n in model.nodes()]
    assert steps[-4:-2] == [("CAST", "int8", "int32"), ("QUANTIZE", "int32", "int16")]
    assert not unfit_releases(model)
    np.testing.assert_array_equal(graphs.run(model, **feed)["second"], usual)
    np.testing.assert_allclose(usual, feed["x"], atol=0.011)


@pytest.mark.parametrize(("release", "casts"), [("litert-2.1", 1), ("litert-2.2", 0)])
def test_an_int16_layer_behind_int8_needs_no_float_op(release, casts, tmp_path):
    source = models.write(graphs.dense_model(), tmp_path / "dense.tflite")
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('version = 1\nrecipe = "int8"\n[[rule]]\nlayer = "y"\nprecision = "int16x8"')
    options = {"recipe": str(recipe), "effort": "fast", "integer_only": True}
    usual, older = (
        quantkit.quantize(source, {"x": graphs.normal(64, 8)}, oldest_runtime=oldest, **options)
        for oldest in (None, release)
    )
    assert usual.report.to_dict()["oldest_runtime"] == "litert-2.2"
    assert older.report.to_dict()["oldest_runtime"] == ("tflite-2.14" if casts else release)
    ops = [node.op for node in read_tflite(older.to_bytes()).nodes()]
    assert (ops.count("CAST"), ops.count("DEQUANTIZE")) == (casts, 1)
    assert older.report.sqnr_db == usual.report.sqnr_db > 20


@pytest.mark.parametrize("release", ["tflite-2.14", "litert-1.2"])
@pytest.mark.parametrize("variant", ["of groups", "5 unlike axes", "6 unlike axes"])
def test_an_op_that_was_prepared_for_int8_can_still_become_float(variant, release, tmp_path):
    name = f"SQUARED_DIFFERENCE {variant}"
    model, report = quantized(name, "int8", tmp_path, oldest_runtime=release, min_sqnr=90)
    assert KNOWN[report["oldest_runtime"]] <= KNOWN[release]
    feed = BY_NAME[name].feeds(1)[0]
    found = graphs.run(model, **feed)["y0"]
    np.testing.assert_allclose(found, (feed["x0"] - feed["x1"]) ** 2, rtol=1e-6)


def test_merged_axes_keep_int8_from_stored_statistics(run):
    case = BY_NAME["SQUARED_DIFFERENCE of groups"]
    models.write(case.model(), Path("case.tflite"))
    feeds = case.feeds(32)
    np.savez("case.npz", **{name: np.stack([feed[name] for feed in feeds]) for name in feeds[0]})
    assert run("calibrate case.tflite -o s.stats --data case.npz").status == 0
    line = "quantize case.tflite --stats s.stats --recipe int8 -o q.tflite"
    assert run(f"{line} --oldest-runtime litert-1.2").status == 0
    file = read_tflite(Path("q.tflite"))
    (result,) = (node.outputs[0] for node in file.nodes() if node.op == case.op)
    assert (result.dtype, len(result.shape)) == ("int8", 4)


def test_an_op_that_the_release_lacks_is_refused(tmp_path):
    with pytest.raises(quantkit.QuantkitError, match=r"DILATE.*TFLite 2.14.*later --oldest"):
        quantized("DILATE", "int8", tmp_path, oldest_runtime="tflite-2.14")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--oldest-runtime litert-1.2 --recipe dynamic-int4", "before LiteRT 1.3, int4"),
        ("--oldest-runtime 2.14", "Use tflite-2.14, litert-1.0"),
        ("--oldest-runtime litert-1.2 --target gpu", "--target gpu is not known"),
        ("--oldest-runtime litert-1.2 --constants separate", "no separate constants"),
    ],
)
def test_what_cannot_be_had_is_refused(flags, words, run):
    assert words in run(f"{QUICKLY} {flags}").error


def test_plans_and_advice_keep_the_release(run):
    first = run(f"{QUICKLY} --recipe w4a8 --oldest-runtime TFLite-2.14 --save-plan p.json --json")
    assert "--oldest-runtime tflite-2.14" in first.json["next_step"]["command"]
    assert json.loads(Path("p.json").read_text())["oldest_runtime"] == "tflite-2.14"
    again = run("quantize model.tflite -o again.tflite --data data.npz --plan p.json --json")
    assert not any("ignored" in warning for warning in again.json["warnings"])
    assert Path("again.tflite").read_bytes() == Path("q.tflite").read_bytes()


@pytest.mark.parametrize(
    ("name", "bias", "oldest"),
    [("CONV_2D", "float16", "tflite-2.14"), ("CONV_2D large bias", "float32", "litert-1.4")],
)
def test_unasked_a_bias_is_halved_only_where_that_costs_nothing(name, bias, oldest, tmp_path):
    model, report = quantized(name, "fp16", tmp_path)
    assert (work_of(model), report["oldest_runtime"]) == (f"CONV_2D:float16:{bias}", oldest)


def test_the_summary_names_the_oldest_release_and_what_holds_it_there(run):
    text = " ".join(run(f"{QUICKLY} --recipe dynamic-int8").stdout.split())
    assert "Runtime LiteRT 1.0 and later are known to run it" in text
    assert "(FULLY_CONNECTED): TFLite 2.14 lacks version 12" in text


def test_another_tools_file_is_judged_by_the_versions_that_it_declares(run):
    file = unpack(Path("model.tflite").read_bytes())
    for code in file.operatorCodes:
        code.version = 14 if code.builtinCode == 9 else code.version
    Path("other.tflite").write_bytes(pack(file))
    report = run("compare model.tflite other.tflite --data data.npz --json").json
    assert report["oldest_runtime"] == "litert-2.2"


@pytest.mark.parametrize(
    ("name", "recipe", "version"),
    [
        ("FULLY_CONNECTED", "int8", "1.14.0"),
        ("FULLY_CONNECTED", "w4a8", "2.19.0"),
        ("FULLY_CONNECTED", "dynamic-int4", "2.20.0"),
        ("DIV by a constant", "int8", "2.20.0"),
        ("TRANSPOSE_CONV", "dynamic-int8", "2.18.0"),
        ("GELU", "int16x8", "2.20.0"),
        ("SUM", "int16x8", "2.20.0"),
        ("TILE", "int16x8", "2.23.0"),
    ],
)
def test_min_runtime_version_covers_kernels_with_no_op_version(name, recipe, version, tmp_path):
    case = BY_NAME[name]
    source = models.write(case.model(), tmp_path / "case.tflite")
    result = quantkit.quantize(source, case.feeds(4), recipe=recipe, effort="fast")
    file = unpack(result.to_bytes())
    (entry,) = (entry for entry in file.metadata if entry.name == b"min_runtime_version")
    assert np.asarray(file.buffers[entry.buffer].data).tobytes().rstrip(b"\0") == version.encode()


def test_a_wheel_belongs_to_the_last_release_that_it_is_not_older_than():
    assert release_of("litert", "2.1.6") == KNOWN["litert-2.1"]
    assert release_of("litert", "10.0.0.dev1") == NEWEST
    assert release_of("tflite", "2.14.0") == OLDEST
    assert release_of("tflite", "2.9.1") is None
