"""The cpu target, narrowed to what a release and all later ones run correctly."""

import math
from dataclasses import dataclass, fields, replace

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.exporter.releases.faults import SLOW_INT4_DENSE
from quantkit.exporter.releases.history import KNOWN, Release
from quantkit.exporter.releases.support import objection_from
from quantkit.ir import Array, Model, Names, Node, Quantization, Tensor
from quantkit.ops import WEIGHTS
from quantkit.precision import (
    DYNAMIC_INT4,
    DYNAMIC_INT4_PER_CHANNEL,
    FLOAT,
    FP16,
    Precision,
    WeightFormat,
)
from quantkit.targets.cpu import TARGET as CPU
from quantkit.targets.target import Target, as_computed

# For each recipe that not all run: the first release that does, and what fails before.
_LATE_RECIPES = {
    DYNAMIC_INT4: (
        KNOWN["litert-1.3"],
        "int4 weights in blocks do not load, crash or give wrong values",
    ),
    DYNAMIC_INT4_PER_CHANNEL: (
        KNOWN["litert-2.4"],
        "dynamic int4 weights with a scale for each channel give wrong values without XNNPACK",
    ),
}
_LARGEST_FLOAT16 = float(np.finfo(np.float16).max)


@dataclass(frozen=True, eq=False, kw_only=True)
class OlderTarget(Target):
    oldest: Release
    # Every weight tensor gets one scale, which some old kernels need and some do not take.
    per_tensor: bool

    @classmethod
    def of(cls, oldest: Release, per_tensor: bool = False) -> "OlderTarget":
        kept = {field.name: getattr(CPU, field.name) for field in fields(Target)}
        late = {recipe for recipe, (first, _) in _LATE_RECIPES.items() if oldest < first}
        kept["precisions"] = tuple(each for each in CPU.precisions if each not in late)
        if oldest <= max(SLOW_INT4_DENSE):
            # Not by `dense_form`, which a saved plan or a budget would set again.
            kept["costs"] = replace(CPU.costs, patches={})
        return cls(**kept, oldest=oldest, per_tensor=per_tensor)

    @property
    def way_out(self) -> str:
        return "a later --oldest-runtime"

    def refusal(self, node: Node, precision: Precision) -> str | None:
        if refusal := super().refusal(node, precision):
            return refusal
        return objection_from(self.oldest, self._as_written(node, precision))

    def loses(self, node: Node, wanted: Precision) -> bool:
        """Whether the node cannot have the precision that the newest release would give it."""
        while wanted != FLOAT and CPU.refusal(node, wanted):
            wanted = wanted.fallback or FLOAT
        return self.refusal(node, wanted) is not None

    def unequal_scales(self, node: Node, precision: Precision, scales: Array) -> Array:
        """An old dynamic convolution gives zeros if all are equal, so one moves by its last bit."""
        if node.op != "CONV_2D" or not precision.dynamic or scales.size < 2 or np.ptp(scales):
            return scales
        scales = scales.astype(np.float32)
        scales.flat[0] = np.nextafter(scales.flat[0], np.float32(np.inf))
        return scales

    def check_precision(self, precision: Precision) -> None:
        if precision.weights.table:
            super().check_precision(precision)
        if precision not in self.precisions:
            first, fault = _LATE_RECIPES[precision]
            raise QuantkitError(
                f"{self.oldest} cannot run the recipe {precision.name}: before {first}, {fault}. "
                f"Use dynamic-int8 or w4a8, or --oldest-runtime {first.name}."
            )

    def finish_file(self, model: Model) -> None:
        """Mend the conversions, and check the ops that no precision was asked about."""
        self._widen_through_int32(model)
        for node in model.nodes():
            if reason := objection_from(self.oldest, node):
                raise QuantkitError(
                    f"{node.op} {node.name!r} cannot be written for --oldest-runtime "
                    f"{self.oldest.name}: {reason}. Try another recipe, or {self.way_out}."
                )

    def _widen_through_int32(self, model: Model) -> None:
        """Every release rescales int32 to int16, and a CAST to int32 changes no value."""
        names = Names.of(model)
        for node in [node for node in model.nodes() if node.op == "QUANTIZE"]:
            source = node.input(0)
            if source.dtype in ("int8", "uint8") and objection_from(self.oldest, node):
                name = names.fresh(f"{source.name}:int32")
                wide = replace(source, name=name, dtype="int32", data=None, is_variable=False)
                steps = Node("CAST", [source], [wide]), Node("QUANTIZE", [wide], node.outputs)
                node.graph.replace_node(node, steps)

    def _as_written(self, node: Node, precision: Precision) -> Node:
        """A stand-in with the types and the number of scales that the file would have."""
        computed = as_computed(node, precision)
        inputs, outputs = (
            [_typed(tensor, computed) if tensor else None for tensor in tensors]
            for tensors in (node.inputs, node.outputs)
        )
        if spec := WEIGHTS.get(node.op):
            weights, bias = node.input(spec.input), node.optional_input(spec.bias)
            if computed != FLOAT:
                form = self.weight_format(node, computed)
                form = form.with_one_scale() if self.per_tensor else form
                inputs[spec.input] = _in_format(weights, form, spec.axis)
            elif precision == FP16 and bias and _overflows_float16(bias):
                # Any other bias is written in float16, beside its weights.
                inputs[spec.input] = replace(weights, dtype="float16")
        written = Node(node.op, inputs, filter(None, outputs), node.options)
        written.carried = node.carried
        return written


def _typed(tensor: Tensor, precision: Precision) -> Tensor:
    if not (precision.static and tensor.is_float):
        return tensor
    return replace(tensor, dtype=precision.activations, quantization=Quantization.per_tensor(0.5))


def _in_format(weights: Tensor, form: WeightFormat, axis: int) -> Tensor:
    rows = 1 if form.per_tensor else math.prod(weights.allocated_shape[axis : axis + 1])
    scales = Quantization.of_rows(np.linspace([1], [2], rows), form.block, axis)
    return replace(weights, dtype=form.dtype, quantization=scales)


def _overflows_float16(tensor: Tensor) -> bool:
    return tensor.data is not None and np.abs(tensor.data).max(initial=0) > _LARGEST_FLOAT16
