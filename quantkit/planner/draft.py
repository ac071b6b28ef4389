"""A float model on its way to a plan, with what is known and decided about it so far."""

import copy
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from quantkit.ir import Array, Model, Names, Node, Tensor
from quantkit.numerics import Interval
from quantkit.plan import Layer
from quantkit.planner.observed import Channels, Observed
from quantkit.planner.request import LayerRule, Request
from quantkit.precision import FLOAT, Precision

_NO_RULE = LayerRule("")


@dataclass
class Draft:
    """Transforms edit the model without changing its outputs, and keep the rest in step."""

    model: Model
    request: Request
    observed: dict[str, Observed]
    layers: dict[Node, Layer] = field(default_factory=dict)
    # The part of a tensor's range that matters, where a transform knows it.
    limits: dict[str, Interval] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.names = Names.of(self.model)
        self.rules = {node: self.request.rules.get(node.name) for node in self.model.nodes()}

    def with_layers(self, layers: dict[Node, Layer]) -> "Draft":
        """A view of the same model with other precisions."""
        view = copy.copy(self)
        view.layers = layers
        return view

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

    def readers_by_constant(self) -> Counter[int]:
        """How many inputs read each array, by its id. Equal constants share one array."""
        return Counter(
            id(t.data) for node in self.model.nodes() for t in node.operands if t.data is not None
        )

    def set_constant(self, node: Node, index: int, value: Array) -> None:
        """Give this node a constant of its own, and leave other readers the old one."""
        old = node.optional_input(index)
        name = old.name if old else f"{node.name}/bias"
        if not old or len(old.uses) > 1:
            name = self.names.fresh(name)
        node.set_input(index, Tensor.constant(name, np.ascontiguousarray(value, np.float32)))

    def like(self, tensor: Tensor, suffix: str, **changes: Any) -> Tensor:
        """A new activation, named after `tensor` and shaped like it."""
        if "shape" in changes:
            changes["default_shape"] = None
        return replace(tensor, name=self.names.fresh(f"{tensor.name}/{suffix}"), **changes)

    def constant(self, beside: Tensor, value: Any, dtype: type = np.float32) -> Tensor:
        return Tensor.constant(self.names.fresh(f"{beside.name}/const"), np.asarray(value, dtype))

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
