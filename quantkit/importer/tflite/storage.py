"""Find a .tflite file's bytes: the mapping, its constants in any placement, its label zip."""

import io
import mmap
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from quantkit import limits
from quantkit.errors import QuantkitError
from quantkit.importer.tflite.errors import CorruptFileError
from quantkit.ir import Array


class _NamedMapping(mmap.mmap):
    filename: Path


def map_file(path: Path) -> memoryview:
    """Pages are read as they are touched, and take no anonymous memory."""
    try:
        if path.exists() and not path.is_file():
            raise QuantkitError(f"Cannot read {path}: it is not a file.")
        with path.open("rb") as file:
            size = file.seek(0, io.SEEK_END)
            limits.enforce(path, "bytes", size, limits.MAX_MODEL_BYTES)
            if not size:
                return memoryview(b"")
            mapping = _NamedMapping(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapping.filename = path.resolve()
            return memoryview(mapping)
    except OSError as error:
        raise QuantkitError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def span(content: memoryview, offset: int, size: int) -> Array:
    if offset + size > len(content):
        raise CorruptFileError(f"it needs {offset + size:,} bytes and has {len(content):,}")
    return np.frombuffer(content, np.uint8, size, offset)


def attachments(source: Path | bytes, content: memoryview) -> bytes:
    """The zip that follows the flatbuffer, if there is one."""
    try:
        with zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source) as labels:
            offsets = [entry.header_offset for entry in labels.infolist()]
    except (zipfile.BadZipFile, NotImplementedError):
        return b""
    if not offsets or any(content[at : at + 4] != b"PK\x03\x04" for at in offsets if at >= 0):
        return b""
    return bytes(content[min(offsets) :]) if min(offsets) > 0 else b""


class Storage:
    """The data behind a file's buffer indices and external buffer ids."""

    def __init__(self, root: Any, content: memoryview, path: Path | None) -> None:
        self._root, self._content, self._path = root, content, path
        self._buffer_count = root.BuffersLength()
        count = root.ExternalBuffersLength()
        limits.enforce(path or "The model", "external buffers", count, limits.MAX_TENSORS)
        self._external = {entry.Id(): entry for entry in map(root.ExternalBuffers, range(count))}
        self._files: dict[int, memoryview] = {}

    def buffer(self, index: int) -> Array:
        if index == 0:
            return np.zeros(0, np.uint8)
        if index >= self._buffer_count:
            raise CorruptFileError(f"it refers to buffer {index} of {self._buffer_count}")
        entry = self._root.Buffers(index)
        if entry.Offset() > 1:
            return span(self._content, entry.Offset(), entry.Size())
        return np.zeros(0, np.uint8) if entry.DataIsNone() else entry.DataAsNumpy()

    def external(self, identifier: int) -> Array:
        entry = self._external.get(identifier)
        if entry is None or entry.Group() >= self._root.ExternalBufferGroupsLength():
            raise CorruptFileError(f"it lacks external buffer {identifier}")
        if entry.Packing() not in (None, b"", b"unpacked"):
            raise QuantkitError(
                f"{self._path or 'The model'} has separate constants packed as "
                f"{entry.Packing()[:40]!r}, which quantkit cannot read. Export it unpacked."
            )
        if entry.Group() not in self._files:
            name = self._root.ExternalBufferGroups(entry.Group()).Name() or b""
            self._files[entry.Group()] = self._map_beside(name.decode(errors="surrogateescape"))
        content = self._files[entry.Group()]
        if entry.Offset() + entry.Length() > len(content):
            raise CorruptFileError("its separate weights file is too short")
        return span(content, entry.Offset(), entry.Length())

    def _map_beside(self, name: str) -> memoryview:
        if self._path is None:
            raise QuantkitError("A model with separate constants must be read from its path.")
        folder = self._path.parent.resolve()
        weights = (folder / name).resolve()
        if not weights.is_relative_to(folder):
            raise QuantkitError(
                f"{self._path} keeps its constants in {name!r}, outside its own folder. "
                "Only files inside that folder are read."
            )
        if not weights.is_file():
            raise QuantkitError(
                f"{self._path} keeps its constants in {name!r}, which is missing. "
                "Copy that file beside the model."
            )
        return map_file(weights)
