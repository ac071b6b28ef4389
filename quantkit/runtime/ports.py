"""A signature's inputs and outputs, and the conversions that an app makes at them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.ir import Array


@dataclass(frozen=True)
class Port:
    # Where the runtime finds the tensor.
    index: int
    dtype: np.dtype
    # With unknown sizes at their defaults.
    shape: tuple[int, ...]
    # 0 where the tensor is not quantized.
    scale: float = 0.0
    zero_point: int = 0

    @property
    def quantized(self) -> bool:
        return bool(self.scale) and self.dtype.kind in "iu"

    def encode(self, value: Array) -> Array:
        """Real values as the tensor holds them. Integers are taken to be encoded already."""
        value = np.asarray(value)
        if self.quantized and value.dtype.kind == "f":
            limits = np.iinfo(self.dtype)
            value = np.clip(np.rint(value / self.scale) + self.zero_point, limits.min, limits.max)
        return np.asarray(value, None if self.dtype.kind in "SO" else self.dtype, order="C")

    def decode(self, held: Array) -> Array:
        held = np.asarray(held)
        if not self.quantized:
            return held
        return np.asarray((held.astype(np.float32) - self.zero_point) * np.float32(self.scale))

    def zeros(self) -> Array:
        return np.zeros(self.shape, np.float32 if self.quantized else self.dtype)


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
        return {name: port.decode(results[name]) for name, port in self.outputs.items()}
