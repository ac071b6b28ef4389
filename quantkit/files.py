"""Write outputs so that a failure leaves what was there, and say when TMPDIR is full."""

import errno
import os
import tempfile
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
        with writing(path):
            yield temporary
            temporary.replace(destination)
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """For a block that writes to this output, and to nothing else."""
    try:
        yield
    except OSError as error:
        raise _cannot_write(path, error.strerror or str(error)) from error


def check_writable(path: Path) -> None:
    """Refuse a path that cannot be written, before any long work is spent on it."""
    with writing(path):
        destination = path.resolve()
        if destination.exists() and not destination.is_file():
            raise _cannot_write(path, "it is a folder" if path.is_dir() else "it is not a file")
        if not destination.parent.is_dir():
            raise _cannot_write(path, f"there is no folder {path.parent}")
    if not os.access(destination.parent, os.W_OK):
        raise _cannot_write(path, f"the folder {path.parent} is read-only")


def _cannot_write(path: Path, cause: str) -> QuantkitError:
    return QuantkitError(f"Cannot write {path}: {cause}. Choose another output path.")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with needing_room():
        folder = tempfile.TemporaryDirectory(prefix="quantkit-", ignore_cleanup_errors=True)
    with folder as name:
        yield Path(name)


@contextmanager
def needing_room() -> Iterator[None]:
    """For a block that writes in the temporary folder, and to nothing else."""
    try:
        yield
    except OSError as error:
        raise no_room(error) from error


def no_room(error: OSError) -> QuantkitError:
    # If no folder is usable, asking for one fails again, and the error lists those tried.
    where = f" in {tempfile.tempdir}" if tempfile.tempdir else ""
    return QuantkitError(
        f"Cannot write a temporary file{where}: {error.strerror or error}. "
        "Set TMPDIR to a folder with more room."
    )


def full_disk_in(message: str) -> OSError | None:
    """The lack of room that another program's message tells of, if it does."""
    codes = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
    return next((OSError(n, os.strerror(n)) for n in codes if os.strerror(n) in message), None)
