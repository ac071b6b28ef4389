"""`import_onnx` on files: external data, refusals, and the check against ONNX Runtime."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from quantkit.errors import QuantkitError
from quantkit.execution.runtimes.litert import open_interpreter
from quantkit.exporter import export
from quantkit.importer.onnx import import_onnx
from quantkit.importer.onnx.ops.table import TRANSLATORS
from quantkit.importer.values.arithmetic import mul
from tests.onnx_import.models import build, converted, saved


def network():
    return build(
        """(float[N,40] x) => (float[N,40] y) {
            first = Gemm(x, w, b) bent = Softsign(first) second = MatMul(bent, w) y = Tanh(second)
        }""",
        w=(40, 40),
        b=(40,),
    )


def with_external_data(folder, location="weights.bin"):
    folder.mkdir(exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(network(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    proto = onnx.load(path, load_external_data=False)
    for entry in (e for tensor in proto.graph.initializer for e in tensor.external_data):
        entry.value = location if entry.key == "location" else entry.value
    path.write_bytes(proto.SerializeToString())
    return path


def test_external_data_gives_the_same_file(tmp_path):
    model = import_onnx(with_external_data(tmp_path))
    assert model.notes == []
    assert export(model).to_bytes() == export(converted(network())).to_bytes()


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder_is_not_read(tmp_path, way):
    outside = tmp_path / "weights.bin"
    location = {"parent": "../weights.bin", "absolute": str(outside), "link": "link.bin"}[way]
    path = with_external_data(tmp_path / "model", location)
    (path.parent / "weights.bin").rename(outside)
    (path.parent / "link.bin").symlink_to(outside)
    with pytest.raises(QuantkitError, match="outside its folder"):
        import_onnx(path)


def test_a_download_cache_that_links_both_files_loads(tmp_path):
    path = with_external_data(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(path.with_name(name))
    assert import_onnx(tmp_path / "snapshot" / "model.onnx").notes == []


def test_short_or_missing_external_data_is_named(tmp_path):
    path = with_external_data(tmp_path)
    (tmp_path / "weights.bin").write_bytes(bytes(100))
    with pytest.raises(QuantkitError, match=r"weights\.bin is too short"):
        import_onnx(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(QuantkitError, match=r"'weights\.bin', which is missing"):
        import_onnx(path)


def _claiming_more():
    proto = network()
    proto.graph.initializer[0].dims[0] = 2**40
    return proto.SerializeToString()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no ONNX graph"),
        (network().SerializeToString()[:3000], "cut short"),
        (_claiming_more(), "not a valid ONNX model"),
        (build("(float[1] x) => (float[1] y) { y = Relu(z) }").SerializeToString(), "not a valid"),
        (
            build("(float[1] x) => (float[1] y) { y = Relu(x) }", 999).SerializeToString(),
            "opset 999",
        ),
    ],
    ids=["empty", "truncated", "claims more", "dangling", "future"],
)
def test_a_bad_file_gets_one_error_that_names_it(tmp_path, content, message):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(QuantkitError, match=rf"bad\.onnx.*{message}"):
        import_onnx(tmp_path / "bad.onnx")


def test_everything_unsupported_is_listed_together():
    proto = build(
        """(float[1,2,4,4] x) => (float[] y) {
            a = RandomNormalLike(x)
            b = Resize<coordinate_transformation_mode="tf_crop_and_resize">(a, , scales)
            c = com.example.Mystery(b)
            d = Det(c)
            e = Det(d)
            unused = Bernoulli(x)
            y = Relu(e)
        }""",
        scales=[1.0, 1, 2, 2],
    )
    proto.opset_import.add(domain="com.example", version=1)
    proto.graph.node[0].name = "noise\x1b[2J"
    with pytest.raises(QuantkitError) as caught:
        converted(proto)
    assert str(caught.value).splitlines()[1:-1] == [
        r"  RandomNormalLike ('noise\x1b[2J'): there is no translation for this op",
        "  Resize ('net/b'): coordinate_transformation_mode='tf_crop_and_resize' is not supported",
        "  com.example.Mystery ('net/c'): it is not a standard op of opset 17",
        "  Det ('net/d', 'net/e'): there is no translation for this op",
    ]


def test_an_attribute_that_nothing_reads_is_refused(monkeypatch):
    monkeypatch.setitem(TRANSLATORS, "LeakyRelu", lambda call: call[0])
    with pytest.raises(QuantkitError, match="attribute alpha is not supported"):
        converted(build("(float[1] x) => (float[1] y) { y = LeakyRelu<alpha=0.3>(x) }"))


def test_a_model_that_computes_on_integers_is_refused():
    text = "(float[1] x) => (float[1] y) { q, y, z = DynamicQuantizeLinear(x) }"
    with pytest.raises(QuantkitError, match="already quantized"):
        converted(build(text))


@pytest.mark.parametrize(
    "body", ["c = ConstantOfShape(huge)", "c = Tile(one, huge)", "c = HannWindow(n)"]
)
def test_a_huge_constant_is_refused_before_it_is_made(body):
    text = f"(float[1] x) => (float[] y) {{ {body} y = Add(x, c) }}"
    with pytest.raises(QuantkitError, match="past the limit"):
        converted(build(text, huge=[10**6, 10**6], one=(2, 2), n=10**12))


def test_local_functions_are_inlined(tmp_path):
    text = """(float[4] x) => (float[4] y) { y = local.Double(x) }
        <domain: "local", opset_import: ["" : 17]> Double (a) => (b) { b = Add(a, a) }"""
    proto = build(text)
    proto.opset_import.add(domain="local", version=1)
    assert [node.op for node in import_onnx(saved(proto, tmp_path)).nodes()] == ["ADD"]


def test_functions_that_multiply_each_other_are_refused_before_they_are_inlined():
    header = '<domain: "local", opset_import: ["" : 17, "local" : 1]>'
    functions = [f"{header} F0 (a) => (b) {{ b = Neg(a) }}"] + [
        f"{header} F{n + 1} (a) => (c) {{ b = local.F{n}(a) c = local.F{n}(b) }}" for n in range(40)
    ]
    proto = build("(float[4] x) => (float[4] y) { y = local.F40(x) }" + "\n".join(functions))
    with pytest.raises(QuantkitError, match="1,099,511,627,776 ops, past the limit"):
        converted(proto)


def test_half_precision_is_widened_with_a_note(tmp_path):
    text = "(float16[2,8] x) => (float16[2,8] y) { m = MatMul(x, w) y = Tanh(m) }"
    model = import_onnx(saved(build(text, w=np.eye(8, dtype=np.float16) / 3), tmp_path))
    assert {tensor.dtype for tensor in model.tensors()} == {"float32"}
    assert model.notes == ["The model's float16 values are held and computed in float32."]


def test_the_first_node_that_differs_is_named(tmp_path, monkeypatch):
    right = TRANSLATORS["Softsign"]
    monkeypatch.setitem(TRANSLATORS, "Softsign", lambda call: mul(right(call), 1.01))
    with pytest.raises(QuantkitError, match=r"first at node 'net/bent' \(Softsign\).* 40\.0 dB"):
        import_onnx(saved(network(), tmp_path))


def test_a_model_that_magnifies_rounding_is_not_blamed(tmp_path):
    text = """(float[8,500] x) => (float[8,1] y) {
        m = ReduceMean<axes=[1]>(x) far = Mul(m, large) y = Sin(far)
    }"""
    (note,) = import_onnx(saved(build(text, large=1e7), tmp_path)).notes
    assert "Every node agrees when given the same inputs" in note


def test_a_check_that_cannot_be_made_is_reported(tmp_path):
    text = "(float[N] x) => (float[7,11] y) { y = Reshape(x, shape) }"
    (note,) = import_onnx(saved(build(text, shape=[7, 11]), tmp_path)).notes
    assert note.startswith("The conversion was not checked")


def test_a_model_for_any_image_size_allocates_before_it_is_resized(tmp_path):
    text = "(float[N,3,H,W] x) => (float[] y) { y = Conv(x, w) }"
    model = import_onnx(saved(build(text, w=(2, 3, 40, 40)), tmp_path), layout="nhwc")
    interpreter = open_interpreter(export(model).to_bytes(), 1, ())
    interpreter.allocate_tensors()
    assert interpreter.get_output_details()[0]["shape"].tolist() == [1, 25, 25, 2]


def test_tensorflow_is_not_imported(tmp_path):
    script = (
        "import sys; from quantkit.importer import load_model; load_model(sys.argv[1]);"
        "sys.exit('tensorflow' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, saved(network(), tmp_path)], check=True)


@pytest.mark.parametrize("setting", [None, "0"])
def test_onnx_runtime_is_imported_with_its_telemetry_off(tmp_path, setting):
    # The guard stops the import, so that a failing test sends nothing either.
    script = """
import os, sys

class Guard:
    def find_spec(name, path, target):
        assert name != "onnxruntime" or os.environ.get("ORT_DISABLE_TELEMETRY") == "1"

sys.meta_path.insert(0, Guard)
before = dict(os.environ)
from quantkit.importer.onnx import import_onnx
assert import_onnx(sys.argv[1]).notes == []
assert "onnxruntime" in sys.modules and os.environ == before
"""
    home = tmp_path / "home"
    home.mkdir()
    given = {"HOME": str(home), "XDG_CACHE_HOME": str(home), "ORT_DISABLE_TELEMETRY": setting}
    environment = {name: text for name, text in (os.environ | given).items() if text is not None}
    command = [sys.executable, "-c", script, saved(network(), tmp_path)]
    subprocess.run(command, env=environment, check=True)
    # With telemetry on, it keeps a device identifier and a queue of events there.
    assert not list(home.rglob(".onnxruntime"))
