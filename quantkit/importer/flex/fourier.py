"""Fourier transforms of any length, as products with a constant basis along each axis."""

from functools import reduce

import numpy as np

from quantkit.importer.flex.complex_numbers import is_zero
from quantkit.importer.flex.table import Complex, FlexCall, translates
from quantkit.importer.values.arithmetic import add
from quantkit.importer.values.indexing import full
from quantkit.importer.values.products import dense_along
from quantkit.importer.values.value import Unsupported, Value, static
from quantkit.ir import Array

_RANKS = {"": 1, "2D": 2, "3D": 3}
# The basis grows with the square of the length.
_LONGEST = 4096


def _waves(frequencies: int, samples: int, length: int) -> Array:
    """The forward transform of `samples` values, which are cut or filled up to `length`."""
    if not 0 < length <= _LONGEST:
        raise Unsupported(f"its length is {length}, and may be at most {_LONGEST}")
    turns = np.outer(range(frequencies), range(min(samples, length))) % length / length
    return np.pad(np.exp(-2j * np.pi * turns), [(0, 0), (0, max(samples - length, 0))])


def _real_part(z: Complex, basis: Array, axis: int) -> Value:
    """Of the product with `basis`."""
    factors = (z.real, basis.real), (z.imag, -basis.imag)
    terms = [dense_along(x, matrix, axis) for x, matrix in factors if not is_zero(x)]
    return reduce(add, terms) if terms else full(z.real.resized(z.real.axis(axis), len(basis)), 0)


def _transform(z: Complex, basis: Array, axis: int) -> Complex:
    return Complex(_real_part(z, basis, axis), _real_part(z, basis * -1j, axis))


def _along_axes(z: Complex, lengths: list[int], first: int, inverse: bool) -> Complex:
    for axis, length in enumerate(lengths, first):
        if (size := _size(z, axis), length) != (1, 1):
            basis = _waves(length, size, length)
            z = _transform(z, basis.conj() / length if inverse else basis, axis)
    return z


def _size(z: Complex, axis: int) -> int:
    return static([z.real.shape[axis]], "the signal's length")[0]


@translates(*(f"{kind}{rank}" for kind in ("FFT", "IFFT") for rank in _RANKS))
def _complex(call: FlexCall) -> Complex:
    z, rank = call.complex(0), _RANKS[call.op.partition("FFT")[2]]
    return _along_axes(z, [_size(z, axis) for axis in range(-rank, 0)], -rank, call.op[0] == "I")


@translates(*(f"RFFT{rank}" for rank in _RANKS))
def _of_real(call: FlexCall) -> Complex:
    z, (*others, length) = call.complex(0), call.constant(1, "length").tolist()
    z = _transform(z, _waves(length // 2 + 1, _size(z, -1), length), -1)
    return _along_axes(z, others, -len(others) - 1, inverse=False)


@translates(*(f"IRFFT{rank}" for rank in _RANKS))
def _to_real(call: FlexCall) -> Value:
    *others, length = call.constant(1, "length").tolist()
    z = _along_axes(call.complex(0), others, -len(others) - 1, inverse=True)
    # A frequency stands for its mirror image too, unless it is its own.
    twice = 2 * np.arange(_size(z, -1))
    counts = np.where(twice > length, 0, np.where(twice % length == 0, 1, 2))
    return _real_part(z, _waves(length, len(counts), length).conj() * counts / length, -1)
