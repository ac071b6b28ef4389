"""What every reader of samples provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from quantkit.errors import QuantkitError
from quantkit.ir import Array

MAX_SAMPLES = 10_000_000
MAX_SAMPLE_BYTES = 1 << 30


class Row(NamedTuple):
    """A sample's checked inputs, by name, and its label."""

    feed: dict[str, Array]
    label: Any = None


class StreamSpan(NamedTuple):
    """Consecutive rows of one signature and stream. A source numbers its streams from 0."""

    signature: str
    length: int
    stream: int = 0


class RowSource(ABC):
    """Rows that can be read by position, any number of times."""

    spans: list[StreamSpan]
    # Whether a pickle of it is all that another process needs to read its rows.
    is_portable = True

    def __len__(self) -> int:
        return sum(span.length for span in self.spans)

    @abstractmethod
    def read(self, rows: Sequence[int]) -> Iterator[Row]:
        """The rows at these positions, one at a time."""

    @abstractmethod
    def identity(self) -> str:
        """Text that changes when the rows do. Checkpoints hold its digest, so its form stays."""


class Excerpt(RowSource):
    """A copy in memory of some rows of a source."""

    # Pickling a subset of it should carry only that subset's rows.
    is_portable = False

    def __init__(self, source: RowSource, rows: Sequence[int]) -> None:
        self.spans = source.spans
        self._identity = source.identity()
        self._rows = dict(zip(rows, source.read(rows), strict=True))

    def read(self, rows: Sequence[int]) -> Iterator[Row]:
        return (self._rows[row] for row in rows)

    def identity(self) -> str:
        return self._identity


def file_identity(path: Path) -> str:
    with reading(path):
        status = path.stat()
    return f"{path}:{status.st_size}:{status.st_mtime_ns}"


@contextmanager
def reading(what: object, *failures: type[Exception]) -> Iterator[None]:
    """Name `what` in any failure to read it."""
    caught: tuple[type[Exception], ...] = (OSError, EOFError, *failures)
    try:
        yield
    except caught as error:
        cause = getattr(error, "strerror", None) or str(error) or "it ends too early"
        raise unreadable(what, cause.rstrip(".")) from error


def unreadable(what: object, cause: str) -> QuantkitError:
    return QuantkitError(f"Cannot read {what}: {cause}. Replace it or leave it out.")


def check_sample_count(count: int, where: object) -> None:
    if count > MAX_SAMPLES:
        raise QuantkitError(
            f"{where} holds more than the limit of {MAX_SAMPLES:,} samples. "
            "A few hundred are enough to calibrate."
        )


def check_sample_bytes(size: int, where: object) -> None:
    if size > MAX_SAMPLE_BYTES:
        raise QuantkitError(
            f"One sample of {where} takes {size:,} bytes, and the limit is {MAX_SAMPLE_BYTES:,}. "
            "Use smaller samples."
        )
