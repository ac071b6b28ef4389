"""The table in a CSV file, as a spreadsheet or a program saved it."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import chardet
import numpy as np

from quantkit.data.readers.csv_heading import (
    BOOLEANS,
    TableLine,
    as_float,
    filled,
    find_heading,
    is_missing,
    is_number,
    mostly_numbers,
    usual_width,
)
from quantkit.data.source import reading, unreadable
from quantkit.errors import QuantkitError
from quantkit.ir import Array

# A comma comes last because it can also be a decimal mark.
_DELIMITERS = "\t;|, "
_LINES_EXAMINED = 32
_MOST_LINE_CHARACTERS = 1 << 25
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
# What spreadsheets save in. A few class names are too little text to choose among rarer ones.
_CODE_PAGES = (
    *(f"cp{number}" for number in (874, 932, 949, *range(1250, 1259))),
    *("gb18030", "big5", "latin-1"),
)


class CsvTable:
    """`header` names the columns, if the file does. Title lines and empty rows are skipped."""

    def __init__(self, path: Path, known_names: Collection[str], notes: list[str]) -> None:
        self.path = path
        self.encoding = _encoding_of(path)
        # The decimal mark, and the cell that first showed it.
        self._mark: tuple[str, str] | None = None
        self._delimiter = max(_DELIMITERS, key=self._rank_delimiter)
        lines = list(islice(self._lines(self._delimiter), _LINES_EXAMINED))
        self.width = usual_width(lines)
        names, samples, assumption = find_heading(lines, self.width, known_names)
        if not samples and len(lines) > 1:
            raise unreadable(path, "its first lines hold no rows of numbers")
        if assumption:
            notes.append(f"In {path}, {assumption}")
        self._first_line = samples[0].number if samples else None
        self.header: list[str] | None = None
        if names and filled(names.cells) >= min(2, self.width):
            self.width = max(self.width, len(names.cells))
            self.header = self._padded(names.cells)
        # R's write.table starts each row with its name, and leaves that column out of the header.
        self.row_names: list[str] = []
        self.header_after_row_names: list[str] | None = None
        if names and names.fields == filled(names.cells) == self.width - 1:
            self.row_names = [line.cells[0] for line in samples]
            if _can_name_rows(self.row_names):
                self.header_after_row_names = ["", *names.cells]

    @property
    def has_guessed_encoding(self) -> bool:
        return self.encoding not in _UNICODE

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's line number and cells."""
        for line, cells, _ in self._lines(self._delimiter):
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
        if cell.lower() in BOOLEANS:
            return BOOLEANS[cell.lower()]
        if not cell:
            raise QuantkitError(
                f"Line {line} of {self.path} has no value in column {name}. "
                "Fill it in or remove the line."
            )
        marks = re.findall("[.,]", cell)
        if not is_number(cell) or len(marks) > 1:
            advice = (
                "Fill it in or remove the line."
                if is_missing(cell)
                else "Write plain numbers, with no units or thousands separators."
            )
            raise QuantkitError(
                f"Wrong type in {self.path}: expected a number, found {place}. {advice}"
            )
        if marks:
            self._check_mark(marks[0], cell, place)
        return as_float(cell)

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

    def _lines(self, delimiter: str) -> Iterator[TableLine]:
        with reading(self.path, csv.Error, UnicodeError):
            reader = csv.reader(self._text(), delimiter=delimiter, skipinitialspace=True)
            for row in reader:
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells and not _is_remark(cells):
                    cells[0] = cells[0].removeprefix("# ")  # numpy.savetxt marks its header so.
                    yield TableLine(reader.line_num, cells, len(row))

    def _text(self) -> Iterator[str]:
        with self.path.open(encoding=self.encoding) as file:
            while line := file.readline(_MOST_LINE_CHARACTERS):
                if len(line) == _MOST_LINE_CHARACTERS or "\0" in line:
                    raise unreadable(self.path, "it is not lines of text")
                yield line

    def _rank_delimiter(self, delimiter: str) -> int:
        """How many lines it cuts into the usual number of cells, with numbers among them."""
        try:
            lines = list(islice(self._lines(delimiter), _LINES_EXAMINED))
        except QuantkitError as error:
            # With the wrong delimiter a long line is one field, which the csv module refuses.
            if isinstance(error.__cause__, csv.Error):
                return -1
            raise
        width = usual_width(lines)
        return sum(len(cells) == width > 1 and mostly_numbers(cells) for _, cells, _ in lines)

    def _padded(self, cells: list[str]) -> list[str]:
        return cells + [""] * (self.width - len(cells))


def _encoding_of(path: Path) -> str:
    with reading(path):
        # Without a line end, a last "ß" can pass for a two-byte character that was cut short.
        content = path.read_bytes() + b"\n"
    # All of it counts, since the first class name that is not ASCII may be in the last row.
    encoding = chardet.detect(
        content,
        max_bytes=len(content),
        include_encodings=_UNICODE + _CODE_PAGES,
        compat_names=False,
    )["encoding"]
    if encoding is None:
        raise QuantkitError(f"Cannot read {path}: it is not lines of text. Save it as UTF-8 CSV.")
    return encoding


def _is_remark(cells: list[str]) -> bool:
    return len(cells) == 1 and cells[0].startswith("#") and not is_missing(cells[0])


def _can_name_rows(cells: list[str]) -> bool:
    distinct = len(set(cells)) == len(cells)
    return distinct and all(cell.isdecimal() or not is_number(cell) for cell in cells)
