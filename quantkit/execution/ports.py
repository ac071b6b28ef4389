"""A signature's inputs and outputs, and the conversions that an app makes at them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from quantkit import numerics
from quantkit.errors import QuantkitError
from quantkit.ir import Array, Quantization


@dataclass(frozen=True)
class Port:
    # Where the runtime finds the tensor.
    index: int
    dtype: np.dtype
    # With unknown sizes at their defaults.
    shape: tuple[int, ...]
    quantization: Quantization | None = None

    def encode(self, value: Array) -> Array:
        return encode(value, self.dtype, self.quantization)

    def zeros(self) -> Array:
        return np.zeros(self.shape, np.float32 if self.quantization else self.dtype)


def encode(value: Array, dtype: np.dtype, quantization: Quantization | None) -> Array:
    """Real values as a tensor holds them. Integers are taken to be encoded already."""
    value = np.asarray(value)
    if quantization and value.dtype.kind == "f" and dtype.kind in "iu":
        scale, zero_point = quantization.scale[0], int(quantization.zero_point[0])
        value = numerics.quantize(value, scale, zero_point, dtype.name)
    return np.asarray(value, None if dtype.kind in "SO" else dtype, order="C")


def decode(held: Array, quantization: Quantization | None) -> Array:
    held = np.asarray(held)
    return quantization.real(held) if quantization and held.dtype.kind in "iu" else held


@dataclass(frozen=True)
class Ports:
    """One signature's, by name."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]

    def encode(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        if feed.keys() != self.inputs.keys():
            raise QuantkitError(
                f"The model's inputs are {sorted(self.inputs)}, but it was given {sorted(feed)}."
            )
        return {name: port.encode(feed[name]) for name, port in self.inputs.items()}

    def decode(self, results: Mapping[str, Array]) -> dict[str, Array]:
        return {name: decode(results[name], p.quantization) for name, p in self.outputs.items()}
