"""The methods of `tf.image.resize` that TFLite lacks, each as a matrix along each axis."""

from collections.abc import Callable
from functools import partial

import numpy as np

from quantkit.importer.flex.table import FlexCall, translates
from quantkit.importer.values.arithmetic import cast
from quantkit.importer.values.products import dense_along
from quantkit.importer.values.value import Value, check_foldable, static
from quantkit.ir import Array

# ResizeBicubic looks its weights up in a table with this many steps to a pixel.
_BICUBIC_STEPS = 1024


def _lanczos(radius: int, d: Array) -> Array:
    return np.where(d <= radius, np.sinc(d) * np.sinc(d / radius), 0)


def _cubic(b: float, c: float, d: Array) -> Array:
    """Mitchell and Netravali's family."""
    near = np.polyval([12 - 9 * b - 6 * c, 12 * b + 6 * c - 18, 0, 6 - 2 * b], d)
    far = np.polyval([-b - 6 * c, 6 * b + 30 * c, -12 * b - 48 * c, 8 * b + 24 * c], d)
    return np.where(d < 1, near, np.where(d < 2, far, 0)) / 6


# Weights by distance, in pixels.
_KERNELS: dict[str, Callable[[Array], Array]] = {
    **{f"lanczos{radius}": partial(_lanczos, radius) for radius in (1, 3, 5)},
    "box": lambda d: np.heaviside(0.5 - d, 0.5),
    "gaussian": lambda d: np.where(d < 1.5, np.exp(-2 * d * d), 0),
    "keyscubic": partial(_cubic, 0, 0.5),
    "mitchellcubic": partial(_cubic, 1 / 3, 1 / 3),
    "triangle": lambda d: np.maximum(1 - d, 0),
}


def _normalized(weights: Array) -> Array:
    totals = weights.sum(1, keepdims=True)
    return np.asarray(weights / np.where(totals == 0, 1, totals))


def _step(call: FlexCall, old: int, new: int) -> float:
    ends = int(call.attributes.get("align_corners", False) and new > 1)
    return (old - ends) / (new - ends)


def _with_edge_repeated(weights: Array, positions: Array, old: int) -> Array:
    """The matrix for weights of pixels that may lie outside the image."""
    matrix = np.zeros((len(weights), old))
    np.add.at(matrix, (np.arange(len(weights))[:, None], positions.clip(0, old - 1)), weights)
    return matrix


def _area(call: FlexCall, old: int, new: int, _axis: int) -> Array:
    step = _step(call, old, new)
    starts = np.arange(new)[:, None] * step
    pixels = starts.astype(int) + np.arange(int(step) + 2)
    overlaps = np.minimum(pixels + 1, starts + step) - np.maximum(pixels, starts)
    return _with_edge_repeated(_normalized(overlaps.clip(0)), pixels, old)


def _bicubic(call: FlexCall, old: int, new: int, _axis: int) -> Array:
    half = 0.5 * call.attributes.get("half_pixel_centers", False)
    centres = (np.arange(new, dtype=np.float32)[:, None] + half) * _step(call, old, new) - half
    pixels = np.floor(centres).astype(int) + np.arange(-1, 3)
    distances = np.abs(pixels - np.rint(centres * _BICUBIC_STEPS) / _BICUBIC_STEPS)
    if not half:
        return _with_edge_repeated(_cubic(0, 0.75, distances), pixels, old)
    weights = _cubic(0, 0.5, distances) * ((pixels >= 0) & (pixels < old))
    return _with_edge_repeated(_normalized(weights), pixels, old)


def _scaled(call: FlexCall, old: int, new: int, axis: int) -> Array:
    # In float32, as in TensorFlow: some kernels end in a step.
    step = 1 / call.constant(2, "scale")[axis]
    shift = call.constant(3, "translation")[axis]
    centres = (np.arange(new, dtype=np.float32)[:, None] + 0.5) * step - step * shift
    narrowing = 1 / max(step, 1) if call.attributes.get("antialias", True) else 1
    distances = np.abs((np.arange(old, dtype=np.float32) + 0.5 - centres) * narrowing)
    weights = _KERNELS[call.attributes.get("kernel_type", "lanczos3").lower()](distances)
    return _normalized(weights * ((centres >= 0) & (centres <= old)))


_MATRICES = {"ResizeArea": _area, "ResizeBicubic": _bicubic, "ScaleAndTranslate": _scaled}


@translates(*_MATRICES)
def _resize(call: FlexCall) -> Value:
    x = cast(call[0], "float32")
    sizes = zip(static(x.shape[1:3], "the image's size"), call.constant(1, "size"), strict=True)
    for axis, (old, new) in enumerate(sizes):
        check_foldable([old, new])
        x = dense_along(x, _MATRICES[call.op](call, old, int(new), axis), axis + 1)
    return x
