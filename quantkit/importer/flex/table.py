"""One op as its translator sees it, and the table of translators."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from quantkit.importer.flex.attributes import read_attributes
from quantkit.importer.values.indexing import full
from quantkit.importer.values.layout import arrange
from quantkit.importer.values.scope import current, emit
from quantkit.importer.values.sizes import Size, unknown
from quantkit.importer.values.value import Unsupported, Value, held_as, known
from quantkit.ir import Array, Node, Tensor


@dataclass(frozen=True)
class Complex:
    """TFLite has few kernels for complex numbers, so they are held as two real values."""

    real: Value
    imag: Value

    @classmethod
    def of_real(cls, x: Value) -> "Complex":
        return cls(x, full(x.shape, 0))

    def each(self, function: Callable[[Value], Value]) -> "Complex":
        return Complex(function(self.real), function(self.imag))


Translator: TypeAlias = Callable[["FlexCall"], Value | Complex | Sequence[Value | Complex]]
# TensorFlow's ops go by their own names, and TFLite's by theirs, which are in capitals.
TRANSLATORS: dict[str, Translator] = {}


def translates(*ops: str) -> Callable[[Translator], Translator]:
    def register(translator: Translator) -> Translator:
        TRANSLATORS.update(dict.fromkeys(ops, translator))
        return translator

    return register


def sizes_of(tensor: Tensor) -> list[Size]:
    if tensor.shape is None:
        raise Unsupported(f"the rank of {tensor.name!r} is unknown; try --input-shape")
    return [unknown() if size < 0 else size for size in tensor.shape]


def value_of(tensor: Tensor) -> Value:
    """A tensor of the graph that is being rewritten."""
    if tensor.data is not None:
        return known(tensor.data, held_as(tensor.dtype))
    return current().value(tensor, sizes_of(tensor))


def parts_of(z: Value) -> Complex:
    """Of a complex tensor that a builtin op wrote."""
    return Complex(*(emit(op, [arrange(z)], "float32", z.shape) for op in ("REAL", "IMAG")))


@dataclass
class FlexCall:
    """`call[i]` is a real input."""

    node: Node
    # The complex tensors that are now held as their parts.
    split: Mapping[Tensor, Complex]

    @property
    def op(self) -> str:
        return self.node.tensorflow_op or self.node.op

    def __getitem__(self, index: int) -> Value:
        tensor = self._input(index)
        held_as(tensor.dtype)
        return value_of(tensor)

    def complex(self, index: int) -> Complex:
        """An input as complex numbers, whether or not it is real."""
        tensor = self._input(index)
        if tensor in self.split:
            return self.split[tensor]
        if tensor.dtype != "complex64":
            return Complex.of_real(self[index])
        if tensor.data is not None:
            return Complex(known(np.real(tensor.data)), known(np.imag(tensor.data)))
        if (maker := tensor.producer) and maker.op == "CAST" and maker.input(0).is_float:
            return Complex.of_real(value_of(maker.input(0)))
        return parts_of(value_of(tensor))

    def constant(self, index: int, what: str) -> Array:
        data = self._input(index).data
        if data is None:
            raise Unsupported(f"its {what} must be known at conversion; try --input-shape")
        return data

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """One that has its default value may be missing."""
        return read_attributes(self.node) if self.node.tensorflow_op else self.node.options

    def _input(self, index: int) -> Tensor:
        if (tensor := self.node.optional_input(index)) is None:
            raise Unsupported(f"input {index} is missing")
        return tensor
