"""What a source's tensor is while its graph is being translated."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from quantkit.importer.values.sizes import Shape, Size, Symbolic, is_static
from quantkit.ir import Array, Tensor
from quantkit.limits import MAX_OPS

# For each axis of a TFLite tensor, the source's axis that it holds, or None for an extra axis of
# size 1. Axes of size 1 may be missing. So an NCHW value held as NHWC has the layout (0, 2, 3, 1).
Layout: TypeAlias = tuple[int | None, ...]

WIDENED_TYPES = ("float16", "bfloat16", "float64")
_TYPES = ("float32", "int64", "int32", "int16", "int8", "uint8", "bool")
_MOST_FOLDED_ELEMENTS = 2**28


class Unsupported(Exception):
    """Why the node in hand cannot be translated."""


@dataclass(frozen=True, eq=False)
class Value:
    """Either `data`, known now, or a `tensor` that holds the value in some `layout`.

    `shape` is always the source's. Data made from dynamic shapes is an object array of sizes.
    """

    dtype: str
    shape: Shape
    data: Array | None = field(default=None, repr=False)
    tensor: Tensor | None = None
    layout: Layout = ()
    # How it was made, where that lets a later op do better.
    reshaped_from: "Value | None" = field(default=None, repr=False)
    expanded_from: "Value | None" = field(default=None, repr=False)
    zero_padded_from: "tuple[Value, Sequence[tuple[Size, Size]]] | None" = field(
        default=None, repr=False
    )
    # The real value that these integers stand for, with its scale and zero point.
    quantized_from: "tuple[Value, float, int] | None" = field(default=None, repr=False)
    nonnegative: bool = False
    # The members of an ONNX sequence, which exists only during translation.
    items: "tuple[Value, ...] | None" = field(default=None, repr=False)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.data is not None and self.data.dtype != object

    @property
    def scalar(self) -> Any:
        """The number, if this is a constant with one element."""
        if self.data is not None and self.is_constant and self.data.size == 1:
            return self.data.item()
        return None

    def axis(self, axis: int) -> int:
        """An axis, which may count from the end."""
        if not -self.rank <= axis < self.rank:
            raise Unsupported(f"axis {axis} is out of range for shape {list(self.shape)}")
        return int(axis % self.rank)

    def resized(self, axis: int, size: Size) -> Shape:
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])


def held_as(dtype: str) -> str:
    """The TFLite type that holds values of a numpy type."""
    if dtype in WIDENED_TYPES:
        return "float32"
    if dtype not in _TYPES:
        raise Unsupported(f"type {'string' if dtype == 'object' else dtype} is not supported")
    return dtype


def known(data: Any, dtype: str | None = None) -> Value:
    """A value from numbers, or from sizes if `dtype` is given."""
    array = np.asarray(data)
    dtype = dtype or held_as(array.dtype.name)
    check_foldable(array.shape if 0 in array.strides else ())
    if array.dtype != object or not any(isinstance(x, Symbolic) for x in array.flat):
        with np.errstate(all="ignore"):
            array = array.astype(dtype, copy=False)
    return Value(dtype, array.shape, array)


def check_foldable(shape: Sequence[Size]) -> None:
    """Stop a few bytes of a file from asking for a constant that would fill the memory."""
    if is_static(shape) and np.prod(np.array(shape, float)) > _MOST_FOLDED_ELEMENTS:
        raise Unsupported(
            f"it makes a constant of shape {list(shape)}, "
            f"past the limit of {_MOST_FOLDED_ELEMENTS:,} elements"
        )


def check_op_count(count: int) -> None:
    if count > MAX_OPS:
        raise Unsupported(f"it takes the graph past the limit of {MAX_OPS:,} ops")


def static(sizes: Sequence[Size], what: str) -> list[int]:
    if not is_static(sizes):
        raise Unsupported(f"{what} must be known at conversion; try --input-shape")
    return [size for size in sizes if not isinstance(size, Symbolic)]


def plain(rank: int) -> Layout:
    return tuple(range(rank))


def laid_out(per_axis: Sequence[Any], layout: Layout, extra: Any = 1) -> list[Any]:
    """Something that is given for each axis of the value, for each axis of the tensor."""
    return [extra if axis is None else per_axis[axis] for axis in layout]
