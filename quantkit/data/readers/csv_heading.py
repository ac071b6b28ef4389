"""Tell a table's samples from the titles, names and units above them."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from quantkit.ir import Array

BOOLEANS = {"true": 1.0, "false": 0.0}
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?([.,]?\d[\d.,]*(e[-+]?\d+)?|nan|inf(inity)?)", re.I)
# As R, pandas, databases and spreadsheets write it. "Na" is sodium.
_MISSING = re.compile(r"NA|na|<NA>|\\N|\?|#[A-Z/0]+[!?]|(?i:#?n/a|n\.a\.|null|none|missing)")
# These stand for a missing value, but also for a column that has no unit.
_PLACEHOLDER = re.compile(r"[-.\N{EN DASH}\N{EM DASH}]*")
# So many numbers hardly ever rise or fall throughout by chance.
_LONG_RUN = 8
# So many rows show what range a column has.
_ENOUGH_ROWS = 8
# Values that are this many times larger or smaller are of another size.
_FAR = 3


class TableLine(NamedTuple):
    """`cells` leaves out the empty ones at the end, and `fields` counts them too."""

    number: int
    cells: list[str]
    fields: int


class Heading(NamedTuple):
    """The line that names the columns, the first samples, and what was assumed to find them."""

    names: TableLine | None
    samples: Sequence[TableLine]
    assumption: str | None = None


class _RowKind(Enum):
    SAMPLE = auto()
    DOUBTFUL = auto()
    AXIS = auto()


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) or cell.lower() in BOOLEANS


def as_float(cell: str) -> float:
    """With either decimal mark, and either minus sign."""
    return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell))


def mostly_numbers(cells: list[str]) -> bool:
    return 2 * sum(map(is_number, cells[:64])) >= max(1, filled(cells[:64]))


def filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def usual_width(lines: Sequence[TableLine]) -> int:
    widths = Counter(len(line.cells) for line in lines if mostly_numbers(line.cells))
    return max(widths, key=lambda width: (widths[width], width), default=1)


def find_heading(lines: Sequence[TableLine], width: int, known: Collection[str]) -> Heading:
    """`known` holds, in lower case, names that mark a header, such as that of the labels."""
    first = _first_sample(lines, width, named=False)
    names, samples = _fullest(lines[:first], width), lines[first:]
    if len(samples) < 2:
        return Heading(names, samples)
    top, below = samples[0], samples[1:]
    after_header = below[_first_sample(below, width, named=True) :] or below
    # A title with a comma in it can pass for the names of a narrow table.
    unnamed = names is None or filled(names.cells) < width - 1
    if unnamed and any(cell.lower() in known and not is_number(cell) for cell in top.cells):
        return Heading(top, after_header)
    if names is None and _numbers_columns(top.cells):
        return Heading(top, below)
    kind = _row_kind(top, [line.cells for line in below if len(line.cells) == width], width)
    if kind is _RowKind.SAMPLE:
        return Heading(names, samples)
    shown = f"line {top.number} ({', '.join(top.cells[:3])}{', ...' if width > 3 else ''})"
    if kind is _RowKind.AXIS and unnamed:
        advice = "If it is a sample, put a line of column names above it."
        return Heading(top, after_header, f"{shown} was taken for the columns' names. {advice}")
    doubt = f"{shown} was read as a sample, but is unlike the others."
    return Heading(names, samples, f"{doubt} If it names the columns, remove it.")


def _fullest(above: Sequence[TableLine], width: int) -> TableLine | None:
    """Of equally full lines the first holds the names, and any below it their units."""
    candidates = (line for line in above if 2 * filled(line.cells) >= width)
    return max(candidates, key=lambda line: filled(line.cells), default=None)


def _first_sample(lines: Sequence[TableLine], width: int, named: bool) -> int:
    """Where the samples start, those with gaps included. `named` says that a header is above."""
    first = next((n for n, line in enumerate(lines) if _is_data(line.cells, width)), len(lines))
    if first in (0, len(lines)):
        return first
    rows = [line.cells for line in lines[first:]]
    numeric = [any(is_number(row[c]) for row in rows if c < len(row)) for c in range(width)]
    is_full = [filled(line.cells) >= max(2, width - 1) for line in lines]
    while first and _has_gaps(lines[first - 1], numeric, rows, named or any(is_full[: first - 1])):
        first -= 1
    return first


def _is_data(cells: list[str], width: int) -> bool:
    """A short line with a number in it is a title, unless it holds nothing else."""
    wide = 2 * len(cells) > width
    return mostly_numbers(cells) and (wide or all(is_number(cell) for cell in cells if cell))


def _has_gaps(line: TableLine, numeric: list[bool], rows: list[list[str]], named: bool) -> bool:
    """Whether a line of few numbers is a sample that lacks the others, and so no title."""
    if line.fields < len(numeric):
        return False
    values = [cell for cell, wanted in zip(line.cells, numeric, strict=False) if wanted]
    # "1" is also the unit of a ratio.
    has_number = any(is_number(cell) and cell != "1" for cell in values)
    if named and has_number:
        return True
    stated = [cell for cell in values if not _PLACEHOLDER.fullmatch(cell)]
    if not stated:
        # Only a class name that the rows below have too can tell.
        texts = [(c, cell) for c, cell in enumerate(line.cells[: len(numeric)]) if not numeric[c]]
        return any(row[c : c + 1] == [cell] for c, cell in texts if cell for row in rows)
    if not all(is_number(cell) or is_missing(cell) for cell in stated):
        return False
    return any(map(is_missing, stated)) or (has_number and all(values) and len(values) > 1)


def _numbers_columns(cells: list[str]) -> bool:
    """Whether this is the header that pandas writes for a plain array: 0, 1, 2 and so on."""
    numbers = [cell for cell in cells if is_number(cell)]
    return len(numbers) > 1 and numbers == [str(number) for number in range(len(numbers))]


def _row_kind(top: TableLine, rows: list[list[str]], width: int) -> _RowKind:
    """Wavelengths, times and the like run one way, and are unlike the values below them."""
    cells = [""] * (top.fields == width - 1) + top.cells
    if not rows or len(cells) != width or any(map(is_missing, cells)):
        return _RowKind.SAMPLE
    axis = _floats(cells)
    columns = np.flatnonzero(np.isfinite(axis))
    axis = axis[columns]
    if len(axis) < 2 or not _runs_one_way(axis):
        return _RowKind.SAMPLE
    below = np.array([_floats(row)[columns] for row in rows])
    below = below[np.isfinite(below).all(axis=1)]
    if not below.any():
        return _RowKind.SAMPLE
    steps, sizes, many = np.diff(axis), np.abs(below), len(below) >= _ENOUGH_ROWS
    even = len(axis) > 2 and np.allclose(steps, steps.mean(), rtol=0.02, atol=0)
    lone_run = len(axis) >= _LONG_RUN and not any(map(_runs_one_way, below))
    whole_over_fractions = not (axis % 1).any() and (below % 1).any()
    larger = _most(np.abs(axis) / _FAR > sizes.max(axis=0))
    smaller = _most(np.abs(axis) < sizes.min(axis=0) / _FAR)
    outside = _most((axis < below.min(axis=0)) | (axis > below.max(axis=0)))
    if (
        (larger and (even or lone_run or (whole_over_fractions and len(axis) > 2)))
        or (smaller and (lone_run or (even and many)))
        or (outside and lone_run and many)
    ):
        return _RowKind.AXIS
    return _RowKind.DOUBTFUL if lone_run or (larger and whole_over_fractions) else _RowKind.SAMPLE


def _floats(cells: list[str]) -> Array:
    return np.array([_float_or_nan(cell) for cell in cells])


def _float_or_nan(cell: str) -> float:
    try:
        return as_float(cell)
    except ValueError:
        return math.nan


def _runs_one_way(values: Array) -> bool:
    return bool((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all())


def _most(flags: Array) -> bool:
    return bool(flags.mean() > 0.5)
