"""The scales that a source model brings with it.

An activation is pinned by a QUANTIZE and a DEQUANTIZE that stay in the float model. So that model
computes as its source does, and no pass or method can reach across them. A constant is held
already rounded, and its scales are kept beside the graph.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quantkit.ir.graph import Node
from quantkit.ir.tensor import Array, Tensor
from quantkit.numerics import Interval, covered_interval, round_trip

# In steps. Folding a batch norm rounds the weights and their scales apart.
_TOLERANCE = 1e-3


class Pin(NamedTuple):
    quantize: Node
    dequantize: Node

    @property
    def source(self) -> Tensor:
        return self.quantize.input(0)

    @property
    def integers(self) -> Tensor:
        return self.quantize.outputs[0]

    @property
    def result(self) -> Tensor:
        return self.dequantize.outputs[0]

    @property
    def parameters(self) -> tuple[float, int]:
        quantization = self.integers.quantization
        assert quantization is not None
        return float(quantization.scale.item()), int(quantization.zero_point.item())

    @property
    def interval(self) -> Interval:
        return covered_interval(*self.parameters, self.integers.dtype)


def only_rounds(tensor: Tensor) -> bool:
    """Whether it holds integers that are made from floats only to be turned back."""
    maker = tensor.producer
    if not (tensor.quantization and maker and maker.op == "QUANTIZE" and maker.operands):
        return False
    turned_back = all(node.op == "DEQUANTIZE" for node in tensor.readers)
    return maker.operands[0].is_float and turned_back and not tensor.is_returned


def is_part_of_pin(node: Node) -> bool:
    return node.op in ("QUANTIZE", "DEQUANTIZE") and any(map(only_rounds, node.tensors))


def as_read(tensor: Tensor, values: Array) -> Array:
    """What its readers get of these values: if it has none but a pin, they are rounded."""
    if len(tensor.uses) != 1 or not tensor.readers or not is_part_of_pin(tensor.readers[0]):
        return values
    pins = pins_among(tensor.readers[0].outputs[0].readers)
    return round_trip(values, *pins[0].parameters, pins[0].integers.dtype) if pins else values


def pins_among(nodes: Iterable[Node]) -> list[Pin]:
    return [
        Pin(maker, node)
        for node in nodes
        if node.op == "DEQUANTIZE" and only_rounds(node.input(0))
        if (maker := node.input(0).producer)
    ]


@dataclass(frozen=True)
class ConstantPin:
    # Of shape (channels, blocks of a channel). One scale for all has shape (1, 1).
    scale: Array
    # As int8, for a constant of 8 bits with one scale.
    zero_point: int | None = None

    def steps(self, matrix: Array) -> Array | None:
        """A matrix with a row for each channel, in whole steps. None if int8 cannot hold it."""
        channels, blocks = self.scale.shape
        if channels not in (1, len(matrix)) or matrix.shape[1] % blocks:
            return None
        steps = matrix.reshape(len(matrix), blocks, -1) / self.scale[..., None]
        whole = np.rint(steps)
        fits = np.abs(whole).max() <= 128 and np.abs(steps - whole).max() <= _TOLERANCE
        return whole.reshape(matrix.shape) if fits else None


class ConstantPins:
    """Found by a constant's values in any order, so a pin outlives every change of layout."""

    def __init__(self) -> None:
        self._pins: dict[tuple[int, ...], ConstantPin] = {}

    def __bool__(self) -> bool:
        return bool(self._pins)

    def add(self, values: Array, pin: ConstantPin) -> None:
        self._pins[_digest(values)] = pin

    def of(self, values: Array) -> ConstantPin | None:
        return self._pins.get(_digest(values)) if self._pins else None

    def parameters(self, values: Array) -> tuple[float, int] | None:
        """The scale and the zero point of a constant that int8 holds with one of each."""
        pin = self.of(values)
        return None if not pin or pin.zero_point is None else (pin.scale.item(), pin.zero_point)

    def follow(self, old: Array, new: Array, axis: int) -> bool:
        """Move a pin to weights whose channels were scaled. False if that loses their integers."""
        if (pin := self.of(old)) is None:
            return True
        before, after = (np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in (old, new))
        if pin.steps(before) is None:
            self.add(new, pin)
            return True
        low, high = np.abs(before).max(1), np.abs(after).max(1)
        gain = np.divide(high, low, out=np.ones_like(low), where=(low > 0) & (high > 0))
        moved = pin if (gain == 1).all() else ConstantPin(pin.scale * gain[:, None])
        if kept := moved.steps(after) is not None:
            self.add(new, moved)
        return kept


def _digest(values: Array) -> tuple[int, ...]:
    bits = values.view(np.uint32)
    return values.size, int(bits.sum(dtype=np.uint64)), int(np.bitwise_xor.reduce(bits, None))
