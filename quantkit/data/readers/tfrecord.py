"""TFRecord files of tf.train.Example, read without TensorFlow."""

import gzip
import io
import math
import struct
import zlib
from array import array
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from quantkit.data.inputs import Input
from quantkit.data.interface import Interface, NameMatch
from quantkit.data.options import DataOptions
from quantkit.data.readers.images import ImageDecoder, is_image
from quantkit.data.readers.labels import as_label
from quantkit.data.source import (
    Row,
    RowSource,
    StreamSpan,
    check_sample_bytes,
    check_sample_count,
    file_identity,
    reading,
    unreadable,
)
from quantkit.errors import QuantkitError
from quantkit.ir import Array

# A record is its length, that length's checksum, its content and the content's checksum.
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_GZIP_MAGIC = b"\x1f\x8b\x08"
_IMAGE_MAGICS = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"BM", b"RIFF")
# The fields that we read, as (name, type, repeated) by number. A map is a list of entries.
_MESSAGES: dict[str, dict[int, tuple[str, str, bool]]] = {
    "Example": {1: ("features", "Features", False)},
    "Features": {1: ("entries", "Entry", True)},
    "Entry": {1: ("key", "string", False), 2: ("feature", "Feature", False)},
    "Feature": {
        1: ("bytes", "Bytes", False),
        2: ("floats", "Floats", False),
        3: ("ints", "Ints", False),
    },
    "Bytes": {1: ("values", "bytes", True)},
    "Floats": {1: ("values", "float", True)},
    "Ints": {1: ("values", "int64", True)},
    "Tensor": {
        1: ("dtype", "int32", False),
        2: ("shape", "Shape", False),
        4: ("content", "bytes", False),
    },
    "Shape": {2: ("axes", "Axis", True)},
    "Axis": {1: ("size", "int64", False)},
}
# By their numbers in TensorFlow's DataType.
_DTYPES = {1: "<f4", 2: "<f8", 3: "<i4", 4: "u1", 5: "<i2", 6: "i1", 9: "<i8", 10: "?", 19: "<f2"}


def open_tfrecord(path: Path, interface: Interface, options: DataOptions) -> list[RowSource]:
    records = _Records(path)
    if not len(records):
        return []
    matches = interface.match(sorted(next(records.read([0]))), str(path))
    sources: list[RowSource] = [_ExampleSource(records, match, options) for match in matches]
    for source in sources:
        next(source.read([0]))  # Wrong shapes and types show before any long work.
    return sources


class _Records:
    def __init__(self, path: Path) -> None:
        self.name, self.path = str(path), path.absolute()
        self._offsets = array("q")
        with reading(path, zlib.error), self._open() as file:
            while file.peek(1):
                self._offsets.append(file.tell())
                check_sample_count(len(self), path)
                file.seek(self._read_length(file, len(self) - 1), io.SEEK_CUR)
                self._read_exactly(file, _FOOTER.size, len(self) - 1)

    def __len__(self) -> int:
        return len(self._offsets)

    def read(self, rows: Sequence[int]) -> Iterator[dict[str, Array | list[bytes]]]:
        with reading(self.name, zlib.error), self._open() as file:
            for row in rows:
                file.seek(self._offsets[row])
                content = self._read_exactly(file, self._read_length(file, row), row)
                if _FOOTER.pack(_checksum(content)) != file.read(_FOOTER.size):
                    raise unreadable(self.name, f"record {row} is damaged")
                try:
                    yield _parse_example(content)
                except DecodeError:
                    raise unreadable(self.name, f"record {row} is not a tf.train.Example") from None

    def _open(self) -> io.BufferedReader | gzip.GzipFile:
        file = self.path.open("rb")
        # A plain file's first length can spell the magic too, and its checksum then says so.
        start = file.peek(_HEADER.size)[: _HEADER.size]
        if not start.startswith(_GZIP_MAGIC) or start[8:] == _FOOTER.pack(_checksum(start[:8])):
            return file
        file.close()
        return gzip.GzipFile(self.path)

    def _read_length(self, file: io.BufferedIOBase, row: int) -> int:
        header = self._read_exactly(file, _HEADER.size, row)
        length, checksum = _HEADER.unpack(header)
        if checksum != _checksum(header[:8]):
            cause = (
                f"record {row} is damaged" if row else "it is not a plain or gzipped TFRecord file"
            )
            raise unreadable(self.name, cause)
        check_sample_bytes(length, self.name)
        return int(length)

    def _read_exactly(self, file: io.BufferedIOBase, size: int, row: int) -> bytes:
        content = file.read(size)
        if len(content) < size:
            raise unreadable(self.name, f"record {row} claims more than the file holds")
        return content


class _ExampleSource(RowSource):
    def __init__(self, records: _Records, match: NameMatch, options: DataOptions) -> None:
        self._records, self._match, self._options = records, match, options
        self.spans = [StreamSpan(match.entry.key, len(records))]

    def read(self, rows: Sequence[int]) -> Iterator[Row]:
        for row, example in zip(rows, self._records.read(rows), strict=True):
            where = f"sample {row} ({self._records.name})"
            if missing := [key for key in self._match.keys.values() if key not in example]:
                raise QuantkitError(f"There is no {missing[0]!r} in {where}. Write it in each.")
            feed = {s.name: self._value(s, example[k], where) for s, k in self._match.keys.items()}
            yield Row(feed, _label(example.get(self._match.label or "")))

    def identity(self) -> str:
        # Checkpoints hold a digest of this text, so it keeps the words that they were saved with.
        entry, keys, label = self._match.entry, self._match.keys, self._match.label
        signature = f"Entry(key={entry.key!r}, inputs={entry.inputs!r}, batched={entry.batched})"
        match = f"Match(entry={signature}, keys={keys!r}, label={label!r})"
        return f"({file_identity(self._records.path)!r}, {match}, {self._options!r})"

    def _value(self, spec: Input, feature: Array | list[bytes], where: str) -> Array:
        if not isinstance(feature, list):
            x = spec.unflatten(spec.from_numbers(feature, where), where)
        elif spec.kind == "S" or len(feature) != 1:
            x = spec.unflatten(np.array(feature, "S"), where)
        elif (tensor := _parse_tensor(feature[0])) is not None:
            x = tensor
        elif (raw := _raw_values(spec, feature[0])) is not None:
            x = spec.unflatten(raw, where)
        elif is_image(spec) and feature[0].startswith(_IMAGE_MAGICS):
            return ImageDecoder(spec, self._options).decode(io.BytesIO(feature[0]), where)
        else:
            raise QuantkitError(
                f"Wrong type for input {spec} in {where}: expected numbers, an image, a serialized "
                f"tensor or the input's raw bytes, found {len(feature[0])} other bytes."
            )
        return spec.conform(x, where)


def _raw_values(spec: Input, content: bytes) -> Array | None:
    """What `array.tobytes()` wrote, where the length leaves no doubt about the type."""
    if -1 in spec.row_shape or content.startswith(_IMAGE_MAGICS[:2]):
        return None
    for dtype in (spec.dtype, "uint8"):
        if len(content) == np.prod(spec.row_shape) * np.dtype(dtype).itemsize:
            return np.frombuffer(content, dtype)
    return None


def _label(feature: Array | list[bytes] | None) -> Any:
    return as_label(feature) if isinstance(feature, np.ndarray) and feature.size else None


def _checksum(content: bytes) -> int:
    """CRC-32C, masked as the format asks."""
    crc = int(google_crc32c.value(content))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _parse_example(content: bytes) -> dict[str, Array | list[bytes]]:
    features: dict[str, Array | list[bytes]] = {}
    for entry in _message("Example").FromString(content).features.entries:
        feature = entry.feature
        if feature.HasField("bytes"):
            features[entry.key] = list(feature.bytes.values)
        elif feature.HasField("floats"):
            features[entry.key] = np.array(feature.floats.values, np.float32)
        else:
            features[entry.key] = np.array(feature.ints.values, np.int64)
    return features


def _parse_tensor(content: bytes) -> Array | None:
    """None if the bytes are anything else."""
    try:
        tensor = _message("Tensor").FromString(content)
    except DecodeError:
        return None
    shape = [axis.size for axis in tensor.shape.axes]
    if tensor.dtype not in _DTYPES or min(shape, default=1) < 1:
        return None
    dtype = np.dtype(_DTYPES[tensor.dtype])
    if len(tensor.content) != math.prod(shape) * dtype.itemsize:
        return None
    return np.frombuffer(tensor.content, dtype).reshape(shape)


@cache
def _message(name: str) -> Any:
    # A pool of our own cannot clash with TensorFlow's definitions.
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, (field_name, kind, repeated) in fields.items():
            label = "LABEL_REPEATED" if repeated else "LABEL_OPTIONAL"
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=field_name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
