"""--fold-normalization: a file that takes raw pixels, and is exact to its border."""

import json
import math
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import quantkit
from quantkit import DataOptions, QuantkitError
from quantkit.exporter import export
from quantkit.ir import GraphBuilder, Model
from tests.front import models
from tests.front.running import real_outputs, runner, sqnr

SOURCE_VALUES = {
    "unit": lambda p: p / 255,
    "signed": lambda p: p / 127.5 - 1,
    "imagenet": lambda p: (p / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225],
    "caffe": lambda p: p[..., ::-1] - [103.939, 116.779, 123.68],
}


def pixels(count, seed=0, low=0, high=256):
    return np.random.default_rng(seed).integers(low, high, (count, 7, 8, 3), np.uint8)


def normalized(images, preset):
    return SOURCE_VALUES[preset](images.astype(np.float64)).astype(np.float32)


class Stem(GraphBuilder):
    def __init__(self, batch=1, channels_first=False):
        super().__init__()
        self.x = self.input("x", (batch, 3, 7, 8) if channels_first else (batch, 7, 8, 3))
        self.weights = np.random.default_rng(1).normal(size=(6, 3, 3, 3)).astype(np.float32) / 5

    def conv(self, x, padding="SAME", stride=1, dilation=1, depthwise=False, bias=True):
        spare = 2 * dilation * (padding == "VALID")
        sides = [math.ceil((size - spare) / stride) for size in x.shape[1:3]]
        weights = self.weights.reshape(-1, 3, 3, 6)[:1] if depthwise else self.weights
        return self.add(
            "DEPTHWISE_CONV_2D" if depthwise else "CONV_2D",
            [x, weights, np.linspace(-1, 1, 6, dtype=np.float32) * bias],
            (x.shape[0], *sides, 6),
            padding=padding,
            **dict.fromkeys(("stride_h", "stride_w"), stride),
            **dict.fromkeys(("dilation_h_factor", "dilation_w_factor"), dilation),
            **({"depth_multiplier": 2} if depthwise else {}),
        )

    def pad(self, x, *paddings):
        shape = [size + sum(sides) for size, sides in zip(x.shape, paddings, strict=True)]
        return self.add("PAD", [x, np.int32(paddings)], shape)

    def channels_last(self, x):
        return self.add("TRANSPOSE", [x, np.int32([0, 2, 3, 1])], np.take(x.shape, [0, 2, 3, 1]))

    def pool(self, x):
        sizes = dict.fromkeys(("stride_h", "stride_w"), 1) | {"filter_height": 3, "filter_width": 3}
        return self.add("AVERAGE_POOL_2D", [x], x.shape, padding="SAME", **sizes)

    def flat_dense(self, x):
        flat = self.add("RESHAPE", [x, np.int32([-1, 168])], (x.shape[0], 168))
        weights = np.resize(self.weights, (4, 168))
        return self.add("FULLY_CONNECTED", [flat, weights, None], (x.shape[0], 4))


NONE = 0, 0
# Each gives a model's outputs. With fixed sizes, the weights of these take in everything.
ABSORBING = {
    "valid": lambda s: [s.conv(s.x, "VALID")],
    "same": lambda s: [s.conv(s.x)],
    "same, strided": lambda s: [s.conv(s.x, stride=2)],
    "same, dilated": lambda s: [s.conv(s.x, dilation=2)],
    "pad": lambda s: [s.conv(s.pad(s.x, NONE, (0, 1), (2, 1), NONE), "VALID")],
    "pad, then same": lambda s: [s.conv(s.pad(s.x, NONE, (1, 1), NONE, NONE))],
    "nchw": lambda s: [s.conv(s.pad(s.channels_last(s.x), NONE, (1, 1), (1, 1), NONE), "VALID")],
    "nchw, padded first": lambda s: [
        s.conv(s.channels_last(s.pad(s.x, NONE, NONE, (1, 1), (1, 1))), "VALID")
    ],
    "readers that share weights": lambda s: [
        s.conv(s.x),
        s.conv(s.x, "VALID"),
        s.conv(s.pool(s.x)),
    ],
    "dense": lambda s: [s.flat_dense(s.x)],
}
OTHERS = {
    "depthwise": lambda s: [s.conv(s.x, depthwise=True)],
    "no weights": lambda s: [s.add("TANH", [s.x], s.x.shape)],
    "nchw, no weights": lambda s: [s.add("ABS", [s.x], s.x.shape)],
    "a skip connection": lambda s: [s.conv(s.x), s.add("ADD", [s.x, s.pool(s.x)], s.x.shape)],
    "padded channels": lambda s: [s.pad(s.x, NONE, (1, 0), NONE, (0, 1))],
    "returned": lambda s: [s.pool(s.x)],
}


def folded(model, folder, preset, **options):
    path = models.write(model, folder / "source.tflite")
    options |= {"fold_normalization": True, "data_options": DataOptions(preset)}
    return quantkit.load(path, **options)


@pytest.mark.parametrize(
    ("preset", "batch"), [("unit", 1), ("signed", 1), ("imagenet", 1), ("caffe", 1), ("caffe", -1)]
)
@pytest.mark.parametrize("case", ABSORBING | OTHERS)
def test_raw_pixels_give_the_source_outputs(case, preset, batch, tmp_path):
    stem, raw = Stem(batch, "nchw" in case), pixels(1 if batch == 1 else 2)
    model = Model.of(stem.finish(*(ABSORBING | OTHERS)[case](stem)))
    axes = (0, 3, 1, 2) if "nchw" in case else range(4)
    expected = real_outputs(export(model).to_bytes(), x=normalized(raw, preset).transpose(axes))
    loaded = folded(model, tmp_path, preset)
    found = real_outputs(export(loaded).to_bytes(), x=raw.transpose(axes).astype(np.float32))
    for name, wanted in expected.items():
        np.testing.assert_allclose(found[name], wanted, atol=3e-5 * np.abs(wanted).max())
    if case in ABSORBING:
        added = Counter(n.op for n in loaded.nodes()) - Counter(n.op for n in model.nodes())
        assert added.keys() <= ({"CONCATENATION"} if batch == 1 else {"SUB"})
        assert not added or preset != "unit"


@pytest.fixture
def source(folder):
    """Samples that never reach black or white, so that their range is not that of pixels."""
    np.savez("data.npz", x=normalized(pixels(16, low=20, high=200), "imagenet"))
    stem = Stem()
    model = Model.of(stem.finish(stem.conv(stem.x, stride=2)))
    return models.write(model, folder / "source.tflite").read_bytes()


def assert_takes_pixels(content, source, dtype):
    details, raw = runner(content).get_input_details()["x"], pixels(1, seed=1, low=20, high=200)
    black = np.iinfo(dtype).min
    assert (details["dtype"], details["quantization"]) == (dtype, (1.0, black))
    expected = real_outputs(source, x=normalized(raw, "imagenet"))["conv_2d"]
    found = real_outputs(content, x=(raw.astype(int) + black).astype(dtype))["conv_2d"]
    assert sqnr(expected, found) > 33


def test_uint8_is_pixels_and_the_plan_repeats_it(source, run):
    command = "quantize source.tflite --data data.npz --input-type uint8 --json"
    options = "--fold-normalization --preset imagenet"
    report = run(f"{command} -o q.tflite {options} --effort fast --save-plan plan.json").json
    assert [warning for warning in report["warnings"] if "preset" in warning] == []
    content = Path("q.tflite").read_bytes()
    assert_takes_pixels(content, source, np.uint8)

    assert run(f"{command} -o again.tflite --plan plan.json").status == 0
    assert Path("again.tflite").read_bytes() == content
    other = run(f"{command} -o q.tflite --plan plan.json --fold-normalization --preset unit")
    assert "these are --fold-normalization --mean 0 --std 255" in other.error
    compared = run(f"compare source.tflite q.tflite --data data.npz {options} --json").json
    assert compared["sqnr_db"] > 33
    assert "takes pixels" in run(f"inspect source.tflite {options}").stdout


def test_the_next_command_repeats_what_load_was_given(source):
    options = {"outputs": ["conv_2d"], "split_outputs": True, "fold_normalization": True}
    loaded = quantkit.load("source.tflite", data_options=DataOptions("signed"), **options)
    flags = "--outputs conv_2d --split-outputs --fold-normalization --mean=127.5 --std=127.5"
    assert flags in quantkit.quantize(loaded).report.to_text()


def test_statistics_serve_the_same_normalization_only(source, run):
    options = "--fold-normalization --preset imagenet"
    assert run(f"calibrate source.tflite --data data.npz -o x.stats {options}").status == 0
    command = "quantize source.tflite -o q.tflite --stats x.stats --input-type int8"
    assert run(f"{command} {options}").status == 0
    assert_takes_pixels(Path("q.tflite").read_bytes(), source, np.int8)
    assert "--fold-normalization" in run(f"{command} --fold-normalization --preset clip").error


def test_on_micro_the_self_test_holds_pixels(source):
    raw, options = pixels(8), DataOptions("imagenet")
    result = quantkit.quantize(
        "source.tflite",
        normalized(raw, "imagenet"),
        target="micro",
        effort="fast",
        integer_only=True,
        input_type="uint8",
        output_type="int8",
        fold_normalization=True,
        data_options=options,
    )
    result.save("net.tflite", c_source="net.cc")
    assert_takes_pixels(result.to_bytes(), source, np.uint8)
    calls = re.findall(r"net_test_input0(?:_\d+)?\[\] = {(.*?)};", Path("net.cc").read_text(), re.S)
    held = {bytes(map(int, re.findall(r"\d+", call))) for call in calls}
    assert held == {image.tobytes() for image in raw}


@pytest.mark.parametrize("preset", ["imagenet", "caffe"])
def test_images_and_arrays_are_the_same_pixels(preset, tmp_path):
    stem, raw = Stem(), pixels(3, high=100) + np.uint8([0, 50, 100])
    options = DataOptions(**vars(DataOptions(preset).normalization))
    path = models.write(Model.of(stem.finish(stem.conv(stem.x))), tmp_path / "source.tflite")
    loaded = quantkit.load(path, fold_normalization=True, data_options=options)
    (tmp_path / "images").mkdir()
    for index, image in enumerate(raw):
        Image.fromarray(image).save(tmp_path / f"images/{index}.png")
    for data in (tmp_path / "images", normalized(raw, preset)):
        calibrator = quantkit.Calibrator(loaded)
        calibrator.observe(data)
        seen = calibrator.statistics()["x"]
        np.testing.assert_allclose(seen.channel_mean, raw.mean((0, 1, 2)), atol=1e-3)
        assert (seen.min, seen.max) == (0, 255)


def test_a_mask_and_state_are_not_taken_for_images(tmp_path):
    stem = Stem()
    mask, state = stem.input("mask", (1, 7, 8, 1)), stem.input("state", stem.x.shape)
    new = stem.add("ADD", [stem.add("MUL", [stem.x, mask], state.shape), state], state.shape)
    loaded = folded(Model.of(stem.finish(new)), tmp_path, "unit")
    calibrator = quantkit.Calibrator(loaded, state_pairs={"add": "state"})
    calibrator.observe({"x": np.ones((2, 7, 8, 3)), "mask": np.ones((2, 7, 8, 1))})
    highest = [calibrator.statistics()[name].max for name in ("x", "mask", "add")]
    assert highest == pytest.approx([255, 1, 2])


def test_what_cannot_be_folded_is_refused(source, run):
    command = "quantize -o q.tflite --fold-normalization"
    assert "has nothing to fold" in run(f"{command} source.tflite").error
    assert "needs a float image input" in run(f"{command} model.tflite --preset unit").error
    assert "are for 2 channels" in run(f"{command} source.tflite --mean 1,2").error
    np.savez("raw.npz", x=pixels(4))
    error = run(f"{command} source.tflite --preset unit --data raw.npz").error
    assert "arrays are still what the source model takes" in error
    loaded = quantkit.load(
        "source.tflite", fold_normalization=True, data_options=DataOptions("unit")
    )
    with pytest.raises(QuantkitError, match="has --mean 0 --std 255 folded in"):
        quantkit.quantize(loaded, "data.npz", data_options=DataOptions("signed"))


@pytest.mark.parametrize("fault", ["signed", "imagenet", "a few far off"])
def test_samples_that_clipping_would_spoil_are_refused(source, run, fault):
    x = normalized(pixels(8), fault if fault in SOURCE_VALUES else "unit")
    if fault not in SOURCE_VALUES:
        x[:, 0, 0, 0] = -30
    np.savez("wrong.npz", x=x)
    command = "quantize source.tflite -o q.tflite --fold-normalization --preset unit"
    assert "check that --preset" in run(f"{command} --data wrong.npz").error
    assert not Path("q.tflite").exists()


def test_a_slight_overshoot_is_clipped_with_a_warning(source):
    x = normalized(pixels(8), "unit") * 1.04
    options = {"fold_normalization": True, "data_options": DataOptions("unit"), "recipe": "float"}
    report = quantkit.quantize("source.tflite", x, **options).report
    assert "no pixel's value, so they were clipped" in json.dumps(report.warnings)
