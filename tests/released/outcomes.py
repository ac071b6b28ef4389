"""Apply a stored file to its model, run the result on LiteRT, and say what came of it."""

from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import quantkit
from tests.released.flatbuffer import kernels
from tests.released.models import Example

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))


class Subject:
    """An example, built and loaded once."""

    def __init__(self, example: Example, folder: Path):
        self.example, self.path = example, example.build(folder)
        self.model = quantkit.load(self.path)
        self.data, self._test = example.samples(100, 96), example.samples(101, 256)
        self._expected = self._run_source()

    def calibrate(self) -> quantkit.Statistics:
        calibrator = quantkit.Calibrator(self.model, state_pairs=self.example.state_pairs)
        # More samples fill more bins, and make a larger file.
        calibrator.observe(self.data[:24])
        return calibrator.statistics()

    def quantize(self, data=None, **options) -> quantkit.Result:
        options |= self.example.options
        return quantkit.quantize(self.model, data, state_pairs=self.example.state_pairs, **options)

    def apply(self, file: Path) -> quantkit.Result:
        if file.suffix == ".json":
            return self.quantize(self.data, plan=file)
        # With no samples and no search, the stored ranges and rules alone decide the result.
        recipe = file if file.suffix == ".toml" else "int8"
        return self.quantize(stats=file.with_name("ranges.stats"), recipe=recipe, effort="fast")

    def outcome(self, result: quantkit.Result) -> dict:
        content, report = result.to_bytes(), result.report.to_dict()
        found = self._run_tflite(content)
        return {
            "sqnr_db": {
                name: _sqnr(values, found[name]) for name, values in self._expected.items()
            },
            "io": {f"{x['signature']}/{x['name']}": x["dtype"] for x in report["io"]},
            "kernels": list(kernels(content)),
            "layers": [
                {key: layer[key] for key in ("name", "op", "precision", "methods")}
                for layer in report["layers"]
            ],
        }

    def _run_source(self) -> dict[str, np.ndarray]:
        """In the model's own framework, so that a wrong import cannot hide in the reference."""
        if self.path.suffix == ".tflite":
            return self._run_tflite(self.path.read_bytes())
        if self.path.suffix == ".onnx":
            import onnxruntime

            session = onnxruntime.InferenceSession(self.path, providers=["CPUExecutionProvider"])
            return {"y": np.array([session.run(None, feed)[0] for feed in self._test])}
        import tensorflow as tf

        if self.path.suffix == ".keras":
            batch = np.concatenate([feed["x"] for feed in self._test])
            return {"y": np.array(tf.keras.models.load_model(self.path)(batch)["y"])[:, None]}
        module = tf.saved_model.load(str(self.path))
        return _stacked(
            [call(**feed) for call in module.signatures.values() for feed in self._test]
        )

    def _run_tflite(self, content: bytes) -> dict[str, np.ndarray]:
        interpreter, results = Interpreter(model_content=content), []
        pairs = self.example.state_pairs
        for key in interpreter.get_signature_list():
            call = interpreter.get_signature_runner(key)
            inputs, outputs = call.get_input_details(), call.get_output_details()
            state = {x: _encoded(np.zeros(inputs[x]["shape"]), inputs[x]) for x in pairs.values()}
            for feed in self._test:
                raw = call(x=_encoded(feed["x"], inputs["x"]), **state)
                # As an app does, which copies the bytes.
                state = {fed: raw[output] for output, fed in pairs.items()}
                results.append({name: _decoded(y, outputs[name]) for name, y in raw.items()})
        return _stacked(results)


def _stacked(results: list[dict]) -> dict[str, np.ndarray]:
    names = sorted({name for result in results for name in result})
    return {name: np.array([r[name] for r in results if name in r]) for name in names}


def _encoded(values: np.ndarray, port: dict) -> np.ndarray:
    scale, zero_point = port["quantization"]
    if scale:
        limits = np.iinfo(port["dtype"])
        values = np.clip(np.rint(values / scale) + zero_point, limits.min, limits.max)
    return values.astype(port["dtype"])


def _decoded(values: np.ndarray, port: dict) -> np.ndarray:
    scale, zero_point = port["quantization"]
    return (values.astype(np.float32) - zero_point) * scale if scale else values


def _sqnr(expected: np.ndarray, found: np.ndarray) -> float:
    assert found.shape == expected.shape
    return round(10 * float(np.log10(np.sum(expected**2) / np.sum((found - expected) ** 2))), 1)
