"""CSV files with one sample a row: which columns hold each input, and which the labels."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from quantkit.data.inputs import Input
from quantkit.data.interface import LABEL, LABEL_NAMES, Interface, SignatureInputs, listing
from quantkit.data.readers.csv_heading import is_missing, is_number
from quantkit.data.readers.csv_table import CsvTable
from quantkit.data.readers.labels import as_label, number_classes
from quantkit.data.readers.spool import Spool
from quantkit.data.source import Row, RowSource
from quantkit.errors import QuantkitError
from quantkit.ir import Array

# "x_3", "x.3", "x[3]" and "x3" are all columns of "x".
_POSITION = re.compile(r"[-_. ]?\[?(\d{1,9})\]?$")
# What pandas and R call the column of row numbers that they add.
_INDEX_NAMES = ("", "unnamed: 0", "index")


class TableReader:
    """Opens the CSV files of one dataset, and holds them to one order of columns."""

    def __init__(self, interface: Interface, most: int | None, notes: list[str]) -> None:
        self._interface, self._most, self._notes = interface, most, notes
        self._label_names = {*LABEL_NAMES, interface.names.get(LABEL, LABEL).lower()}
        # For each input and set of column names, the first file that had them, and their order.
        self._orders: defaultdict[Input, dict[tuple[str, ...], tuple[Path, list[str]]]]
        self._orders = defaultdict(dict)
        self._spellings: dict[bytes, str] = {}

    def open(self, root: Path, files: list[Path]) -> Iterator[RowSource]:
        tables = (CsvTable(file, self._label_names, self._notes) for file in files)
        layouts = [self._roles(table) for table in tables if any(table.rows())]
        for layout, classes in zip(layouts, self._classes(root, layouts), strict=True):
            spool = Spool(str(layout.table.path))
            for row in islice(layout.rows(classes), self._most):
                spool.append(layout.entry.key, row)
            yield spool

    def _roles(self, table: CsvTable) -> "_ColumnRoles":
        self._skip_row_names(table)
        roles = _ColumnRoles(table, self._interface)
        for spec, columns in roles.columns.items():
            roles.columns[spec] = self._in_common_order(table, spec, columns)
        return roles

    def _skip_row_names(self, table: CsvTable) -> None:
        if table.header_after_row_names is None:
            return
        spec = _positional_input(self._interface)
        labelled = any(name.lower() in self._label_names for name in table.header or [])
        # If the model takes every column, the short line is a title.
        if spec and _width(spec) == table.width - labelled:
            return
        table.header, names = table.header_after_row_names, table.row_names
        counting = names == [str(number + 1) for number in range(len(names))]
        if any(map(is_number, names)) and (not counting or (spec and _width(spec) is None)):
            self._notes.append(
                f"The header of {table.path} is one name short, so the first column was taken for "
                "the names of the rows, as R writes them. If it holds data, name every column."
            )

    def _in_common_order(self, table: CsvTable, spec: Input, columns: list[int]) -> list[int]:
        if table.header is None:
            return columns
        names = [self._spelled(table, table.header[column]).casefold() for column in columns]
        orders = self._orders[spec]
        path, order = orders.setdefault(tuple(sorted(names)), (table.path, names))
        if names == order:
            _refuse_moved_column(table.path, names, *next(iter(orders.values())))
            return columns
        self._notes.append(
            f"Some files have the columns of {path} in another order. All were read in the order "
            f"of that file: {listing(order)}. If the model takes another, give --data-name "
            f"{spec.name}=A,B,C."
        )
        by_name = defaultdict(list)
        for name, column in zip(reversed(names), reversed(columns), strict=True):
            by_name[name].append(column)
        return [by_name[name].pop() for name in order]

    def _classes(self, root: Path, layouts: list["_ColumnRoles"]) -> list[dict[str, int]]:
        """For each file, the class of each label's text. Labels that are numbers need none."""
        spelled = [
            {text: self._spelled(layout.table, text) for text in sorted(layout.label_texts())}
            for layout in layouts
        ]
        # Class names are numbered over all the files, since one may lack some.
        names = {name for texts in spelled for name in texts.values()}
        words = sorted(name for name in names if not is_number(name))
        if not words:
            return [{} for _ in layouts]
        numbers = number_classes(names, root, self._notes)
        if len(words) < len(names) and all(map(is_missing, words)):
            self._notes.append(
                f"The labels in {root} are numbers but for {listing(words)}, so all were numbered "
                "as class names, in sorted order. Where a sample has no label, leave it empty."
            )
        guessed = (
            layout.table
            for layout, texts in zip(layouts, spelled, strict=True)
            if layout.table.has_guessed_encoding and not all(map(str.isascii, texts))
        )
        if table := next(guessed, None):
            self._notes.append(
                f"{table.path} is not UTF-8, and was read as {table.encoding}. That gives the "
                f"classes {listing(list(numbers))}, in this order. If these are not their names, "
                "save the data as UTF-8."
            )
        return [{text: numbers[name] for text, name in texts.items()} for texts in spelled]

    def _spelled(self, table: CsvTable, name: str) -> str:
        """The same bytes are the same name, whichever encoding each file was taken to have."""
        if not table.has_guessed_encoding:
            return name
        return self._spellings.setdefault(name.encode(table.encoding), name)


def _refuse_moved_column(path: Path, names: list[str], first_path: Path, first: list[str]) -> None:
    """Files whose names differ are read by position, unless a name they share belies that."""
    if len(names) != len(first):
        return
    shared = set(first) - {""}
    for name, expected in zip(names, first, strict=True):
        if name != expected and name in shared:
            raise QuantkitError(
                f"The columns of {path} do not match those of {first_path}: found {name!r} in "
                f"place of {expected!r}. Give both files the same columns."
            )


class _ColumnRoles:
    """Which columns hold each input, and which the label."""

    def __init__(self, table: CsvTable, interface: Interface) -> None:
        self.table = table
        self.entry, self._label, self.columns = _assign(table, interface)

    def label_texts(self) -> set[str]:
        return (
            set() if self._label is None else {c[self._label] for _, c in self.table.rows()} - {""}
        )

    def rows(self, classes: dict[str, int]) -> Iterator[Row]:
        for number, (line, cells) in enumerate(self.table.rows()):
            where = f"sample {number} (line {line} of {self.table.path})"
            feed = {
                spec.name: _value(spec, self.table.numbers(line, cells, columns), where)
                for spec, columns in self.columns.items()
            }
            yield Row(feed, self._label_of(line, cells, classes))

    def _label_of(self, line: int, cells: list[str], classes: dict[str, int]) -> Any:
        if self._label is None or not cells[self._label]:
            return None
        if classes:
            return classes[cells[self._label]]
        return as_label(self.table.numbers(line, cells, [self._label]))


def _assign(
    table: CsvTable, interface: Interface
) -> tuple[SignatureInputs, int | None, dict[Input, list[int]]]:
    """The signature, the label's column and each input's columns."""
    header, where = table.header or [], str(table.path)
    groups = _column_groups(header, interface.names.values())
    entry, sole = interface.entries[0], _positional_input(interface)
    if sole is None:
        match = interface.match(list(groups), where)[0]
        label = groups[match.label][0] if match.label else None
        return match.entry, label, {spec: groups[key] for spec, key in match.keys.items()}
    label_name = interface.label(entry, [name for name in header if name], (), where)
    label = header.index(label_name) if label_name else None
    columns = groups.get(sole.name, [])
    if len(columns) != _width(sole):
        columns = _remaining_columns(table, sole, label)
    return entry, label, {sole: columns}


def _positional_input(interface: Interface) -> Input | None:
    """The input that takes its columns in the file's order, if the model has just that one."""
    specs = interface.entries[0].required
    if len(interface.entries) > 1 or len(specs) != 1 or specs[0].name in interface.names:
        return None
    return specs[0]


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


def _remaining_columns(table: CsvTable, spec: Input, label: int | None) -> list[int]:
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
