"""TFLITE_METADATA: the flatbuffer that describes a file's inputs and outputs to apps.

An edit is written in front of the source's bytes, and points into them for all that it keeps. So
only the few tables that change need be understood.
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import flatbuffers
import numpy as np

from quantkit.ir import Array

KEY = "TFLITE_METADATA"
_IDENTIFIER = b"M001"
# Slots in ModelMetadata, SubGraphMetadata and TensorMetadata, and how many each has in schema 1.5.
_SUBGRAPHS, _MODEL_SLOTS = 3, 8
_INPUTS, _OUTPUTS, _SUBGRAPH_SLOTS = 2, 3, 10
_NAME, _CONTENT, _PROCESS_UNITS, _STATS, _FILES, _TENSOR_SLOTS = 0, 3, 4, 5, 6, 7
# Process units, groups and custom data, which hold only for the very tensors that they were for.
_ABOUT_INPUTS, _ABOUT_OUTPUTS = (5, 7), (6, 8, 9)
# Members of the unions ContentProperties and ProcessUnitOptions.
_IMAGE, _NORMALIZATION = 2, 1

# By slot, where a table's strings, vectors and tables lie in the source.
_Fields: TypeAlias = Mapping[int, int]


class UnreadableError(Exception):
    """It is damaged, or has fields of a later schema."""


class Scaling(NamedTuple):
    """An app computes (x - mean) / std, and then quantizes that if the tensor has a scale."""

    mean: Array
    std: Array


class StoredRange(NamedTuple):
    """Of the numbers that the tensor stores, so of integers if it is quantized."""

    max: Array
    min: Array


@dataclass(frozen=True)
class Entry:
    """What is said of one input or output."""

    name: str
    # None if its content is not stated.
    is_image: bool | None = None
    scaling: Scaling | None = None
    extremes: StoredRange | None = None
    other_units: tuple[int, ...] = ()
    fields: _Fields = field(default_factory=dict)

    @property
    def has_files(self) -> bool:
        return _FILES in self.fields


class Description:
    """`inputs` and `outputs` are in the first subgraph's order, or empty if it describes none."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        try:
            self._model = self._fields(self._follow(0), _MODEL_SLOTS)
            subgraphs = self._tables(self._model.get(_SUBGRAPHS))
            if content[4:8] != _IDENTIFIER or len(subgraphs) > 1:
                raise UnreadableError
            self._subgraph = self._fields(subgraphs[0], _SUBGRAPH_SLOTS) if subgraphs else {}
            self.inputs, self.outputs = (
                [self._entry(table) for table in self._tables(self._subgraph.get(slot))]
                for slot in (_INPUTS, _OUTPUTS)
            )
        except (struct.error, ValueError, KeyError, IndexError) as error:
            raise UnreadableError from error

    def rewritten(self, inputs: Sequence[Entry], outputs: Sequence[Entry]) -> bytes:
        writer = _Writer(self._content)
        subgraph = writer.kept(self._subgraph)
        for slot, about, old, new in (
            (_INPUTS, _ABOUT_INPUTS, self.inputs, inputs),
            (_OUTPUTS, _ABOUT_OUTPUTS, self.outputs, outputs),
        ):
            if [entry.name for entry in old] != [entry.name for entry in new]:
                subgraph = {key: value for key, value in subgraph.items() if key not in about}
            if old:
                subgraph[slot] = writer.vector([writer.entry(entry) for entry in new])
        subgraphs = writer.vector([writer.table(subgraph)])
        return writer.finish(writer.table(writer.kept(self._model) | {_SUBGRAPHS: subgraphs}))

    def _entry(self, table: int) -> Entry:
        fields, scaling, others = self._fields(table, _TENSOR_SLOTS), None, []
        for unit in self._tables(fields.get(_PROCESS_UNITS)):
            if self._member(unit) == _NORMALIZATION:
                scaling = Scaling(*self._two_vectors(self._follow(self._slots(unit)[1])))
            else:
                others.append(unit)
        content = self._member(fields[_CONTENT]) if _CONTENT in fields else 0
        name = self._array(fields.get(_NAME), "u1").tobytes().decode(errors="replace")
        extremes = StoredRange(*self._two_vectors(fields[_STATS])) if _STATS in fields else None
        is_image = content == _IMAGE if content else None
        return Entry(name, is_image, scaling, extremes, tuple(others), fields)

    def _follow(self, at: int) -> int:
        target = at + int(struct.unpack_from("<I", self._content, at)[0])
        if target + 4 > len(self._content):
            raise UnreadableError
        return target

    def _slots(self, table: int) -> dict[int, int]:
        vtable = table - struct.unpack_from("<i", self._content, table)[0]
        size = struct.unpack_from("<H", self._content, vtable)[0]
        offsets = np.frombuffer(self._content, "<u2", size // 2, vtable)[2:]
        return {int(slot): table + int(offsets[slot]) for slot in np.flatnonzero(offsets)}

    def _fields(self, table: int, count: int) -> dict[int, int]:
        """Of a table that holds no scalar."""
        slots = self._slots(table)
        if max(slots, default=0) >= count:
            raise UnreadableError
        return {slot: self._follow(at) for slot, at in slots.items()}

    def _member(self, table: int) -> int:
        """Which kind the union at the start of a table holds, or 0 for none."""
        at = self._slots(table).get(0)
        return self._content[at] if at else 0

    def _array(self, vector: int | None, dtype: str) -> Array:
        if vector is None:
            return np.zeros(0, dtype)
        (size,) = struct.unpack_from("<I", self._content, vector)
        return np.frombuffer(self._content, dtype, size, vector + 4)

    def _tables(self, vector: int | None) -> list[int]:
        size = len(self._array(vector, "<u4"))
        return [self._follow(vector + 4 + 4 * index) for index in range(size)] if vector else []

    def _two_vectors(self, table: int) -> list[Array]:
        fields = self._fields(table, 2)
        return [self._array(fields.get(slot), "<f4") for slot in range(2)]


class _Writer:
    def __init__(self, source: bytes) -> None:
        self._builder = builder = flatbuffers.Builder(0)
        # The source keeps its alignment, of which custom data has the widest.
        builder.Prep(16, len(source))
        self._start = builder.CreateByteVector(source) - 4

    def kept(self, fields: _Fields) -> dict[int, int]:
        """A builder counts from the end."""
        return {slot: self._start - at for slot, at in fields.items()}

    def entry(self, entry: Entry) -> int:
        fields = self.kept(entry.fields)
        fields = {slot: at for slot, at in fields.items() if slot not in (_STATS, _PROCESS_UNITS)}
        fields[_NAME] = self._builder.CreateString(entry.name)
        units = [self._start - at for at in entry.other_units]
        if entry.scaling:
            units.insert(0, self.table({1: self._two_vectors(entry.scaling)}, _NORMALIZATION))
        if units:
            fields[_PROCESS_UNITS] = self.vector(units)
        if entry.extremes:
            fields[_STATS] = self._two_vectors(entry.extremes)
        return self.table(fields)

    def _two_vectors(self, pair: Sequence[Array]) -> int:
        vectors = [self._builder.CreateNumpyVector(np.asarray(x, "<f4")) for x in pair]
        return self.table(dict(enumerate(vectors)))

    def table(self, fields: _Fields, member: int = 0) -> int:
        self._builder.StartObject(max(fields, default=0) + 1)
        for slot, at in fields.items():
            self._builder.PrependUOffsetTRelativeSlot(slot, at, 0)
        self._builder.PrependUint8Slot(0, member, 0)
        return int(self._builder.EndObject())

    def vector(self, tables: Sequence[int]) -> int:
        self._builder.StartVector(4, len(tables), 4)
        for at in reversed(tables):
            self._builder.PrependUOffsetTRelative(at)
        return int(self._builder.EndVector())

    def finish(self, root: int) -> bytes:
        self._builder.Finish(root, _IDENTIFIER)
        return bytes(self._builder.Output())
