"""Rows of cells, as every table format gives them. An empty cell is an empty string."""

import re
from collections.abc import Sequence
from typing import Any

from roma_engine import ToolError

MAX_COLUMNS = 2_000

Row = list[Any]

_NOT_A_LABEL = re.compile(r"(?i)[\W_]*\d[\d\W]*|n/?a|null|-|#.+[!?]")


def tidy(value: Any) -> Any:
    """A JSON or workbook value as a cell."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value.replace("\x00", "").strip()
    return value


def filled(row: Sequence[Any]) -> int:
    """How many cells are not empty."""
    return len(row) - row.count("")


def first_filled(row: Row) -> str:
    return str(next((cell for cell in row if cell != ""), ""))


def is_labels(row: Sequence[Any]) -> bool:
    """Whether every filled cell is text, and none looks like a number, a date or a missing value."""
    return all(isinstance(cell, str) and not _NOT_A_LABEL.fullmatch(cell) for cell in row)


def resized(row: Row, width: int) -> Row:
    if len(row) == width:
        return row
    return (row + [""] * width)[:width]


def check_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise ToolError(f"It has more than {MAX_COLUMNS:,} columns. Keep those that matter.")
