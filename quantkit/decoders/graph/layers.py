"""The ops of one graph, and the layers that read a decoder's weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit.decoders.decoder import TABLE, Slot
from quantkit.ir import Array, GraphBuilder, Names, Node, Tensor


class LayerWriter:
    """Features are on the last axis. Tensors are numbered, as thousands of names would add up."""

    def __init__(self, key: str, names: Names, weights: Mapping[Slot, Tensor], epsilon: float):
        self.builder, self.weights = GraphBuilder(key, names), weights
        self._epsilon = np.array(epsilon, np.float32)
        self._constants: dict[tuple[str, tuple[int, ...], bytes], Tensor] = {}
        self._copies: dict[Tensor, Tensor] = {}
        self._widened: dict[Tensor, Tensor] = {}
        self._count = 0

    def op(
        self,
        op: str,
        inputs: Sequence[Tensor | Array | None],
        shape: Sequence[int] | None = None,
        dtype: str = "float32",
        **options: Any,
    ) -> Tensor:
        """With no `shape`, it is the inputs' when broadcast."""
        operands = [self._constant(x) if isinstance(x, np.ndarray) else x for x in inputs]
        shape = shape or np.broadcast_shapes(*(shape_of(x) for x in operands if x))
        return self.builder.add(op, operands, shape, dtype, self._name(), **options)

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        if x.shape == shape:
            return x
        return self.op("RESHAPE", [x, np.array(shape, np.int32)], shape, x.dtype)

    def transpose(self, x: Tensor, *order: int) -> Tensor:
        shape = [shape_of(x)[axis] for axis in order]
        return self.op("TRANSPOSE", [x, np.array(order, np.int32)], shape)

    def concatenate(self, pieces: Sequence[Tensor | Array], axis: int) -> Tensor:
        shape = list(shape_of(pieces[0]))
        shape[axis] = sum(shape_of(piece)[axis] for piece in pieces)
        dtype = str(pieces[0].dtype)
        return self.op("CONCATENATION", pieces, shape, dtype, axis=axis)

    def halves(self, x: Tensor) -> list[Tensor]:
        *rows, width = shape_of(x)
        halves = [self.builder.tensor(self._name(), (*rows, width // 2)) for _ in range(2)]
        axis = self._constant(np.array(len(rows), np.int32))
        self.builder.graph.append(Node("SPLIT", [axis, x], halves, {"num_splits": 2}))
        return halves

    def look_up(self, tokens: Tensor) -> Tensor:
        table = self._stored(TABLE)
        length, width = shape_of(tokens)[1], shape_of(table)[1]
        if table.dtype == "float16":
            # Only the rows in use are widened.
            rows = self.op("GATHER", [table, tokens], (1, length, width), "float16")
            return self.op("DEQUANTIZE", [rows])
        rows = self.op("EMBEDDING_LOOKUP", [self.reshape(tokens, length), table], (length, width))
        return self.reshape(rows, 1, length, width)

    def linear(self, x: Tensor, slot: Slot) -> Tensor:
        matrix, bias = self.weight(slot), Slot(slot.block, f"{slot.role}_bias")
        return self.op(
            "FULLY_CONNECTED",
            [x, matrix, self.weight(bias) if bias in self.weights else None],
            (*shape_of(x)[:-1], shape_of(matrix)[0]),
            keep_num_dims=True,
            asymmetric_quantize_inputs=not matrix.is_float,
        )

    def mix(self, x: Tensor, slot: Slot) -> Tensor:
        if slot not in self.weights:
            return x
        shape, run = shape_of(x), shape_of(self.weights[slot])[0]
        runs = self.reshape(x, 1, int(np.prod(shape)) // run, run)
        return self.reshape(self.linear(runs, slot), *shape)

    def norm(self, x: Tensor, slot: Slot) -> Tensor:
        *rows, _ = shape_of(x)
        axis = np.array([len(rows)], np.int32)
        power = self.op("MEAN", [self.op("MUL", [x, x]), axis], (*rows, 1), keep_dims=True)
        x = self.op("MUL", [x, self.op("RSQRT", [self.op("ADD", [power, self._epsilon])])])
        return self.op("MUL", [x, self.weight(slot)]) if slot in self.weights else x

    def optional_norm(self, x: Tensor, slot: Slot) -> Tensor:
        return self.norm(x, slot) if slot in self.weights else x

    def weight(self, slot: Slot) -> Tensor:
        stored = self._stored(slot)
        if stored.dtype != "float16":
            return stored
        if stored not in self._widened:
            self._widened[stored] = self.op("DEQUANTIZE", [stored])
        return self._widened[stored]

    def _stored(self, slot: Slot) -> Tensor:
        """Each graph has its own tensors. They share their data, which the file holds once."""
        weight = self.weights[slot]
        if weight not in self._copies:
            self._copies[weight] = replace(weight, name=self.builder.names.fresh(str(slot)))
        return self._copies[weight]

    def _constant(self, value: Array) -> Tensor:
        key = value.dtype.name, value.shape, value.tobytes()
        if key not in self._constants:
            self._constants[key] = self.builder.constant(value, self._name())
        return self._constants[key]

    def _name(self) -> str:
        self._count += 1
        return f"{self.builder.graph.name[0]}{self._count}"


def shape_of(x: Tensor | Array) -> tuple[int, ...]:
    assert x.shape is not None
    return x.shape
