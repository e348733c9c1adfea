"""Excel workbooks with typed cells, a frozen header, filters and widths that fit."""

import io
import math
import re
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Any

from roma_engine import ToolError
from roma_toolkits.report.languages import display_width
from roma_toolkits.report.output import ACCENT, RULE, Output
from roma_toolkits.report.tables import Rows, select

MAX_CELLS = 2_000_000
MAX_SHEETS = 200

# Excel's own limits.
MAX_ROWS = 1_048_575
MAX_COLUMNS = 16_384
MAX_CELL_CHARACTERS = 32_767
MAX_NAME_CHARACTERS = 31
MAX_DIGITS = 15
FIRST_DAY = date(1900, 3, 1)  # Excel has no earlier year, and counts a 29 February 1900.

_NOT_IN_A_NAME = re.compile(r"[\[\]:*?/\\\x00-\x1f]")
_IDENTIFIER = re.compile(r"(?<![a-z])(id|year|code|no|number|zip|postcode|phone|account|sku)(?![a-z])", re.IGNORECASE)
_ROWS_MEASURED = 1_000
_NARROWEST = 6
_WIDEST = 60
_MARGINS = 5  # Characters, for the indent and the filter button.
_LINE_POINTS = 15
_MOST_LINES = 12  # In a row. The rest of a longer text shows when its cell is selected.
_HEADER = {"bold": True, "font_color": "white", "bg_color": f"#{ACCENT}", "valign": "vcenter"}
_BODY = {"valign": "top", "bottom": 1, "bottom_color": f"#{RULE}"}
_PIECE_CHARACTERS = 16_000  # Excel counts an emoji as two characters, so this many always fit in a cell.
_CONTINUED = " […]"


def query_workbook(workspace: Path, cache: Path, queries: Mapping[str, str]) -> Output:
    sheets = {}
    for name, sql in queries.items():
        try:
            sheets[name] = select(workspace, cache, sql, MAX_ROWS)
        except ToolError as error:
            raise ToolError(f"Sheet {name!r}: {error}") from None
    return write_workbook(sheets)


def write_workbook(sheets: Mapping[str, Rows]) -> Output:
    _check_size(sheets)
    writer = _Writer()
    for name, table in sheets.items():
        writer.add_sheet(name, table)
    content = writer.finish()
    sources = {source.uri: source for table in sheets.values() for source in table.sources}
    return Output(content, list(dict.fromkeys(writer.notes)), list(sources.values()))


def _check_size(sheets: Mapping[str, Rows]) -> None:
    cells = sum(len(table.rows) * len(table.columns) for table in sheets.values())
    is_too_wide = any(len(table.columns) > MAX_COLUMNS for table in sheets.values())
    is_too_long = any(len(table.rows) > MAX_ROWS for table in sheets.values())
    if cells > MAX_CELLS or is_too_wide or is_too_long or len(sheets) > MAX_SHEETS:
        raise ToolError(
            f"A workbook can have {MAX_CELLS:,} cells in {MAX_SHEETS} sheets, each of at most {MAX_ROWS:,} rows and "
            f"{MAX_COLUMNS:,} columns. Split it."
        )


class _Writer:
    def __init__(self) -> None:
        from xlsxwriter import Workbook

        self.notes: list[str] = []
        self._file = io.BytesIO()
        self._book = Workbook(self._file, {"in_memory": True})
        self._long_cells: list[tuple[str, str, int, str]] = []

    def add_sheet(self, name: str, table: Rows) -> None:
        sheet = self._book.add_worksheet(self._sheet_name(name))
        self.notes += table.notes
        if not table.rows:
            self.notes.append(f"The sheet {sheet.name} has no rows")
        for column, title in enumerate(table.columns):
            self._add_column(sheet, column, title, [row[column] for row in table.rows])
        sheet.set_row(0, _LINE_POINTS + 6)
        for number, row in enumerate(table.rows, 1):  # Not every program fits a row to its wrapped text.
            lines = max((_lines(value) for value in row if isinstance(value, str)), default=1)
            if lines > 1:
                sheet.set_row(number, min(lines, _MOST_LINES) * _LINE_POINTS)
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, len(table.rows), len(table.columns) - 1)
        sheet.repeat_rows(0)
        sheet.set_landscape()
        sheet.fit_to_pages(1, 0)
        sheet.set_footer("&L&A&R&P / &N")

    def finish(self) -> bytes:
        if self._long_cells:
            self.add_sheet("Long cells", Rows(["sheet", "cell", "part", "text"], self._long_cells))
            name = self._book.worksheets()[-1].name
            self.notes.append(
                f"A cell holds at most {MAX_CELL_CHARACTERS:,} characters. Longer ones end in{_CONTINUED}, and go on "
                f"in the sheet {name}"
            )
        self._book.close()
        return self._file.getvalue()

    def _sheet_name(self, wanted: str) -> str:
        """The nearest name that Excel allows. It keeps the name History for itself."""
        taken = {"history", *(sheet.name.lower() for sheet in self._book.worksheets())}
        stem = _NOT_IN_A_NAME.sub("-", wanted)[:MAX_NAME_CHARACTERS].strip("' ") or "Sheet"
        name = stem
        copies = 1
        while name.lower() in taken:
            copies += 1
            suffix = f" ({copies})"
            name = stem[: MAX_NAME_CHARACTERS - len(suffix)] + suffix
        if name != wanted:
            self.notes.append(f"Excel does not allow the sheet name {wanted!r} here, so it is {name!r}")
        return name

    def _add_column(self, sheet: Any, column: int, title: str, values: list[Any]) -> None:
        present = [value for value in values if value is not None]
        number_format = _number_format(title, present)
        widest = max((_width(value, number_format) for value in present[:_ROWS_MEASURED]), default=0)
        numbers = [value for value in present if _is_number(value) and math.isfinite(value)]
        if numbers:  # A number that is too wide shows as ####, so all of them count.
            widest = max(widest, _width(max(numbers, key=abs), number_format))
        width = max(widest, _text_width(title), _NARROWEST)
        sheet.set_column(column, column, min(width, _WIDEST) + _MARGINS)

        # On the right, the indent keeps a title clear of its filter button.
        alignment = {"align": "right", "indent": 2} if numbers else {"align": "left", "indent": 1}
        wraps = any(isinstance(value, str) and _lines(value) > 1 for value in present)
        style = self._book.add_format(_BODY | alignment | {"num_format": number_format, "text_wrap": wraps})
        self._write_text(sheet, 0, column, title, self._book.add_format(_HEADER | alignment))
        for row, value in enumerate(values, 1):
            if value is None:
                sheet.write_blank(row, column, None, style)
            elif isinstance(value, str):
                self._write_text(sheet, row, column, value, style)
            elif _fits_a_cell(value):
                sheet.write(row, column, value, style)
            else:
                self._write_text(sheet, row, column, str(value), style)
                self.notes.append(f"{sheet.name}: values of {title} that Excel cannot hold exactly are written as text")

    def _write_text(self, sheet: Any, row: int, column: int, text: str, style: Any) -> None:
        """`write_string` never makes a formula, a link or a number of its text."""
        from xlsxwriter.utility import xl_rowcol_to_cell

        text = text.encode(errors="backslashreplace").decode()
        if len(text.encode("utf-16-le")) // 2 > MAX_CELL_CHARACTERS:
            first, *rest = [text[start : start + _PIECE_CHARACTERS] for start in range(0, len(text), _PIECE_CHARACTERS)]
            for part, piece in enumerate(rest, 2):
                self._long_cells.append((sheet.name, xl_rowcol_to_cell(row, column), part, piece))
            text = first + _CONTINUED
        if text.startswith("<r>") and text.endswith("</r>"):
            # XlsxWriter would take this for its own markup and not escape it. It does escape a rich text's pieces.
            sheet.write_rich_string(row, column, text[0], text[1], text[2:], style)
        else:
            sheet.write_string(row, column, text, style)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | Decimal) and not isinstance(value, bool)


def _fits_a_cell(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    if _is_number(value):
        return len(str(abs(value)).replace(".", "").strip("0")) <= MAX_DIGITS
    if isinstance(value, date):
        return value.toordinal() >= FIRST_DAY.toordinal()
    return True


def _number_format(title: str, values: Sequence[Any]) -> str:
    """How a column is shown. The cells keep their whole values."""
    moments = [value for value in values if isinstance(value, date)]
    if any(isinstance(moment, datetime) and moment.time() != time() for moment in moments):
        return "yyyy-mm-dd hh:mm:ss"
    if moments:
        return "yyyy-mm-dd"
    if any(isinstance(value, time) for value in values):
        return "hh:mm:ss"

    sizes = [abs(float(value)) for value in values if _is_number(value) and math.isfinite(value) and value]
    if not sizes:
        return "General"
    if all(size.is_integer() for size in sizes):
        is_label = max(sizes) < 10_000 or _IDENTIFIER.search(title)  # A year or an id takes no separator.
        return "0" if is_label else "#,##0"
    if all(round(size, 2) == round(size, 9) > 0 for size in sizes) or min(sizes) >= 10:
        return "#,##0.00"
    return "#,##0.0000" if min(sizes) >= 0.001 else "General"


def _width(value: Any, number_format: str) -> int:
    """About how many characters a value takes when it is shown."""
    if isinstance(value, str) or not _fits_a_cell(value):
        return _text_width(str(value))
    if isinstance(value, date | time):
        return len(number_format)
    if number_format == "General":
        return len(str(value)[:MAX_DIGITS])
    places = len(number_format.partition(".")[2])
    return len(f"{value:,.{places}f}") + 1


def _lines(text: str) -> int:
    """About how many lines a text takes in the widest column."""
    return sum(max(math.ceil(_text_width(line) / _WIDEST), 1) for line in text.split("\n", _MOST_LINES))


def _text_width(text: str) -> int:
    return max(map(display_width, text[: _WIDEST * _MOST_LINES].splitlines()), default=0)
