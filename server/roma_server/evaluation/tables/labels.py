"""A file of labelled rows, and the item that each row is about."""

import json
import posixpath
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from roma_engine import Item, RomaError, ToolError
from roma_engine.errors import unknown
from roma_engine.text.strings import shorten
from roma_server.evaluation.questions import MOST_QUESTIONS
from roma_server.evaluation.tables.cells import Cell, plain
from roma_toolkits.data.rows import read_rows
from roma_toolkits.paths import AllowedPath

MOST_NAMED = 5


class Shape(NamedTuple):
    """Of the table that is to be scored."""

    columns: Sequence[str]
    """Without those that every table has."""
    has_lists: bool
    """Whether an item may have any number of rows."""


@dataclass
class Example:
    item: Item
    gold: list[dict[str, Cell]] = field(default_factory=list)
    """The rows that it should have, by the table's columns."""


@dataclass
class Labelled:
    examples: list[Example]
    columns: list[str]
    """The table's columns that have labels."""
    warnings: list[str]


class Labels:
    def __init__(self, path: Path, key: str | None, renames: Mapping[str, str]) -> None:
        """`renames` has the file's name for each column that the table calls something else."""
        self.path = path
        self._key = key
        self._renames = renames
        self._rows = _read(path)
        self._header = list(self._rows[0])

    def as_items(self, shape: Shape) -> Labelled:
        """Each row is an item too. It consists of the columns that hold no labels."""
        columns = self._columns(shape)
        shown = [name for name in self._header if name not in columns.values()]
        if not shown:
            raise RomaError(f"{self.path} has only labels. Add a column with the text, or give the items with --file.")
        if self._key:
            raise RomaError("--key ties labels to the items of other files. Give those with --file, or leave it out.")
        items = []
        for number, row in enumerate(self._rows, 1):
            written = {name: row[name].written for name in shown}
            item = Item(name=f"{self.path.name}#row={number}", value={name: row[name].typed for name in shown})
            item.fields = {"path": self.path.name, "file": self.path.name, "row": number}
            item.content = json.dumps(written, ensure_ascii=False, separators=(",", ":"))
            items.append(item)
        return self._labelled(items, columns, shape)

    def tied_to(self, items: Sequence[Item], shape: Shape) -> Labelled:
        """Each row names one of these items, in the key column."""
        columns = self._columns(shape)
        key = self._key_column(columns)
        by_alias: dict[str, list[Item]] = defaultdict(list)
        for item in items:
            for alias in _aliases(item, key):
                by_alias[alias].append(item)

        named = []
        unmatched = []
        for row in self._rows:
            written = row[key].written
            found = by_alias.get(plain(written)) or by_alias.get(plain(row[key].typed), [])
            if len(found) > 1:
                raise RomaError(
                    f"{written!r} under {key} in {self.path} fits {_some([item.name for item in found])}. "
                    "Write the item's whole name, or choose another column with --key."
                )
            named += found
            if not found:
                unmatched.append(repr(written))
        if unmatched:
            raise RomaError(
                f"No item fits {len(unmatched)} of the rows in {self.path}, which have under {key}: "
                f"{_some(unmatched)}. The items are {_some([item.name for item in items])}. Correct those rows, or "
                "choose with --key a column that holds an item's name or one of its fields."
            )
        return self._labelled(named, columns, shape)

    def check_hidden_from(self, items: Sequence[Item], shape: Shape) -> None:
        labels = {plain(name): name for name in self._columns(shape).values()}
        for item in items:
            shown = item.value if isinstance(item.value, dict) else {}
            for name in labels.keys() & map(plain, shown):
                if any(plain(value) for field_name, value in shown.items() if plain(field_name) == name):
                    raise RomaError(
                        f"The item {item.name} has a column {labels[name]} of its own, so the model would be shown "
                        "what it is scored on. Remove that column, or leave out --file to use the labelled rows alone."
                    )

    def _columns(self, shape: Shape) -> dict[str, str]:
        """For each of the table's columns that has labels, the file's name for it."""
        for name in self._renames:
            if name not in shape.columns:
                raise RomaError(f"In the table: {unknown('column', name, shape.columns)}")
        columns = {}
        for name in shape.columns:
            if name in self._renames:
                columns[name] = self._named(self._renames[name])
            elif own := self._find(name):
                columns[name] = own
        if not columns:
            raise RomaError(
                f"The table has the columns {_some(shape.columns)}, and {self.path} has none of them. It has "
                f"{_some(self._header)}. Say which is which, as in --column {shape.columns[0]}={self._header[-1]}."
            )
        return columns

    def _key_column(self, columns: Mapping[str, str]) -> str:
        if self._key:
            return self._named(self._key)
        others = [name for name in self._header if name not in columns.values()]
        if not others:
            raise RomaError(f"{self.path} does not say which item a row is about. Add a column item, with its name.")
        return self._find("item") or others[0]

    def _find(self, name: str) -> str | None:
        return next((own for own in self._header if plain(own) == plain(name)), None)

    def _named(self, name: str) -> str:
        own = self._find(name)
        if own is None:
            raise RomaError(f"In {self.path}: {unknown('column', name, self._header)}")
        return own

    def _labelled(self, items: Sequence[Item], columns: Mapping[str, str], shape: Shape) -> Labelled:
        """`items` has one for each row."""
        examples: dict[str, Example] = {}
        blank = 0
        for item, row in zip(items, self._rows, strict=True):
            gold = {name: row[own] for name, own in columns.items()}
            is_blank = not any(plain(cell.written) for cell in gold.values())
            if is_blank and not shape.has_lists:
                blank += 1
                continue
            if item.name in examples and not shape.has_lists:
                raise RomaError(f"{self.path} labels the item {item.name} twice. Remove one of the rows.")
            example = examples.setdefault(item.name, Example(item))
            if not is_blank:
                example.gold.append(gold)
        if not examples:
            raise RomaError(f"{self.path} has nothing under {_some(list(columns.values()))}. Fill in the labels.")
        warnings = [f"Rows with no labels ({blank}) are left out."] if blank else []
        return Labelled(list(examples.values()), list(columns), warnings)


def _read(path: Path) -> list[dict[str, Cell]]:
    try:
        tables = [table for table in read_rows(AllowedPath(path, str(path)), MOST_QUESTIONS) if table.records]
    except ToolError as error:
        raise RomaError(f"Cannot use the labelled rows. {error}") from None
    if not tables:
        raise RomaError(f"{path} has no rows. It needs a header, and a row for each labelled item.")
    if len(tables) > 1:
        raise RomaError(f"{path} has {len(tables)} tables. Save the one with the labels by itself.")
    [table] = tables
    if len(table.records) > MOST_QUESTIONS:
        raise RomaError(f"{path} has over {MOST_QUESTIONS:,} rows. Split it.")
    return [
        {name: Cell(cells[name], record[name]) for name in record}
        for record, cells in zip(table.records, table.cells, strict=True)
    ]


def _aliases(item: Item, key: str) -> set[str]:
    """What the key column may call the item: its field of that name, or else its own name or the end of that."""
    fields: dict[str, Any] = item.fields | item.value if isinstance(item.value, dict) else item.fields
    own = {plain(value) for name, value in fields.items() if plain(name) == plain(key)}
    is_row = isinstance(item.value, dict)
    if own and is_row and plain(key) != "item":
        return own
    parts = item.name.split(posixpath.sep)
    return own | {plain(posixpath.sep.join(parts[start:])) for start in range(len(parts))}


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(shorten(name, 100) for name in names[:MOST_NAMED]) or "none"
    return f"{shown}, …" if len(names) > MOST_NAMED else shown
