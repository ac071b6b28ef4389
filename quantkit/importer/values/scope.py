"""The graph that ops are being added to, and what it borrows from the graphs around it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np

from quantkit.importer.values.sizes import (
    Shape,
    Size,
    Symbolic,
    Unknown,
    as_unknown,
    is_static,
    unknowns,
)
from quantkit.importer.values.value import (
    Layout,
    Value,
    check_op_count,
    known,
    laid_out,
    plain,
)
from quantkit.ir import Array, Graph, Names, Node, Tensor
from quantkit.ir.pins import ConstantPins
from quantkit.ir.schema import TYPE_CODES

Operand: TypeAlias = Tensor | Array | None
_CURRENT: ContextVar["Scope"] = ContextVar("scope")
_INT32 = np.iinfo(np.int32)


@dataclass
class Translation:
    """What the graphs of one model share."""

    names: Names = field(default_factory=Names)
    notes: list[str] = field(default_factory=list)
    constant_pins: ConstantPins = field(default_factory=ConstantPins)
    # The float types that became float32.
    widened: set[str] = field(default_factory=set)
    # What an earlier release translated otherwise, and wrongly.
    corrected: set[str] = field(default_factory=set)
    # Unknown output sizes of convolutions and pools. An input must make them all positive.
    window_counts: list[Size] = field(default_factory=list)
    # What building each loop's body has shown, by the loop's name: the carried sizes that change,
    # and whether its condition can. Without these, nested loops would take exponential time.
    varying_sizes: defaultdict[str, set[tuple[int, int]]] = field(
        default_factory=lambda: defaultdict(set)
    )
    stopping_loops: set[str] = field(default_factory=set)
    # The source's node in hand, after which new tensors are named.
    label: str = ""

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


@dataclass(frozen=True)
class SizeOrigin:
    """Where an unknown is read at run time: an axis of a tensor, or an element of a vector."""

    scope: "Scope"
    tensor: Tensor
    index: int
    is_element: bool = False


class Scope:
    def __init__(self, name: str, parent: "Scope | None" = None) -> None:
        self.parent = parent
        self.shared: Translation = parent.shared if parent else Translation()
        self.graph = Graph(name)
        # Tensors of outer graphs, and the tensor that stands for each here.
        self.captured: dict[Tensor, Tensor] = {}
        self._own: set[Tensor] = set()
        self._constants: dict[Any, Tensor] = {}
        self._results: dict[Any, list[Tensor]] = {}
        self._unknowns: dict[Unknown, Tensor] = {}

    @classmethod
    def extending(cls, graph: Graph, shared: Translation) -> "Scope":
        """Ops are added to a graph that exists, and may read its tensors."""
        scope = cls(graph.name)
        scope.graph, scope.shared, scope._own = graph, shared, set(graph.tensors())
        return scope

    @contextmanager
    def entered(self) -> Iterator["Scope"]:
        token = _CURRENT.set(self)
        try:
            yield self
        finally:
            _CURRENT.reset(token)

    def tensor(self, name: str, dtype: str, sizes: Sequence[Size]) -> Tensor:
        shape = tuple(-1 if isinstance(size, Symbolic) else int(size) for size in sizes)
        tensor = Tensor(self.shared.names.fresh(name), dtype, shape)
        self._own.add(tensor)
        return tensor

    def value(self, tensor: Tensor, shape: Sequence[Size], layout: Layout | None = None) -> Value:
        """A tensor as a value. It becomes the source of any unknown size that lacks one."""
        layout = plain(len(shape)) if layout is None else layout
        for index, size in enumerate(laid_out(shape, layout)):
            if (new := as_unknown(size)) and not new.op and not new.source:
                new.source = SizeOrigin(self, tensor, index)
        return Value(tensor.dtype, tuple(shape), tensor=tensor, layout=layout)

    def input(self, name: str, dtype: str, shape: Shape, layout: Layout | None = None) -> Value:
        sizes = shape if layout is None else laid_out(shape, layout)
        self.graph.inputs.append(self.tensor(name, dtype, sizes))
        return self.value(self.graph.inputs[-1], shape, layout)

    def local(self, operand: Tensor | Array) -> Tensor:
        """The tensor of this graph that holds an operand."""
        if not isinstance(operand, Tensor):
            return self._constant(np.asarray(operand))
        if operand in self._own:
            return operand
        if operand not in self.captured:
            self.captured[operand] = self.tensor(operand.name, operand.dtype, operand.shape or ())
        return self.captured[operand]

    def _constant(self, data: Array) -> Tensor:
        # Large arrays are told apart by where they lie, so that tied weights stay one tensor.
        content = data.tobytes() if data.size <= 16 else (data.ctypes.data, data.strides)
        key = (content, data.shape, data.dtype)
        if key not in self._constants:
            self._constants[key] = self.tensor(
                f"{self.shared.label};constant", data.dtype.name, data.shape
            )
            self._constants[key].data = data
        return self._constants[key]

    def add(
        self,
        op: str,
        inputs: Sequence[Operand],
        outputs: Sequence[tuple[str, Sequence[Size]]],
        subgraphs: Sequence[Graph] = (),
        **options: Any,
    ) -> list[Tensor]:
        """Append an op, unless the graph already has the same one."""
        operands = [None if x is None else self.local(x) for x in inputs]
        key = (op, *operands, *subgraphs, repr(options), repr(outputs))
        if key not in self._results:
            check_op_count(len(self.graph.nodes) + 1)
            name = f"{self.shared.label};{op}"
            results = [self.tensor(name, dtype, sizes) for dtype, sizes in outputs]
            self.graph.append(Node(op, operands, list(results), options, list(subgraphs)))
            self._results[key] = results
        return self._results[key]

    def sees(self, size: Size) -> bool:
        """Whether this graph can compute a size. Those that a subgraph found are out of reach."""
        return all(
            all(map(self.sees, part.operands)) if part.op else self._within(part.source)
            for part in unknowns(size)
        )

    def _within(self, source: SizeOrigin | None) -> bool:
        return source is not None and (
            source.scope is self or (self.parent is not None and self.parent._within(source))
        )

    def vector(self, sizes: Sequence[Size]) -> Tensor | Array:
        """Sizes as an int32 operand."""
        pieces: list[Tensor | Array] = []
        for symbolic, group in groupby(sizes, lambda size: isinstance(size, Symbolic)):
            run = list(group)
            pieces += map(self._size, run) if symbolic else [int32(run)]
        if len(pieces) < 2:
            return pieces[0] if pieces else int32([])
        return self.add("CONCATENATION", pieces, [("int32", [len(sizes)])], axis=0)[0]

    def _size(self, size: Size) -> Tensor | Array:
        if not isinstance(size, Symbolic):
            return int32([size])
        terms = []
        for factors, coefficient in size.terms:
            scale = [] if factors and coefficient == 1 else [int32([coefficient])]
            terms.append(self._chain("MUL", [*map(self._unknown, factors), *scale]))
        return self._chain("ADD", terms)

    def _chain(self, op: str, operands: Sequence[Any]) -> Any:
        result = operands[0]
        for operand in operands[1:]:
            (result,) = self.add(op, [result, operand], [("int32", [1])])
        return result

    def _unknown(self, part: Unknown) -> Tensor:
        if part not in self._unknowns:
            self._unknowns[part] = (
                self._chain(part.op, [self._size(size) for size in part.operands])
                if part.op
                else part.source.scope._read(part.source)
            )
        return self._unknowns[part]

    def _read(self, source: SizeOrigin) -> Tensor:
        vector = source.tensor
        if not source.is_element:
            outputs = [("int32", [len(vector.shape or ())])]
            (vector,) = self.add("SHAPE", [vector], outputs, out_type=TYPE_CODES["int32"])
        bounds = [int32([source.index]), int32([source.index + 1]), int32([1])]
        return self.add("STRIDED_SLICE", [vector, *bounds], [("int32", [1])])[0]


def current() -> Scope:
    return _CURRENT.get()


def int32(numbers: Any) -> Array:
    """Exporters write "to the end" as the largest int64, which must not wrap around."""
    return np.asarray(np.clip(np.asarray(numbers, np.int64), -_INT32.max, _INT32.max), np.int32)


def vector(sizes: Sequence[Size]) -> Tensor | Array:
    return current().vector(sizes)


def emit(
    op: str,
    inputs: Sequence[Operand],
    dtype: str,
    shape: Sequence[Size],
    layout: Layout | None = None,
    **options: Any,
) -> Value:
    """Add an op whose one output holds a value of shape `shape` in `layout`."""
    if 0 in shape and is_static(shape):
        return known(np.zeros(np.array(shape, int), dtype))
    sizes = shape if layout is None else laid_out(shape, layout)
    (tensor,) = current().add(op, inputs, [(dtype, sizes)], **options)
    return current().value(tensor, shape, layout)
