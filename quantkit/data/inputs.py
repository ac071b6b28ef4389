"""What a model's input takes: how an array's axes line up with it, and the checks on values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.ir import Array

Shape = tuple[int, ...]
_IMAGE_CHANNELS = (1, 3, 4)


class ImageAxes(NamedTuple):
    height: int
    width: int
    channels: int
    channels_first: bool


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    shape: Shape | None
    # The tensor's own name, under which data may give it too.
    tensor: str
    # Fed by a state pair, so that data need not give it.
    optional: bool = False
    # Of a cache that the model appends to, which may be empty along this axis.
    growing_axis: int | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return f"{self.name!r} ({self.dtype} {show_shape(self.shape)})"

    @property
    def kind(self) -> str:
        """numpy's letter for the kind of type."""
        return "S" if self.dtype == "string" else self._numpy_type().kind

    @property
    def row_shape(self) -> Shape:
        """The shape of one sample's values, for formats that store them flat."""
        if self.shape is None:
            return (-1,)
        return self.shape[1:] if len(self.shape) > 1 and self.shape[0] in (1, -1) else self.shape

    @property
    def image_axes(self) -> ImageAxes | None:
        """None if its shape is not an image's."""
        shape = self.shape or ()
        if len(shape) == 3 and shape[0] in (1, -1) and shape[2] not in _IMAGE_CHANNELS:
            return ImageAxes(shape[1], shape[2], 1, True)
        if len(shape) != 3 and not (len(shape) == 4 and shape[0] in (1, -1)):
            return None
        first, second, third = shape[-3:]
        if third in _IMAGE_CHANNELS:
            return ImageAxes(first, second, third, False)
        return ImageAxes(second, third, first, True) if first in _IMAGE_CHANNELS else None

    def check_channels(self, mean: Sequence[float], std: Sequence[float]) -> None:
        assert self.image_axes is not None
        channels = self.image_axes.channels
        for values in (mean, std):
            if len(values) not in (1, channels):
                raise QuantkitError(
                    f"The mean and std are for {len(values)} channels, and input {self} has "
                    f"{channels}. Give --mean and --std with one value, or one per channel."
                )

    def check_type(self, found: np.dtype[Any], where: str) -> None:
        """Widths may differ. Kinds may not, but for masks and for pixels given to a float input."""
        accepted = {"f": "fb", "i": "iub", "u": "iub", "b": "biu", "c": "c", "S": "SU"}[self.kind]
        if found.kind in accepted or (self.kind == "f" and found.name in ("uint8", "bfloat16")):
            return
        raise QuantkitError(
            f"Wrong type for input {self.name!r} in {where}: expected {self.dtype}, found "
            f"{found.name if found.kind not in 'SU' else 'text'}. If these are the right values, "
            f"convert them to {self.dtype}."
        )

    def from_numbers(self, x: Array, where: str) -> Array:
        """Convert numbers that carry no type of their own, such as those in text."""
        if x.dtype.kind not in "fiub" or self.kind == "S":
            return x
        if self.kind in "fc":
            return x.astype(np.result_type(self.dtype, np.float64))
        self._check_finite(x, x, where)
        with np.errstate(invalid="ignore"):
            whole = x.astype(np.int64)
        if (whole != x).any():
            raise QuantkitError(
                f"Wrong type for input {self.name!r} in {where}: expected {self.dtype}, found "
                f"{x[whole != x][0]}. Give whole numbers."
            )
        return whole

    def unflatten(self, values: Array, where: str) -> Array:
        shape = self.row_shape
        known = math.prod(size for size in shape if size >= 0)
        unknown = shape.count(-1)
        if unknown > 1:
            raise QuantkitError(
                f"{where} holds flat values, and input {self} has several unknown sizes. "
                "Fix them with --input-shape."
            )
        fits = known and (values.size % known == 0 if unknown else values.size == known)
        if not values.size or not fits:
            raise QuantkitError(
                f"Wrong shape for input {self} in {where}: expected "
                f"{'a multiple of ' if unknown else ''}{known} values, found {values.size}."
            )
        return values.reshape(shape)

    def fit(self, found: Shape, loose: bool) -> "AxisFit | None":
        """How one sample of that shape becomes this input, if it can."""
        way = _fit_axes(found, self.shape, loose)
        if way is None or 0 not in found:
            return way
        empty = [axis for axis, size in enumerate(way.shape) if not size]
        return way if empty == [self.growing_axis] and not way.move else None

    def conform(self, x: Array, where: str) -> Array:
        """One sample's array, checked and ready to run."""
        self.check_type(x.dtype, where)
        fitted = self.fit(x.shape, loose=True)
        if fitted is None:
            raise QuantkitError(
                f"Wrong shape for input {self.name!r} in {where}: expected "
                f"{show_shape(self.shape)}, found {show_shape(x.shape)}. "
                "Store one sample in each row or record."
            )
        return self.convert(fitted.apply(x), where)

    def convert(self, x: Array, where: str) -> Array:
        """`x` in this input's type, if every value survives that."""
        if self.kind == "S":
            return x
        with np.errstate(over="ignore"):
            converted = np.asarray(x, self.dtype, order="C")
        if self.kind in "fc":
            self._check_finite(converted, x, where)
        elif converted.dtype != x.dtype and (converted != x).any():
            raise self._out_of_range(x[converted != x][0], where)
        return converted

    def _check_finite(self, converted: Array, x: Array, where: str) -> None:
        finite = np.isfinite(converted)
        if finite.all():
            return
        place = tuple(np.argwhere(~finite)[0].tolist())
        if np.isfinite(x[place]):
            raise self._out_of_range(x[place], where)
        raise QuantkitError(
            f"Input {self.name!r} has {'NaN' if np.isnan(x[place]) else 'infinity'} in {where}, "
            f"at {list(place)}. Repair that sample or leave it out."
        )

    def _out_of_range(self, value: Any, where: str) -> QuantkitError:
        return QuantkitError(
            f"Input {self.name!r} has {value} in {where}, which {self.dtype} cannot hold. "
            "Repair that sample or leave it out."
        )

    def _numpy_type(self) -> np.dtype[Any]:
        try:
            return np.dtype(self.dtype)
        except TypeError:
            raise QuantkitError(f"Data cannot be given to input {self}, of that type.") from None


class AxisFit(NamedTuple):
    """A reshape that only adds or drops axes of size 1, then perhaps a move of the channel axis."""

    shape: Shape
    move: tuple[int, int] | None = None

    def apply(self, x: Array) -> Array:
        x = x.reshape(self.shape)
        return np.moveaxis(x, *self.move) if self.move else x


def _fit_axes(found: Shape, expected: Shape | None, loose: bool) -> AxisFit | None:
    """How one sample becomes the input. `loose` lets a last axis of size 1 be missing or extra."""
    if expected is None:
        return AxisFit(found)
    shapes = list(_with_rank(found, expected, loose))
    for shape in shapes:
        if _matches(shape, expected):
            return AxisFit(shape)
    moved = [AxisFit(shape, move) for shape in shapes for move in _channel_moves(shape, expected)]
    return moved[0] if len(moved) == 1 else None


def show_shape(shape: Shape | None) -> str:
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
