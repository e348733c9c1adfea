"""A table of named, typed columns."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from roma_toolkits.formats.cells import read_column
from roma_toolkits.formats.cells.column import Column
from roma_toolkits.formats.cells.numbers import NUMERIC_TYPES, decimal_mark
from roma_toolkits.formats.sheets.rows import Row

_SERIAL_DATES = range(30_001, 55_000)  # A spreadsheet's day numbers for 1982 to 2050.


@dataclass
class Sheet:
    columns: dict[str, Column]
    notes: list[str] = field(default_factory=list)
    left_out: list[Row] = field(default_factory=list)
    """The rows around the table, such as its title."""
    rows: list[Row] = field(default_factory=list)
    """The table's cells before they were typed."""

    @property
    def length(self) -> int:
        return max((len(column.values) for column in self.columns.values()), default=0)


def typed_sheet(header: Sequence[Any], rows: list[Row], *, semicolons: bool = False, is_json: bool = False) -> Sheet:
    """Name and type the columns of rows that are all as wide as the header."""
    mark = decimal_mark(rows)
    sheet = Sheet({}, rows=rows)
    quoted = []
    for index, name in enumerate(distinct_names([_column_name(cell) for cell in header])):
        cells = [row[index] for row in rows]
        column = read_column(cells, mark, semicolons)
        sheet.columns[name] = column
        if column.note:
            sheet.notes.append(f"Column {name} {column.note}")
        elif _may_be_serial_dates(column):
            sheet.notes.append(f"If column {name} holds spreadsheet dates, use DATE '1899-12-30' + the number::INT")
        if is_json and _has_numbers_from_strings(column, cells):
            quoted.append(name)
    if quoted:
        sheet.notes.append(f"Strings were read as numbers in {', '.join(quoted)[:300]}")
    return sheet


def distinct_names(wanted: Sequence[str]) -> list[str]:
    """Column names that differ even to SQL, which ignores case."""
    names = []
    taken = set()
    for number, stem in enumerate(wanted, 1):
        name = stem or f"column{number}"
        copies = 1
        while name.lower() in taken:
            copies += 1
            name = f"{stem or 'column'}_{copies}"
        taken.add(name.lower())
        names.append(name)
    return names


def _column_name(cell: Any) -> str:
    words = str(cell).removesuffix(" 00:00:00").split()  # A workbook gives a date as its midnight.
    return unicodedata.normalize("NFC", " ".join(words))


def _may_be_serial_dates(column: Column) -> bool:
    return column.type == "BIGINT" and all(value in _SERIAL_DATES for value in column.values if value is not None)


def _has_numbers_from_strings(column: Column, cells: list[Any]) -> bool:
    if column.type not in NUMERIC_TYPES:
        return False
    return any(isinstance(cell, str) and value is not None for cell, value in zip(cells, column.values, strict=True))
