"""How statistics and checkpoints are stored: an uncompressed zip of JSON and raw arrays."""

import io
import json
import math
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.files import atomic_output

_VERSION = 1
_HEADER, _ARRAYS = "header.json", "arrays.bin"
_DTYPES = ("<u2", "<i8", "<f4", "<f8", "|i1")
# What the zip and JSON readers, or a decoder given the wrong structure, raise on a bad file.
_DAMAGE = (
    zipfile.BadZipFile,
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)
T = TypeVar("T")


def write_archive(path: Path, kind: str, content: Any) -> None:
    with atomic_output(path) as temporary:
        temporary.write_bytes(pack(kind, content))


def pack(kind: str, content: Any) -> bytes:
    """JSON data in which arrays may appear. Equal content gives equal bytes."""
    raw = bytearray()

    def reference(array: Any) -> dict[str, Any]:
        offset, dtype = len(raw), array.dtype.newbyteorder("<")
        raw.extend(array.astype(dtype).tobytes())
        return {"array_at": offset, "dtype": dtype.str, "shape": array.shape}

    header = {"format": f"quantkit {kind}", "version": _VERSION, "content": content}
    text, packed = json.dumps(header, default=reference), io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), text)
        archive.writestr(zipfile.ZipInfo(_ARRAYS), raw)
    return packed.getvalue()


def read_archive(path: Path, kind: str, decode: Callable[[Any], T], remedy: str) -> T:
    try:
        file = path.open("rb")
    except OSError as error:
        raise QuantkitError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    with file:
        return unpack(file, path, kind, decode, remedy)


def unpack(file: IO[bytes], path: Path, kind: str, decode: Callable[[Any], T], remedy: str) -> T:
    """`path` is what errors call it."""
    try:
        with zipfile.ZipFile(file) as archive:
            header = json.loads(_member(archive, _HEADER))
            if header["format"] != f"quantkit {kind}":
                raise ValueError(header["format"])
            if header["version"] > _VERSION:
                raise QuantkitError(
                    f"{path} was written by a newer quantkit: its format has version"
                    f" {header['version']}, and this one reads {_VERSION}. Upgrade quantkit."
                )
            return decode(_with_arrays(header["content"], _member(archive, _ARRAYS)))
    except _DAMAGE as error:
        raise QuantkitError(
            f"{path} is damaged, or is not a quantkit {kind} file. {remedy}"
        ) from error


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    # Without compression, no file can hold more than its own size.
    if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"{name} is compressed")
    return archive.read(name)


def _with_arrays(item: Any, raw: bytes) -> Any:
    if isinstance(item, list):
        return [_with_arrays(x, raw) for x in item]
    if not isinstance(item, dict):
        return item
    if "array_at" not in item:
        return {key: _with_arrays(x, raw) for key, x in item.items()}
    if item["dtype"] not in _DTYPES:
        raise ValueError(item["dtype"])
    shape = [int(size) for size in item["shape"]]
    return np.frombuffer(raw, item["dtype"], math.prod(shape), item["array_at"]).reshape(shape)
