"""Which pixel a nearest Resize reads.

At some sizes a position falls exactly between two pixels, and float32 rounding decides. ONNX
Runtime divides by a scale and LiteRT multiplies by its inverse, so each is followed op by op.
"""

import numpy as np

from quantkit.importer.values import sizes
from quantkit.importer.values.arithmetic import add, cast, clip, elementwise, mul, sub
from quantkit.importer.values.indexing import arange, of_sizes
from quantkit.importer.values.sizes import Size
from quantkit.importer.values.value import Value, known
from quantkit.ir import Array

# The fraction past which a position goes up. For ONNX Runtime, a tie is within 1e-6 of a half.
_GOES_UP_PAST = {"round_prefer_floor": 0.500001, "round_prefer_ceil": 0.499999, "ceil": 0.0}


def onnx_indices(
    old: Size, new: Size, scale: float | None, coordinates: str, rounding: str
) -> Value:
    """A constant if the sizes are known, and else computed at run time."""
    position = _positions(old, new, scale, coordinates)
    index = elementwise("FLOOR", position)
    if rounding != "floor":
        index = add(index, elementwise("CEIL", sub(sub(position, index), _GOES_UP_PAST[rounding])))
    return clip(cast(index, "int32"), 0, of_sizes(old - 1, "int32"))


def _positions(old: Size, new: Size, scale: float | None, coordinates: str) -> Value:
    def real(size: Size) -> Value:
        return of_sizes(size, "float32")

    x = arange(new, "float32")
    if coordinates == "align_corners":
        return elementwise("DIV", mul(x, real(old - 1)), real(sizes.maximum(new - 1, 1)))
    ratio = known(scale, "float32") if scale else elementwise("DIV", real(new), real(old))
    if coordinates == "asymmetric":
        return elementwise("DIV", x, ratio)
    position = elementwise("DIV", add(x, 0.5), ratio)
    if coordinates == "tf_half_pixel_for_nn":
        return position
    position = sub(position, 0.5)
    if coordinates == "pytorch_half_pixel":
        return mul(position, real(sizes.minimum(new - 1, 1)))
    if coordinates != "half_pixel_symmetric":
        return position
    filled = elementwise("DIV", real(new), mul(ratio, real(old)))
    offset = mul(mul(real(old), 0.5), sub(1, filled))
    if x.data is None or ratio.data is None or offset.data is None:
        return add(position, offset)
    # For this mode alone, ONNX Runtime works in float64.
    return known(offset.data + (x.data.astype(float) + 0.5) / ratio.data - 0.5, "float32")


def litert_indices(
    old: int, new: int, half_pixel_centers: bool = False, align_corners: bool = False
) -> Array:
    """Those of RESIZE_NEAREST_NEIGHBOR with these options."""
    ends = int(align_corners and new > 1)
    step = np.float32(old - ends) / np.float32(new - ends)
    positions = (np.arange(new, dtype=np.float32) + np.float32(half_pixel_centers / 2)) * step
    return np.asarray(np.minimum(np.floor(positions.astype(float) + align_corners / 2), old - 1))
