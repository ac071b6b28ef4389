"""Scales, zero points and rounding. Arrays in, arrays out."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Interval = tuple[float, float]

# Far from denormal, also as the product that a bias scale is.
SMALLEST_SCALE = 1e-15
_LARGEST_VALUE = 1e37

LIMITS = {
    "int4": (-8, 7),
    "int8": (-128, 127),
    "uint8": (0, 255),
    "int16": (-(2**15), 2**15 - 1),
    "int32": (-(2**31), 2**31 - 1),
    # NPUs keep 40 bits of a 64-bit bias.
    "int64": (-(2**39), 2**39 - 1),
}


def weight_limits(bits: int) -> tuple[int, int]:
    """int8 kernels may assume that no weight is -128."""
    largest = 2 ** (bits - 1) - 1
    return -largest - (bits < 8), largest


def activation_parameters(
    interval: Interval, dtype: str, symmetric: bool = False, smallest_scale: float = 0.0
) -> tuple[float, int]:
    """The scale and zero point that cover the interval and hold zero exactly."""
    low, high = (
        max(min(interval[0], 0.0), -_LARGEST_VALUE),
        min(max(interval[1], 0.0), _LARGEST_VALUE),
    )
    first, last = LIMITS[dtype]
    if low == high:
        # A tensor that was always zero. A tiny scale would strain the kernels that read it.
        high = 1e-3
    floor = max(smallest_scale, SMALLEST_SCALE)
    if symmetric or dtype == "int16":
        middle = (first + last + 1) // 2
        return float(np.float32(max(max(-low, high) / (last - middle), floor))), middle
    scale = float(np.float32(max((high - low) / (last - first), floor)))
    zero_point = round(first - low / scale)
    # A side that is short but present keeps one step, so that its sign survives.
    return scale, int(np.clip(zero_point, first + (low < -scale / 4), last - (high > scale / 4)))


def covered_interval(scale: float, zero_point: int, dtype: str) -> Interval:
    first, last = LIMITS[dtype]
    return (first - zero_point) * scale, (last - zero_point) * scale


def to_integers(
    values: Array, scale: Array | np.floating | float, zero_point: int, limits: tuple[int, int]
) -> Array:
    """Round to nearest and clamp. The result keeps a float type."""
    with np.errstate(over="ignore"):
        steps = np.asarray(values / scale)
    np.rint(steps, out=steps)
    np.clip(steps, limits[0] - zero_point, limits[1] - zero_point, out=steps)
    if zero_point:
        steps += zero_point
    return steps


def quantize(values: Array, scale: Array | float, zero_point: int, dtype: str) -> Array:
    wide = values.astype(np.float64) if dtype in ("int32", "int64") else values
    return to_integers(wide, scale, zero_point, LIMITS[dtype]).astype(dtype)


def dequantize(
    integers: Array, scale: Array, zero_point: Array, axis: int = 0, block_size: int = 0
) -> Array:
    """As float32. There is one scale, one for each index of `axis`, or one for each block."""
    values = integers.astype(np.float32)
    if block_size:
        return (values.reshape(-1, block_size) * scale.reshape(-1, 1)).reshape(values.shape)
    shape = [-1 if index == axis else 1 for index in range(values.ndim)]
    values -= zero_point.astype(np.float32).reshape(shape)
    values *= scale.reshape(shape)
    return values


def round_trip(values: Array, scale: float, zero_point: int, dtype: str) -> Array:
    """What is left of float32 values once they have been quantized."""
    first, last = LIMITS[dtype]
    steps = to_integers(values, np.float32(scale), 0, (first - zero_point, last - zero_point))
    steps *= np.float32(scale)
    return steps


def block_scale(scale: Array) -> Array:
    """Round up to a value that both float16 and bfloat16 hold.

    The file stores block scales as float16, and XNNPACK computes with them as bfloat16.
    """
    bits = np.clip(scale, 2.0**-17, 65280).astype(np.float32).view(np.uint32)
    return ((bits + 0xFFFF) & 0xFFFF0000).view(np.float32)


def fits_float16(values: Array) -> bool:
    """Whether float16 neither overflows nor loses the values among its denormals."""
    largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    return largest == 0 or 2.0**-13 <= largest <= 65504


def hull(*intervals: Interval) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def clamp(interval: Interval, bounds: Interval) -> Interval:
    """Move each end of the interval inside the bounds."""
    low, high = (min(max(end, bounds[0]), bounds[1]) for end in interval)
    return low, high
