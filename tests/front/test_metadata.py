"""An app that follows TFLITE_METADATA gets the source's results from the quantized file."""

import zipfile

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from flatbuffers.table import Table

import quantkit
from quantkit import DataOptions
from quantkit.exporter import export
from quantkit.exporter.description import Description, UnreadableError
from quantkit.importer.tflite import read_tflite
from quantkit.ir import Signature
from tests.planner.kit import Net, f32, i32

KEY = "TFLITE_METADATA"
SIGNED, IMAGENET = ([127.5], [127.5]), ([123.675, 116.28, 103.53], [58.395, 57.12, 57.375])
# Dull images, whose calibrated range is not that of a pixel.
PIXELS = np.random.default_rng(0).integers(10, 180, (48, 6, 6, 3)).astype(np.uint8)


def packed(builder, value):
    """A dict is a table by slot, and a number in one is a byte."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        items = [packed(builder, item) for item in value]
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()
    children = {k: packed(builder, v) for k, v in value.items() if not isinstance(v, int)}
    builder.StartObject(max(value, default=0) + 1)
    for slot, item in value.items():
        if slot in children:
            builder.PrependUOffsetTRelativeSlot(slot, children[slot], 0)
        else:
            builder.PrependUint8Slot(slot, item, 0)
    return builder.EndObject()


def metadata(mean, std, later_field=False):
    low, high = ((f32(x) - f32(mean)) / f32(std) for x in (0, 255))
    image = {0: "image", 3: {0: 2, 1: {0: 1}}, 4: [{0: 1, 1: {0: f32(mean), 1: f32(std)}}]}
    image[5] = {0: high, 1: low}
    scores = {0: "scores", 4: [{0: 3, 1: {}}], 5: {0: f32([1]), 1: f32([0])}}
    scores[6] = [{0: "labels.txt", 2: 2}]
    subgraph = {2: [image], 3: [scores, {0: "features"}], 8: [{0: "result", 1: ["scores"]}]}
    builder = flatbuffers.Builder(0)
    root = {0: "a model", 3: [subgraph], 4: "its author"} | ({8: "new"} if later_field else {})
    builder.Finish(packed(builder, root), b"M001")
    return bytes(builder.Output())


class View:
    """Reads by slot, with the flatbuffers library alone."""

    def __init__(self, content, at):
        self.raw = Table(content, at)

    def field(self, slot):
        return self.raw.Offset(4 + 2 * slot)

    def text(self, slot=0):
        return self.raw.String(self.raw.Pos + self.field(slot)).decode()

    def child(self, slot):
        return View(self.raw.Bytes, self.raw.Indirect(self.raw.Pos + self.field(slot)))

    def children(self, slot):
        if not (at := self.field(slot)):
            return []
        places = (self.raw.Vector(at) + 4 * i for i in range(self.raw.VectorLen(at)))
        return [View(self.raw.Bytes, self.raw.Indirect(place)) for place in places]

    def pair(self):
        kind = flatbuffers.number_types.Float32Flags
        return [self.raw.GetVectorAsNumpy(kind, self.field(slot)).tolist() for slot in (0, 1)]


def root_of(path):
    content = read_tflite(path).metadata[KEY]
    assert content[4:8] == b"M001"
    return View(content, int.from_bytes(content[:4], "little"))


def entries(path):
    (subgraph,) = root_of(path).children(3)
    return subgraph.children(2), subgraph.children(3)


def follow(path, copies_bytes):
    """As the schema says, or as MediaPipe Tasks does, which `copies_bytes` into a uint8 input."""
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (port,), ((entry,), outputs) = interpreter.get_input_details(), entries(path)
    assert len(outputs) == len(interpreter.get_output_details())
    mean, std = entry.children(4)[0].child(1).pair()
    x, (scale, zero_point) = (PIXELS - f32(mean)) / f32(std), port["quantization"]
    if scale:
        limits = np.iinfo(port["dtype"])
        x = np.clip(np.rint(x / scale) + zero_point, limits.min, limits.max)
    results = {output.text(): [] for output in outputs}
    for image in PIXELS if copies_bytes and port["dtype"] == np.uint8 else x:
        interpreter.set_tensor(port["index"], image[None].astype(port["dtype"]))
        interpreter.invoke()
        for found, output in zip(results.values(), interpreter.get_output_details(), strict=True):
            scale, zero_point = output["quantization"]
            found.append((f32(interpreter.get_tensor(output["index"])) - zero_point) * (scale or 1))
    return {name: np.concatenate(found) for name, found in results.items()}


def sqnr(expected, found):
    return 10 * np.log10(np.sum(expected**2) / np.sum((found - expected) ** 2))


@pytest.fixture
def convert(tmp_path):
    def convert(scaling=SIGNED, content=None, axis=1, data=None, **options):
        net = Net()
        x = net.conv(net.input("x", (1, 6, 6, 3)), 8, 1, "stem", "RELU")
        rows = net.reshape(x, 1, 36, 8, name="features")
        heads = [net.op("LOGISTIC", net.dense(rows, 4)) for _ in range(2)]
        shape = (1, 72, 4) if axis == 1 else (1, 36, 8)
        model = net.model(net.add("CONCATENATION", heads, shape, name="y", axis=axis), rows)
        other = Net("other", net.names)
        mean = other.add("MEAN", [other.input("z", (1, 4)), i32(1)], (1,), name="mean")
        if "signatures" in options:
            model.signatures.append(Signature.from_tensor_names(other.finish(mean), "other"))
        model.metadata[KEY] = content or metadata(*scaling)
        export(model).write(source := tmp_path / "source.tflite")
        with zipfile.ZipFile(source, "a") as archive:
            archive.writestr("labels.txt", "a\nb\nc\nd\n")
        samples = (PIXELS - f32(scaling[0])) / scaling[1]
        options = {"recipe": "int8", "effort": "fast"} | options
        data = None if options["recipe"] != "int8" else f32(samples if data is None else data)
        result = quantkit.quantize(source, data, **options)
        result.save(path := tmp_path / "quantized.tflite")
        about = [text for text in result.report.warnings if KEY in text or "MediaPipe" in text]
        return source, path, " ".join(about)

    return convert


def folding(scaling):
    options = DataOptions(mean=scaling[0], std=scaling[1])
    return {"fold_normalization": True, "data_options": options}


@pytest.mark.parametrize(
    "scaling, options",
    [
        (SIGNED, {"io": "uint8"}),
        (([0], [255]), {"io": "uint8"}),
        (IMAGENET, {"io": "int8"}),
        (IMAGENET, {"io": "uint8", **folding(IMAGENET)}),
        (SIGNED, {"io": "int8", **folding(SIGNED)}),
        (SIGNED, folding(SIGNED)),
    ],
)
def test_either_kind_of_app_gets_the_sources_results(convert, scaling, options):
    source, path, warning = convert(scaling, **options)
    assert read_tflite(path).graphs[0].inputs[0].dtype == options.get("io", "float32")
    expected = follow(source, False)
    for copies_bytes in (False, True):
        found = follow(path, copies_bytes)
        assert min(sqnr(expected[name], found[name]) for name in expected) > 32
    assert ("take no int8 input" in warning) if options.get("io") == "int8" else not warning


def test_extremes_are_of_the_stored_type_and_the_rest_is_kept(convert):
    _, path, _ = convert(io="uint8")
    (image,), (scores, _) = entries(path)
    assert image.child(5).pair() == scores.child(5).pair() == [[255], [0]]
    assert (root_of(path).text(0), root_of(path).text(4)) == ("a model", "its author")
    assert len(scores.children(4)) == len(root_of(path).children(3)[0].children(8)) == 1
    assert zipfile.ZipFile(path).read(scores.children(6)[0].text()) == b"a\nb\nc\nd\n"


def test_with_float_inputs_and_outputs_it_is_copied(convert):
    source, path, warning = convert()
    assert read_tflite(path).metadata[KEY] == read_tflite(source).metadata[KEY] and not warning


@pytest.mark.parametrize("axis", [1, 2])
def test_the_parts_of_an_output_keep_its_labels_if_they_have_every_class(convert, axis):
    source, path, warning = convert(axis=axis, split_outputs=True)
    *parts, features = follow(path, False).items()
    expected = follow(source, False)
    assert sqnr(expected["scores"], np.concatenate([x for _, x in parts], axis)) > 32
    assert features[0] == "features" and sqnr(expected["features"], features[1]) > 32
    assert [len(entry.children(6)) for entry in entries(path)[1]] == [axis == 1] * 2 + [0]
    assert ("The labels of 'scores' fit none" in warning) == (axis == 2)
    assert root_of(path).children(3)[0].children(8) == []


def test_chosen_outputs_keep_their_own_entries(convert):
    source, path, warning = convert(outputs=["features", "stem", "y"])
    expected, found = follow(source, False), follow(path, False)
    assert list(found) == ["features", "stem", "scores"]
    assert min(sqnr(expected[name], found[name]) for name in expected) > 32
    assert "lists the file's own outputs" in warning


@pytest.mark.parametrize(
    "options, words",
    [
        ({"scaling": IMAGENET, "io": "uint8"}, "Add --fold-normalization --mean 123.675,116.28,"),
        ({"data": PIXELS, "io": "uint8"}, "the samples do not look normalized"),
        (
            {"recipe": "fp16", **folding(IMAGENET)},
            "normalizes 'x' with --mean 127.5 --std 127.5, and --mean 123",
        ),
        ({"content": b"mine", "io": "int8"}, "it cannot be read"),
        ({"content": metadata(*SIGNED, later_field=True), "io": "int8"}, "it cannot be read"),
        ({"signatures": ["other"], "recipe": "fp16"}, "describes the signature 'serving_default'"),
    ],
)
def test_what_cannot_be_kept_true_is_left_out_with_a_warning(convert, options, words):
    _, path, warning = convert(**options)
    assert KEY not in read_tflite(path).metadata
    assert f"{KEY} was left out" in warning and words in warning


def test_damage_to_any_byte_is_refused_or_passed_on():
    whole, refused = metadata(*SIGNED), 0
    for at in range(len(whole)):
        for content in (whole[:at], whole[:at] + b"\xff" + whole[at + 1 :]):
            try:
                described = Description(content)
            except UnreadableError:
                refused += 1
            else:
                assert content in described.rewritten(described.inputs, described.outputs)
    assert refused > len(whole) // 2
