"""Tensors and their quantization parameters."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import ref

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quantkit.numerics import dequantize

if TYPE_CHECKING:
    from quantkit.ir.graph import Node, Use

Array = NDArray[Any]
# An ordered set of weak references to nodes or graphs, each with a position.
_Places = dict[tuple[ref[Any], int], None]


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = scale * (integer - zero_point).

    Per tensor, both arrays hold one value; per channel, one for each index of `axis`. With a
    `block_size`, `scale` is float16 of shape (rows, columns / block_size) and zero points are 0.
    """

    scale: Array
    zero_point: Array
    axis: int = 0
    block_size: int = 0

    @classmethod
    def per_tensor(cls, scale: float, zero_point: int = 0) -> "Quantization":
        return cls(np.array([scale], np.float32), np.array([zero_point], np.int64))

    @classmethod
    def of_rows(cls, scale: Array, block_size: int = 0, axis: int = 0) -> "Quantization":
        """For weights, from scales of shape (rows, blocks)."""
        if block_size:
            return cls(scale.astype(np.float16), np.zeros(1, np.int64), block_size=block_size)
        return cls(scale.reshape(-1), np.zeros(scale.size, np.int64), axis)

    def real(self, integers: Array) -> Array:
        return dequantize(integers, self.scale, self.zero_point, self.axis, self.block_size)

    def key(self) -> tuple[bytes, bytes, int, int]:
        """Equal for equal parameters."""
        return self.scale.tobytes(), self.zero_point.tobytes(), self.axis, self.block_size


@dataclass(eq=False)
class Tensor:
    """A value in one graph. Its name is unique in an imported model, and is its stable id.

    `dtype` is the schema's type name in lower case. In `shape`, -1 is an unknown size, and None an
    unknown rank. `data` makes it a constant, and is replaced but never written in place: copies of
    a model share it, and it may be mapped from a file. Packed integers are held one to an int8.
    Sparse data, and other types that numpy lacks, are held as the file's bytes.
    """

    name: str
    dtype: str
    shape: tuple[int, ...] | None
    data: Array | None = field(default=None, repr=False)
    quantization: Quantization | None = field(default=None, repr=False)
    is_variable: bool = field(default=False, repr=False)
    # What the runtime allocates for unknown sizes until the app resizes; 1 if not given.
    default_shape: tuple[int, ...] | None = field(default=None, repr=False)
    # The file holds these int8 weights as indices of so many bits. See `ir/tables.py`.
    index_bits: int = field(default=0, repr=False, kw_only=True)
    # Fields of the schema's tensor that we only carry from reader to writer.
    carried: dict[str, Any] = field(default_factory=dict, repr=False)
    # Kept true by the graph. They are weak, so a dropped model frees its weights at once.
    _producer: "ref[Node] | None" = field(default=None, init=False, repr=False)
    _reads: _Places = field(default_factory=dict, init=False, repr=False)
    _returns: _Places = field(default_factory=dict, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_producer": None, "_reads": {}, "_returns": {}}

    @classmethod
    def constant(cls, name: str, value: ArrayLike) -> "Tensor":
        data = np.asarray(value)
        return cls(name, data.dtype.name, data.shape, data)

    @property
    def producer(self) -> "Node | None":
        return self._producer() if self._producer else None

    @property
    def uses(self) -> "list[Use]":
        """The inputs of nodes that it is, then the outputs of its graph."""
        places = [*self._reads, *self._returns]
        return [(user, index) for weak, index in places if (user := weak())]

    @property
    def readers(self) -> "list[Node]":
        """Each once, in the order that they came to read it."""
        return list(dict.fromkeys(node for weak, _ in self._reads if (node := weak())))

    @property
    def is_returned(self) -> bool:
        """Whether it is an output of its graph."""
        return bool(self._returns)

    @property
    def is_float(self) -> bool:
        return self.dtype == "float32"

    @property
    def has_fixed_shape(self) -> bool:
        return self.shape is not None and -1 not in self.shape

    @property
    def typical_shape(self) -> tuple[int, ...]:
        """For estimates: an unknown batch size counts as 1, and any other unknown size as 64."""
        shape = self.shape or ()
        return tuple(size if size >= 0 else 64 if axis else 1 for axis, size in enumerate(shape))

    @property
    def allocated_shape(self) -> tuple[int, ...]:
        """The shape with every unknown size at its default."""
        if self.default_shape is not None:
            return self.default_shape
        return tuple(1 if size < 0 else size for size in self.shape or ())


def same_shape(a: Tensor, b: Tensor) -> bool:
    """Whether they can have one shape. A file does not tell an unknown rank from a scalar."""
    if not a.shape or not b.shape:
        return True
    return len(a.shape) == len(b.shape) and all(
        x == y or min(x, y) < 0 for x, y in zip(a.shape, b.shape, strict=True)
    )
