"""Which row names the columns. In doubt the higher row wins, or none, so that a row of data stays data."""

import re
from datetime import date
from statistics import median_high
from typing import Any, Literal

from roma_toolkits.formats.sheets.rows import Row, filled, is_labels

_SAMPLE_ROWS = 200
_ROWS_COMPARED = 20  # How far below a possible header to look for what its columns hold.
_DETAIL_CELLS = 2  # An export's details are pairs, such as "Exported by" and a name.
_YEAR = re.compile(r"(18|19|20|21)\d\d")
_DATE = re.compile(r"\d{4}[-/]\d\d?([-/]\d\d?([ T]\d.*)?)?|\d\d?[-/]\d{4}|\d\d?[-/.]\d\d?[-/.]\d{2,4}( \d.*)?")
_MISSING = re.compile(r"(?i)#?n/a|null")
_ADDRESS = re.compile(r"https?://\S+|[\w.+-]+@[\w-]+\.[\w.-]+")
_FLAG = re.compile(r"(?i)true|false")
_MEASURE = re.compile(r"-?\d[\d.,]* ?[^\W\d]{1,3}|[A-Z]{3} \d[\d.,]*")  # Such as 5 kg or EUR 5.
_DATA_IF_REPEATED = ("year", "date", "address", "flag", "measure")

Kind = Literal["empty", "label", "year", "date", "number", "address", "flag", "measure", "missing"]


def find_header(grid: list[Row]) -> int | None:
    """The index of the row of column names, or None if the table starts with data."""
    sample = [index for index, row in enumerate(grid) if filled(row)][:_SAMPLE_ROWS]
    if not sample:
        return None
    full = _first_full_row(grid, sample)
    above = [index for index in sample if index < full and _may_name_columns(grid, index, full)]

    if _is_data(grid, full):
        return max(above, key=lambda index: filled(grid[index]), default=None)
    if above and _is_header_with_gaps(grid, above[-1], full):
        return above[-1]
    return full


def has_labels_over_values(grid: list[Row], index: int) -> bool:
    """Whether a row is all text, with some of it above a number or a date."""
    if not is_labels(grid[index]):
        return False
    return any(kind == "label" and below not in ("label", "empty") for kind, below in _kinds(grid, index))


def _first_full_row(grid: list[Row], sample: list[int]) -> int:
    """The first row that fills as many cells as most do. Titles and an export's details fill fewer."""
    counts = [filled(grid[index]) for index in sample]
    needed = max(median_high(counts), max(counts) // 2 + 1)
    # Details can outnumber the rows of a short table. A blank row parts them from its header.
    for index, count in zip(sample, counts, strict=True):
        if count > _DETAIL_CELLS:
            if index > 0 and not filled(grid[index - 1]) and is_labels(grid[index]):
                needed = max(needed, _DETAIL_CELLS + 1)
            break
    return next(index for index, count in zip(sample, counts, strict=True) if count >= needed)


def _may_name_columns(grid: list[Row], index: int, full: int) -> bool:
    row = grid[index]
    is_too_short = filled(grid[full][len(row) :]) > 0
    is_title = filled(row) == 1 and row[0] != ""
    return not is_too_short and not is_title and not _is_data(grid, index)


def _is_header_with_gaps(grid: list[Row], index: int, full: int) -> bool:
    """Whether the row above the first full one is the header, which leaves some columns unnamed."""
    row = grid[index]
    table_start = next(column for column, cell in enumerate(grid[full]) if cell != "")
    has_blank_corner = row[table_start] == "" and filled(row) == filled(grid[full]) - 1
    if has_blank_corner and is_labels(row):
        return True
    if has_labels_over_values(grid, full):
        return False
    is_adjacent = index == full - 1
    return has_blank_corner or (is_adjacent and filled(row) > filled(grid[full]) / 2)


def _is_data(grid: list[Row], index: int) -> bool:
    """Each column votes. A number or n/a is data; a year, date or the like is a name unless more stand below it."""
    for_data = 0
    for_header = 0
    for kind, below in _kinds(grid, index):
        if kind in ("number", "missing") or (kind in _DATA_IF_REPEATED and kind == below):
            for_data += 1
        elif kind != "empty" and below not in ("label", "empty"):
            for_header += 1
    return for_data > 0 and for_data >= for_header


def _kinds(grid: list[Row], index: int) -> list[tuple[Kind, Kind]]:
    """For each cell of a row, its kind and that of the first value below it."""
    following = grid[index + 1 : index + 1 + _ROWS_COMPARED]
    pairs = []
    for column, cell in enumerate(grid[index]):
        kinds_below = (_kind(row[column]) for row in following if column < len(row))
        below: Kind = next((kind for kind in kinds_below if kind not in ("empty", "missing")), "empty")
        pairs.append((_kind(cell), below))
    return pairs


def _kind(cell: Any) -> Kind:
    text = str(cell)
    if isinstance(cell, date) or _DATE.fullmatch(text):
        return "date"
    if _YEAR.fullmatch(text):
        return "year"
    if _MISSING.fullmatch(text):
        return "missing"
    if _ADDRESS.fullmatch(text):
        return "address"
    if _FLAG.fullmatch(text):
        return "flag"
    if _MEASURE.fullmatch(text):
        return "measure"
    if text and is_labels([cell]):
        return "label"
    if text.startswith("#") or not re.search(r"\d", text):  # A missing value says nothing about its column.
        return "empty"
    return "number"
