"""A column's type and values, from cells as people write them. What is not certain gets a note."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from roma_toolkits.formats.cells.column import Column, join_notes, parse_all
from roma_toolkits.formats.cells.dates import read_dates
from roma_toolkits.formats.cells.numbers import parse_amount, read_numbers

_MISSING = re.compile(r"(?i)n/?a|n\.a\.|nan|null|none|[-–—?]|\.{1,3}|#(n/a|div/0!|value!|ref!|name\?|num!|null!)")
_BOOLEANS = {"true": True, "false": False}
_SAMPLE_CELLS = 100_000


class Nested(str):
    """A JSON list or object, as text."""


def read_column(cells: Sequence[Any], mark: str = "", semicolons: bool = False) -> Column:
    """Type a column, in which an empty cell is an empty string.

    `mark` is the decimal mark seen elsewhere in the table, and `semicolons` tells whether they part its cells.
    """
    types = set(map(type, cells))
    if bool in types:  # True equals 1, so the two could not be told apart as keys below.
        cells = [str(cell).lower() if isinstance(cell, bool) else cell for cell in cells]
    distinct = [cell for cell in dict.fromkeys(cells) if cell != ""]
    if Nested in types and all(isinstance(cell, Nested) for cell in distinct):
        return Column("JSON", [cell or None for cell in cells])

    missing = []
    present = []
    for cell in distinct:
        if _is_missing(cell):
            missing.append(cell)
        else:
            present.append(cell)
    if not present:
        return _as_text(cells, "")
    typed = _read_booleans(present) or read_numbers(present, mark, semicolons) or read_dates(present)
    if typed is None:
        return _as_text(cells, _note_on_words_among_numbers(present, mark))
    if typed.type == "VARCHAR":
        return _as_text(cells, typed.note)

    value_of = dict(zip(present, typed.values, strict=True))
    note = typed.note
    if missing:
        note = join_notes(note, f"has NULL for {', '.join(map(repr, missing[:5]))}")
    return Column(typed.type, [value_of.get(cell) for cell in cells], note)


def _is_missing(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_MISSING.fullmatch(cell))
    return bool(cell != cell)  # Only NaN differs from itself.


def _as_text(cells: Sequence[Any], note: str) -> Column:
    return Column("VARCHAR", [unicodedata.normalize("NFC", str(cell)) or None for cell in cells], note)


def _read_booleans(cells: Sequence[Any]) -> Column | None:
    values = parse_all(lambda cell: _BOOLEANS.get(str(cell).lower()), cells)
    return Column("BOOLEAN", values) if values else None


def _note_on_words_among_numbers(cells: Sequence[Any], mark: str) -> str:
    sample = cells[:_SAMPLE_CELLS]
    words = [cell for cell in sample if not parse_amount(cell, mark or ".")]
    if words and len(words) <= len(sample) / 2:
        return f"is text, as {str(words[0])[:40]!r} is not a plain number: clean it, or use TRY_CAST"
    return ""
