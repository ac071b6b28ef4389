"""Check a converted model against ONNX Runtime, and find the first node that differs."""

import math
from collections.abc import Mapping

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.execution import Program, RuntimeFailure
from quantkit.fidelity import decibels, energy
from quantkit.importer.onnx.check.reference import NoReference, Reference, reference_run
from quantkit.importer.onnx.conversion import Conversion
from quantkit.importer.onnx.loading import OnnxModel
from quantkit.importer.onnx.nodes import node_name
from quantkit.importer.values.value import Layout, laid_out
from quantkit.ir import Array, Graph, Model, Signature
from quantkit.ir.pins import pins_among

_LEAST_DB = 60.0
# ONNX Runtime rounds a 16-bit model's values after each op, and we do not. Where both round to
# integers, the least difference before that can become a whole step.
_LEAST_DB_ROUNDED = 30.0


def check_against_onnx_runtime(source: OnnxModel, conversion: Conversion) -> None:
    """Raise if a node differs. If there is no way to tell, say so in the model's notes."""
    notes = conversion.model.notes
    with Program() as runtime:
        try:
            feed, expected = reference_run(source, conversion)
        except NoReference as error:
            notes.append(f"The conversion was not checked, as ONNX Runtime cannot run it: {error}")
            return
        if conversion.window_counts:
            _set_default_shapes(conversion, feed)
        comparison = _Comparison(source, conversion, runtime, feed)
        found = comparison.run(conversion.model)
        overall = comparison.first_difference(expected, found, conversion.output_layouts)
        if overall is None:
            return
        try:
            culprit = comparison.first_wrong_node(found)
        except NoReference:
            culprit = overall
    if culprit is None:
        notes.append(
            f"On made-up input, output {overall[0]!r} differs from ONNX Runtime's ({overall[1]}). "
            "Every node agrees when given the same inputs, so the model magnifies rounding errors."
        )
        return
    name, how = culprit
    node = next((node for node in source.proto.graph.node if name in node.output), None)
    where = f"node {node_name(node)!r} ({node.op_type})" if node else f"output {name!r}"
    raise QuantkitError(
        f"The conversion of {source.name} differs from ONNX Runtime, first at {where}: {how}. "
        "Export the model with another opset or without that op, and please report this."
    )


def _set_default_shapes(conversion: Conversion, feed: Mapping[str, Array]) -> None:
    """LiteRT allocates unknown sizes as 1 until the app resizes, where a kernel may not fit."""
    for name, x in conversion.inputs.items():
        if x.tensor and x.tensor.shape and -1 in x.tensor.shape[1:]:
            tried = laid_out(feed[name].shape, x.layout)
            x.tensor.default_shape = (x.tensor.allocated_shape[0], *tried[1:])


class _Comparison:
    def __init__(
        self, source: OnnxModel, conversion: Conversion, runtime: Program, feed: dict[str, Array]
    ) -> None:
        self._source, self._conversion, self._runtime = source, conversion, runtime
        self._feed = feed
        rounds = conversion.widened_16_bit or pins_among(conversion.model.nodes())
        self._least_db = _LEAST_DB_ROUNDED if rounds else _LEAST_DB

    def first_difference(
        self,
        expected: Mapping[str, Array],
        found: Mapping[str, Array],
        layouts: Mapping[str, Layout],
    ) -> tuple[str, str] | None:
        """The first tensor that differs, and how."""
        for name, layout in layouts.items():
            if how := _difference(_in_layout(expected[name], layout), found[name], self._least_db):
                return name, how
        return None

    def first_wrong_node(self, outputs: Mapping[str, Array]) -> tuple[str, str] | None:
        """Give each ONNX node the inputs that ours had, so that an error shows where it arises."""
        layouts, found = self._intermediates()
        wanted = list({**layouts, **self._conversion.output_layouts})
        free = Reference(self._source, wanted).run(self._feed)
        forced = {
            name: _from_layout(found[name], layout, free[name].ndim).astype(free[name].dtype)
            for name, layout in layouts.items()
        }
        try:
            expected = Reference(self._source, wanted, forced).run(self._feed)
        except NoReference:  # One of our tensors has the wrong shape.
            expected = free
        return self.first_difference(expected, found, layouts) or self.first_difference(
            expected, outputs, self._conversion.output_layouts
        )

    def _intermediates(self) -> tuple[dict[str, Layout], dict[str, Array]]:
        """The result of every ONNX node that fusion left in the main graph, in order."""
        signature, values = self._conversion.model.signatures[0], self._conversion.values
        graph = signature.graph
        names = [name for node in self._source.proto.graph.node for name in node.output]
        kept = {n: t for n in names if n in values and (t := values[n].tensor) and t.producer}
        positions = {tensor: index for index, tensor in enumerate(dict.fromkeys(kept.values()))}
        graph = Graph.excerpt(graph.inputs, list(positions), graph.nodes)
        outputs = {name: positions[tensor] for name, tensor in kept.items()}
        probe = Model([Signature(signature.key, graph, signature.inputs, outputs)])
        return {name: values[name].layout for name in kept}, self.run(probe) if kept else {}

    def run(self, model: Model) -> dict[str, Array]:
        inputs = self._conversion.inputs
        feed = {n: _in_layout(self._feed[n], x.layout).astype(x.dtype) for n, x in inputs.items()}
        try:
            self._runtime.load(model, "converted.tflite")
            return self._runtime.run(model.signatures[0].key, feed)
        except RuntimeFailure as error:
            raise QuantkitError(
                f"{self._source.name} runs on ONNX Runtime, but its conversion does not. "
                f"{error} If it has unknown sizes, try --input-shape."
            ) from error


def _from_layout(array: Array, layout: Layout, rank: int) -> Array:
    positions = [layout.index(axis) for axis in range(rank) if axis in layout]
    if array.ndim != len(layout):
        return array
    shape = [array.shape[layout.index(axis)] if axis in layout else 1 for axis in range(rank)]
    extra = [position for position in range(array.ndim) if position not in positions]
    return np.array(array.transpose(positions + extra).reshape(shape), order="C")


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
    signal, noise = energy(expected[ordinary]), energy(expected[ordinary] - found[ordinary])
    if noise <= signal * 10 ** (-least_db / 10) + 1e-12 * found.size:
        return None
    if not math.isfinite(noise):
        return "it holds NaN or infinity"
    return f"its SQNR is {decibels(signal, noise):.1f} dB"
