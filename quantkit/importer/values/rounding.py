"""A source's own quantization, written as the pins of `ir/pins.py`."""

from dataclasses import dataclass

import numpy as np

from quantkit.importer.values.arithmetic import clip
from quantkit.importer.values.scope import current
from quantkit.importer.values.value import Unsupported, Value, known
from quantkit.ir import Array, Quantization
from quantkit.ir.pins import ConstantPin
from quantkit.numerics import LIMITS


@dataclass(frozen=True)
class Levels:
    """The values scale * (n - zero_point), for each whole n within `limits`.

    The arrays have one value, or one for each index of `axis`. With a `block`, they have the
    tensor's rank, and one value for so many indices of `axis`.
    """

    scale: Array
    zero_point: Array
    limits: tuple[int, int]
    axis: int = -1
    block: int = 0
    ties_up: bool = False

    def __post_init__(self) -> None:
        if not (np.isfinite(self.scale).all() and (self.scale > 0).all()):
            raise Unsupported("its range is empty, or its scale is not a positive number")

    def spread(self, values: Array, shape: tuple[int, ...]) -> Array:
        """Scales or zero points, shaped to broadcast against a tensor."""
        if values.size == 1:
            return values.reshape(())
        if self.block:
            return values.take(np.arange(shape[self.axis]) // self.block, self.axis)
        return np.moveaxis(values.reshape(shape[self.axis], *[1] * (len(shape) - 1)), 0, self.axis)

    def integers(self, data: Array) -> Array:
        scale, zero_point = (self.spread(x, data.shape) for x in (self.scale, self.zero_point))
        with np.errstate(over="ignore"):
            steps = np.floor(data / scale + 0.5) if self.ties_up else np.rint(data / scale)
        return np.asarray(np.clip(steps + zero_point, *self.limits), np.int64)


def rounded(x: Value, levels: Levels) -> Value:
    if x.dtype != "float32":
        raise Unsupported(f"only floats can be quantized, not {x.dtype}")
    if x.data is not None:
        return dequantized(levels.integers(x.data), levels)
    if np.ptp(levels.scale) or np.ptp(levels.zero_point):
        raise Unsupported(
            "it gives an activation a scale for each channel or block, and TFLite allows only one"
        )
    scale, zero_point = float(levels.scale.flat[0]), int(levels.zero_point.flat[0])
    low, high = (limit - zero_point for limit in levels.limits)
    dtype, zero_point = _holder(low, high)
    first, last = (limit - zero_point for limit in LIMITS[dtype])
    if (low, high) != (first, last):
        current().shared.note(
            f"Activations with {high - low + 1:,} levels are held in {dtype}. "
            "An op before each keeps it within its range."
        )
        x = clip(x, low * scale if low > first else None, high * scale if high < last else None)
    assert x.tensor is not None
    # The options only keep `add` from taking two pins of one tensor for the same op.
    sizes, scope = x.tensor.shape or (), current()
    (integers,) = scope.add("QUANTIZE", [x.tensor], [(dtype, sizes)], pin=(scale, zero_point))
    assert integers.producer is not None
    integers.producer.options, integers.quantization = (
        {},
        Quantization.per_tensor(scale, zero_point),
    )
    (result,) = scope.add("DEQUANTIZE", [integers], [("float32", sizes)])
    return scope.value(result, x.shape, x.layout)


def _holder(low: int, high: int) -> tuple[str, int]:
    """The type and the zero point that hold these steps from zero."""
    if low <= 0 <= high and high - low < 256:
        # A range from zero needs no op at its lower end, and any other is best left centred.
        return "int8", 0 if -128 <= low < 0 and high <= 127 else -128 - low
    if LIMITS["int16"][0] <= low <= 0 <= high <= LIMITS["int16"][1]:
        return "int16", 0
    raise Unsupported(
        f"its activation takes the steps from {low:,} to {high:,}, which neither int8 nor "
        "TFLite's symmetric int16 can hold"
    )


def dequantized(integers: Array, levels: Levels) -> Value:
    """A constant, whose scales are remembered."""
    scale, zero_point = (
        levels.spread(x, integers.shape) for x in (levels.scale, levels.zero_point)
    )
    data = np.asarray((integers.astype(np.int64) - zero_point).astype(np.float32) * scale)
    current().shared.constant_pins.add(data, _pin(levels))
    return known(data)


def _pin(levels: Levels) -> ConstantPin:
    scale, (first, last) = levels.scale, levels.limits
    if levels.block and scale.size > 1:
        return ConstantPin(
            np.moveaxis(scale, levels.axis, -1).reshape(-1, scale.shape[levels.axis])
        )
    if scale.size > 1 or last - first > 255:
        return ConstantPin(scale.reshape(-1, 1))
    return ConstantPin(scale.reshape(1, 1), int(levels.zero_point.flat[0]) - 128 * (first >= 0))
