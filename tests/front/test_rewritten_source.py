"""The source changes after `quantize`. A fault here kills the process, so each has its own."""

import subprocess
import sys

import onnx
import pytest
from onnx import helper, numpy_helper

import quantkit
from quantkit.api.mapped_files import MappedFiles
from quantkit.exporter import export
from quantkit.importer.lowering import cache
from quantkit.importer.tflite import read_tflite
from tests.front import models

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="A mapped file is locked there.")

AFTER_QUANTIZE = """
import sys, pathlib, pytest, quantkit
source, holder, recipe, constants = sys.argv[1:]
model, holder = quantkit.load(source), pathlib.Path(holder)
result = quantkit.quantize(model, "data.npz", recipe=recipe, constants=constants)
verified = [path.read_bytes() for path in result.save("q.tflite")]
for content in (bytes(holder.stat().st_size), b""):
    holder.write_bytes(content)
    *files, _ = result.save("q.tflite", report="r.html")
    assert [path.read_bytes() for path in files] == verified
    assert constants == "separate" or result.to_bytes() == verified[0]
    assert result.report.layers and "was rewritten" in " ".join(result.report.warnings)
    for action in (lambda: result.save("q.tflite", plan="p"), lambda: quantkit.quantize(model)):
        with pytest.raises(quantkit.QuantkitError, match=f"{holder} was rewritten"):
            action()
"""
AFTER_COMPARE = """
import pathlib, quantkit
quantkit.quantize("model.tflite", "data.npz", io="int8", effort="fast").save("q.tflite")
report = quantkit.compare("model.tflite", "q.tflite", "data.npz")
before = report.to_html()
for name in ("model.tflite", "q.tflite"):
    pathlib.Path(name).write_bytes(b"")
assert report.to_html() == before
"""


def _write_onnx():
    x, y = (helper.make_tensor_value_info(n, 1, [1, size]) for n, size in (("x", 32), ("y", 256)))
    weights = numpy_helper.from_array(models.samples(256), "w")
    graph = helper.make_graph(
        [helper.make_node("Gemm", ["x", "w"], ["y"], transB=1)], "net", [x], [y], [weights]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights.bin")


@pytest.mark.parametrize(
    "arguments",
    [
        "model.tflite model.tflite float inline",
        "model.tflite model.tflite fp16 separate",
        "model.onnx weights.bin float appended",
    ],
)
def test_the_verified_bytes_are_saved(folder, arguments):
    _write_onnx()
    subprocess.run([sys.executable, "-c", AFTER_QUANTIZE, *arguments.split()], check=True)


def test_a_comparison_outlives_both_files(folder):
    subprocess.run([sys.executable, "-c", AFTER_COMPARE], check=True)


def test_a_source_that_is_replaced_by_renaming_does_no_harm(folder):
    result = quantkit.quantize("model.tflite", "data.npz", recipe="float")
    export(models.recurrent()).save(folder / "model.tflite")
    assert len(result.save("q.tflite", plan="plan.json")) == 2


def test_a_cache_entry_may_be_used_by_another_run_but_not_rewritten():
    key = "0" * 40
    cache.store(key, export(models.classifier()))
    entry = cache.find(key)
    mapped = MappedFiles.of(read_tflite(entry))
    cache.find(key)
    mapped.check_unchanged()
    entry.write_bytes(b"")
    with pytest.raises(quantkit.QuantkitError, match="was rewritten"):
        mapped.check_unchanged()
