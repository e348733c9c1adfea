"""A table from a grid of cells laid out for people.

Three things are left out, each with a note: what stands above the header, footnotes, and a closing total that adds
up. Any other row is kept, and a note points out those that may not be data.
"""

import math
import re
from decimal import Decimal
from itertools import pairwise

from roma_toolkits.formats.cells.numbers import parse_amount
from roma_toolkits.formats.delimited import check_widths
from roma_toolkits.formats.sheets.header import find_header, has_labels_over_values
from roma_toolkits.formats.sheets.rows import Row, check_columns, filled, first_filled, is_labels, resized
from roma_toolkits.formats.sheets.sheet import Sheet, typed_sheet

_QUOTED_CHARACTERS = 200
_SAMPLE = 20
_FLOAT_NOISE = 1e-12
_TOTAL_WORDS = "(grand )?(totals?|totale|totaal|sum|summe|gesamt|suma|итого|合计|合計)"
_TOTAL = re.compile(rf"{_TOTAL_WORDS}:?", re.I)
_SUMMARY = re.compile(rf"({_TOTAL_WORDS}|sub-?totals?|average|mean|median)\b.{{0,20}}|all", re.I)
_SENTENCE_WORDS = 4  # In lower case. A long name has fewer.
# A mark before some words, or a label such as "Source:".
_FOOTNOTE = re.compile(r"([*†‡]+|#\s|[(\[]\w[)\]]).*\w.*|(\w+ ){0,2}\w+:(\s.*)?", re.S)


def from_grid(grid: list[Row], *, semicolons: bool = False, is_json: bool = False) -> Sheet:
    if not any(map(filled, grid)):
        return Sheet({})
    notes: list[str] = []
    above, header, body = _split_at_header(grid, notes)
    check_columns(len(header))
    body, footnotes = _split_off_footnotes(header, body)
    rows = [resized(row, len(header)) for row in body if filled(row)]
    totals = [rows.pop()] if _ends_with_total(rows) else []

    if above:
        notes.append(f"Left out above the header: {_quote(above)}")
    if totals:
        notes.append(f"Left out a row of totals: {_quote(totals)}")
    if footnotes:
        notes.append(f"Left out below the table: {_quote(footnotes)}")
    used = _used_columns(header, rows)
    notes += _notes_on_other_tables(body, used)
    notes += _notes_on_doubtful_rows(header, rows)

    header = _with_group_names(header, above)
    if len(used) < len(header):
        header = [header[index] for index in used]
        rows = [[row[index] for index in used] for row in rows]
    sheet = typed_sheet(header, rows, semicolons=semicolons, is_json=is_json)
    if filled(header) and is_labels(header) and rows and _names_only_text(header, sheet, rows):
        notes.append(f"The first row was taken as column names. If it is data, add {_quote([header])}")
    return Sheet(sheet.columns, notes + sheet.notes, left_out=above + totals + footnotes, rows=rows)


def left_out_table(sheet: Sheet) -> Sheet | None:
    """The left-out rows as a table of their own, if they may be one or are too long for a note to quote."""
    rows = sheet.left_out
    wide_rows = [row for row in rows if filled(row) > 1]
    if len(wide_rows) < 2 and len(_as_line(rows)) <= _QUOTED_CHARACTERS:
        return None
    width = max(map(len, rows))
    check_columns(width)
    return typed_sheet([""] * width, [resized(row, width) for row in rows])


def _split_at_header(grid: list[Row], notes: list[str]) -> tuple[list[Row], Row, list[Row]]:
    """The filled rows above the header, the header, and all rows below it."""
    start = find_header(grid)
    if start is None:
        notes.append("There seems to be no header, so the columns are numbered and the first row is data")
        return [], [""] * max(map(len, grid)), grid
    check_widths(grid, start)
    header = grid[start]
    if not is_labels(header):
        notes.append(f"Taken as column names, though it may be data: {_quote([header])}")
    above = [row for row in grid[:start] if filled(row)]
    return above, header, grid[start + 1 :]


def _split_off_footnotes(header: Row, body: list[Row]) -> tuple[list[Row], list[Row]]:
    """Footnotes are lone sentences at the end, after a blank row, in a table whose own rows are never lone cells."""
    end = len(body)
    while end > 0 and filled(body[end - 1]) <= 1:
        end -= 1
    if end in (0, len(body)) or filled(header) <= 1 or filled(body[end]):
        return body, []
    table = body[:end]
    footnotes = [row for row in body[end:] if filled(row)]
    if any(filled(row) == 1 for row in table):
        return body, []
    if not all(_is_footnote(first_filled(row)) for row in footnotes):
        return body, []
    return table, footnotes


def _is_footnote(text: str) -> bool:
    return bool(_FOOTNOTE.fullmatch(text)) or sum(word.islower() for word in text.split()) >= _SENTENCE_WORDS


def _ends_with_total(rows: list[Row]) -> bool:
    """Whether the last row is called a total, and all else in it is the sum of the two or more rows above."""
    if len(rows) < 3 or not _TOTAL.fullmatch(first_filled(rows[-1])):
        return False
    columns = [index for index, cell in enumerate(rows[-1]) if cell != ""][1:]
    totals = [_checked_total(rows, column) for column in columns]
    return None not in totals and any(totals)  # That zeros add up to zero shows nothing.


def _checked_total(rows: list[Row], column: int) -> Decimal | None:
    """The column's last number, if it is the sum of the others. Fractions may have been rounded after adding."""
    for mark in ".,":
        *parts, last = [parse_amount(row[column], mark) for row in rows]
        if last is None or not last.value.is_finite():
            continue
        total = sum(part.value for part in parts if part and part.value.is_finite())
        decimals = -int(last.value.as_tuple().exponent)
        rounding = Decimal(10) ** -decimals if decimals > 0 else 0
        if abs(total - last.value) <= rounding or math.isclose(total, last.value, rel_tol=_FLOAT_NOISE):
            return last.value
    return None


def _names_only_text(header: Row, sheet: Sheet, rows: list[Row]) -> bool:
    """Whether each of the header's words stands over text. Then nothing shows that it is a header."""
    for index, (name, column) in enumerate(zip(header, sheet.columns.values(), strict=True)):
        if name != "" and (column.type != "VARCHAR" or not is_labels([row[index] for row in rows[:_SAMPLE]])):
            return False
    return True


def _used_columns(header: Row, rows: list[Row]) -> list[int]:
    return [index for index, name in enumerate(header) if name != "" or any(row[index] != "" for row in rows)]


def _notes_on_other_tables(body: list[Row], used_columns: list[int]) -> list[str]:
    notes = []
    if any(right - left > 1 for left, right in pairwise(used_columns)):
        notes.append("An empty column parts the cells, so these may be several tables side by side")
    has_begun = False
    for previous, row in pairwise(body):
        has_begun = has_begun or filled(previous) > 0
        if has_begun and not filled(previous) and filled(row) and is_labels([first_filled(row)]):
            notes.append(f"A blank row parts the rows, so these may be several tables. Next comes: {_quote([row])}")
            break
    return notes


def _notes_on_doubtful_rows(header: Row, rows: list[Row]) -> list[str]:
    notes = []
    repeats = rows.count(header)
    if repeats:
        notes.append(f"Kept, though they equal the header: {repeats:,} of the rows")
    if rows and rows[0] != header and has_labels_over_values(rows, 0):
        notes.append(f"Kept, though it may hold units or more column names: {_quote(rows[:1])}")
    summaries = [row for row in rows if _SUMMARY.fullmatch(first_filled(row))]
    if _ends_with_unnamed_row(rows):
        summaries.append(rows[-1])
    if summaries:
        notes.append(f"Kept, though each may be a total: {_quote(summaries[-5:])}")
    if len(rows) > 1 and filled(rows[0]) > 1 and filled(rows[-1]) == 1 and is_labels(rows[-1]):
        notes.append(f"Kept, though it may be a footnote: {_quote(rows[-1:])}")
    return notes


def _ends_with_unnamed_row(rows: list[Row]) -> bool:
    """Whether only the last row lacks its first cell, and it starts with a number, as an unlabelled total does."""
    if len(rows) < 3 or rows[-1][0] != "" or is_labels([first_filled(rows[-1])]):
        return False
    return all(row[0] != "" for row in rows[:-1])


def _with_group_names(header: Row, above: list[Row]) -> Row:
    """Tell repeated names apart by the row above, in which a name such as a year spans the columns to its right."""
    has_repeats = len(set(header) - {""}) < filled(header)
    if not above or not has_repeats:
        return header
    names = []
    group = ""
    for cell, name in zip(resized(above[-1], len(header)), header, strict=True):
        group = cell or group
        names.append(f"{group} {name}")
    return names


def _as_line(rows: list[Row]) -> str:
    lines = []
    for row in rows:
        lines.append(", ".join(str(cell) for cell in row if cell != ""))
    return " / ".join(lines)


def _quote(rows: list[Row]) -> str:
    line = _as_line(rows)
    if len(line) > _QUOTED_CHARACTERS:
        line = f"{line[:_QUOTED_CHARACTERS]}…"
    return repr(line)
