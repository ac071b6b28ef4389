"""Find the table in a CSV file as a spreadsheet saved it, and read its numbers."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from quantkit.data.source import reading, unreadable
from quantkit.errors import QuantkitError
from quantkit.ir import Array

# A comma comes last because it can also be a decimal mark.
_DELIMITERS = "\t;|, "
_LINES_EXAMINED = 32
_MOST_LINE_CHARACTERS = 1 << 25
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?([.,]?\d[\d.,]*(e[-+]?\d+)?|nan|inf(inity)?)", re.I)
_BOOLEANS = {"true": 1.0, "false": 0.0}


class Table:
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
        if not is_number(cell) or len(marks) > 1:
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
        return _mostly_numbers(cells) and (wide or all(is_number(c) for c in cells if c))

    def _padded(self, cells: list[str]) -> list[str]:
        return cells + [""] * (self.width - len(cells))


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) or cell.lower() in _BOOLEANS


def _mostly_numbers(cells: list[str]) -> bool:
    return 2 * sum(map(is_number, cells[:64])) >= max(1, _filled(cells[:64]))


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _usual_width(rows: list[list[str]]) -> int:
    widths = Counter(len(cells) for cells in rows if _mostly_numbers(cells))
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _numbers_columns(cells: list[str]) -> bool:
    """Whether this is the header that pandas writes for a plain array: 0, 1, 2 and so on."""
    numbers = [cell for cell in cells if is_number(cell)]
    return len(numbers) > 1 and numbers == [str(number) for number in range(len(numbers))]
