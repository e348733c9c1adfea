"""Tables from an xlsx workbook's cells, as a person sees them."""

import io
import re
import warnings
import zipfile
from contextlib import closing, suppress
from typing import Any

from roma_engine import ToolError
from roma_toolkits.formats.sheets.grids import from_grid
from roma_toolkits.formats.sheets.header import find_header
from roma_toolkits.formats.sheets.rows import Row, check_columns, filled, resized, tidy
from roma_toolkits.formats.sheets.sheet import Sheet

MAX_UNPACKED_BYTES = 500_000_000

# openpyxl's streaming of values shows neither formulas nor merges, so these are found in the sheet's XML.
_FORMULA_AND_RESULT = re.compile(rb'<c r="([A-Z]+\d+)"[^<>]*><f[^<>]*>(?:[^<]*</f>)?(?:<v>([^<]*))?')
_FORMULA_WITHOUT_RESULT = re.compile(rb"</f>(<v ?/>|<v></v>)?</c>")
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+):[A-Z]+(\d+)"')

_ESCAPED_CONTROL = re.compile(r"_x(00[01][\dA-Fa-f])_")
_ZERO_PADDED_FORMAT = re.compile(r"00[-0\\]*")


def from_workbook(content: bytes) -> dict[str, Sheet]:
    """Each worksheet's table, by its name."""
    try:
        grids = _read_grids(content)
    except (zipfile.BadZipFile, KeyError, ValueError, OSError, SyntaxError) as error:
        raise ToolError(f"It is not a readable xlsx workbook ({error}). Save it again.") from None
    sheets = {}
    for name, (grid, notes) in grids.items():
        sheets[name] = from_grid(grid)
        sheets[name].notes += notes
    return sheets


def _read_grids(content: bytes) -> dict[str, tuple[list[Row], list[str]]]:
    """Each worksheet's cells, and the notes on them."""
    from openpyxl import load_workbook

    grids = {}
    with zipfile.ZipFile(io.BytesIO(content)) as archive, warnings.catch_warnings(action="ignore"):
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise ToolError(f"It unpacks to over {MAX_UNPACKED_BYTES // 10**6} MB. Save it as CSV or Parquet.")
        is_stale = _asks_for_recalculation(archive)
        with closing(load_workbook(io.BytesIO(content), read_only=True, data_only=True)) as book:
            for worksheet in book.worksheets:
                grid = _read_cells(worksheet)
                xml = archive.read(worksheet._worksheet_path)  # type: ignore[attr-defined]
                notes = _clear_uncalculated(grid, xml, is_stale) + _fill_merged(grid, xml)
                grids[worksheet.title] = (grid, notes)
    return grids


def _asks_for_recalculation(archive: zipfile.ZipFile) -> bool:
    names = [name for name in archive.namelist() if name.endswith("workbook.xml")]
    return any(b'fullCalcOnLoad="1"' in archive.read(name) for name in names)


def _read_cells(worksheet: Any) -> list[Row]:
    worksheet.reset_dimensions()  # Many writers record a wrong size.
    grid = [list(map(_shown_value, row)) for row in worksheet.iter_rows()]
    for row in grid:
        while row and row[-1] == "":
            row.pop()
    width = max(map(len, grid), default=0)
    check_columns(width)
    return [resized(row, width) for row in grid]


def _shown_value(cell: Any) -> Any:
    """A cell's value, with its control characters unescaped and the leading zeros that its format gives it."""
    value = cell.value
    if isinstance(value, str):
        unescaped = _ESCAPED_CONTROL.sub(lambda code: chr(int(code[1], 16)), value)
        return tidy(unescaped.replace("\r\n", "\n"))
    if type(value) is int and cell.has_style:
        with suppress(IndexError):  # Some writers name a style that they do not define.
            padded = str(value).zfill(cell.number_format.count("0"))
            if _ZERO_PADDED_FORMAT.fullmatch(cell.number_format) and padded.startswith("0"):
                return padded
    return tidy(value)


def _position(reference: bytes) -> tuple[int, int]:
    """The row and column indexes of a reference such as B3."""
    from openpyxl.utils import coordinate_to_tuple

    row, column = coordinate_to_tuple(reference.decode())
    return row - 1, column - 1


def _clear_uncalculated(grid: list[Row], xml: bytes, is_stale: bool) -> list[str]:
    """A writer that cannot calculate saves no result for a formula, or saves 0 and marks the workbook as stale."""
    notes = []
    if _FORMULA_WITHOUT_RESULT.search(xml):
        notes.append("Formulas with no saved result are NULL")
    results = dict(_FORMULA_AND_RESULT.findall(xml)) if is_stale else {}
    if set(results.values()) == {b"0"}:
        for row, column in map(_position, results):
            with suppress(IndexError):
                grid[row][column] = ""
        notes.append("Formulas are NULL, as each has only the placeholder 0 saved")
    elif b"0" in results.values():
        notes.append("A formula's 0 may be a placeholder")
    return [f"{note}: recalculate and save the workbook" for note in notes]


def _fill_merged(grid: list[Row], xml: bytes) -> list[str]:
    """Below the header, give a merged cell's value to each row that it spans."""
    header = find_header(grid)
    has_repeated = False
    for corner, bottom in _MERGED.findall(xml):
        top, column = _position(corner)
        if header is not None and top <= header:
            continue
        for row in grid[top + 1 : int(bottom)]:
            if column < len(row) and filled(row):
                row[column] = grid[top][column]
                has_repeated = True
    if has_repeated:
        return ["A merged cell's value is repeated in each row that it spans, so a sum counts it that often"]
    return []
