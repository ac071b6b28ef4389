"""More samples out of few. The float model says what each should give, so none needs a label."""

import numpy as np

from quantkit.numerics import Array

# A shorter axis is of channels, or of a batch.
_SHORTEST_SIDE = 8
_SMALLEST_CROP = 0.5


def sides(shape: tuple[int, ...]) -> list[int]:
    """The two axes along which a picture or a spectrogram extends, or none for other data."""
    axes = [axis for axis, size in enumerate(shape) if axis and size >= _SHORTEST_SIDE]
    return axes if len(shape) == 4 and len(axes) == 2 else []


def varied(values: Array, generator: np.random.Generator) -> Array:
    """A random part of a picture, enlarged to the whole and perhaps mirrored."""
    if values.dtype.kind != "f" or not (axes := sides(values.shape)):
        return values
    zoom = generator.uniform(_SMALLEST_CROP, 1)
    for axis in axes:
        size, share = values.shape[axis], min(zoom * np.exp(generator.uniform(-0.15, 0.15)), 1)
        places = generator.uniform(0, 1 - share) * (size - 1) + np.arange(size) * share
        before = np.minimum(places.astype(int), size - 2)
        part = (places - before).astype(values.dtype).reshape(-1, *[1] * (3 - axis))
        values = values.take(before, axis) * (1 - part) + values.take(before + 1, axis) * part
    return np.ascontiguousarray(np.flip(values, axes[1]) if generator.random() < 0.5 else values)
