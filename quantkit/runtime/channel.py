"""Messages between quantkit and its own child process. Arrays cross the pipe without a copy."""

import io
import pickle
import struct
from typing import IO, Any

import numpy as np

_LENGTH = struct.Struct("<Q")


def send(pipe: IO[bytes], message: object) -> None:
    buffers: list[pickle.PickleBuffer] = []
    body = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    parts = [memoryview(body), *(buffer.raw() for buffer in buffers)]
    pipe.write(struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts)))
    pipe.writelines(parts)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    """The next message. Raises EOFError if the other side has gone."""
    (count,) = _LENGTH.unpack(_read(pipe, _LENGTH.size))
    sizes = struct.unpack(f"<{count}Q", _read(pipe, count * _LENGTH.size))
    body, *buffers = (_read(pipe, size) for size in sizes)
    return pickle.loads(body, buffers=buffers)


def _read(pipe: IO[bytes], size: int) -> memoryview:
    assert isinstance(pipe, io.BufferedIOBase)
    buffer = np.empty(size, np.uint8).data
    if pipe.readinto(buffer) != size:
        raise EOFError
    return buffer
