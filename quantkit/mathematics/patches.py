"""The rows of inputs that a convolution multiplies by its weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from quantkit.numerics import Array


@dataclass(frozen=True)
class Window:
    """A convolution's geometry, with a value for each spatial axis."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    same_padding: bool

    def patches(self, image: Array) -> Array:
        """A view of shape (batch, *positions, *window, channels)."""
        spans = [(size - 1) * gap + 1 for size, gap in zip(self.size, self.dilation, strict=True)]
        if self.same_padding and max(spans) > 1:
            totals = [
                max((-(-length // step) - 1) * step + span - length, 0)
                for length, step, span in zip(image.shape[1:-1], self.stride, spans, strict=True)
            ]
            image = np.pad(image, [(0, 0), *((n // 2, n - n // 2) for n in totals), (0, 0)])
        view = sliding_window_view(image, spans, axis=tuple(range(1, image.ndim - 1)))
        steps = (1, *self.stride, 1, *self.dilation)
        return np.moveaxis(view[tuple(slice(None, None, n) for n in steps)], image.ndim - 1, -1)

    def transposed_patches(self, image: Array, size: Sequence[int]) -> Array:
        """The same for a transposed convolution with so many positions along each axis."""
        spread = np.zeros((len(image), *np.add(size, self.size) - 1, image.shape[-1]), image.dtype)
        places, taken = [], []
        for length, wanted, taps, step in zip(
            image.shape[1:-1], size, self.size, self.stride, strict=True
        ):
            # It undoes the shape of a convolution, and so has that one's padding.
            forward = -(-(wanted if self.same_padding else wanted - taps + 1) // step)
            first = taps - 1 - max((forward - 1) * step + taps - wanted, 0) // 2
            count = min(length, len(range(first, wanted + taps - 1, step)))
            places.append(slice(first, first + count * step, step))
            taken.append(slice(count))
        spread[:, *places] = image[:, *taken]
        ones = (1,) * len(self.size)
        view = Window(self.size, ones, ones, same_padding=False).patches(spread)
        return np.flip(view, tuple(range(image.ndim - 1, view.ndim - 1)))
