"""Check a converted model against ONNX Runtime, and find the first node that differs."""

import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from quantkit.errors import QuantkitError
from quantkit.exporter import export
from quantkit.importer.onnx.conversion import Conversion
from quantkit.importer.onnx.loading import OnnxModel
from quantkit.importer.onnx.sizes import Size, Symbolic
from quantkit.importer.onnx.values import Layout, Value, laid_out
from quantkit.importer.onnx.walker import node_name
from quantkit.ir import Array, Model, Signature
from quantkit.runtime import Isolated, RuntimeFailure

_LEAST_DB = 50.0
# ONNX Runtime rounds a 16-bit model's values after each op, and we do not.
_LEAST_DB_16_BIT = 25.0
# What unknown sizes are tried as, until ONNX Runtime accepts the input: the batch, and the others.
_TRIAL_SIZES = ((2, 32), (1, 32), (1, 224), (1, 1), (1, 16000))
_MOST_TRIAL_ELEMENTS = 2**24
# A rounding error in the input of these can change their result by a whole step.
_STEPPED_OPS = frozenset(
    """ArgMax ArgMin Cast Ceil Equal Floor Greater GreaterOrEqual Hardmax Less LessOrEqual Mod
    NonMaxSuppression NonZero Round Sign ThresholdedRelu TopK""".split()
)


class _NoReference(Exception):
    """ONNX Runtime cannot run the model."""


def check_against_onnx_runtime(source: OnnxModel, conversion: Conversion) -> None:
    """Raise if the outputs differ. If there is no way to tell, say so in the model's notes."""
    notes = conversion.model.notes
    with Isolated() as runtime:
        try:
            feed, expected = _reference_run(source, conversion.inputs)
        except _NoReference as error:
            notes.append(f"The conversion was not checked, as ONNX Runtime cannot run it: {error}")
            return
        comparison = _Comparison(source, conversion, runtime, feed)
        difference = comparison.first(conversion.model, expected, conversion.output_layouts)
        if difference is None:
            return
        name, how = comparison.first_inside() or difference
    node = next((node for node in source.proto.graph.node if name in node.output), None)
    where = f"node {node_name(node)!r} ({node.op_type})" if node else f"output {name!r}"
    if node and node.op_type in _STEPPED_OPS and not set(node.input) <= {*feed, ""}:
        notes.append(
            f"The conversion matches ONNX Runtime up to {where}, where rounding can tip the "
            f"result ({how}). What follows it was not checked."
        )
        return
    raise QuantkitError(
        f"The conversion of {source.name} differs from ONNX Runtime, first at {where}: {how}. "
        "Export the model with another opset or without that op, and please report this."
    )


class _Comparison:
    def __init__(
        self, source: OnnxModel, conversion: Conversion, runtime: Isolated, feed: dict[str, Array]
    ) -> None:
        self._source, self._conversion, self._runtime = source, conversion, runtime
        self._feed = feed
        narrow = any("float16" in note for note in conversion.model.notes)
        self._least_db = _LEAST_DB_16_BIT if narrow else _LEAST_DB

    def first(
        self, model: Model, expected: Mapping[str, Array], layouts: Mapping[str, Layout]
    ) -> tuple[str, str] | None:
        """The first of the model's outputs that differs, and how."""
        found = self._run(model)
        for name, layout in layouts.items():
            if how := _difference(_in_layout(expected[name], layout), found[name], self._least_db):
                return name, how
        return None

    def first_inside(self) -> tuple[str, str] | None:
        """Compare the result of every node that fusion left in the main graph."""
        graph, values = self._conversion.model.graphs[0], self._conversion.values
        written = graph.producers()
        names = [name for node in self._source.proto.graph.node for name in node.output]
        kept = {n: values[n] for n in names if n in values and values[n].tensor in written}
        tensors = list(dict.fromkeys(x.tensor for x in kept.values() if x.tensor))
        positions = {tensor: index for index, tensor in enumerate(tensors)}
        outputs = {name: positions[x.tensor] for name, x in kept.items() if x.tensor}
        inputs = self._conversion.model.signatures[0].inputs
        probe = Signature("serving_default", replace(graph, outputs=tensors), inputs, outputs)
        try:
            expected = _Reference(self._source, list(kept)).run(self._feed)
        except _NoReference:
            return None
        return self.first(Model([probe]), expected, {name: x.layout for name, x in kept.items()})

    def _run(self, model: Model) -> dict[str, Array]:
        inputs = self._conversion.inputs
        feed = {n: _in_layout(self._feed[n], x.layout).astype(x.dtype) for n, x in inputs.items()}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "converted.tflite")
            export(model).write(path)
            try:
                self._runtime.load(path)
                return self._runtime.run("serving_default", feed)
            except RuntimeFailure as error:
                raise QuantkitError(
                    f"{self._source.name} runs on ONNX Runtime, but its conversion does not. "
                    f"{error} If it has unknown sizes, try --input-shape."
                ) from error


class _Reference:
    def __init__(self, source: OnnxModel, outputs: Sequence[str]) -> None:
        proto = onnx.ModelProto()
        proto.CopyFrom(source.proto)
        # Declared shapes are often stale, and an IR version newer than it knows is refused unread.
        proto.graph.ClearField("value_info")
        proto.graph.ClearField("output")
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        proto.ir_version = min(proto.ir_version, 10)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.intra_op_num_threads = 1
        options.enable_cpu_mem_arena = False
        self._weights, self._outputs = source.weights, outputs
        try:
            self._session = onnxruntime.InferenceSession(
                proto.SerializeToString(), options, ["CPUExecutionProvider"]
            )
        except Exception as error:  # Its errors share no other base class.
            raise _NoReference(_reason(error)) from error

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        try:
            results = self._session.run(None, {**self._weights, **feed})
        except Exception as error:
            raise _NoReference(_reason(error)) from error
        return dict(zip(self._outputs, results, strict=True))


def _reason(error: Exception) -> str:
    return repr(" ".join(str(error).split())[-200:])


def _reference_run(
    source: OnnxModel, inputs: Mapping[str, Value]
) -> tuple[dict[str, Array], dict[str, Array]]:
    outputs = list(dict.fromkeys(info.name for info in source.proto.graph.output))
    reference, failure = _Reference(source, outputs), _NoReference("its inputs are too large")
    for feed in _trial_feeds(source, inputs):
        try:
            return feed, reference.run(feed)
        except _NoReference as error:
            failure = error
    raise failure


def _trial_feeds(source: OnnxModel, inputs: Mapping[str, Value]) -> Iterator[dict[str, Array]]:
    types = {
        info.name: onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        for info in source.inputs
    }
    batches = {x.shape[0] for x in inputs.values() if x.rank > 1}
    tried = []
    for batch, other in _TRIAL_SIZES:

        def number(size: Size, batch: int = batch, other: int = other) -> int:
            return (batch if size in batches else other) if isinstance(size, Symbolic) else size

        shapes = {name: tuple(map(number, x.shape)) for name, x in inputs.items()}
        modest = all(math.prod(shape) <= _MOST_TRIAL_ELEMENTS for shape in shapes.values())
        if modest and shapes not in tried:
            tried.append(shapes)
            random = np.random.default_rng(0)
            yield {name: _sample(random, shape, types[name]) for name, shape in shapes.items()}


def _sample(random: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Integers are mostly ones and some zeros, which are valid as ids, masks and lengths alike."""
    fractions = np.asarray(random.random(shape))
    if dtype.name in ("uint8", "int8", "int16"):
        return np.asarray(fractions * np.iinfo(dtype).max, dtype)
    if dtype.kind in "ib":
        return np.asarray((fractions > 0.25) | (len(shape) < 2), dtype)
    return fractions.astype(dtype)


def _in_layout(array: Array, layout: Layout) -> Array:
    order = [axis for axis in layout if axis is not None]
    order += [axis for axis in range(array.ndim) if axis not in order]
    if len(order) != array.ndim or max(order, default=-1) >= array.ndim:
        return array
    moved, sizes = array.transpose(order), laid_out(array.shape, layout)
    return moved.reshape(sizes) if math.prod(sizes) == array.size else moved


def _difference(expected: Array, found: Array, least_db: float) -> str | None:
    if expected.shape != found.shape:
        return f"its shape is {list(found.shape)}, not {list(expected.shape)}"
    if found.dtype.kind != "f":
        wrong = np.count_nonzero(expected != found)
        return f"{wrong} of {found.size} values differ" if wrong else None
    expected, found = expected.astype(np.float64), found.astype(np.float64)
    # Made-up inputs can lead to NaN, and masks hold values that would drown out all others.
    ordinary = np.abs(expected) < 1e30
    signal = float(np.sum(expected[ordinary] ** 2))
    noise = float(np.sum((expected[ordinary] - found[ordinary]) ** 2))
    if noise <= signal * 10 ** (-least_db / 10) + 1e-12 * found.size:
        return None
    if not math.isfinite(noise):
        return "it holds NaN or infinity"
    return f"its SQNR is {10 * math.log10(max(signal, 1e-300) / noise):.1f} dB"
