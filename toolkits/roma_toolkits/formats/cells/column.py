"""A typed column, and what the readers of each type share."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Column(NamedTuple):
    """`type` is SQL's, and None is a missing value. `note` completes the sentence "Column x ..."."""

    type: str
    values: list[Any]
    note: str = ""

    def json_values(self, limit: int) -> list[Any]:
        """The first values, with JSON text as the list or object that it spells."""
        if self.type != "JSON":
            return self.values[:limit]
        return [value and json.loads(value) for value in self.values[:limit]]


def stays_text(reason: str) -> Column:
    """A reader's verdict that cells of its type are safer left as text. The caller fills in the values."""
    return Column("VARCHAR", [], f"is text, as {reason}")


def join_notes(*notes: str) -> str:
    return ", and ".join(note for note in notes if note)


def parse_all(parse: Callable[[Any], T | None], cells: Sequence[Any]) -> list[T] | None:
    """Every cell parsed, or None if one cannot be."""
    values = []
    for cell in cells:
        try:
            value = parse(cell)
        except (ValueError, TypeError, OverflowError):
            return None
        if value is None:
            return None
        values.append(value)
    return values
