"""CSV files, with one sample a row."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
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
_POSITION = re.compile(r"[-_. ]?\[?(\d{1,9})\]?$")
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
        self.entry, self._label, self._columns = _assign(table, interface)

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


def _assign(table: Table, interface: Interface) -> tuple[Entry, int | None, dict[Input, list[int]]]:
    """The signature, the label's column and each input's columns."""
    header, where = table.header or [], str(table.path)
    groups = _column_groups(header, interface.names.values())
    entry, specs = interface.entries[0], interface.entries[0].required
    if len(interface.entries) > 1 or len(specs) != 1 or specs[0].name in interface.names:
        match = interface.match(list(groups), where)[0]
        label = groups[match.label][0] if match.label else None
        return match.entry, label, {spec: groups[key] for spec, key in match.keys.items()}
    label_name = interface.label(entry, [name for name in header if name], (), where)
    label = header.index(label_name) if label_name else None
    columns = groups.get(specs[0].name, [])
    if len(columns) != _width(specs[0]):
        columns = _remaining_columns(table, specs[0], label)
    return entry, label, {specs[0]: columns}


def _column_groups(header: list[str], given: Iterable[str]) -> dict[str, list[int]]:
    """Columns by their name, by the name that numbered ones share, and by lists like "a,b,c"."""
    single = {name: column for column, name in enumerate(header) if name}
    numbered: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
    for name, column in single.items():
        if (found := _POSITION.search(name)) and found.start():
            numbered[name[: found.start()]].append((int(found[1]), column))
    groups = {name: [column for _, column in sorted(pairs)] for name, pairs in numbered.items()}
    for text in given:
        names = [name.strip() for name in text.split(",")]
        if all(name in single for name in names):
            groups[text] = [single[name] for name in names]
    return groups | {name: [column] for name, column in single.items()}


def _remaining_columns(table: Table, spec: Input, label: int | None) -> list[int]:
    first = int(bool(table.header and table.header[0].lower() in _INDEX_NAMES))
    columns = [column for column in range(first, table.width) if column != label]
    if _width(spec) not in (None, len(columns)):
        names = f": {listing([table.header[c] for c in columns])}" if table.header else ""
        raise QuantkitError(
            f"Wrong shape for input {spec} in {table.path}: expected {_width(spec)} columns, found "
            f"{len(columns)}{names}. Name the labels' column 'label', or choose the input's "
            "columns with --data-name INPUT=A,B,C."
        )
    return columns


def _width(spec: Input) -> int | None:
    return None if -1 in spec.row_shape else math.prod(spec.row_shape)


def _value(spec: Input, numbers: Array, where: str) -> Array:
    x = spec.from_numbers(numbers, where)
    return spec.conform(spec.unflatten(x, where), where)
