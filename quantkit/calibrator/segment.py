"""A straight line of ops, run on LiteRT as a model of its own."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.exporter import export
from quantkit.ir import Array, Graph, Model, Node, Tensor
from quantkit.runtime.litert import open_interpreter

# A tensor, and a way to read it. What is read may be the runtime's own memory: drop it before
# asking for the next observation.
Observation = tuple[Tensor, Callable[[], Array]]

# Opening the first interpreter redirects stderr for a moment, which two threads must not both do.
_OPENING = threading.Lock()


class ProbeError(QuantkitError):
    """The model could not be run on a sample."""


class Segment:
    """Reads its operands from a table of values, and adds the `kept` results to it.

    `is_variable` operands go in and come out through the table too, so the interpreter holds no
    state of its own, except what a custom or random op keeps.
    """

    def __init__(
        self,
        nodes: list[Node],
        kept: list[Tensor],
        watched: list[Tensor],
        threads: int,
        libraries: Sequence[Path],
    ) -> None:
        self.nodes = nodes
        written = {tensor for node in nodes for tensor in node.outputs}
        operands = dict.fromkeys(tensor for node in nodes for tensor in node.operands)
        self.inputs = [t for t in operands if t not in written and t.data is None]
        self.variables = [tensor for tensor in self.inputs if tensor.is_variable]
        self._kept, self._watched = kept, watched
        self._threads, self._libraries = threads, libraries
        self._interpreter: Any = None

    def forget(self) -> None:
        """Lose whatever the ops themselves remember."""
        if any(node.op == "CUSTOM" for node in self.nodes):
            self._interpreter = None

    def run(self, values: dict[Tensor, Any]) -> Iterator[Observation]:
        operands = [values[tensor] for tensor in self.inputs]
        try:
            if self._interpreter is None:
                self._load()
            self._invoke(operands)
            for tensor in (*self._kept, *self.variables):
                values[tensor] = self._reader(tensor)().copy()
        except (RuntimeError, ValueError) as error:
            self._interpreter = None
            raise ProbeError(f"LiteRT could not run {self._describe()}: {error}") from None
        return iter(self._observations)

    def _load(self) -> None:
        outputs = list(dict.fromkeys(self._kept + self._watched))
        graph = Graph("probe", self.inputs, outputs, self.nodes)
        content = export(Model.of(graph)).to_bytes()
        with _OPENING:
            self._interpreter = open_interpreter(content, self._threads, self._libraries)
        self._indices = {tensor: index for index, tensor in enumerate(graph.tensors())}
        self._shapes: list[tuple[int, ...]] | None = None
        self._observations = [(tensor, self._reader(tensor)) for tensor in self._watched]

    def _reader(self, tensor: Tensor) -> Callable[[], Array]:
        return partial(_view, self._interpreter, self._indices[tensor], tensor.dtype == "string")

    def _invoke(self, operands: list[Array]) -> None:
        # A graph's inputs are its first tensors, so their positions are their indices.
        shapes = [operand.shape for operand in operands]
        if shapes != self._shapes:
            for index, shape in enumerate(shapes):
                self._interpreter.resize_tensor_input(index, shape)
            self._interpreter.allocate_tensors()
            self._shapes = shapes
        for index, operand in enumerate(operands):
            if operand.size:
                self._interpreter.set_tensor(index, operand)
        self._interpreter.invoke()

    def _describe(self) -> str:
        first, last = self.nodes[0], self.nodes[-1]
        if first is last:
            return f"{first.custom_code or first.op} {first.name!r}"
        return f"the ops from {first.name!r} to {last.name!r}"


def _view(interpreter: Any, index: int, strings: bool) -> Array:
    try:
        # Strings are packed in the runtime's memory, so only a copy can be an array.
        return interpreter.get_tensor(index) if strings else interpreter.tensor(index)()
    except ValueError:
        # LiteRT refuses to hand over an empty tensor, such as a loop's first slice of its results.
        details = interpreter._get_tensor_details(index, 0)
        if details["shape"].all():
            raise
        return np.empty(details["shape"], details["dtype"])
