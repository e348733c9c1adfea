"""An xlsx workbook's cells as a person sees them. Everything here blocks."""

import io
import re
import warnings
import zipfile
from contextlib import closing, suppress
from typing import Any

from roma_engine import ToolError
from roma_toolkits.formats.delimited import check_columns, filled, find_header, tidy

MAX_UNPACKED_BYTES = 500_000_000
_FORMULA = re.compile(rb'<c r="([A-Z]+\d+)"[^<>]*><f[^<>]*>(?:[^<]*</f>)?(?:<v>([^<]*))?')
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+):[A-Z]+(\d+)"')


def read_grids(content: bytes) -> dict[str, tuple[list[list[Any]], list[str]]]:
    """Each sheet's cells, and the notes on them."""
    from openpyxl import load_workbook

    grids = {}
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ToolError(f"It unpacks to over {MAX_UNPACKED_BYTES // 10**6} MB. Save it as CSV or Parquet.")
            indexes = (archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml"))
            is_stale = any(b'fullCalcOnLoad="1"' in index for index in indexes)
            with (
                warnings.catch_warnings(action="ignore"),
                closing(load_workbook(io.BytesIO(content), read_only=True, data_only=True)) as book,
            ):
                for sheet in book.worksheets:
                    sheet.reset_dimensions()  # Many writers record a wrong size.
                    grid = [list(map(_shown, row)) for row in sheet.iter_rows()]
                    width = max((i + 1 for row in grid for i, cell in enumerate(row) if cell != ""), default=0)
                    check_columns(width)
                    grid = [(row + [""] * width)[:width] for row in grid]
                    # Merges and formulas are only in the XML, as openpyxl's streaming of values shows neither.
                    xml = archive.read(sheet._worksheet_path)  # type: ignore[attr-defined]
                    grids[sheet.title] = grid, _clear_uncalculated(grid, xml, is_stale) + _fill_merged(grid, xml)
    except (zipfile.BadZipFile, KeyError, ValueError, OSError, SyntaxError) as error:
        raise ToolError(f"It is not a readable xlsx workbook ({error}). Save it again.") from None
    return grids


def _shown(cell: Any) -> Any:
    """A workbook cell's value, with its control characters unescaped and the leading zeros that its format gives it."""
    value = cell.value
    if isinstance(value, str):
        value = re.sub(r"_x(00[01][\dA-Fa-f])_", lambda code: chr(int(code[1], 16)), value).replace("\r\n", "\n")
    elif type(value) is int and cell.has_style:
        with suppress(IndexError):  # Some writers name a style that they do not define.
            if re.fullmatch(r"00[-0\\]*", cell.number_format):
                padded = str(value).zfill(cell.number_format.count("0"))
                value = padded if padded.startswith("0") else value
    return tidy(value)


def _position(reference: bytes) -> tuple[int, int]:
    from openpyxl.utils import coordinate_to_tuple

    row, column = coordinate_to_tuple(reference.decode())
    return row - 1, column - 1


def _clear_uncalculated(grid: list[list[Any]], xml: bytes, is_stale: bool) -> list[str]:
    """A writer that cannot calculate saves no result for a formula, or saves 0 and marks the workbook as stale."""
    results = dict(_FORMULA.findall(xml)) if is_stale else {}
    notes = ["Formulas with no saved result are NULL"] if re.search(rb"</f>(<v ?/>|<v></v>)?</c>", xml) else []
    if set(results.values()) == {b"0"}:
        for row, column in map(_position, results):
            with suppress(IndexError):
                grid[row][column] = ""
        notes.append("Formulas are NULL, as each has only the placeholder 0 saved")
    elif b"0" in results.values():
        notes.append("A formula's 0 may be a placeholder")
    return [f"{note}: recalculate and save the workbook" for note in notes]


def _fill_merged(grid: list[list[Any]], xml: bytes) -> list[str]:
    """Below the header, give a merged cell's value to each row that it spans."""
    header, notes = find_header(grid), []
    for corner, bottom in _MERGED.findall(xml):
        top, column = _position(corner)
        for row in grid[top + 1 : int(bottom)] if top > header else ():
            if column < len(row) and filled(row):
                row[column] = grid[top][column]
                notes = ["A merged cell's value is repeated in each row that it spans, so a sum counts it that often"]
    return notes
