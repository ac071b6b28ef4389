"""Seeded inputs that a model can run on, for when there is no data."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from quantkit.data.caches import empty_caches, growing_axis
from quantkit.data.dataset import Dataset
from quantkit.data.inputs import Input, Shape
from quantkit.data.source import Row, RowSource, StreamSpan, check_sample_bytes
from quantkit.ir import Array, Model, Node, Tensor

# Lengths for unknown sizes: a sequence, and an image side that the usual five halvings divide.
_LENGTH, _SIDE = 16, 64
_PIXELS = 0, 256
# Ops whose output holds the values of their first input.
_CARRYING_OPS = frozenset(
    {"CAST", "EXPAND_DIMS", "RESHAPE", "SLICE", "SQUEEZE", "STRIDED_SLICE", "TRANSPOSE", "UNPACK"}
)

# The lowest value and one past the highest, or None for normally distributed values.
Bounds = tuple[int, int] | None


def synthetic_dataset(model: Model, count: int) -> Dataset:
    """`count` samples for each signature."""
    sources, grows = [], bool(empty_caches(model))
    for signature in model.signatures:
        inputs = {
            Input(name, tensor.dtype, _shape(tensor), tensor.name): (
                _PIXELS if tensor.name in model.pixel_inputs else _bounds(name, tensor)
            )
            for name, tensor in signature.input_tensors().items()
        }
        # A cache that had grown would not fit the next made-up mask.
        spans = [StreamSpan(signature.key, 1, stream) for stream in range(count)]
        sources.append(_Synthetic(spans if grows else [StreamSpan(signature.key, count)], inputs))
    return Dataset(sources)


class _Synthetic(RowSource):
    def __init__(self, spans: list[StreamSpan], inputs: dict[Input, Bounds]) -> None:
        self.spans, self._inputs = spans, inputs

    def read(self, rows: Sequence[int]) -> Iterator[Row]:
        for row in rows:
            random = np.random.default_rng(row)
            yield Row({s.name: _draw(random, s, bounds) for s, bounds in self._inputs.items()})

    def identity(self) -> str:
        return repr(self._inputs)


def _draw(random: np.random.Generator, spec: Input, bounds: Bounds) -> Array:
    shape = spec.shape or ()
    if spec.kind == "S":
        return np.full(shape, b"a")
    check_sample_bytes(int(np.prod(shape, dtype=object)) * 4, f"input {spec}")
    if bounds is None:
        return np.asarray(random.standard_normal(shape, np.float32), spec.dtype)
    return np.asarray(random.integers(*bounds, shape), spec.dtype)


def _shape(tensor: Tensor) -> Shape:
    shape = tensor.shape or ()
    length = _SIDE if len(shape) >= 4 else _LENGTH
    sizes = [
        size if size >= 0 else default if default > 1 or axis == 0 else length
        for axis, (size, default) in enumerate(zip(shape, tensor.allocated_shape, strict=False))
    ]
    if (growing := growing_axis(tensor)) is not None:
        sizes[growing] = 0
    return tuple(sizes)


def _bounds(name: str, tensor: Tensor) -> Bounds:
    integer = "int" in tensor.dtype
    if rows := _table_rows(tensor):
        return 0, min(rows, int(np.iinfo(tensor.dtype).max) + 1) if integer else rows
    # A row of a mask that is all zeros divides by zero in a masked mean.
    if re.search(r"mask", name, re.IGNORECASE) and (integer or tensor.dtype == "bool"):
        return 1, 2
    if tensor.dtype in ("uint8", "int8"):
        return int(np.iinfo(tensor.dtype).min), int(np.iinfo(tensor.dtype).max) + 1
    # 0 and 1 are valid for nearly any use: as an index, a flag or a count.
    return (0, 2) if integer or tensor.dtype == "bool" else None


def _table_rows(tensor: Tensor) -> int | None:
    """The fewest rows among the tables that this input indexes."""
    carriers, sizes = [tensor], []
    for carrier in carriers:
        for node in carrier.readers:
            if node.op in _CARRYING_OPS and node.inputs[0] is carrier:
                carriers += node.outputs
            elif (size := _indexed_size(node, carrier)) > 0:
                sizes.append(size)
    return min(sizes, default=None)


def _indexed_size(node: Node, indices: Tensor) -> int:
    if node.op == "GATHER" and node.inputs[1] is indices:
        table, axis = node.input(0), node.options.get("axis", 0)
    elif node.op == "EMBEDDING_LOOKUP" and node.inputs[0] is indices:
        table, axis = node.input(1), 0
    else:
        return 0
    return int(table.shape[axis]) if table.shape else 0
