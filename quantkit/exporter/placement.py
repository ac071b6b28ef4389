"""Lay a file out: the flatbuffer's tables, then the constants where they were asked for."""

import hashlib
import mmap
import struct
import zlib
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.exporter.flatbuffer import EXTERNAL_ALIGNMENT, Tables, serialize
from quantkit.exporter.metadata import zip_at
from quantkit.files import atomic_output
from quantkit.ir import Model

PLACEMENTS = ("inline", "appended", "separate")
MAX_FLATBUFFER_BYTES = 2**31 - 1
_ALIGNMENT = 16
# XNNPACK may read this far past the end of a constant.
_OVERREAD = 16
# Room for any file name, so that a model's size does not depend on what it is called.
_NAME_ROOM = 272


@dataclass
class _Chunks:
    """A file's content, in pieces that still point at the model's constants."""

    pieces: list[bytes | bytearray | memoryview] = field(default_factory=list)
    size: int = 0

    def add(self, piece: bytes | bytearray | memoryview, alignment: int = 1, ahead: int = 0) -> int:
        """Append so that byte `ahead` of the piece is aligned. Return where the piece starts."""
        padding = -(self.size + ahead) % alignment
        self.pieces += [bytes(padding), piece]
        self.size += padding + len(piece)
        return self.size - len(piece)

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self.pieces)

    def as_written(self, path: Path, editable: bytearray) -> "_Chunks":
        """The same content, read from the file that `write` wrote, but for one piece."""
        with path.open("rb") as file:
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        start = 0
        for piece in self.pieces:
            if piece is editable:
                return _Chunks([content[:start], piece, content[start + len(piece) :]], self.size)
            start += len(piece)
        return _Chunks([content], self.size)


@dataclass(frozen=True)
class Exported:
    """A file that is ready to be written. It shares the model's constants, and copies none."""

    placement: str
    _model: _Chunks = field(repr=False)
    _weights: _Chunks = field(repr=False)
    _weights_name: bytearray = field(repr=False)

    @property
    def size(self) -> int:
        """In bytes, with the separate weights file if there is one."""
        return self._model.size + self._weights.size

    def to_bytes(self) -> bytes:
        if self.placement == "separate":
            raise QuantkitError(
                "A model with separate constants is two files. Save it, or use inline constants."
            )
        return b"".join(self._model.pieces)

    def checksum(self) -> int:
        """The CRC-32 of `to_bytes()`, without making those bytes."""
        return reduce(lambda crc, piece: zlib.crc32(piece, crc), self._model.pieces, 0)

    def digest(self) -> str:
        """Tells apart any two files that differ."""
        digest = hashlib.sha256()
        for piece in (*self._model.pieces, *self._weights.pieces):
            digest.update(piece)
        return digest.hexdigest()

    def write(self, path: Path) -> None:
        """Write in place, with separate constants in `weights_path(path)`."""
        self._write_model(path, weights_path(path).name)
        if self.placement == "separate":
            self._weights.write(weights_path(path))

    def as_written(self, path: Path) -> "Exported":
        """Backed by the files that `write` wrote, and no longer by the model's constants.

        Their mappings outlive them, and take no anonymous memory.
        """
        name, weights = self._weights_name, self._weights
        if weights.size:
            weights = weights.as_written(weights_path(path), name)
        return Exported(self.placement, self._model.as_written(path, name), weights, name)

    def save(self, path: Path) -> None:
        """Like `write`, but a failure leaves the files that were there."""
        with ExitStack() as outputs:
            self._write_model(outputs.enter_context(atomic_output(path)), weights_path(path).name)
            if self.placement == "separate":
                self._weights.write(outputs.enter_context(atomic_output(weights_path(path))))

    def _write_model(self, path: Path, weights_name: str) -> None:
        name = weights_name.encode(errors="surrogateescape")
        self._weights_name[:] = (struct.pack("<I", len(name)) + name).ljust(_NAME_ROOM, b"\0")
        self._model.write(path)


def weights_path(path: Path) -> Path:
    """Where a model's separate constants go."""
    return path.with_name(f"{path.name}.weights")


def export(model: Model, constants: str = "auto") -> Exported:
    """By default constants are inline, unless that would pass the size limit of a flatbuffer."""
    if constants not in ("auto", *PLACEMENTS):
        raise QuantkitError(
            f"There is no constant placement {constants!r}. Choose from {', '.join(PLACEMENTS)}."
        )
    tables = serialize(model, "inline" if constants == "auto" else constants)
    inline_size = len(tables.head) + sum(raw.size + 4 + _ALIGNMENT for _, raw in tables.inline)
    if inline_size + len(model.attachments) + _OVERREAD <= MAX_FLATBUFFER_BYTES:
        return _lay_out(tables, model.attachments)
    if constants == "auto":
        return export(model, "appended")
    raise QuantkitError(
        f"With {constants} constants the flatbuffer would take {inline_size:,} bytes, past its "
        "limit of 2 GiB. Use --constants appended, or a recipe with smaller weights."
    )


def _lay_out(tables: Tables, attachments: bytes) -> Exported:
    model, weights, name = _Chunks(), _Chunks(), bytearray(_NAME_ROOM)
    model.add(tables.head)
    if tables.weights_name_field:
        _point(tables.head, tables.weights_name_field, model.add(name, 4))
    for position, raw in tables.inline:
        _point(tables.head, position, model.add(struct.pack("<I", raw.size), _ALIGNMENT, ahead=4))
        model.add(raw.data)
    for position, raw in tables.appended:
        struct.pack_into("<Q", tables.head, position, model.add(raw.data, _ALIGNMENT))
    for raw in tables.separate:
        weights.add(raw.data, EXTERNAL_ALIGNMENT)
    model.add(bytes(_OVERREAD))
    if tables.separate:
        weights.add(bytes(_OVERREAD))
    model.add(zip_at(attachments, model.size))
    return Exported(tables.placement, model, weights, name)


def _point(head: bytearray, field_position: int, target: int) -> None:
    struct.pack_into("<I", head, field_position, target - field_position)
