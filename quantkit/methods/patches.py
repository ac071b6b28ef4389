"""The rows of inputs that a convolution multiplies by its weights."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from quantkit.numerics import Array


@dataclass(frozen=True)
class Window:
    """A convolution's geometry, as (height, width) pairs."""

    size: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    same_padding: bool

    def patches(self, image: Array) -> Array:
        """A view of shape (batch, rows, columns, kernel height, kernel width, channels)."""
        spans = [(size - 1) * gap + 1 for size, gap in zip(self.size, self.dilation, strict=True)]
        if self.same_padding and spans != [1, 1]:
            totals = [
                max((-(-length // step) - 1) * step + span - length, 0)
                for length, step, span in zip(image.shape[1:3], self.stride, spans, strict=True)
            ]
            image = np.pad(image, [(0, 0), *((n // 2, n - n // 2) for n in totals), (0, 0)])
        view = sliding_window_view(image, spans, axis=(1, 2))
        view = view[
            :, :: self.stride[0], :: self.stride[1], :, :: self.dilation[0], :: self.dilation[1]
        ]
        return np.moveaxis(view, 3, -1)
