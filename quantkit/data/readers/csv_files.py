"""CSV files with one sample a row: find the table as a spreadsheet saved it, then its columns."""

import codecs
import csv
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.data.inputs import Input
from quantkit.data.interface import Interface, SignatureInputs, listing
from quantkit.data.readers.labels import as_label, number_classes
from quantkit.data.readers.spool import Spool
from quantkit.data.source import Row, RowSource, reading, unreadable
from quantkit.errors import QuantkitError
from quantkit.ir import Array

# A comma comes last because it can also be a decimal mark.
_DELIMITERS = "\t;|, "
_LINES_EXAMINED = 32
_MOST_LINE_CHARACTERS = 1 << 25
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?([.,]?\d[\d.,]*(e[-+]?\d+)?|nan|inf(inity)?)", re.I)
_BOOLEANS = {"true": 1.0, "false": 0.0}
# "x_3", "x.3", "x[3]" and "x3" are all columns of "x".
_POSITION = re.compile(r"[-_. ]?\[?(\d{1,9})\]?$")
# What pandas and R call the column of row numbers that they add.
_INDEX_NAMES = ("", "unnamed: 0", "index")


class CsvTable:
    """`header` names the columns, if the file does. Title lines and empty rows are skipped."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # The decimal mark, and the cell that first showed it.
        self._mark: tuple[str, str] | None = None
        self._delimiter = max(_DELIMITERS, key=self._rank_delimiter)
        lines = list(islice(self._lines(self._delimiter), _LINES_EXAMINED))
        self.width = _usual_width([cells for _, cells in lines])
        first = next((n for n, (_, cells) in enumerate(lines) if self._is_data(cells)), len(lines))
        self._first_line = lines[first][0] if first < len(lines) else None
        if self._first_line is None and len(lines) > 1:
            raise unreadable(path, "its first lines hold no rows of numbers")
        above = [cells for _, cells in lines[:first] if 2 * _filled(cells) >= self.width]
        # Of equally full lines the first holds the names, and any below it their units.
        fullest = max(above, key=_filled, default=[])
        self.header = fullest if _filled(fullest) >= min(2, self.width) else None
        if self.header is None and first < len(lines) - 1 and _numbers_columns(lines[first][1]):
            self.header, self._first_line = lines[first][1], lines[first + 1][0]
        if self.header:
            self.width = max(self.width, len(self.header))
            self.header = self._padded(self.header)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's line number and cells."""
        for line, cells in self._lines(self._delimiter):
            if self._first_line is None or line < self._first_line:
                continue
            if len(cells) > self.width:
                raise QuantkitError(
                    f"Line {line} of {self.path} has {len(cells)} columns, and the others have "
                    f"{self.width}. Repair that line."
                )
            yield line, self._padded(cells)

    def numbers(self, line: int, cells: list[str], columns: Sequence[int]) -> Array:
        chosen = [cells[column] for column in columns]
        text = "".join(chosen)
        if "_" not in text and ("." not in text or (self._mark and self._mark[0] == ".")):
            with suppress(ValueError):
                return np.array(chosen, np.float64)
        return np.array([self._number(cells[column], line, column) for column in columns])

    def _number(self, cell: str, line: int, column: int) -> float:
        name = repr(self.header[column]) if self.header and self.header[column] else column + 1
        place = f"{cell[:40]!r} in line {line}, column {name}"
        if cell.lower() in _BOOLEANS:
            return _BOOLEANS[cell.lower()]
        if not cell:
            raise QuantkitError(
                f"Line {line} of {self.path} has no value in column {name}. "
                "Fill it in or remove the line."
            )
        marks = re.findall("[.,]", cell)
        if not _is_number(cell) or len(marks) > 1:
            raise QuantkitError(
                f"Wrong type in {self.path}: expected a number, found {place}. "
                "Write plain numbers, with no units or thousands separators."
            )
        if marks:
            self._check_mark(marks[0], cell, place)
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))

    def _check_mark(self, mark: str, cell: str, place: str) -> None:
        """A file has one decimal mark, and the other could only be grouping thousands."""
        # Where a comma had to be quoted, it is as likely to group thousands as not.
        doubtful = self._delimiter == "," and re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell)
        if self._mark is None and not doubtful:
            self._mark = mark, place
        if self._mark is None or self._mark[0] != mark:
            other = f", beside {self._mark[1]}" if self._mark else ""
            raise QuantkitError(
                f"Cannot tell the decimal mark in {self.path}: found {place}{other}. "
                "Save it with decimal points and no thousands separators."
            )

    def _lines(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        with reading(self.path, csv.Error, UnicodeError):
            reader = csv.reader(self._text(), delimiter=delimiter, skipinitialspace=True)
            for row in reader:
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells and not (cells[0].startswith("#") and len(cells) == 1):
                    cells[0] = cells[0].removeprefix("# ")  # numpy.savetxt marks its header so.
                    yield reader.line_num, cells

    def _text(self) -> Iterator[str]:
        with self.path.open("rb") as binary:
            wide = binary.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        # Only titles and names can be anything but ASCII, so a wrong guess spoils no number.
        with self.path.open(encoding="utf-16" if wide else "utf-8-sig", errors="replace") as file:
            while line := file.readline(_MOST_LINE_CHARACTERS):
                if len(line) == _MOST_LINE_CHARACTERS or "\0" in line:
                    raise unreadable(self.path, "it is not lines of text")
                yield line

    def _rank_delimiter(self, delimiter: str) -> int:
        """How many lines it cuts into the usual number of cells, with numbers among them."""
        try:
            rows = [cells for _, cells in islice(self._lines(delimiter), _LINES_EXAMINED)]
        except QuantkitError as error:
            # With the wrong delimiter a long line is one field, which the csv module refuses.
            if isinstance(error.__cause__, csv.Error):
                return -1
            raise
        width = _usual_width(rows)
        return sum(len(cells) == width > 1 and _mostly_numbers(cells) for cells in rows)

    def _is_data(self, cells: list[str]) -> bool:
        """A short line with a number in it is a title, unless it holds nothing else."""
        wide = 2 * len(cells) > self.width
        return _mostly_numbers(cells) and (wide or all(_is_number(c) for c in cells if c))

    def _padded(self, cells: list[str]) -> list[str]:
        return cells + [""] * (self.width - len(cells))


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) or cell.lower() in _BOOLEANS


def _mostly_numbers(cells: list[str]) -> bool:
    return 2 * sum(map(_is_number, cells[:64])) >= max(1, _filled(cells[:64]))


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _usual_width(rows: list[list[str]]) -> int:
    widths = Counter(len(cells) for cells in rows if _mostly_numbers(cells))
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _numbers_columns(cells: list[str]) -> bool:
    """Whether this is the header that pandas writes for a plain array: 0, 1, 2 and so on."""
    numbers = [cell for cell in cells if _is_number(cell)]
    return len(numbers) > 1 and numbers == [str(number) for number in range(len(numbers))]


def open_tables(files: list[Path], interface: Interface, most: int | None) -> Iterator[RowSource]:
    layouts = [
        _ColumnRoles(table, interface) for table in map(CsvTable, files) if any(table.rows())
    ]
    # Class names are numbered over all the files, since one may lack some.
    names = {name for layout in layouts for name in layout.label_texts()}
    classes = {} if all(map(_is_number, names)) else number_classes(names)
    for layout in layouts:
        spool = Spool(str(layout.table.path))
        for row in islice(layout.rows(classes), most):
            spool.append(layout.entry.key, row)
        yield spool


class _ColumnRoles:
    """Which columns hold each input, and which the label."""

    def __init__(self, table: CsvTable, interface: Interface) -> None:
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


def _assign(
    table: CsvTable, interface: Interface
) -> tuple[SignatureInputs, int | None, dict[Input, list[int]]]:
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
