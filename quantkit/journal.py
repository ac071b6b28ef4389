"""What the slow steps of a run gave, kept in a file so that an interrupted run need not redo them.

The file is a row of archives, each after its length. A step is known by a digest of all that its
result depends on, so a run with other options takes only what still holds.
"""

import hashlib
import io
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

from quantkit.archive import pack, unpack
from quantkit.errors import QuantkitError
from quantkit.files import atomic_output, check_writable, writing

T = TypeVar("T")
# A step's digest, and the length of its archive.
_HEAD = struct.Struct("<32sQ")
_KIND = "quantize checkpoint"
_REMEDY = "Delete it, or name another checkpoint file."


class _Journal:
    def __init__(self, path: Path, file: IO[bytes], job: Mapping[str, str]) -> None:
        self._path, self._file = path, file
        self.places: dict[bytes, tuple[int, int]] = {}
        size, end = file.seek(0, io.SEEK_END), file.seek(0)
        while len(head := file.read(_HEAD.size)) == _HEAD.size:
            key, length = _HEAD.unpack(head)
            if file.tell() + length > size:
                break
            self.places[key] = file.tell(), length
            end = file.seek(length, io.SEEK_CUR)
        if other := self.read(_digest("job"), partial(_first_difference, job)):
            raise QuantkitError(
                f"The checkpoint {path} is from another run: it differs in the {other}. {_REMEDY}"
            )
        # A run that was killed may have left half a step.
        file.truncate(end)

    def read(self, key: bytes, decode: Callable[[Any], T]) -> T:
        start, length = self.places.get(key, (0, 0))
        self._file.seek(start)
        return unpack(io.BytesIO(self._file.read(length)), self._path, _KIND, decode, _REMEDY)

    def append(self, key: bytes, content: Any) -> None:
        entry = _entry(key, content)
        with writing(self._path):
            start = self._file.seek(0, io.SEEK_END)
            self._file.write(entry)
            self._file.flush()
        self.places[key] = start + _HEAD.size, len(entry) - _HEAD.size


_current: ContextVar[_Journal | None] = ContextVar("journal", default=None)


@contextmanager
def keeping(path: Path | None, job: Callable[[], Mapping[str, str]]) -> Iterator[None]:
    """A file of another `job` is refused."""
    if path is None:
        yield
        return
    check_writable(path)
    identity = job()
    if not path.exists():
        with atomic_output(path) as temporary:
            temporary.write_bytes(_entry(_digest("job"), identity))
    with writing(path):
        file = path.open("r+b")
    with file:
        token = _current.set(_Journal(path, file, identity))
        try:
            yield
        finally:
            _current.reset(token)


def step(
    causes: Callable[[], object],
    compute: Callable[[], T],
    encode: Callable[[T], Any] = lambda result: result,
    decode: Callable[[Any], T] = lambda content: content,
) -> T:
    """The result, from the journal if it is there. The `repr` of its `causes` must tell it apart.

    `encode` gives JSON data, in which arrays may appear.
    """
    if (journal := _current.get()) is None:
        return compute()
    if (key := _digest(causes())) in journal.places:
        # A power cut can leave a step of the right length, and with nothing in it.
        with suppress(QuantkitError):
            return journal.read(key, decode)
    result = compute()
    journal.append(key, encode(result))
    return result


def _digest(causes: object) -> bytes:
    return hashlib.sha256(ascii(causes).encode()).digest()


def _entry(key: bytes, content: Any) -> bytes:
    archive = pack(_KIND, content)
    return _HEAD.pack(key, len(archive)) + archive


def _first_difference(job: Mapping[str, str], stored: Mapping[str, str]) -> str | None:
    return next((part for part, value in job.items() if stored.get(part) != value), None)
