"""Apply a rule to each node of a graph.

A rule may rewrite its node in place and add ops in front of it, but never changes what a tensor
holds: the check against ONNX Runtime relies on that.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from quantkit.importer.onnx.naming import joined
from quantkit.ir import Array, Graph, Names, Node, Tensor


class Editor:
    def __init__(self, graph: Graph, names: Names) -> None:
        self.graph, self._names = graph, names
        self._producers = {tensor: tensor.producer for tensor in graph.tensors()}
        self._readers = {tensor: tensor.readers for tensor in graph.tensors()}

    def apply(self, rule: "Rule") -> None:
        for node in list(self.graph.nodes):
            self._current = node
            rule(self, node)

    def insert(self, node: Node, op: str, inputs: Sequence[Tensor], like: Tensor) -> Tensor:
        """Add an op in front of the node in hand. Its result has the shape of `like`."""
        result = Tensor(self._names.fresh(node.name), like.dtype, like.shape)
        self.graph.insert_before(self._current, [Node(op, inputs, [result])])
        return result

    def producer(self, tensor: Tensor | None, *ops: str, alone: bool = True) -> Node | None:
        """The op that writes a tensor, if it is one of `ops`, and with `alone` has one reader."""
        node = self._producers.get(tensor) if tensor else None
        if tensor is None or node is None or node.op not in ops or node.activation != "NONE":
            return None
        shared = len(self._readers[tensor]) > 1 or tensor.is_returned
        return None if alone and shared else node

    def constant(self, data: Array, dtype: str = "float32") -> Tensor:
        return Tensor.constant(self._names.fresh("constant"), np.asarray(data, dtype))

    def absorb(self, node: Node, earlier: Node) -> None:
        """Make `node` a copy of the op before it, which then has no reader and is pruned."""
        node.outputs[0].name = joined(earlier.outputs[0], node.outputs[0])
        node.op, node.inputs, node.options = earlier.op, list(earlier.inputs), dict(earlier.options)

    def bypass(self, node: Node) -> None:
        """Make the readers of an op that changes nothing read its input."""
        source, result = node.input(0), node.outputs[0]
        self._readers[source] = list(dict.fromkeys(self._readers[source] + self._readers[result]))
        self.graph.replace_uses({result: source})


Rule: TypeAlias = Callable[[Editor, Node], None]
