"""A float model on its way to a plan, with what is known and decided about it so far."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from quantkit.ir import Array, Model, Names, Node, Tensor
from quantkit.ir.parameters import Parameters
from quantkit.numerics import Interval
from quantkit.plan import Layer
from quantkit.precision import FLOAT, Precision
from quantkit.working.observed import Channels, Observed
from quantkit.working.request import LayerRule, Request

EVERYTHING = (-math.inf, math.inf)
_NO_RULE = LayerRule("")

# Outside its limit, no reader of a tensor cares how far outside a value is.
TensorLimits = defaultdict[Tensor, Interval]


@dataclass
class WorkingCopy:
    """Methods edit the model without changing its outputs, and keep the rest in step."""

    model: Model
    request: Request
    observed: dict[str, Observed]
    # The names of the tensors in widened islands.
    wide: set[str] = field(default_factory=set)
    # Gives statistics for new tensors, if there are samples to run the model on.
    measure: "Callable[[WorkingCopy, Collection[str]], dict[str, Observed]] | None" = None
    # Each narrows the limits that it is given.
    limiters: "list[Callable[[WorkingCopy, TensorLimits], None]]" = field(default_factory=list)

    def __post_init__(self) -> None:
        self.names, self.parameters = Names.of(self.model), Parameters(self.model)
        self.rules = {node: self.request.rules.get(node.name) for node in self.model.nodes()}
        self.layers: dict[Node, Layer] = {}
        # Those that a method came to know while it edited the model.
        self.known_limits: dict[Tensor, Interval] = {}
        # By name, what calibration saw of the casts whose other values the file may not hold.
        self.unseen_integers: dict[str, Interval] = {}
        # For the user.
        self.notes: list[str] = []
        self.warnings: list[str] = []
        # By method and reason, the layers that it left alone.
        self.asides: dict[tuple[str, str], list[Node]] = {}
        # The weights as the planner has rounded them without samples, which all its views share.
        self.roundings: dict[Hashable, Any] = {}

    def with_layers(self, layers: dict[Node, Layer]) -> "WorkingCopy":
        """A view of the same model with other precisions."""
        view = copy.copy(self)
        view.layers, view.asides = layers, dict(self.asides)
        return view

    def limits(self) -> TensorLimits:
        limits: TensorLimits = defaultdict(lambda: EVERYTHING, self.known_limits)
        for narrow in self.limiters:
            narrow(self, limits)
        return limits

    def rule(self, node: Node) -> LayerRule:
        return self.rules.get(node) or _NO_RULE

    def precision(self, node: Node) -> Precision:
        return self.layers[node].precision if node in self.layers else FLOAT

    def interval(self, tensor: Tensor) -> Interval:
        """What it held. A tensor with no statistics was always empty, or is never quantized."""
        if tensor.data is not None:
            return Observed.of_constant(tensor.data).interval
        return self.observed[tensor.name].interval if tensor.name in self.observed else (0.0, 0.0)

    def channels(self, tensor: Tensor) -> Channels | None:
        return self.observed[tensor.name].channels if tensor.name in self.observed else None

    def credit(self, node: Node, method: str) -> None:
        if node in self.layers and method not in self.layers[node].methods:
            self.layers[node].methods.append(method)

    def step_aside(self, method: str, nodes: Iterable[Node], reason: str) -> None:
        """Have the report say why a method left these layers alone."""
        self.asides[method, reason] = [*self.asides.get((method, reason), ()), *nodes]

    def set_constant(self, node: Node, index: int, value: Array) -> None:
        """Give this node a constant of its own, and leave other readers the old one."""
        if node.optional_input(index) is None:
            node.set_input(index, Tensor.constant(self.names.fresh(f"{node.name}/bias"), value))
        self.parameters.assign([(node, index)], value, self.names)

    def like(self, tensor: Tensor, suffix: str, **changes: Any) -> Tensor:
        """A new activation, named after `tensor` and shaped like it."""
        if "shape" in changes:
            changes["default_shape"] = None
        return replace(tensor, name=self.names.fresh(f"{tensor.name}/{suffix}"), **changes)

    def constant(self, beside: Tensor, value: Any, dtype: type = np.float32) -> Tensor:
        return Tensor.constant(self.names.fresh(f"{beside.name}/const"), np.asarray(value, dtype))

    def divert(self, node: Node, suffix: str) -> Tensor:
        """Have a node write a new tensor, so that ops added after it can write its old one."""
        node.outputs = [self.like(node.outputs[0], suffix)]
        return node.outputs[0]

    def add_layers(self, nodes: list[Node], layer: Layer) -> None:
        """New nodes that compute on real numbers take `layer`'s precision and reason."""
        for node in nodes:
            if node.outputs[0].is_float:
                self.layers[node] = replace(
                    layer, name=node.name, op=node.op, methods=list(layer.methods)
                )

    def replace_node(self, old: Node, nodes: list[Node], layer: Layer) -> None:
        """The last of `nodes` writes what `old` wrote, and inherits its rule."""
        old.graph.replace_node(old, nodes)
        del self.layers[old]
        self.add_layers(nodes, layer)
        self.rules[nodes[-1]] = self.rules.get(old)
