"""Decide how an array's axes line up with a model input's."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from quantkit.ir import Array

Shape = tuple[int, ...]


class Fit(NamedTuple):
    """A reshape that only adds or drops axes of size 1, then perhaps a move of the channel axis."""

    shape: Shape
    move: tuple[int, int] | None = None

    def apply(self, x: Array) -> Array:
        x = x.reshape(self.shape)
        return np.moveaxis(x, *self.move) if self.move else x


def fit(found: Shape, expected: Shape | None, loose: bool = False) -> Fit | None:
    """How one sample becomes the input. `loose` lets a last axis of size 1 be missing or extra."""
    if 0 in found:
        return None
    if expected is None:
        return Fit(found)
    shapes = list(_with_rank(found, expected, loose))
    for shape in shapes:
        if _matches(shape, expected):
            return Fit(shape)
    moved = [Fit(shape, move) for shape in shapes for move in _channel_moves(shape, expected)]
    return moved[0] if len(moved) == 1 else None


def show(shape: Shape | None) -> str:
    if shape is None:
        return "any shape"
    return f"[{', '.join('?' if size < 0 else str(size) for size in shape)}]"


def _with_rank(found: Shape, expected: Shape, loose: bool) -> Iterator[Shape]:
    variants = [found]
    if loose and expected[-1:] == (1,):
        variants.append((*found, 1))
    if loose and found[-1:] == (1,):
        variants.append(found[:-1])
    for shape in variants:
        missing = len(expected) - len(shape)
        if missing <= 0 and set(shape[:-missing]) <= {1}:
            yield shape[-missing:]
        # Past the batch axis, an unknown size is a length that the data has to give.
        elif missing > 0 and set(expected[1:missing]) <= {1}:
            yield (1,) * missing + shape


def _channel_moves(shape: Shape, expected: Shape) -> Iterator[tuple[int, int]]:
    # Below rank 4 nothing tells channels from a wrong shape.
    if len(shape) < 4:
        return
    last = len(shape) - 1
    for source, destination in ((1, last), (last, 1)):
        moved = list(shape)
        moved.insert(destination, moved.pop(source))
        if expected[destination] > 0 and _matches(tuple(moved), expected):
            yield source, destination


def _matches(shape: Shape, expected: Shape) -> bool:
    return all(want in (-1, size) for size, want in zip(shape, expected, strict=True))
