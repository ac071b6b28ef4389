"""Run the onnx package's backend node tests through the importer and LiteRT."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from quantkit.errors import QuantkitError
from quantkit.execution import Program, RuntimeFailure
from quantkit.exporter import export
from quantkit.importer.onnx.conversion import convert
from quantkit.importer.onnx.loading import prepare
from quantkit.importer.values.value import WIDENED_TYPES

# Each verdict, in the words of docs/onnx.md.
VERDICTS = {
    "passed": "Pass as they are, within the test's own tolerance",
    "passed with constants": "Pass once axes, scales and the like are constants, as in exports",
    "passed in float32": "Use 16- or 64-bit floats, and pass in float32",
    "rounded": "Expect -3e-8 from `LogSoftmax` and get 0, as from ONNX Runtime",
    "refused": "Are refused, with the reason",
    "wrong": "Give a wrong value or fail to run",
}


@dataclass(frozen=True)
class Outcome:
    name: str
    verdict: str
    detail: str = ""


def node_cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def run_cases(cases, folder: Path) -> Iterator[Outcome]:
    with Program(timeout_s=30) as runtime:
        for case in cases:
            outcome = _attempt(case, runtime, folder / "case.tflite", constants=False)
            if outcome.verdict == "refused" and len(case.model.graph.input) > 1:
                # The tests feed axes, scales and weights as inputs; exporters write constants.
                second = _attempt(case, runtime, folder / "case.tflite", constants=True)
                outcome = outcome if second.verdict == "refused" else second
            yield outcome


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _attempt(case, runtime, path, constants) -> Outcome:
    proto = onnx.ModelProto()
    proto.CopyFrom(case.model)
    inputs, outputs = ([_array(x) for x in group] for group in case.data_sets[0])
    feed = dict(zip((info.name for info in proto.graph.input), inputs, strict=True))
    if constants:
        for name in list(feed)[1:]:
            if isinstance(feed[name], np.ndarray | np.generic):
                tensor = numpy_helper.from_array(np.asarray(feed.pop(name)), name)
                proto.graph.initializer.append(tensor)
    try:
        model = convert(prepare(proto, Path(case.name))).model
    except QuantkitError as error:
        return Outcome(case.name, "refused", str(error))
    export(model).write(path)
    ports = model.signatures[0].input_tensors()
    try:
        runtime.load_file(path)
        with np.errstate(over="ignore"):
            feed = {name: np.asarray(x).astype(ports[name].dtype) for name, x in feed.items()}
        found = runtime.run("serving_default", feed)
        for info, expected in zip(case.model.graph.output, outputs, strict=True):
            declared = model.signatures[0].output_tensors()[info.name].shape
            _assert_matches(found[info.name], np.asarray(expected), declared, case)
    except (RuntimeFailure, AssertionError) as error:
        if case.name.startswith("test_logsoftmax_small") and isinstance(error, AssertionError):
            # These allow no absolute error at all, which not even the op's own definition meets.
            np.testing.assert_allclose(*found.values(), *outputs, case.rtol, 1e-7)
            return Outcome(case.name, "rounded")
        return Outcome(case.name, "wrong", str(error))
    if constants:
        return Outcome(case.name, "passed with constants")
    widened = any(np.asarray(x).dtype.name in WIDENED_TYPES for x in inputs + outputs)
    return Outcome(case.name, "passed in float32" if widened else "passed")


def _assert_matches(found, expected, declared, case):
    assert found.shape == expected.shape, f"shape {found.shape}, not {expected.shape}"
    fits = len(declared) == found.ndim and all(
        size in (-1, actual) for size, actual in zip(declared, found.shape, strict=False)
    )
    assert fits, f"declared as {declared}, but is {found.shape}"
    rtol, atol = case.rtol, case.atol
    if expected.dtype.name in WIDENED_TYPES:
        # The expected values carry a 16-bit type's rounding from every step; ours do not.
        step = {"float16": 2**-9, "bfloat16": 2**-6, "float64": 2**-22}[expected.dtype.name]
        with np.errstate(over="ignore"):
            expected = expected.astype(np.float32)
        rtol, atol = max(rtol, step), max(atol, step)
    assert found.dtype == expected.dtype, f"type {found.dtype}, not {expected.dtype}"
    if found.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol, atol)
    else:
        np.testing.assert_array_equal(found, expected)
