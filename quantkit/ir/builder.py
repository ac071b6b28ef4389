"""Build a graph op by op."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from quantkit.ir.graph import Graph, Node
from quantkit.ir.names import Names
from quantkit.ir.tensor import Tensor


class GraphBuilder:
    """Appends to `graph`. Builders of one model share `names`, which keeps names unique."""

    def __init__(self, name: str = "main", names: Names | None = None) -> None:
        self.graph = Graph(name)
        self.names = names or Names()

    def tensor(self, name: str, shape: Sequence[int] | None, dtype: str = "float32") -> Tensor:
        return Tensor(self.names.fresh(name), dtype, None if shape is None else tuple(shape))

    def input(self, name: str, shape: Sequence[int] | None, dtype: str = "float32") -> Tensor:
        self.graph.inputs.append(self.tensor(name, shape, dtype))
        return self.graph.inputs[-1]

    def constant(self, value: ArrayLike, name: str = "constant") -> Tensor:
        return Tensor.constant(self.names.fresh(name), value)

    def add(
        self,
        op: str,
        inputs: Sequence[Tensor | ArrayLike | None],
        shape: Sequence[int] | None,
        dtype: str = "float32",
        name: str | None = None,
        **options: Any,
    ) -> Tensor:
        """Append an op with one output. Arrays among the inputs become constants."""
        output = self.tensor(name or op.lower(), shape, dtype)
        operands = [
            x if x is None or isinstance(x, Tensor) else self.constant(x, f"{output.name}/const")
            for x in inputs
        ]
        self.graph.append(Node(op, operands, [output], options))
        return output

    def finish(self, *outputs: Tensor) -> Graph:
        self.graph.outputs = outputs
        return self.graph
