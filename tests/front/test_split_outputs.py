"""--split-outputs: the parts of a joined output, each with a tensor and a scale of its own."""

import json
from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit.exporter import export
from quantkit.ir import GraphBuilder, Model, Signature
from tests.front import models
from tests.front.running import real_outputs, runner, sqnr


class Head(GraphBuilder):
    def __init__(self, batch=1):
        super().__init__()
        self.x = self.input("x", (batch, 32))

    def piece(self, *shape):
        size = int(np.prod(shape))
        flat = models.dense(self, self.x, size, "d" * (1 + len(self.graph.nodes)))
        return self.reshape(flat, self.x.shape[0], *shape)

    def reshape(self, x, *shape):
        return self.add("RESHAPE", [x, np.int32(shape)], shape)

    def transpose(self, x, *order):
        return self.add("TRANSPOSE", [x, np.int32(order)], [x.shape[axis] for axis in order])

    def join(self, axis, *pieces):
        shape = list(pieces[0].shape)
        shape[axis] = sum(piece.shape[axis] for piece in pieces)
        return self.add("CONCATENATION", pieces, shape, axis=axis)

    def times(self, x, factor):
        return self.add("MUL", [x, np.float32(factor)], x.shape)

    def model(self, **outputs):
        places = {name: index for index, name in enumerate(outputs)}
        graph = self.finish(*outputs.values())
        inputs = {tensor.name: index for index, tensor in enumerate(graph.inputs)}
        return Model([Signature("serving_default", graph, inputs, places)])


def detector(h):
    boxes = h.times(h.join(2, h.piece(10, 2), h.piece(10, 2)), 300)
    scores = h.add("LOGISTIC", [h.piece(10, 3)], (h.x.shape[0], 10, 3))
    return h.transpose(h.join(2, boxes, scores), 0, 2, 1)


def level(h, side):
    joined = h.join(-1, h.piece(side, side, 4), h.piece(side, side, 2))
    return h.reshape(joined, h.x.shape[0], side * side, 6)


def pair(h):
    return h.join(2, h.piece(5, 4), h.piece(5, 2))


def anchors(h, width):
    return h.join(1, h.piece(9, width), h.piece(4, width))


# The output, the axis that its parts lie along, and their sizes.
JOINS = {
    "a part that was scaled stays whole": (detector, 1, [4, 3]),
    "nested": (lambda h: h.join(2, pair(h), h.piece(5, 1)), 2, [4, 2, 1]),
    "nested on another axis": (lambda h: h.join(1, pair(h), h.piece(2, 6)), 1, [5, 2]),
    "like parts": (lambda h: anchors(h, 4), 1, [9, 4]),
    "levels of boxes and scores": (lambda h: h.join(1, level(h, 3), level(h, 2)), 2, [4, 2]),
    "boxes and scores of levels": (lambda h: h.join(2, anchors(h, 4), anchors(h, 2)), 2, [4, 2]),
    "flattened": (lambda h: h.reshape(anchors(h, 4), h.x.shape[0], 52), 1, [36, 16]),
    "unflattened": (
        lambda h: h.reshape(h.join(1, h.piece(12), h.piece(6)), h.x.shape[0], 6, 3),
        1,
        [4, 2],
    ),
    "scaled by column": (lambda h: h.times(pair(h), [9, 8, 7, 6, 0.5, 0.25]), 2, [4, 2]),
    "scaled by row": (lambda h: h.times(pair(h), [[1], [2], [3], [4], [5]]), 2, [4, 2]),
    "stacked": (
        lambda h: h.add("PACK", [h.piece(3)] * 2, (h.x.shape[0], 2, 3), axis=1, values_count=2),
        1,
        [1, 1],
    ),
    "with an input": (lambda h: h.join(1, h.x, h.piece(3)), 1, [32, 3]),
}


def split(model, folder, **options):
    path = models.write(model, folder / "joined.tflite")
    return quantkit.load(path, split_outputs=True, **options)


@pytest.mark.parametrize("batch", [1, -1])
@pytest.mark.parametrize("case", JOINS)
def test_the_parts_in_order_are_the_output(case, batch, tmp_path):
    build, axis, sizes = JOINS[case]
    h, x = Head(batch), models.samples(1 if batch == 1 else 3)
    model = h.model(y=build(h))
    expected = real_outputs(export(model).to_bytes(), x=x)["y"]
    loaded = split(model, tmp_path)
    found = real_outputs(export(loaded).to_bytes(), x=x)
    names = [f"y_{index}" for index in range(len(sizes))]
    assert list(loaded.signatures[0].outputs) == names
    assert [tensor.name for tensor in loaded.signatures[0].graph.outputs] == names
    assert [found[name].shape[axis] for name in names] == sizes
    joined = np.concatenate([found[name] for name in names], axis)
    np.testing.assert_allclose(joined, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("build", "note"),
    [
        (lambda h: h.piece(4), "--split-outputs changed nothing"),
        (lambda h: h.reshape(pair(h), 1, 30), "'y' was not split: 'reshape#2' interleaves"),
        (lambda h: h.join(1, *[h.piece(2)] * 40), "'y' was not split: it joins 40 parts"),
    ],
)
def test_an_output_that_stays_whole_has_a_note(build, note, tmp_path):
    h = Head()
    loaded = split(h.model(y=build(h)), tmp_path)
    assert list(loaded.signatures[0].outputs) == ["y"]
    assert note in " ".join(loaded.notes)


def test_a_part_does_not_take_the_name_of_another_output(tmp_path):
    h = Head()
    with pytest.raises(quantkit.QuantkitError, match="a part 'y_1', which is the name of another"):
        split(h.model(y=pair(h), y_1=h.piece(2)), tmp_path)


def test_each_signature_is_split_even_where_they_share_a_graph(tmp_path):
    h = Head()
    model = h.model(y=pair(h))
    model.signatures.append(Signature("other", h.graph, {"x": 0}, {"z": 0}))
    loaded, x = split(model, tmp_path), models.samples(1)
    content = export(loaded).to_bytes()
    first, second = (real_outputs(content, key, x=x) for key in ("serving_default", "other"))
    np.testing.assert_array_equal(first["y_1"], second["z_1"])


def test_state_stays_whole(tmp_path):
    h = Head()
    state = h.input("state", (1, 6))
    new = h.join(1, h.piece(2), models.dense(h, state, 4, "memory"))
    loaded, pairs = split(h.model(y=pair(h), new=new), tmp_path), {"new": "state"}
    calibrator = quantkit.Calibrator(loaded, state_pairs=pairs)
    calibrator.observe({"x": models.samples(8)})
    result = quantkit.quantize(
        loaded, stats=calibrator.statistics(), state_pairs=pairs, io="int8", effort="fast"
    )
    assert set(runner(result.to_bytes()).get_output_details()) == {"y_0", "y_1", "new"}


def test_a_constant_part_keeps_its_values(tmp_path):
    h, anchors = Head(), np.float32([[10, 20, 30]])
    loaded = split(h.model(y=h.join(1, h.piece(3), h.constant(anchors))), tmp_path)
    result = quantkit.quantize(loaded, models.samples(8), recipe="int8", effort="fast")
    found = real_outputs(result.to_bytes(), x=models.samples(1))
    np.testing.assert_allclose(found["y_1"], anchors, atol=0.1)


@pytest.fixture
def joined(folder):
    h = Head()
    return models.write(h.model(y=detector(h)), folder / "joined.tflite").read_bytes()


def test_scores_survive_beside_boxes_and_the_plan_repeats_it(joined, run):
    command = "quantize joined.tflite --data data.npz --output-type int8 --json"
    chosen = "--integer-only --effort fast --split-outputs"
    report = run(f"{command} -o q.tflite {chosen} --save-plan plan.json").json
    content, x = Path("q.tflite").read_bytes(), models.samples(1, seed=1)
    details = runner(content).get_output_details()
    assert {d["dtype"] for d in details.values()} == {np.int8}
    assert details["y_1"]["quantization"] == (1 / 256, -128)
    expected, found = real_outputs(joined, x=x)["y"], real_outputs(content, x=x)
    assert sqnr(expected[:, :4], found["y_0"]) > 30
    assert sqnr(expected[:, 4:], found["y_1"]) > 30
    assert "y_0 [1, 4, 10], y_1 [1, 3, 10]" in json.dumps(report)

    assert run(f"{command} -o again.tflite --plan plan.json").json["warnings"] == []
    assert Path("again.tflite").read_bytes() == content
    compared = run("compare joined.tflite q.tflite --data data.npz --split-outputs --json")
    assert compared.json["verdict"] == "good"


def test_statistics_and_plans_must_agree_on_it(joined, run):
    assert run("calibrate joined.tflite --data data.npz -o split.stats --split-outputs").status == 0
    command = "quantize joined.tflite -o q.tflite --stats split.stats --effort fast"
    assert run(f"{command} --split-outputs").status == 0
    assert "--split-outputs" in run(command).error
    command = "quantize joined.tflite -o q.tflite"
    assert run(f"{command} --recipe float --save-plan plan.json").status == 0
    error = run(f"{command} --plan plan.json --split-outputs").error
    assert "are none, and these are --split-outputs" in error


def test_inspect_shows_the_parts(joined, run):
    (signature,) = run("inspect joined.tflite --split-outputs --json").json["signatures"]
    shapes = {port["name"]: port["shape"] for port in signature["outputs"]}
    assert shapes == {"y_0": [1, 4, 10], "y_1": [1, 3, 10]}
