"""The rows of inputs that a convolution multiplies by its weights."""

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
