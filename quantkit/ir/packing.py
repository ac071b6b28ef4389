"""Integers of under 8 bits. The IR holds one to an int8, and a file packs them from the low bit."""

import numpy as np

from quantkit.ir.tensor import Array

PACKED_BITS = {"int4": 4, "int2": 2}


def pack(values: Array, bits: int) -> Array:
    raw, count = values.reshape(-1).view(np.uint8), 8 // bits
    packed = np.zeros(-(-raw.size // count), np.uint8)
    for place in range(count):
        part = raw[place::count]
        packed[: part.size] |= (part & (1 << bits) - 1) << place * bits
    return packed


def unpack(raw: Array, bits: int) -> Array:
    """Every value in the bytes, with those that pad the last one."""
    at_top = [raw << shift for shift in range(8 - bits, -1, -bits)]
    values = np.stack(at_top, axis=-1).view(np.int8)
    values >>= 8 - bits
    return values.reshape(-1)
