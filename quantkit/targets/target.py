"""What a runtime can run, and at what cost."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from quantkit.errors import QuantkitError
from quantkit.ir import Model, Node, Tensor
from quantkit.ops import OPS, weight_tensor
from quantkit.precision import FLOAT, INT8, INT16X8, W4A8, Precision
from quantkit.runtime.failure import require_extra
from quantkit.targets.costs import Costs

# Why a kernel that exists cannot take this node, or None if it can.
Condition = Callable[[Node, Precision], str | None]

_MOST_NAMED = 10


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    # The runtime that verifies its files, as `Isolated` names it.
    runtime: str
    # The packaging extras that it needs.
    extras: tuple[str, ...]
    # The recipes that it runs.
    precisions: tuple[Precision, ...]
    # The ops that it has in any type, and the custom ops among them. None stands for all.
    ops: frozenset[str] | None = field(repr=False)
    custom_ops: frozenset[str] | None = field(repr=False)
    # The ops with a kernel for each static or dynamic precision.
    kernels: Mapping[Precision, frozenset[str]] = field(repr=False)
    conditions: Mapping[str, tuple[Condition, ...]] = field(repr=False)
    # The (op, precision) pairs whose weights take one scale, not one for each channel.
    per_tensor_weights: frozenset[tuple[str, Precision]] = field(repr=False)
    # The (from, to) types that one QUANTIZE or DEQUANTIZE converts.
    conversions: frozenset[tuple[str, str]] = field(repr=False)
    costs: Costs = field(repr=False)
    # What a sensitive op falls back to.
    wide: Precision
    placements: tuple[str, ...]
    static_shapes: bool
    default_io: str
    variable_dtypes: tuple[str, ...]

    def refusal(self, node: Node, precision: Precision) -> str | None:
        """Why this float node cannot run at this precision here, or None if it can.

        A precision's weights matter only to an op that has some. To any other op `w4a8` is
        `int8`, and a dynamic recipe is `float`.
        """
        if precision not in self.precisions:
            return f"the {self.name} target does not run {precision.name}"
        if not self._has(node):
            return f"the {self.name} target has no kernel for it"
        precision = _as_computed(node, precision)
        if precision in self.kernels and node.op not in self.kernels[precision]:
            return f"the {self.name} target has no {precision.name} kernel for it"
        conditions = (*self.conditions.get("*", ()), *self.conditions.get(node.op, ()))
        return next(filter(None, (condition(node, precision) for condition in conditions)), None)

    def per_channel(self, node: Node, precision: Precision) -> bool:
        """Whether the node's weights may have a scale for each output channel."""
        return (node.op, precision) not in self.per_tensor_weights and (
            "*",
            precision,
        ) not in self.per_tensor_weights

    def converts(self, from_dtype: str, to_dtype: str) -> bool:
        return (from_dtype, to_dtype) in self.conversions

    def cost(self, node: Node, precision: Precision) -> float:
        """An estimate of latency from shapes alone, in int8 multiply-accumulates."""
        return self.costs.of_node(node, _as_computed(node, precision))

    def conversion_cost(self, tensor: Tensor) -> float:
        """The same estimate for a QUANTIZE or DEQUANTIZE of `tensor`."""
        return self.costs.of_conversion(tensor)

    def check_installed(self) -> None:
        for extra in self.extras:
            require_extra(extra)

    def check_precision(self, precision: Precision) -> None:
        if precision not in self.precisions:
            names = ", ".join(known.name for known in self.precisions)
            raise QuantkitError(
                f"The {self.name} target cannot run {precision.name}. Use one of: {names}."
            )

    def check_model(self, model: Model) -> None:
        """Refuse, before any long work, a model with ops that run here at no precision."""
        self.check_installed()
        problems = [
            f"{node.custom_code or node.op!r} at {node.name!r} ({reason})"
            for node in model.nodes()
            if (reason := self.refusal(node, FLOAT))
            and all(self.refusal(node, precision) for precision in (INT8, INT16X8))
        ]
        if problems:
            more = len(problems) - _MOST_NAMED
            listed = "; ".join(problems[:_MOST_NAMED]) + (f"; and {more} more" if more > 0 else "")
            raise QuantkitError(
                f"The {self.name} target cannot run {listed}. "
                "Rebuild the model without them, or use --target cpu."
            )

    def _has(self, node: Node) -> bool:
        if node.op == "CUSTOM":
            return self.custom_ops is None or node.custom_code in self.custom_ops
        return self.ops is None or node.op in self.ops


def _as_computed(node: Node, precision: Precision) -> Precision:
    """The precision of the kernel that runs."""
    spec = OPS.get(node.op)
    if precision.static:
        return INT8 if precision == W4A8 and not (spec and spec.weights) else precision
    return precision if precision.dynamic and weight_tensor(node) else FLOAT
