"""The matrices and norms at one depth of a dataflow."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from quantkit.decoders.recovery.dataflow import Dataflow, constant_of
from quantkit.decoders.recovery.mismatch import MismatchError, expect
from quantkit.ir import Array, Node, Tensor

_KEEPING_VALUES = ("RESHAPE", "CAST")


class StoredRows(NamedTuple):
    """A weight, left in the file until it is read."""

    data: Array
    rows: Array

    @classmethod
    def whole(cls, data: Array) -> "StoredRows":
        return cls(data, np.arange(len(data)))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.data.shape[1:]

    def read(self) -> Array:
        return self.data[self.rows].astype(np.float32, copy=False)


class Siblings:
    """The matrices at one depth. Their rows are numbered through, since they may be fused."""

    def __init__(self, flow: Dataflow, depth: int) -> None:
        self._nodes = flow.nodes("FULLY_CONNECTED", depth)
        self.input = self._nodes[0].input(0)
        self._starts = np.cumsum([0, *(node.input(1).allocated_shape[0] for node in self._nodes)])
        self.rows = np.arange(self._starts[-1])

    def giving(self, values: ArrayLike) -> dict[Tensor, ArrayLike]:
        """Their results, from a value for each row or one for all."""
        pieces = np.split(np.broadcast_to(values, self.rows.shape), self._starts[1:-1])
        return {node.outputs[0]: piece for node, piece in zip(self._nodes, pieces, strict=True)}

    def weights(self, role: str, rows: Array | None = None) -> dict[str, StoredRows]:
        """The matrix with these rows, or with all, and its bias."""
        rows = self.rows if rows is None else rows
        owners = set(np.searchsorted(self._starts, rows, "right") - 1)
        is_one = len(owners) == 1 and owners <= set(range(len(self._nodes)))
        expect(is_one, f"no one matrix near {self._nodes[0].name!r} is the {role} projection")
        owner = owners.pop()
        node, rows = self._nodes[owner], rows - self._starts[owner]
        matrix, bias = constant_of(node.input(1)), constant_of(node.optional_input(2))
        if matrix is None:
            raise MismatchError(f"the weights of {node.name!r} are not a float constant")
        found = {role: StoredRows(matrix, rows)}
        if bias is not None and bias.shape == matrix.shape[:1] and bias.any():
            found[f"{role}_bias"] = StoredRows(bias, rows)
        return found


@dataclass(frozen=True)
class FoundNorm:
    source: Tensor
    rsqrt: Node

    @classmethod
    def all_at(cls, flow: Dataflow, depth: int) -> list["FoundNorm"]:
        return [cls(_squared(node), node) for node in flow.nodes("RSQRT", depth)]

    def passing(self) -> dict[Tensor, ArrayLike]:
        """The values with which it gives its gain."""
        return {self.source: 1, self.rsqrt.outputs[0]: 1}

    def epsilon(self, flow: Dataflow) -> float:
        return float(flow.value(self.rsqrt.input(0), {self.source: 0})[0])


def _squared(rsqrt: Node) -> Tensor:
    """What the norm's statistic is the mean square of."""
    node: Node | None = rsqrt
    while node and node.op not in ("SQUARE", "POW") and node.inputs != node.inputs[:1] * 2:
        node = next((tensor.producer for tensor in node.operands if tensor.producer), None)
    if node is None:
        raise MismatchError(f"{rsqrt.name!r} is not part of an RMS norm")
    source = node.input(0)
    while source.producer and source.producer.op in _KEEPING_VALUES:
        source = source.producer.input(0)
    return source
