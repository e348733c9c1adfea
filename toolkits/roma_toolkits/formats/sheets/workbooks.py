"""A workbook's cells, as a person sees them. openpyxl reads xlsx with its formats, and calamine all the rest."""

import io
import re
import warnings
import zipfile
from contextlib import closing, suppress
from typing import Any, NamedTuple

from roma_engine import ToolError
from roma_toolkits.formats.document import markdown_table
from roma_toolkits.formats.notes import note_line
from roma_toolkits.formats.parsing import ZIP_SIGNATURE, open_zip, parsing
from roma_toolkits.formats.sheets.grids import from_grid
from roma_toolkits.formats.sheets.header import find_header
from roma_toolkits.formats.sheets.rows import Row, check_columns, filled, resized, tidy
from roma_toolkits.formats.sheets.sheet import Sheet

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
MAX_CELLS = 50_000_000  # Counting the empty ones between the others.

_EXACT_IN_DOUBLE = 2**53
_STRICT_NAMESPACE = b"purl.oclc.org/ooxml"

# openpyxl's streaming of values shows neither formulas nor merges, so these are found in the sheet's XML.
_FORMULA_AND_RESULT = re.compile(rb'<c r="([A-Z]+\d+)"[^<>]*><f[^<>]*>(?:[^<]*</f>)?(?:<v>([^<]*))?')
_FORMULA_WITHOUT_RESULT = re.compile(rb"</f>(<v ?/>|<v></v>)?</c>")
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+):[A-Z]+(\d+)"')

_ESCAPED_CONTROL = re.compile(r"_x(00[01][\dA-Fa-f])_")
_ZERO_PADDED_FORMAT = re.compile(r"00[-0\\]*")


class _Grid(NamedTuple):
    rows: list[Row]
    notes: list[str]


class _Merge(NamedTuple):
    """Indexes from 0, of a merged cell's first and last row and its first column."""

    top: int
    bottom: int
    column: int


def from_workbook(content: bytes) -> dict[str, Sheet]:
    """Each worksheet's table, by its name."""
    sheets = {}
    for name, grid in _read_grids(content, "It").items():
        sheets[name] = from_grid(grid.rows)
        sheets[name].notes += grid.notes
    return sheets


def workbook_text(content: bytes, label: str) -> str:
    """Every filled row of every sheet, with no guess at what is a header."""
    blocks = []
    for name, grid in _read_grids(content, label).items():
        rows = [[str(cell).removesuffix(" 00:00:00") for cell in row] for row in grid.rows if filled(row)]
        blocks += [f"## Sheet {name}", *map(note_line, grid.notes), markdown_table(rows) if rows else "(empty)"]
    return "\n\n".join(blocks)


def _read_grids(content: bytes, label: str) -> dict[str, _Grid]:
    with parsing(label):
        if content.startswith(ZIP_SIGNATURE):
            with open_zip(content, label) as archive:
                books = [archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml")]
                if books and _STRICT_NAMESPACE not in books[0]:
                    with suppress(KeyError, ValueError, TypeError, OSError):  # calamine minds no odd style.
                        return _read_xlsx(content, archive)
        return _read_others(content, label)


def _read_xlsx(content: bytes, archive: zipfile.ZipFile) -> dict[str, _Grid]:
    from openpyxl import load_workbook

    grids = {}
    is_stale = _asks_for_recalculation(archive)
    with (
        warnings.catch_warnings(action="ignore"),
        closing(load_workbook(io.BytesIO(content), read_only=True, data_only=True)) as book,
    ):
        for worksheet in book.worksheets:
            rows = _read_cells(worksheet)
            xml = archive.read(worksheet._worksheet_path)  # type: ignore[attr-defined]
            merges = []
            for corner, bottom in _MERGED.findall(xml):
                top, column = _position(corner)
                merges.append(_Merge(top, int(bottom) - 1, column))
            grids[worksheet.title] = _Grid(rows, _clear_uncalculated(rows, xml, is_stale) + _fill_merged(rows, merges))
    return grids


def _read_others(content: bytes, label: str) -> dict[str, _Grid]:
    """xls, xlsb, ods and Strict xlsx. calamine gives neither number formats nor errors such as #DIV/0!."""
    from python_calamine import CalamineWorkbook, PasswordError, SheetTypeEnum

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
    except PasswordError:
        raise ToolError(f"{label} is protected by a password. Save a copy without one.") from None
    grids = {}
    for sheet in book.sheets_metadata:
        if sheet.typ != SheetTypeEnum.WorkSheet:
            continue
        worksheet = book.get_sheet_by_name(sheet.name)
        _check_size(worksheet.total_height, worksheet.total_width)
        rows = [list(map(_plain_value, row)) for row in worksheet.to_python(skip_empty_area=False)]
        merges = [_Merge(start[0], end[0], start[1]) for start, end in worksheet.merged_cell_ranges or ()]
        grids[sheet.name] = _Grid(rows, _fill_merged(rows, merges))
    return grids


def _plain_value(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer() and abs(value) < _EXACT_IN_DOUBLE:
        return int(value)
    return tidy(value.replace("\r\n", "\n") if isinstance(value, str) else value)


def _check_size(height: int, width: int) -> None:
    check_columns(width)
    if height * width > MAX_CELLS:
        raise ToolError(f"A sheet spans over the limit of {MAX_CELLS:,} cells. Split it, or clear stray cells.")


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
    _check_size(len(grid), width)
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


def _fill_merged(grid: list[Row], merges: list[_Merge]) -> list[str]:
    """Below the header, give a merged cell's value to each row that it spans."""
    header = find_header(grid)
    has_repeated = False
    for top, bottom, column in merges:
        if header is not None and top <= header:
            continue
        for row in grid[top + 1 : bottom + 1]:
            if column < len(row) and filled(row):
                row[column] = grid[top][column]
                has_repeated = True
    if has_repeated:
        return ["A merged cell's value is repeated in each row that it spans, so a sum counts it that often"]
    return []
