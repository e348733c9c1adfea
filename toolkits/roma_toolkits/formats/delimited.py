"""CSV, TSV and other delimited text as rows of strings."""

import csv
import io
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from roma_engine import ToolError

_DELIMITERS = "\t;,|"  # In order of preference, where several fit equally well.
_NO_DELIMITER = "\x1f"  # No text has this character, so each line stays one cell.
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.I)  # Excel's first line.
_SAMPLE_CHARACTERS = 200_000
_SAMPLE_ROWS = 200
_MAX_CELL_CHARACTERS = 2**31 - 1  # The most that the csv module accepts on every platform.


def unfenced(text: str) -> str:
    """Text without the code fence that comes with a copy from a chat."""
    text = text.strip("\n")
    if text.startswith("```") and text.rstrip().endswith("```"):
        return text.partition("\n")[2].rstrip().removesuffix("```")
    return text


def split(text: str) -> tuple[list[list[str]], str]:
    """Every row, with trimmed cells, and the delimiter."""
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    text = unfenced(text).replace("\x00", "")
    declared = _DECLARED_DELIMITER.match(text)
    if declared:
        delimiter = declared[1]
        text = text[declared.end() :]
    else:
        delimiter = _find_delimiter(text[:_SAMPLE_CHARACTERS])

    grid = []
    try:
        for row in _reader(text, delimiter, strict=True):
            grid.append(_trimmed(row))
    except csv.Error:
        grid = _split_leniently(text, delimiter, bad_row=len(grid) + 1)
    return grid, delimiter


def check_widths(grid: Sequence[Sequence[Any]], start: int) -> None:
    """Refuse a row that is longer than the header, as its cells have probably slipped into the wrong columns."""
    width = len(grid[start])
    for number, row in enumerate(grid[start:], start + 1):
        if any(cell != "" for cell in row[width:]):
            raise ToolError(
                f"Row {number} has {len(row)} cells, but the header has {width}. "
                "Put quotation marks around values that contain the separator."
            )


def _split_leniently(text: str, delimiter: str, bad_row: int) -> list[list[str]]:
    """Stray quotation marks are harmless unless they swallow the lines that follow."""
    quoting = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
    rows = list(_reader(text, delimiter, quoting=quoting))
    if bad_row > len(rows) or any("\n" in cell for cell in rows[bad_row - 1]):
        raise ToolError(f"Row {bad_row} opens a quotation mark that is not closed. Close or double it.") from None
    return [_trimmed(row) for row in rows]


def _trimmed(row: list[str]) -> list[str]:
    return [cell.strip() for cell in row]


def _reader(text: str, delimiter: str, **options: Any) -> Any:
    return csv.reader(io.StringIO(text + "\n"), delimiter=delimiter, skipinitialspace=True, **options)


def _find_delimiter(sample: str) -> str:
    """The delimiter that gives the longest run of rows of one width."""
    widths = {delimiter: _row_widths(sample, delimiter) for delimiter in _DELIMITERS}
    best = max(_DELIMITERS, key=lambda delimiter: _longest_run(widths[delimiter]))
    first_line, _, rest = sample.partition("\n")
    if best in first_line:
        return best
    # The first line is either a title, or the name of a single column whose values hold commas.
    splits_few_rows = _longest_run(widths[best]) < len(widths[best]) / 4
    is_all_numbers = re.fullmatch(r"[-\d,.\n]*", rest)
    if splits_few_rows or is_all_numbers:
        return _NO_DELIMITER
    return best


def _row_widths(sample: str, delimiter: str) -> list[int]:
    widths = [len(row) for row in _reader(sample, delimiter) if "".join(row).strip()]
    return widths[:_SAMPLE_ROWS]


def _longest_run(widths: list[int]) -> int:
    runs = [len(list(run)) for width, run in groupby(widths) if width > 1]
    return max(runs, default=0)
