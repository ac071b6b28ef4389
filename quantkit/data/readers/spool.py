"""Keep rows that can be produced only once, in a temporary file."""

import hashlib
import pickle
import shutil
import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterator, Sequence

from quantkit.data.source import Row, RowSource, StreamSpan, check_sample_count
from quantkit.errors import QuantkitError

_IN_MEMORY_BYTES = 4 << 20


class Spool(RowSource):
    """The file has no name and only this object writes it, so what is unpickled is our own."""

    is_portable = False

    def __init__(self, where: str) -> None:
        self.spans = []
        self._where = where
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        self._lock = threading.Lock()
        self._room = shutil.disk_usage(tempfile.gettempdir()).free // 2
        self._identity = ""

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def append(self, signature: str, row: Row) -> None:
        content = pickle.dumps(row, pickle.HIGHEST_PROTOCOL)
        check_sample_count(len(self) + 1, self._where)
        if self._offsets[-1] + len(content) > max(self._room, _IN_MEMORY_BYTES):
            raise self._no_room("it would take over half of the free space")
        try:
            self._file.write(content)
        except OSError as error:
            raise self._no_room(error.strerror or str(error)) from error
        self._offsets.append(self._offsets[-1] + len(content))
        continues = self.spans and self.spans[-1].signature == signature
        self.spans.append(StreamSpan(signature, self.spans.pop().length + 1 if continues else 1))

    def read(self, rows: Sequence[int]) -> Iterator[Row]:
        return (pickle.loads(self._content(row)) for row in rows)

    def identity(self) -> str:
        if not self._identity:
            digest = hashlib.sha256()
            for feed, label in self.read(range(len(self))):
                digest.update(repr(([(name, x.shape) for name, x in feed.items()], label)).encode())
                for x in feed.values():
                    digest.update(x.tobytes())
            self._identity = digest.hexdigest()
        return self._identity

    def _content(self, row: int) -> bytes:
        with self._lock:
            self._file.seek(self._offsets[row])
            return self._file.read(self._offsets[row + 1] - self._offsets[row])

    def _no_room(self, cause: str) -> QuantkitError:
        return QuantkitError(
            f"Cannot keep {self._where} in {tempfile.gettempdir()} after {len(self):,} samples: "
            f"{cause}. Set max_samples, or point TMPDIR at a larger disk."
        )
