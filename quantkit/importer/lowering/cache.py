"""Lowered models, kept by their source's content so that a second run needs no TensorFlow.

The cache only ever saves time: an entry that is damaged or cannot be written is passed over.
"""

import hashlib
import importlib.util
import json
import os
import time
import zlib
from contextlib import suppress
from pathlib import Path

import platformdirs

from quantkit.errors import QuantkitError
from quantkit.exporter import Exported
from quantkit.files import atomic_output
from quantkit.importer.lowering.job import Job
from quantkit.importer.tflite.storage import map_file

MAX_CACHE_BYTES = 8 << 30
_ABANDONED_AFTER_S = 24 * 3600
_PACKAGE = Path(__file__).parents[2]
_LOWERING_CODE = (
    "importer",
    "importer/lowering/**",
    "importer/tflite",
    "ir/**",
    "passes/**",
    "exporter/**",
)


def cache_folder() -> Path | None:
    """None if QUANTKIT_CACHE is set to nothing, or there is no home folder."""
    chosen = os.environ.get("QUANTKIT_CACHE")
    try:
        if chosen is not None:
            return Path(chosen).expanduser() / "lowered" if chosen else None
        return platformdirs.user_cache_path("quantkit", appauthor=False) / "lowered"
    except RuntimeError:
        return None


def cache_key(job: Job, files: list[Path]) -> str:
    """Covers the model's bytes, the options, and the code that lowers and stores it."""
    options = job.kind, job.signatures, job.input_shapes, job.static, _installed_tools()
    digest = hashlib.sha256(json.dumps(options, sort_keys=True).encode())
    code = [path for folder in _LOWERING_CODE for path in _PACKAGE.glob(f"{folder}/*.py")]
    for path in (*sorted(code), *files):
        digest.update(hashlib.sha256(map_file(path)).digest())
    return digest.hexdigest()[:40]


def find(key: str) -> Path | None:
    folder = cache_folder()
    with suppress(OSError, QuantkitError):
        for entry in folder.glob(f"{key}.*.tflite") if folder else ():
            if entry.name == _entry_name(key, entry):
                with suppress(OSError):
                    # A new time of change would tell another run that its weights were rewritten.
                    os.utime(entry, ns=(time.time_ns(), entry.stat().st_mtime_ns))
                return entry
            entry.unlink()
    return None


def store(key: str, exported: Exported) -> None:
    folder = cache_folder()
    if folder is None or exported.size > MAX_CACHE_BYTES:
        return
    with suppress(OSError, QuantkitError):
        folder.mkdir(parents=True, exist_ok=True)
        _make_room(folder, exported.size)
        with atomic_output(folder / f"{key}.{exported.checksum():08x}.tflite") as temporary:
            exported.write(temporary)


def _entry_name(key: str, entry: Path) -> str:
    return f"{key}.{zlib.crc32(map_file(entry)):08x}.tflite"


def _make_room(folder: Path, needed: int) -> None:
    """Drop the entries that were used longest ago, and what killed runs left half written."""
    for temporary in folder.glob(".quantkit-*.tmp"):
        if time.time() - temporary.stat().st_mtime > _ABANDONED_AFTER_S:
            temporary.unlink(missing_ok=True)
    entries = [(entry.stat(), entry) for entry in folder.glob(f"{'?' * 40}.{'?' * 8}.tflite")]
    for status, entry in sorted(entries, key=lambda pair: -pair[0].st_atime):
        needed += status.st_size
        if needed > MAX_CACHE_BYTES:
            entry.unlink(missing_ok=True)


def _installed_tools() -> list[str]:
    """The names of their installation records, which hold their versions. Imports neither."""
    specs = (importlib.util.find_spec(name) for name in ("tensorflow", "keras"))
    folders = {Path(spec.origin).parents[1] for spec in specs if spec and spec.origin}
    patterns = "tensorflow*.dist-info", "tf_nightly*.dist-info", "keras*.dist-info"
    return sorted(record.name for f in folders for p in patterns for record in f.glob(p))
