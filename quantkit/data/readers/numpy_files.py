"""Read rows of .npy and .npz files. Neither is loaded whole, nor mapped, which would count too."""

import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from quantkit.data.interface import Interface, positional_name
from quantkit.data.readers.arrays import Column, array_sources
from quantkit.data.source import RowSource, file_identity, reading, unreadable
from quantkit.errors import QuantkitError
from quantkit.ir import Array

_FAILURES = (
    ValueError,
    RuntimeError,
    SyntaxError,
    struct.error,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)
_CHUNK_BYTES = 1 << 20
_FORTRAN_BLOCK_BYTES = 16 << 20
_MOST_HEADER_BYTES = 10_000
# No deflate stream expands further.
_MOST_EXPANSION = 1032


def open_numpy(path: Path, interface: Interface) -> list[RowSource]:
    with reading(path, *_FAILURES):
        with path.open("rb") as file:
            is_npy = file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
        columns: dict[str, Column] = {}
        if is_npy:
            columns[positional_name(0)] = FileColumn(path, None)
        elif not zipfile.is_zipfile(path):
            raise unreadable(path, "it is cut short, or is not a .npy or .npz file")
        else:
            with zipfile.ZipFile(path) as archive:
                members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
            used = interface.wanted(list(members), str(path))
            columns = {name: FileColumn(path, m) for name, m in members.items() if name in used}
    return array_sources(columns, interface, str(path))


class FileColumn:
    """A .npy file, or one in an archive."""

    def __init__(self, path: Path, member: zipfile.ZipInfo | None) -> None:
        self._path, self._member = path.absolute(), member
        self._name = f"{member.filename!r} in {path}" if member else str(path)
        # Reopening a compressed member means inflating it from its start, so one is kept open.
        self._idle: list[IO[bytes]] = []
        held = self._bytes_held()
        with self._open() as file:
            start = file.tell()
            self.shape, self._fortran, self.dtype = _read_header(file)
            self._start = file.tell()
        if self.dtype.hasobject:
            raise QuantkitError(
                f"Wrong type for {self._name}: expected numbers, found Python objects, which are "
                "never loaded. For samples of varying length, save each as a file in one folder."
            )
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        claimed = math.prod(self.shape) * self.dtype.itemsize
        held -= self._start - start
        if claimed > held or min(self.shape, default=0) < 0:
            raise unreadable(self._name, f"it claims {claimed:,} bytes and holds {held:,}")
        # zipfile checks a compressed member as it is inflated.
        if member and not self._compressed and self._checksum(member.file_size) != member.CRC:
            raise unreadable(self._name, "it is damaged")

    def read(self, starts: Sequence[int], length: int) -> Iterator[Array]:
        with reading(self._name, *_FAILURES):
            try:
                file = self._idle.pop()
            except IndexError:
                file = self._open()
            try:
                if self._fortran and len(self.shape) > 1:
                    yield from self._read_fortran(file, starts, length)
                    return
                for start in starts:
                    offset = self._start + start * self._row_bytes
                    yield self._read_at(file, offset, (length, *self.shape[1:]))
            finally:
                if self._compressed and not self._idle:
                    self._idle.append(file)
                else:
                    file.close()

    def identity(self) -> str:
        return f"{file_identity(self._path)}:{self._member and self._member.filename}"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": []}

    def __del__(self) -> None:
        for file in self._idle:
            file.close()

    @property
    def _compressed(self) -> bool:
        return self._member is not None and self._member.compress_type != zipfile.ZIP_STORED

    def _bytes_held(self) -> int:
        size, member = self._path.stat().st_size, self._member
        if member is None:
            return size
        stored = min(member.compress_size, size - member.header_offset)
        return min(member.file_size, stored * (_MOST_EXPANSION if self._compressed else 1))

    def _checksum(self, size: int) -> int:
        checksum = 0
        with self._open() as file:
            while size and (chunk := file.read(min(size, _CHUNK_BYTES))):
                checksum, size = zlib.crc32(chunk, checksum), size - len(chunk)
        return checksum

    def _open(self) -> IO[bytes]:
        """A file positioned at the .npy header."""
        if self._member and self._compressed:
            if self._member.compress_type != zipfile.ZIP_DEFLATED:
                raise unreadable(self._name, "numpy does not write this kind of compression")
            with zipfile.ZipFile(self._path) as archive:
                return archive.open(self._member)
        file = self._path.open("rb")
        if self._member:
            # zipfile seeks by reading, so skip the member's header and use the file itself.
            file.seek(self._member.header_offset + 26)
            file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
        return file

    def _read_at(self, file: IO[bytes], offset: int, shape: tuple[int, ...]) -> Array:
        if self._compressed:
            if offset < file.tell():
                file.seek(0)
            while file.tell() < offset and file.read(min(_CHUNK_BYTES, offset - file.tell())):
                pass
        else:
            file.seek(offset)
        size = math.prod(shape) * self.dtype.itemsize
        content = file.read(size)
        if len(content) < size:
            raise unreadable(self._name, "it claims more than it holds")
        return np.frombuffer(content, self.dtype).reshape(shape).copy()

    def _read_fortran(self, file: IO[bytes], starts: Sequence[int], length: int) -> Iterator[Array]:
        """A row is scattered over the whole file, so each pass gathers a block of rows."""
        total, width = self.shape[0], math.prod(self.shape[1:])
        line_bytes = total * self.dtype.itemsize
        lines = max(1, _CHUNK_BYTES // line_bytes)
        at_once = max(1, _FORTRAN_BLOCK_BYTES // (self._row_bytes * length))
        for first in range(0, len(starts), at_once):
            rows = np.add.outer(starts[first : first + at_once], np.arange(length))
            block = np.empty((width, *rows.shape), self.dtype)
            for line in range(0, width, lines):
                shape = (min(lines, width - line), total)
                chunk = self._read_at(file, self._start + line * line_bytes, shape)
                block[line : line + lines] = chunk[:, rows]
            for sample in range(len(rows)):
                yield block[:, sample].T.reshape((length, *self.shape[1:]), order="F").copy()


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    # numpy reads as much as the length claims before it checks that length.
    (length,) = struct.unpack("<I", file.read(4))
    if length > _MOST_HEADER_BYTES:
        raise ValueError(f"its header claims {length:,} bytes")
    file.seek(-4, 1)
    return np.lib.format.read_array_header_2_0(file)
