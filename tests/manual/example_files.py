"""The files that the manual's snippets may assume."""

import runpy
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from PIL import Image

import quantkit
from tests.decoders.checkpoints import write_checkpoint
from tests.decoders.texts import prose
from tests.front import models

ROOT = Path(__file__).parents[2]

_ONNX_GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
digits (float[batch, 1, 8, 8] image) => (float[batch, 10] logits) {
    conv1 = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (image, conv1_weight)
    relu1 = Relu (conv1)
    conv2 = Conv (relu1, conv2_weight)
    relu2 = Relu (conv2)
    flat = Flatten (relu2)
    logits = Gemm <transB = 1> (flat, logits_weight)
}
"""
_ONNX_WEIGHTS = {"conv1": (8, 1, 3, 3), "conv2": (16, 8, 3, 3), "logits": (10, 64)}


def write_example_files(folder: Path) -> None:
    runpy.run_path(str(ROOT / "calibration/digits.py"))["write_example"](folder)
    model = quantkit.load(folder / "saved_model")
    quantkit.quantize(model, recipe="float").save(folder / "float.tflite")
    quantkit.quantize(model, folder / "calib.npz", effort="fast").save(folder / "int8.tflite")

    test = np.load(folder / "test.npz")
    for number, (image, label) in enumerate(zip(test["image"][:100], test["label"], strict=False)):
        (folder / f"images/{label}").mkdir(parents=True, exist_ok=True)
        pixels = np.rint(image[..., 0] * 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"images/{label}/{number}.png")

    _write_onnx(folder / "model.onnx")
    images = np.load(folder / "calib.npz")["image"]
    np.savez(folder / "calib-nchw.npz", image=images.transpose(0, 3, 1, 2))

    models.write(models.recurrent(), folder / "stream.tflite")
    for name, rows in zip(("stream", "stream2"), np.split(images[:40], 2), strict=True):
        np.savez(folder / f"{name}.npz", frame=rows.reshape(-1, 8))

    write_checkpoint(folder / "checkpoint")
    (folder / "calib.txt").write_text(prose(600), "utf-8")


def _write_onnx(path: Path) -> None:
    model, rng = onnx.parser.parse_model(_ONNX_GRAPH), np.random.default_rng(0)
    for layer, shape in _ONNX_WEIGHTS.items():
        weights = rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        tensor = numpy_helper.from_array(weights.astype(np.float32), f"{layer}_weight")
        model.graph.initializer.append(tensor)
    onnx.save(model, path)
