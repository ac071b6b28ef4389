"""Which pixel a nearest Resize reads.

At some sizes a position falls exactly on a tie, and float32 rounding decides. ONNX Runtime divides
by a scale and LiteRT multiplies by its inverse, so the two can decide differently.
"""

import numpy as np

from quantkit.importer.values import sizes
from quantkit.importer.values.arithmetic import add, clip, elementwise, mul
from quantkit.importer.values.indexing import arange, of_sizes
from quantkit.importer.values.sizes import Size
from quantkit.importer.values.value import Value
from quantkit.ir import Array

# The fraction past which a position goes up. For ONNX Runtime, a tie is within 1e-6 of a half.
_GOES_UP_PAST = {
    "floor": 1,
    "round_prefer_floor": 0.500001,
    "round_prefer_ceil": 0.499999,
    "ceil": 0,
}
# Positions are counted in blocks of this many, which keeps products in 32 bits for long signals.
_BLOCK = 1024


def onnx_runtime_indices(
    old: int, new: int, scale: float, coordinates: str, rounding: str
) -> Array:
    x, ratio = np.arange(new, dtype=np.float32), np.float32(scale)
    match coordinates:
        case "asymmetric":
            positions = x / ratio
        case "align_corners":
            positions = x * (old - 1) / max(new - 1, 1)
        case "tf_half_pixel_for_nn":
            positions = (x + 0.5) / ratio
        case "pytorch_half_pixel" if new == 1:
            positions = x
        case "half_pixel_symmetric":
            offset = old / 2 * (1 - new / (ratio * old))
            positions = (offset + (x.astype(float) + 0.5) / ratio - 0.5).astype(np.float32)
        case _:
            positions = (x + 0.5) / ratio - 0.5
    below = np.floor(positions)
    indices = below + (positions - below > _GOES_UP_PAST[rounding])
    return np.asarray(indices.clip(0, old - 1), np.int32)


def litert_indices(
    old: int, new: int, half_pixel_centers: bool = False, align_corners: bool = False
) -> Array:
    """Those of RESIZE_NEAREST_NEIGHBOR with these options."""
    ends = int(align_corners and new > 1)
    step = np.float32(old - ends) / np.float32(new - ends)
    positions = (np.arange(new, dtype=np.float32) + np.float32(half_pixel_centers / 2)) * step
    return np.asarray(np.minimum(np.floor(positions.astype(float) + align_corners / 2), old - 1))


def indices_at_run_time(
    old: Size, new: Size, scale: float | None, coordinates: str, rounding: str
) -> Value:
    """Exact, and in integers: floats would be quantized, to the sizes that calibration saw."""
    step, start, unit = _position_as_fraction(old, new, scale, coordinates)
    rounds_up = {"floor": 0, "round_prefer_floor": unit - 1, "round_prefer_ceil": unit}
    # One whole more, so that no dividend is negative.
    step, start, unit = (
        2 * step,
        2 * (start + unit) + rounds_up.get(rounding, 2 * unit - 1),
        2 * unit,
    )

    def integer(size: Size) -> Value:
        return of_sizes(size, "int32")

    block, inside = (elementwise(op, arange(new), _BLOCK) for op in ("DIV", "FLOOR_MOD"))
    rest = add(mul(block, integer(step * _BLOCK % unit)), mul(inside, integer(step)))
    index = elementwise("DIV", add(rest, integer(start)), integer(unit))
    index = add(index, mul(block, integer(step * _BLOCK // unit)))
    return clip(add(index, -1), 0, integer(old - 1))


def _position_as_fraction(
    old: Size, new: Size, scale: float | None, coordinates: str
) -> tuple[Size, Size, Size]:
    """Output pixel `x` lies at (step * x + start) / unit."""
    up, down = scale.as_integer_ratio() if scale else (new, old)
    match coordinates:
        case "asymmetric":
            return down, 0, up
        case "align_corners":
            return old - 1, 0, sizes.maximum(new - 1, 1)
        case "tf_half_pixel_for_nn":
            return 2 * down, down, 2 * up
        case "pytorch_half_pixel":
            return 2 * down, (down - up) * sizes.minimum(new - 1, 1), 2 * up
        case "half_pixel_symmetric":
            return 2 * down, down - up + old * up - new * down, 2 * up
    return 2 * down, down - up, 2 * up
