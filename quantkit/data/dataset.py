"""Samples that stream from their sources, in any selection."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from quantkit.data.pixels import PixelInputs
from quantkit.data.source import Excerpt, RowSource
from quantkit.ir import Array


@dataclass(frozen=True, eq=False)
class Sample:
    """One call of one signature. `feed` is ready to run, and must not be written to."""

    signature: str
    feed: dict[str, Array]
    # State is reset wherever this changes.
    stream: int = 0
    # The position in the data as it was opened, which subsets keep.
    index: int = 0
    label: Any = None

    def digest(self) -> bytes:
        """Equal for repeats of one input. A call with no input repeats no other."""
        call = repr((self.signature, None if self.feed else self.index))
        digest = hashlib.sha1(call.encode(), usedforsecurity=False)
        for x in self.feed.values():
            digest.update(repr(x.tolist()).encode() if x.dtype.hasobject else x.tobytes())
        return digest.digest()


class _Catalog:
    """Where each index of the opened data is found. Subsets share it."""

    def __init__(self, sources: Sequence[RowSource]) -> None:
        self.sources = list(sources)
        self.source_starts = np.cumsum([0, *map(len, sources)])
        self.spans = [span for source in sources for span in source.spans]
        self._span_ends = np.cumsum([span.length for span in self.spans])

    def spans_of(self, indices: Array) -> list[int]:
        return list(np.searchsorted(self._span_ends, indices, "right").tolist())

    def by_source(self, indices: Array) -> Iterator[tuple[int, list[int]]]:
        """Each stretch of indices that lies in one source, as that source's number and rows."""
        owners = np.searchsorted(self.source_starts, indices, "right") - 1
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        for start, stretch in zip(starts, np.split(indices, starts)[1:], strict=True):
            yield int(owners[start]), (stretch - self.source_starts[owners[start]]).tolist()


class Dataset:
    """Samples in a fixed order. It can be iterated many times, and holds one sample at a time.

    A pickled dataset refers to its files by path, and carries only those samples that have no file.
    """

    def __init__(
        self,
        sources: Sequence[RowSource],
        span_streams: Sequence[int] | None = None,
        notes: Sequence[str] = (),
        stateful: bool = False,
    ) -> None:
        self._catalog = _Catalog(sources)
        self._span_streams = span_streams or [span.stream for span in self._catalog.spans]
        self._indices = np.arange(self._catalog.source_starts[-1])
        # What was assumed while opening the data, which the user should hear of.
        self.notes = list(notes)
        self.stateful = stateful
        # The inputs whose values are turned back into pixels.
        self.pixels: PixelInputs | None = None
        # By signature, for the samples that give none. A mask may count on all that such a cache
        # has gathered, so these streams are run only from their beginnings.
        self.empty_caches: dict[str, dict[str, Array]] = {}

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Sample]:
        # Sources may take turns, and each is still read in one pass.
        stretches = list(self._catalog.by_source(self._indices))
        wanted: dict[int, list[int]] = {}
        for number, rows in stretches:
            wanted.setdefault(number, []).extend(rows)
        readers = {n: iter(self._catalog.sources[n].read(rows)) for n, rows in wanted.items()}
        left, position = {n: len(rows) for n, rows in wanted.items()}, 0
        for number, rows in stretches:
            left[number] -= len(rows)
            reader = islice(readers[number], len(rows)) if left[number] else readers.pop(number)
            for feed, label in reader:
                key, index = self.signatures[position], int(self._indices[position])
                fed = self.pixels.restored(key, feed) if self.pixels else feed
                if key in self.empty_caches:
                    fed = self.empty_caches[key] | fed
                yield Sample(key, fed, self.streams[position], index, label)
                position += 1

    @property
    def indices(self) -> Array:
        """The index of the sample at each position."""
        return self._indices

    @cached_property
    def signatures(self) -> list[str]:
        """The signature at each position."""
        return [self._catalog.spans[n].signature for n in self._catalog.spans_of(self._indices)]

    @cached_property
    def streams(self) -> list[int]:
        """The stream at each position. Data for a model without state is all stream 0."""
        return [self._span_streams[n] for n in self._catalog.spans_of(self._indices)]

    def subset(self, positions: Sequence[int] | Array) -> "Dataset":
        """The samples at these positions. Ascending positions are read fastest."""
        chosen = self._indices[np.asarray(positions, np.int64)]
        subset = object.__new__(Dataset)
        vars(subset).update(self._state(self._catalog, chosen))
        return subset

    def in_order_of_content(self) -> "Dataset":
        """Its samples are held in memory, since a compressed file is slow to read out of order."""
        rows = self._rows_by_source()
        sources = [
            Excerpt(source, rows.get(n, [])) for n, source in enumerate(self._catalog.sources)
        ]
        held = self.subset(range(len(self)))
        held._catalog = _Catalog(sources)
        keys = [(sample.signature, sample.digest()) for sample in held]
        return held.subset(sorted(range(len(keys)), key=keys.__getitem__))

    def fingerprint(self) -> str:
        """Changes with the samples. A file is known by its path, size and time of change."""
        digest = hashlib.sha256(self._indices.tobytes())
        digest.update(repr((self.signatures, self.streams)).encode())
        for number in self._rows_by_source():
            digest.update(self._catalog.sources[number].identity().encode(errors="replace"))
        return digest.hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        rows = self._rows_by_source()
        sources = [
            source if source.is_portable else Excerpt(source, rows.get(number, []))
            for number, source in enumerate(self._catalog.sources)
        ]
        return self._state(_Catalog(sources), self._indices)

    def _rows_by_source(self) -> dict[int, list[int]]:
        return dict(self._catalog.by_source(np.unique(self._indices)))

    def _state(self, catalog: _Catalog, indices: Array) -> dict[str, Any]:
        return {
            "_catalog": catalog,
            "_indices": indices,
            "_span_streams": self._span_streams,
            "notes": self.notes,
            "stateful": self.stateful,
            "pixels": self.pixels,
            "empty_caches": self.empty_caches,
        }
