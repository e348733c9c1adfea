"""Delimited text as rows of strings, and the header among a sheet's titles and notes."""

import csv
import io
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from roma_engine import ToolError
from roma_toolkits.formats.text import decode

MAX_COLUMNS = 2_000
_SAMPLE_ROWS = 200


def read_rows(content: bytes) -> list[list[str]]:
    """A CSV or TSV file's header and then its rows, trimmed and of one width. Titles and blank rows are left out."""
    grid, _ = split(decode(content))
    start = find_header(grid)
    check_widths(grid, start)
    rows = [row for row in grid[start:] if any(row)]
    return [(row + [""] * len(rows[0]))[: len(rows[0])] for row in rows]


def unfenced(text: str) -> str:
    """Text without the code fence that comes with a copy from a chat."""
    text = text.strip("\n")
    if text.startswith("```") and text.rstrip().endswith("```"):
        return text.partition("\n")[2].rstrip().removesuffix("```")
    return text


def split(text: str) -> tuple[list[list[str]], str]:
    """Every row, with trimmed cells, and the delimiter."""
    csv.field_size_limit(2**31 - 1)
    text = unfenced(text).replace("\x00", "")
    if declared := re.match(r'"?sep=(.)"?[,;\t]*\n', text, re.I):
        text, delimiter = text[declared.end() :], declared[1]
    else:
        delimiter = _delimiter(text[:200_000])
    reader = _reader(text, delimiter, strict=True)
    grid: list[list[str]] = []
    try:
        for row in reader:
            grid.append([cell.strip() for cell in row])
    except csv.Error:
        # Stray quotation marks are harmless unless they swallow the lines that follow.
        number = len(grid) + 1
        quoting = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
        loose = list(_reader(text, delimiter, quoting=quoting))
        if number > len(loose) or any("\n" in cell for cell in loose[number - 1]):
            raise ToolError(f"Row {number} opens a quotation mark that is not closed. Close or double it.") from None
        grid = [[cell.strip() for cell in row] for row in loose]
    return grid, delimiter


def find_header(grid: Sequence[Sequence[Any]]) -> int:
    """The index of the row of column names. An empty cell is an empty string."""
    counts = {i: count for i, row in enumerate(grid[:_SAMPLE_ROWS]) if (count := filled(row))}
    if not counts:
        return next((i for i, row in enumerate(grid) if filled(row)), 0)
    ordered = sorted(counts.values())
    needed = max(ordered[len(ordered) // 2], ordered[-1] // 2 + 1)
    start = next(i for i, count in counts.items() if count >= needed)
    if start - 1 in counts and counts[start - 1] >= max(needed - 1, 2) and not is_labels(grid[start]):
        return start - 1  # A header may leave a column unnamed.
    # Export details can be as wide as a narrow table, but a blank row parts them from it.
    after = next((i for i in counts if i > start and i - 1 not in counts), None)
    if after and after - start <= 10 and after + 1 in counts and counts[after] >= needed and is_labels(grid[after]):
        block = range(start, min(after, start + 10))
        keyed = not is_labels(grid[start]) or re.match(r"(?i)# |.*:$|exported|generated", str(grid[start][0]))
        if all(counts.get(i, 0) <= 2 for i in block) and (counts[after] > 2 or keyed):
            return after
    return start


def check_widths(grid: Sequence[Sequence[Any]], start: int) -> None:
    """Refuse a row that is longer than the header, as its cells have probably slipped into the wrong columns."""
    for number, row in enumerate(grid[start:], start + 1):
        if len(row) > len(grid[start]) and filled(row[len(grid[start]) :]):
            raise ToolError(
                f"Row {number} has {len(row)} cells, but the header has {len(grid[start])}. "
                "Put quotation marks around values that contain the separator."
            )


def filled(row: Sequence[Any]) -> int:
    return len(row) - row.count("")


def is_labels(row: Sequence[Any]) -> bool:
    """Whether every filled cell is text, and none looks like a number, a date or a missing value."""
    return all(isinstance(c, str) and not re.fullmatch(r"(?i)[\W_]*\d[\d\W]*|n/?a|null|-|#.+[!?]", c) for c in row)


def _reader(text: str, delimiter: str, **options: Any) -> Any:
    return csv.reader(io.StringIO(text + "\n"), delimiter=delimiter, skipinitialspace=True, **options)


def _delimiter(sample: str) -> str:
    def widths(delimiter: str) -> list[int]:
        return [len(row) for row in _reader(sample, delimiter) if "".join(row).strip()][:_SAMPLE_ROWS]

    def longest_run(delimiter: str) -> int:
        return max((len(list(run)) for width, run in groupby(widths(delimiter)) if width > 1), default=0)

    def score(delimiter: str) -> tuple[int, bool]:
        return longest_run(delimiter), delimiter != "|"

    best = max("\t;,|", key=score)
    first, _, rest = sample.partition("\n")
    if best not in first and (longest_run(best) < len(widths(best)) / 4 or re.fullmatch(r"[-\d,.\n]*", rest)):
        return "\x1f"  # One column, whose values may hold commas.
    return best


def tidy(value: Any) -> Any:
    return "" if value is None else value.replace("\x00", "").strip() if isinstance(value, str) else value


def check_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise ToolError(f"It has more than {MAX_COLUMNS:,} columns. Keep those that matter.")
