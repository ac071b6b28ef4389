"""A model's constants as bytes, with equal ones stored once."""

import hashlib
from collections.abc import Hashable

import numpy as np

from quantkit.ir import Array, Tensor
from quantkit.ir.packing import PACKED_BITS, pack

_SAMPLED_BYTES = 256


class BufferPool:
    """Distinct buffers in order of first use. Only those that look alike are read in full."""

    def __init__(self) -> None:
        self.buffers: list[Array] = []
        self._first_with_sample: dict[Hashable, int] = {}
        self._by_digest: dict[bytes, int] = {}
        self._digested: set[int] = set()

    def add(self, raw: Array) -> int:
        """The position of a buffer equal to `raw`."""
        # An odd stride visits every byte position of a multi-byte type.
        sample = raw.size, raw[:: (raw.size // _SAMPLED_BYTES) | 1].tobytes()
        index = self._first_with_sample.setdefault(sample, len(self.buffers))
        if index < len(self.buffers) and raw.size > len(sample[1]):
            index = self._find_exactly(raw, index)
        if index == len(self.buffers):
            self.buffers.append(raw)
        return index

    def _find_exactly(self, raw: Array, lookalike: int) -> int:
        if raw.ctypes.data == self.buffers[lookalike].ctypes.data:
            return lookalike
        if lookalike not in self._digested:
            self._digested.add(lookalike)
            self._by_digest[hashlib.sha256(self.buffers[lookalike].data).digest()] = lookalike
        return self._by_digest.setdefault(hashlib.sha256(raw.data).digest(), len(self.buffers))


def raw_bytes(tensor: Tensor) -> Array:
    """A constant as the file holds it: a view of its data wherever that is possible."""
    data = tensor.data
    assert data is not None
    if tensor.dtype in PACKED_BITS and "sparsity" not in tensor.carried:
        return pack(data, PACKED_BITS[tensor.dtype])
    if data.dtype.name != tensor.dtype and data.dtype != np.uint8:
        raise ValueError(f"{tensor.dtype} tensor {tensor.name!r} holds {data.dtype} data")
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8)
