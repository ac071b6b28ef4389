"""A straight line of ops, run on LiteRT as a model of its own."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.interpreter import OpResolverType

from quantkit.errors import QuantkitError
from quantkit.execution.runtimes.litert import open_interpreter
from quantkit.exporter import export
from quantkit.ir import Array, Graph, Model, Node, Tensor
from quantkit.ir.graph import tensors_of

_EXTREMES = ("REDUCE_MIN", "REDUCE_MAX")
# These make no NaN out of finite values. After other ops a sum shows what the extremes pass over.
_KEEPING_NUMBERS = frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D", "PAD", "RELU"})
_WORTH_REDUCING = 8192
# Opening the first interpreter redirects stderr for a moment, which two threads must not both do.
_OPENING = threading.Lock()


class Observation(NamedTuple):
    """What is read may be the runtime's own memory: drop it before the next observation."""

    tensor: Tensor
    read: Callable[[], Array]
    # Reads rows of each channel's minimum, maximum and perhaps sum, if the runtime has them.
    reductions: Callable[[], Array] | None = None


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
        libraries: Sequence[Path] = (),
        reduces: bool = False,
    ) -> None:
        """With `reduces`, the runtime reduces large tensors while they are still in the cache."""
        self.nodes = nodes
        written = {tensor for node in nodes for tensor in node.outputs}
        operands = dict.fromkeys(tensor for node in nodes for tensor in node.operands)
        self.inputs = [t for t in operands if t not in written and t.data is None]
        self.variables = [tensor for tensor in self.inputs if tensor.is_variable]
        self._kept, self._watched = kept, watched
        self._threads, self._libraries, self._reduces = threads, libraries, reduces
        self._interpreter: Any = None
        self._observations: list[Observation] = []

    def forget(self) -> None:
        """Lose whatever the ops themselves remember."""
        if any(node.op == "CUSTOM" for node in self.nodes):
            self._interpreter, self._observations = None, []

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
            raise self._failure(error) from None
        return iter(self._observations)

    def _load(self) -> None:
        reducers = {t: _reducers(t) if self._reduces else [] for t in self._watched}
        reduced = {t: nodes[-1].outputs[0] for t, nodes in reducers.items() if nodes}
        nodes = []
        for node in self.nodes:
            nodes += [node, *(n for t in node.outputs for n in reducers.get(t, []))]
        outputs = [*dict.fromkeys(self._kept + self._watched), *reduced.values()]
        content = export(Model.of(Graph.excerpt(self.inputs, outputs, nodes))).to_bytes()
        # XNNPACK never writes a graph output that is the DEQUANTIZE of a constant.
        resolver = OpResolverType.AUTO
        if not self.inputs:
            resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        with _OPENING:
            self._interpreter = open_interpreter(
                content,
                self._threads,
                self._libraries,
                experimental_op_resolver_type=resolver,
            )
        # LiteRT refuses to run while any view of its memory is alive. None is read again, but a
        # profiler or debugger that holds a finished frame keeps one alive, as Dask's does.
        self._interpreter._ensure_safe = lambda: None
        self._indices = {
            tensor: index for index, tensor in enumerate(tensors_of(self.inputs, outputs, nodes))
        }
        self._shapes: list[tuple[int, ...]] | None = None
        self._observations = [
            Observation(t, self._reader(t), self._reader(reduced[t]) if t in reduced else None)
            for t in self._watched
        ]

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

    def _failure(self, error: Exception) -> ProbeError:
        first, last = self.nodes[0], self.nodes[-1]
        ops = f"the ops from {first.name!r} to {last.name!r}"
        if first is last:
            ops = f"{first.custom_code or first.op} {first.name!r}"
        cause = " ".join(str(error).split()).rstrip(".")
        remedy = "Check that the float model runs on this sample."
        if "unresolved custom op" in cause:
            codes = sorted({node.custom_code for node in self.nodes if node.custom_code})
            cause = f"it lacks the custom op {' or '.join(map(repr, codes))}"
            remedy = "Give a library that provides it with --custom-op-library."
        return ProbeError(f"LiteRT could not run {ops}: {cause}. {remedy}")


def _reducers(tensor: Tensor) -> list[Node]:
    shape = tensor.shape or ()
    if not tensor.is_float or -1 in shape[1:] or len(shape) > 5:
        return []
    if math.prod(shape[1:]) < _WORTH_REDUCING or math.prod(shape[1:-1]) < 2:
        return []
    axes = Tensor.constant("axes", np.arange(len(shape) - 1, dtype=np.int32))
    row = (*[1] * (len(shape) - 2), shape[-1])
    ops = _EXTREMES if _cannot_be_nan(tensor) else (*_EXTREMES, "SUM")
    nodes = [
        Node(op, [tensor, axes], [Tensor(op, "float32", (1, *row))], {"keep_dims": True})
        for op in ops
    ]
    rows = Tensor("reductions", "float32", (len(nodes), *row))
    return [*nodes, Node("CONCATENATION", [n.outputs[0] for n in nodes], [rows], {"axis": 0})]


def _cannot_be_nan(tensor: Tensor) -> bool:
    node = tensor.producer
    if node is None or node.op not in _KEEPING_NUMBERS:
        return False
    return all(t.data is not None and np.isfinite(t.data).all() for t in node.operands[1:])


def _view(interpreter: Any, index: int, strings: bool) -> Array:
    try:
        # Strings are packed in the runtime's memory, so only a copy can be an array.
        return interpreter.get_tensor(index) if strings else interpreter.tensor(index)()
    except ValueError:
        # LiteRT refuses to hand over an empty tensor, such as a loop's first slice of its results.
        details = _details(interpreter, index)
        if details["shape"].all():
            raise
        return np.empty(details["shape"], details["dtype"])


def _details(interpreter: Any, index: int) -> Any:
    try:
        # It is private, but the public call describes every tensor, which is slow in a loop.
        return interpreter._get_tensor_details(index, 0)
    except (AttributeError, TypeError):
        return next(found for found in interpreter.get_tensor_details() if found["index"] == index)
