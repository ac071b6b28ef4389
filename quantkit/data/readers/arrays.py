"""Named arrays with samples along their first axis, in memory or in a file."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any, Protocol

import numpy as np

from quantkit.data.inputs import AxisFit, Input, Shape, show_shape
from quantkit.data.interface import Interface, NameMatch
from quantkit.data.readers.labels import as_label
from quantkit.data.source import Row, RowSource, StreamSpan, check_sample_bytes
from quantkit.errors import QuantkitError
from quantkit.ir import Array

# A sample is one row, or all of the array, or else a number of rows that fill a fixed batch.
_ROW, _WHOLE = 1, 0


class Column(Protocol):
    shape: Shape
    dtype: np.dtype[Any]

    def read(self, starts: Sequence[int], length: int) -> Iterator[Array]:
        """`length` rows from each start. An array with no axis counts as one row."""

    def identity(self) -> str: ...


class MemoryColumn:
    """An array, or anything that slices like one, such as an HDF5 dataset."""

    def __init__(self, values: Any, untyped: bool = False) -> None:
        self.shape, self.dtype = tuple(values.shape), values.dtype
        self.values = values if self.shape else np.reshape(values, 1)
        # Made from Python numbers, so that its type says nothing.
        self.untyped = untyped
        self._identity = ""

    def read(self, starts: Sequence[int], length: int) -> Iterator[Array]:
        return (np.asarray(self.values[start : start + length]) for start in starts)

    def identity(self) -> str:
        if not self._identity:
            digest = hashlib.sha256(f"{self.shape}{self.dtype}".encode())
            for row in self.read(range(len(self.values)), 1):
                digest.update(row.tobytes())
            self._identity = digest.hexdigest()
        return self._identity


class ArraySource(RowSource):
    """One signature's arrays.

    For an item of an iterable, which may well be one sample, `first` counts the samples before it.
    """

    def __init__(
        self, match: NameMatch, columns: Mapping[str, Column], where: str, first: int | None = None
    ) -> None:
        self._where, self._first, self._item = where, first or 0, first is not None
        self._columns = {spec: _typed(columns[k], spec, where) for spec, k in match.keys.items()}
        for spec, column in list(self._columns.items()):
            # Every stream starts so, and one empty cache may stand beside many samples.
            is_empty = 0 in column.shape and spec.fit(column.shape, loose=False)
            if is_empty and spec.optional and match.entry.required:
                del self._columns[spec]
        self._labels = columns[match.label] if match.label else None
        as_given = self._item and not match.entry.batched and self._labels is None
        self._step, self._fits = self._arrange(as_given)
        for column in self._columns.values():
            size = math.prod(self._sample_shape(column, self._step)) * column.dtype.itemsize
            check_sample_bytes(size, where)
        self.spans = [StreamSpan(match.entry.key, self._count())]
        self.is_portable = not any(isinstance(c, MemoryColumn) for c in self._columns.values())

    def read(self, rows: Sequence[int]) -> Iterator[Row]:
        starts = [row * self._step for row in rows]
        readers = {spec: self._slices(column, starts) for spec, column in self._columns.items()}
        labels = self._read_labels(starts)
        for row in rows:
            where = f"sample {self._first + row} ({self._where})"
            feed = {
                spec.name: spec.convert(self._fits[spec].apply(next(reader)), where)
                for spec, reader in readers.items()
            }
            yield Row(feed, next(labels))

    def identity(self) -> str:
        columns = [*self._columns.values(), *filter(None, [self._labels])]
        return repr((list(self._columns), [column.identity() for column in columns]))

    def _slices(self, column: Column, starts: Sequence[int]) -> Iterator[Array]:
        return column.read(starts, self._step or _length(column))

    def _read_labels(self, starts: Sequence[int]) -> Iterator[Any]:
        if self._labels is None:
            return repeat(None)
        # A lone sample's one-hot label may lack the batch axis that its input has.
        length = _length(self._labels) if self._item and self._rows() == 1 else self._step
        return map(as_label, self._labels.read(starts, length or _length(self._labels)))

    def _rows(self) -> int:
        return max(map(_length, self._columns.values()))

    def _arrange(self, as_given: bool) -> tuple[int, dict[Input, AxisFit]]:
        """The first way of cutting the arrays into samples under which all of them fit."""
        steps = [_WHOLE, _ROW] if as_given and self._runs_as_given() else [_ROW, _WHOLE]
        batches = {spec.shape[0] for spec in self._columns if spec.shape and len(spec.shape) > 1}
        if len(batches) == 1 and max(batches) > 1:
            steps.append(max(batches))
        best: dict[Input, AxisFit] = {}
        for loose in (False, True):
            for step in steps:
                fits = {s: way for s in self._columns if (way := self._fit(s, step, loose))}
                if len(fits) == len(self._columns):
                    return step, fits
                best = max(best, fits, key=len)
        spec = next(spec for spec in self._columns if spec not in best)
        expected, found = show_shape(spec.shape), show_shape(self._columns[spec].shape)
        raise QuantkitError(
            f"Wrong shape for input {spec.name!r} in {self._where}: expected samples of "
            f"{expected}, found an array of {found}. "
            "Give one sample, or samples along the first axis."
        )

    def _runs_as_given(self) -> bool:
        return all(
            spec.shape is None or len(spec.shape) == len(column.shape)
            for spec, column in self._columns.items()
        )

    def _fit(self, spec: Input, step: int, loose: bool) -> AxisFit | None:
        column = self._columns[spec]
        if step != _WHOLE and not column.shape:
            return None
        shape = self._sample_shape(column, step)
        if step == _ROW and spec.shape is None:
            shape = (1, *shape)
        return spec.fit(shape, loose)

    @staticmethod
    def _sample_shape(column: Column, step: int) -> Shape:
        if step == _WHOLE:
            return column.shape
        return column.shape[1:] if step == _ROW else (step, *column.shape[1:])

    def _count(self) -> int:
        if self._step == _WHOLE:
            return 1
        lengths = {repr(spec.name): _length(column) for spec, column in self._columns.items()}
        if self._labels and (not self._item or self._rows() > 1):
            lengths["the labels"] = _length(self._labels)
        if len(set(lengths.values())) > 1:
            counts = ", ".join(f"{length} for {name}" for name, length in lengths.items())
            raise QuantkitError(f"The arrays in {self._where} differ in samples: {counts}.")
        rows = self._rows()
        if 0 < rows < self._step and not self._item:
            raise QuantkitError(
                f"The model takes batches of {self._step}, and {self._where} holds {rows} samples. "
                "Give more."
            )
        return rows // self._step


def array_sources(
    columns: Mapping[str, Column], interface: Interface, where: str, first: int | None = None
) -> list[RowSource]:
    """A source for each signature that the arrays are for."""
    sources: list[RowSource] = []
    matches = interface.match(list(columns), where)
    refusals: list[tuple[NameMatch, QuantkitError]] = []
    used: set[str] = set()
    for match in matches:
        if all(columns[key].shape[:1] == (0,) for key in match.keys.values()):
            continue
        try:
            sources.append(ArraySource(match, columns, where, first))
            used.update(match.keys.values())
        except QuantkitError as error:
            refusals.append((match, error))
    # Signatures may share an input's name, and then its shape says which one is meant.
    for match, refusal in refusals:
        if not used.issuperset(match.keys.values()):
            raise refusal
    return sources


def _typed(column: Column, spec: Input, where: str) -> Column:
    if isinstance(column, MemoryColumn) and column.untyped:
        column = MemoryColumn(spec.from_numbers(column.values, where).reshape(column.shape))
    spec.check_type(column.dtype, where)
    return column


def _length(column: Column) -> int:
    return column.shape[0] if column.shape else 1
