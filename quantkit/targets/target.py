"""What a runtime can run, and at what cost."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

from quantkit.errors import QuantkitError
from quantkit.execution import LITERT, Runtime
from quantkit.extras import Extra
from quantkit.ir import Model, Node, Tensor
from quantkit.ir.tables import DECODE
from quantkit.lists import first_names
from quantkit.ops import WEIGHTS
from quantkit.precision import DYNAMIC_INT8, FLOAT, INT8, WEIGHTS_INT8, Precision, WeightFormat
from quantkit.targets import tables
from quantkit.targets.compiler import Compiler
from quantkit.targets.conditions import INSTEAD, Conditions
from quantkit.targets.costs import Costs


class CSource(NamedTuple):
    """The paths that go with the one that was asked for, and their texts."""

    paths: Callable[[Path], Sequence[Path]]
    texts: Callable[..., dict[Path, str]]


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    # Its files are verified there.
    runtime: Runtime
    extra: Extra | None
    # The recipes that it runs.
    precisions: tuple[Precision, ...]
    # The ops that run as they were imported, custom ones by their code. None stands for all.
    unquantized: frozenset[str] | None = field(repr=False)
    # The ops with a kernel for each static or dynamic precision.
    kernels: Mapping[Precision, frozenset[str]] = field(repr=False)
    conditions: Conditions = field(repr=False)
    # The ops whose weights take one scale, not one for each channel.
    per_tensor_weights: Mapping[Precision, frozenset[str]] = field(repr=False)
    costs: Costs = field(repr=False)
    # What a sensitive op falls back to.
    wide: Precision
    placements: tuple[str, ...] = ("inline",)
    default_io: str = "float32"
    # No size may change at run time.
    fixed_shapes: bool = False
    several_signatures: bool = True
    # Float is slower than int16 there, so a budget tries int16 first.
    slow_float: bool = False
    # Makes the file that an NPU runs.
    compiler: Compiler | None = None
    # The texts that --c-source writes.
    c_source: CSource | None = None
    # Asks the runtime itself whether a float model can run, and raises if not.
    check_runs: Callable[[Model], None] | None = None
    # The recipe when none is named. With None, an 8-bit one is chosen.
    default_precision: Precision | None = None
    # Whatever the recipe. So each needs calibration, to keep its values in range.
    computes_in_float16: bool = False
    # If not, a layer reads its int8 weights itself, and the runtime widens them as it loads.
    dequantizes_int8: bool = True
    # Whether a GPU would leave a float node to the CPU, or get it wrong.
    declines: Callable[[Node], bool] | None = None

    @property
    def trial_runtime(self) -> Runtime:
        """Where methods are tried. What they win in integers, they win on the CPU too."""
        return LITERT if self.runtime.is_gpu else self.runtime

    @property
    def way_out(self) -> str:
        """The option with which a refused op would run."""
        return "--target cpu"

    @property
    def has_arena(self) -> bool:
        return self.runtime.has_arena or self.compiler is not None

    def refusal(self, node: Node, precision: Precision) -> str | None:
        """Why this float node cannot run at this precision here, or None if it can.

        A precision's weights matter only to an op that has some. To any other op `w4a8` is
        `int8`, and a dynamic recipe is `float`.
        """
        if precision not in (FLOAT, *self.precisions, *self.kernels):
            return f"the {self.name} target does not run {precision.name}"
        if precision == WEIGHTS_INT8 and not self.dequantizes_int8:
            if node.op not in WEIGHTS:
                return f"the {self.name} target cannot load its constants from int8"
            precision = DYNAMIC_INT8
        precision = as_computed(node, precision)
        ops = self.unquantized if precision == FLOAT else self.kernels[precision]
        if ops is not None and (node.custom_code or node.op) not in ops:
            return f"the {self.name} target has no {precision.name} kernel for it"
        if precision.weights.table:
            # The kernel reads what was looked up.
            plain = self.refusal(node, precision.without_narrow_weights)
            return plain or self._saves_nothing(node, precision)
        reasons = (unmet(node, precision) for unmet in self.conditions.get(node.op, ()))
        return next(filter(None, reasons), None)

    def _saves_nothing(self, node: Node, precision: Precision) -> str | None:
        builtin = precision.fallback
        while builtin and self.refusal(node, builtin):
            builtin = builtin.fallback
        if builtin and self.weight_bytes(node, builtin) <= self.weight_bytes(node, precision):
            return "it has so few weights that a table would save nothing"
        return None

    def is_hybrid(self, precision: Precision) -> bool:
        """Whether a layer is written with float activations and integer weights."""
        return precision.dynamic or (precision == WEIGHTS_INT8 and not self.dequantizes_int8)

    def weight_format(self, node: Node, precision: Precision) -> WeightFormat:
        one_scale = node.op in self.per_tensor_weights.get(precision, ())
        form = precision.weights.with_one_scale() if one_scale else precision.weights
        shares = form.table and tables.shares_a_table(node, form)
        return replace(form, one_table=True) if shares else form

    def weight_bytes(self, node: Node, precision: Precision) -> float:
        """An estimate of what a layer's weights add to the file, with their scales and ops."""
        form, spec = self.weight_format(node, precision), WEIGHTS[node.op]
        shape = node.input(spec.input).allocated_shape
        beside = self.costs.bytes_of_patches(node, precision)
        beside += tables.bytes_beside_indices(node, form) if form.table else 0
        if form.integer and not (form.per_tensor or form.block):
            # An integer bias has scales too.
            beside += shape[spec.axis] * (8 if precision.static else 4)
        return math.prod(shape) * precision.weights.stored_bits / 8 + beside

    def with_dense_form(self, form: str) -> Self:
        """At 4 bits, a convolution that is not written as a FULLY_CONNECTED is slow and small."""
        return replace(self, costs=replace(self.costs, dense_form=form))

    def cost(self, node: Node, precision: Precision) -> float:
        """An estimate of latency from shapes alone, in int8 multiply-accumulates."""
        return self.costs.of_node(node, as_computed(node, precision))

    def conversion_cost(self, tensor: Tensor) -> float:
        """The same estimate for a QUANTIZE or DEQUANTIZE of `tensor`."""
        return self.costs.of_conversion(tensor)

    def check_installed(self) -> None:
        if self.extra:
            self.extra.require()

    def check_precision(self, precision: Precision) -> None:
        self.check_installed()
        if precision not in self.precisions:
            names = ", ".join(known.name for known in self.precisions)
            if precision.weights.table:
                raise QuantkitError(
                    f"The {self.name} target cannot run the recipe {precision.name}: its weights "
                    f"are expanded by the custom op {DECODE}, which only TFLite Micro has, and no "
                    f"NPU runs. Use --target micro, or one of {names}."
                )
            advice = "" if precision.static else " Those with integer activations need --data."
            raise QuantkitError(
                f"The {self.name} target cannot run the recipe {precision.name}. "
                f"It runs {names}.{advice}"
            )

    def check_model(self, model: Model) -> None:
        """Refuse, before any long work, a model that runs here at no precision."""
        self.check_installed()
        if len(model.signatures) > 1 and not self.several_signatures:
            keys = ", ".join(repr(signature.key) for signature in model.signatures)
            raise QuantkitError(
                f"The {self.name} target runs one signature, and the model has {keys}. "
                "Choose one with --signature."
            )
        if problems := self._ops_that_cannot_run(model):
            raise QuantkitError(
                f"The {self.name} target cannot run {'; '.join(problems)}. "
                f"Rebuild the model without them, or use {self.way_out}."
            )
        if self.check_runs:
            self.check_runs(model)

    def _ops_that_cannot_run(self, model: Model) -> list[str]:
        found: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for node in model.nodes():
            if reason := self._obstacle(node):
                op = f"the custom op {node.custom_code!r}" if node.custom_code else node.op
                reason += f"; {INSTEAD[node.op]}" if node.op in INSTEAD else ""
                found[op, reason].append(node.name)
        return [
            f"{op} at {first_names(names, 1)} ({reason})" for (op, reason), names in found.items()
        ]

    def _obstacle(self, node: Node) -> str | None:
        # The runtime would keep the default size, and write past the tensor's end.
        if self.fixed_shapes and any(-1 in (tensor.shape or ()) for tensor in node.outputs):
            return "its output's size changes at run time"
        quantizable = any(tensor.is_float for tensor in node.operands)
        if quantizable and self.refusal(node, INT8) is None:
            return None
        return self.refusal(node, FLOAT)


def as_computed(node: Node, precision: Precision) -> Precision:
    """The precision of the kernel that runs."""
    if node.op in WEIGHTS:
        return precision if precision.static or precision.dynamic else FLOAT
    return precision.without_narrow_weights if precision.static else FLOAT
