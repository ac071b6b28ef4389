"""CSV files, with one sample a row."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from quantkit.data.csv_text import Table, is_number
from quantkit.data.inputs import Input
from quantkit.data.interface import Entry, Interface, listing
from quantkit.data.labels import as_label, number_classes
from quantkit.data.source import Row, Source
from quantkit.data.spool import Spool
from quantkit.errors import QuantkitError
from quantkit.ir import Array

# "x_3", "x.3", "x[3]" and "x3" are all columns of "x".
_POSITION = re.compile(r"[-_. ]?\[?\d+\]?$")
# What pandas and R call the column of row numbers that they add.
_INDEX_NAMES = ("", "unnamed: 0", "index")


def open_tables(files: list[Path], interface: Interface, most: int | None) -> Iterator[Source]:
    layouts = [_Layout(table, interface) for table in map(Table, files) if any(table.rows())]
    # Class names are numbered over all the files, since one may lack some.
    names = {name for layout in layouts for name in layout.label_texts()}
    classes = {} if all(map(is_number, names)) else number_classes(names)
    for layout in layouts:
        spool = Spool(str(layout.table.path))
        for row in islice(layout.rows(classes), most):
            spool.append(layout.entry.key, row)
        yield spool


class _Layout:
    """Which columns hold each input, and which the label."""

    def __init__(self, table: Table, interface: Interface) -> None:
        self.table = table
        header = table.header or [""] * table.width
        self.entry, self._label, self._columns = _assign(header, table, interface)

    def label_texts(self) -> set[str]:
        return (
            set() if self._label is None else {c[self._label] for _, c in self.table.rows()} - {""}
        )

    def rows(self, classes: dict[str, int]) -> Iterator[Row]:
        for number, (line, cells) in enumerate(self.table.rows()):
            where = f"sample {number} (line {line} of {self.table.path})"
            feed = {
                spec.name: _value(spec, self.table.numbers(line, cells, columns), where)
                for spec, columns in self._columns.items()
            }
            yield Row(feed, self._label_of(line, cells, classes))

    def _label_of(self, line: int, cells: list[str], classes: dict[str, int]) -> Any:
        if self._label is None or not cells[self._label]:
            return None
        if classes:
            return classes[cells[self._label]]
        return as_label(self.table.numbers(line, cells, [self._label]))


def _assign(
    header: list[str], table: Table, interface: Interface
) -> tuple[Entry, int | None, dict[Input, list[int]]]:
    where = str(table.path)
    groups: defaultdict[str, list[int]] = defaultdict(list)
    for column, name in enumerate(header):
        for group in {name, _POSITION.sub("", name)} - {""}:
            groups[group].append(column)
    groups.update({name: [column] for column, name in enumerate(header) if name})
    if len(interface.entries) > 1 or len(interface.entries[0].required) != 1:
        match = interface.match(sorted(groups), where)[0]
        label = groups[match.label][0] if match.label else None
        return match.entry, label, {spec: groups[key] for spec, key in match.keys.items()}
    (entry,) = interface.entries
    (spec,) = entry.required
    label_name = interface.label(entry, [name for name in header if name], (), where)
    label = header.index(label_name) if label_name else None
    if spec.name in interface.names:
        return entry, label, {spec: groups[interface.match(sorted(groups), where)[0].keys[spec]]}
    columns = [column for column in range(table.width) if column != label]
    if table.header and header[0].lower() in _INDEX_NAMES and columns[0] == 0:
        del columns[0]
    if len(groups.get(spec.name, ())) == _width(spec):
        columns = groups[spec.name]
    if _width(spec) not in (None, len(columns)):
        names = f": {listing([header[column] for column in columns])}" if table.header else ""
        raise QuantkitError(
            f"Wrong shape for input {spec} in {where}: expected {_width(spec)} columns, found "
            f"{len(columns)}{names}. Keep only the input's columns, and a column named 'label', "
            "or name the labels' column with --data-name label=NAME."
        )
    return entry, label, {spec: columns}


def _width(spec: Input) -> int | None:
    return None if -1 in spec.row_shape else math.prod(spec.row_shape)


def _value(spec: Input, numbers: Array, where: str) -> Array:
    x = spec.from_numbers(numbers, where)
    return spec.conform(spec.unflatten(x, where), where)
