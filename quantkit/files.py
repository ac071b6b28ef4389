"""Write outputs so that a failure leaves what was there."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from quantkit.errors import QuantkitError


@contextmanager
def atomic_output(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and rename it once the block has succeeded."""
    check_writable(path)
    destination = path.resolve()
    temporary = destination.with_name(f".quantkit-{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        temporary.replace(destination)
    except OSError as error:
        raise _cannot_write(path, error.strerror or str(error)) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def check_writable(path: Path) -> None:
    """Refuse a path that cannot be written, before any long work is spent on it."""
    try:
        destination = path.resolve()
        if destination.exists() and not destination.is_file():
            raise _cannot_write(path, "it is a folder" if path.is_dir() else "it is not a file")
        if not destination.parent.is_dir():
            raise _cannot_write(path, f"there is no folder {path.parent}")
    except OSError as error:
        raise _cannot_write(path, error.strerror or str(error)) from error
    if not os.access(destination.parent, os.W_OK):
        raise _cannot_write(path, f"the folder {path.parent} is read-only")


def _cannot_write(path: Path, cause: str) -> QuantkitError:
    return QuantkitError(f"Cannot write {path}: {cause}. Choose another output path.")
