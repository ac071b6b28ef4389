"""Run an ONNX model on ONNX Runtime, with made-up inputs."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType

import numpy as np
import onnx

from quantkit.importer.onnx.conversion import Conversion
from quantkit.importer.onnx.loading import OnnxModel
from quantkit.importer.values import sizes
from quantkit.ir import Array

# What unknown sizes are tried as, until the model accepts them: the batch size, and the others.
_TRIAL_SIZES = ((2, 32), (1, 32), (1, 64), (1, 224), (1, 1), (1, 1024), (1, 16000))
_MOST_TRIAL_ELEMENTS = 2**24
_TELEMETRY_SWITCH = "ORT_DISABLE_TELEMETRY"


class NoReference(Exception):
    """ONNX Runtime cannot run the model."""


class Reference:
    """A session that gives `outputs`. Nodes that read a `forced` tensor are given its value."""

    def __init__(
        self, source: OnnxModel, outputs: Sequence[str], forced: Mapping[str, Array] | None = None
    ) -> None:
        self._given, self._outputs = {**source.weights, **(forced or {})}, outputs
        onnxruntime = _runtime_without_telemetry()
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.intra_op_num_threads = 1
        options.enable_cpu_mem_arena = False
        content = _rewired(source.proto, outputs, forced or {}).SerializeToString()
        try:
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no other base class.
            raise NoReference(_reason(error)) from error

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        try:
            results = self._session.run(None, {**self._given, **feed})
        except Exception as error:
            raise NoReference(_reason(error)) from error
        return dict(zip(self._outputs, results, strict=True))


@cache
def _runtime_without_telemetry() -> ModuleType:
    """ONNX Runtime reports to Microsoft unless the switch is set while it is imported."""
    before = os.environ.get(_TELEMETRY_SWITCH)
    os.environ[_TELEMETRY_SWITCH] = "1"
    try:
        onnxruntime = import_module("onnxruntime")
    finally:
        if before is None:
            del os.environ[_TELEMETRY_SWITCH]
        else:
            os.environ[_TELEMETRY_SWITCH] = before
    # The switch comes too late if the caller's program imported it first.
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _rewired(
    original: onnx.ModelProto, outputs: Sequence[str], forced: Mapping[str, Array]
) -> onnx.ModelProto:
    proto = onnx.ModelProto()
    proto.CopyFrom(original)
    # Declared shapes are often stale, and an IR version newer than it knows is refused unread.
    proto.graph.ClearField("value_info")
    proto.ir_version = min(proto.ir_version, 10)
    computed = {name: f"{name} as computed" for name in forced}
    for node in proto.graph.node:
        node.output[:] = [computed.get(name, name) for name in node.output]
    for name, array in forced.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        proto.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, array.shape))
    proto.graph.ClearField("output")
    proto.graph.output.extend(onnx.ValueInfoProto(name=computed.get(n, n)) for n in outputs)
    return proto


def _reason(error: Exception) -> str:
    return repr(" ".join(str(error).split())[-200:])


def reference_run(
    source: OnnxModel, conversion: Conversion
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Inputs that the model accepts, and its outputs for them."""
    reference = Reference(source, list(conversion.output_layouts))
    failure = NoReference("no input size was found for it; try --input-shape")
    types = {
        info.name: onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        for info in source.inputs
    }
    for shapes in _trial_shapes(conversion):
        random = np.random.default_rng(0)
        feed = {name: _sample(random, shape, types[name]) for name, shape in shapes.items()}
        try:
            return feed, reference.run(feed)
        except NoReference as error:
            failure = error
    raise failure


def _trial_shapes(conversion: Conversion) -> Iterator[dict[str, list[int]]]:
    inputs = conversion.inputs
    batches = {x.shape[0] for x in inputs.values() if x.rank > 1}
    unknown = {
        size: part for x in inputs.values() for size in x.shape if (part := sizes.as_unknown(size))
    }
    tried = []
    for batch, other in _TRIAL_SIZES:
        numbers = {part: batch if size in batches else other for size, part in unknown.items()}
        shapes = {
            name: [sizes.evaluate(size, numbers) or 0 for size in x.shape]
            for name, x in inputs.items()
        }
        # ONNX Runtime lets a pool be larger than its input, which the standard does not.
        counts = (sizes.evaluate(size, numbers) for size in conversion.window_counts)
        fits = all(count is None or count > 0 for count in counts)
        modest = not unknown or max(map(math.prod, shapes.values())) <= _MOST_TRIAL_ELEMENTS
        if fits and modest and shapes not in tried:
            tried.append(shapes)
            yield shapes


def _sample(random: np.random.Generator, shape: Sequence[int], dtype: np.dtype) -> Array:
    """Wide integers are ones and some zeros, which are valid as ids, masks and lengths alike."""
    fractions = np.asarray(random.random(shape, np.float32))
    if dtype.name in ("uint8", "int8", "int16"):
        return np.asarray(fractions * np.iinfo(dtype).max, dtype)
    if dtype.kind in "ib":
        return np.asarray((fractions > 0.25) | (len(shape) < 2), dtype)
    return fractions.astype(dtype)
