"""--outputs: a model that ends early, whatever comes after."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import quantkit
from quantkit import QuantkitError
from quantkit.exporter import export
from quantkit.ir import GraphBuilder, Model, Node, Signature
from tests.execution.models import accumulator
from tests.front import models
from tests.front.running import real_outputs, runner, sqnr
from tests.onnx_import import models as onnx_models

DETECTOR = """(float[1,3,8,8] x, float[1] limit) => (float[1,N] kept) {
    conv = Conv<pads=[1,1,1,1]>(x, w, b)
    normed = BatchNormalization(conv, gamma, b, b, gamma)
    act = Relu(normed)
    boxes, scores = Split<axis=1>(act)
    kept = vendor.Suppress(boxes, scores, limit, table)
}"""


@pytest.fixture
def detector(tmp_path):
    """Its path, an input, and what ONNX Runtime gives for each value before its unknown op."""
    constants = {"w": (4, 3, 3, 3), "b": (4,), "gamma": [1.0, 2, 3, 4], "table": (2000,)}
    proto = onnx_models.build(DETECTOR, **constants)
    proto.opset_import.add(domain="vendor", version=1)
    path, x = onnx_models.saved(proto, tmp_path), onnx_models.normal(1, 3, 8, 8)
    del proto.graph.node[-1], proto.graph.input[1], proto.graph.output[0]
    names = [name for node in proto.graph.node for name in node.output]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return path, x, onnx_models.reference(proto, {"x": x})


@pytest.mark.parametrize(
    ("names", "values", "layout"),
    [
        (["conv", "net/act"], {"conv": "conv", "net/act": "act"}, None),
        (["net/boxes"], {"boxes": "boxes", "scores": "scores"}, None),
        (["net/normed;net/conv"], {"net/normed;net/conv": "normed"}, "nhwc"),
    ],
)
def test_onnx_ends_at_values_and_nodes_in_their_layout(detector, names, values, layout):
    path, x, expected = detector
    loaded = quantkit.load(path, outputs=names, layout=layout)
    axes = (0, 2, 3, 1) if layout else range(4)
    found = real_outputs(export(loaded).to_bytes(), x=x.transpose(axes))
    assert list(loaded.signatures[0].outputs) == list(values)
    for name, value in values.items():
        np.testing.assert_allclose(found[name], expected[value].transpose(axes), atol=1e-5)
    assert "Input 'limit' was left out" in " ".join(loaded.notes)
    assert "not checked" not in " ".join(loaded.notes)


def test_a_near_miss_in_onnx_gets_a_hint(detector):
    with pytest.raises(QuantkitError, match=r"names 'score', and no .* Did you mean 'scores'"):
        quantkit.load(detector[0], outputs=["score"])


def lowered(tail="FlexCombinedNonMaxSuppression"):
    """Named as TensorFlow's converter names fused ops. Also gives the results before the tail."""
    b = GraphBuilder()
    x, limit = b.input("x", (1, 32)), b.input("limit", (1,))
    stem = models.dense(b, x, 8, "net/act/Relu;net/bn/batchnorm/add_1;net/stem/MatMul", "RELU")
    mid = models.dense(b, stem, 8, "net/mid/MatMul;net/mid_act/Relu;net/mid/BiasAdd", "RELU")
    gate = b.add("LOGISTIC", [mid], mid.shape, name="net/swish/Sigmoid")
    swish = b.add("MUL", [mid, gate], mid.shape, name="net/swish/act")
    boxes = models.dense(b, swish, 4, "net/head/boxes/MatMul;net/flat/Reshape")
    # It shares a constant with `mid`.
    scores = models.dense(b, swish, 3, "net/head/scores/MatMul;net/mid/MatMul1")
    before = export(Model.of(b.finish(stem, mid, swish, boxes, scores))).to_bytes()
    kept = b.tensor("kept", (1, 4))
    b.graph.append(Node("CUSTOM", [boxes, scores, limit], [kept], custom_code=tail))
    results = real_outputs(before, x=models.samples(1), limit=np.float32([0]))
    return Model.of(b.finish(kept)), [results[t.name] for t in (stem, mid, swish, boxes, scores)]


@pytest.mark.parametrize("tail", ["FlexCombinedNonMaxSuppression", "VendorNms"])
def test_lowered_layers_are_found_by_name(tail, tmp_path):
    model, (stem, mid, swish, boxes, scores) = lowered(tail)
    expected = {"act": stem, "mid_act": mid, "swish": swish, "scores": scores}
    expected |= {"net/head/boxes/MatMul": boxes, "net/swish/act:0": swish}
    path = models.write(model, tmp_path / "model.tflite")
    loaded = quantkit.load(path, outputs=[*expected, "bn", "mid"])
    found = real_outputs(export(loaded).to_bytes(), x=models.samples(1))
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-6)
    for name, activated in (("bn", stem), ("mid", mid)):
        assert found[name].min() < 0
        np.testing.assert_allclose(np.maximum(found[name], 0), activated, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("stem", "merged with 'net/bn/batchnorm/add_1'"),
        ("flat", "merged with 'net/head/boxes/MatMul'"),
        ("Relu", "stands for 2 layers. Name those that you want, such as 'net/act/Relu'"),
        ("head", "for 2 results. Name those that you want, such as 'net/head/boxes/MatMul"),
        ("Swsh", "Did you mean 'swish'"),
        ("x", "no layer or computed tensor .* The last names are 'kept'"),
        ("", "no layer or computed tensor"),
    ],
)
def test_a_name_that_is_not_one_tensor_is_refused(name, message, tmp_path):
    path = models.write(lowered()[0], tmp_path / "model.tflite")
    with pytest.raises(QuantkitError, match=message):
        quantkit.load(path, outputs=[name])


def test_an_op_that_arithmetic_may_follow_in_one_dense_layer_is_refused(tmp_path):
    b = GraphBuilder()
    model = Model.of(b.finish(models.dense(b, b.input("x", (1, 4)), 2, "MatMul;add;mul")))
    with pytest.raises(QuantkitError, match=r"with 'mul'\. Name the merged op, 'MatMul;add;mul'"):
        quantkit.load(models.write(model, tmp_path / "model.tflite"), outputs=["add"])


def test_a_signature_without_the_names_keeps_its_outputs(tmp_path):
    model, b = models.classifier(), GraphBuilder("other")
    other = b.finish(models.dense(b, b.input("z", (1, 4)), 2, "other"))
    model.signatures.append(Signature.from_tensor_names(other, "other"))
    loaded = quantkit.load(models.write(model, tmp_path / "model.tflite"), outputs="squash")
    assert [list(s.outputs) for s in loaded.signatures] == [["squash"], ["other"]]


def test_state_stays_only_if_the_outputs_read_it(tmp_path):
    model = accumulator()
    graph, x = model.graphs[0], models.samples(1, model.graphs[0].inputs[0].shape[1])
    b = GraphBuilder()
    b.graph = graph
    plain = b.add("TANH", graph.inputs, x.shape, name="plain")
    b.finish(b.add("ADD", [plain, graph.outputs[0]], x.shape, name="last"))
    path, (total,) = models.write(model, tmp_path / "model.tflite"), model.signatures[0].outputs
    assert [node.op for node in quantkit.load(path, outputs=["plain"]).nodes()] == ["TANH"]
    (name,) = model.signatures[0].inputs
    whole, cut = (
        runner(export(m).to_bytes()) for m in (model, quantkit.load(path, outputs="last"))
    )
    for _ in range(3):
        np.testing.assert_allclose(cut(**{name: x})["last"], whole(**{name: x})[total])


def test_every_command_takes_it_and_the_plan_repeats_it(folder, run):
    model, (*_, scores) = lowered()
    models.write(model, folder / "nms.tflite")
    ends = "--outputs boxes --outputs scores"
    assert "TFLite lacks" in run("quantize nms.tflite -o q.tflite").error
    assert run(f"calibrate nms.tflite --data data.npz -o x.stats {ends}").status == 0
    command = "quantize nms.tflite --stats x.stats --output-type int8"
    assert run(f"{command} -o q.tflite {ends} --save-plan plan.json").status == 0
    assert run(f"{command} -o again.tflite --plan plan.json").status == 0
    content = Path("q.tflite").read_bytes()
    assert Path("again.tflite").read_bytes() == content
    assert runner(content).get_output_details()["scores"]["dtype"] == np.int8
    assert sqnr(scores, real_outputs(content, x=models.samples(1))["scores"]) > 20
    assert "--outputs" in run(f"{command} -o q.tflite --outputs boxes").error
    assert run(f"compare nms.tflite q.tflite --data data.npz {ends} --json").json["sqnr_db"] > 20
    (signature,) = run(f"inspect nms.tflite {ends} --json").json["signatures"]
    assert [port["name"] for port in signature["outputs"]] == ["boxes", "scores"]
