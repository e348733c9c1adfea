"""The items' values as a table: its columns and their types, and the forms in which it is written."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from roma_engine.text.strings import shorten
from roma_engine.text.templates import as_text

OWN_COLUMNS = ("item", "node_id", "status")
LONGEST_CELL_SHOWN = 200
NO_VALUE = "(no value)"
_TYPES_BY_SCHEMA = {"boolean": "boolean", "integer": "integer", "number": "number", "array": "json", "object": "json"}
_LIKE_A_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_PLAIN_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


class Record(NamedTuple):
    """What became of one item."""

    item: str
    node_id: str | None
    status: str
    value: Any


@dataclass(frozen=True)
class Table:
    columns: dict[str, str]
    """Each one's type: text, integer, number, boolean, date or json."""
    rows: list[list[Any]]

    @classmethod
    def of(cls, schema: dict[str, Any], records: Sequence[Record]) -> "Table":
        """An item whose value is a list has a row for each element. An item with no value has one empty row."""
        elements = [(record, element) for record in records for element in _elements(record.value)]
        row_schema = _row_schema(schema)
        described = dict(row_schema.get("properties") or {})
        fields = dict.fromkeys(described)
        for _, element in elements:
            fields |= dict.fromkeys(_fields_of(element))
        if not fields and row_schema.get("type") != "object":
            fields["value"] = None
        described.setdefault("value", row_schema)

        rows = []
        for record, element in elements:
            cells = _fields_of(element)
            rows.append([record.item, record.node_id, record.status, *(cells.get(name) for name in fields)])
        columns = dict.fromkeys(OWN_COLUMNS, "text")
        for position, name in enumerate(fields, len(OWN_COLUMNS)):
            columns[_unused(name, columns)] = _type_of(described.get(name), [row[position] for row in rows])
        return cls(columns, rows)

    def as_objects(self) -> list[Any]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]

    def as_json(self) -> str:
        """The exact form, which SQL reads."""
        columns = [{"name": name, "type": kind} for name, kind in self.columns.items()]
        return json.dumps({"columns": columns, "rows": self.rows}, ensure_ascii=False)

    def as_csv(self) -> str:
        """The form for people. A spreadsheet takes none of its text for a formula."""
        written = io.StringIO()
        writer = csv.writer(written)
        for row in (list(self.columns), *self.rows):
            writer.writerow(map(_csv_cell, row))
        return written.getvalue()


def tallies(schema: dict[str, Any], rows: Sequence[Any]) -> list[list[dict[str, Any]]]:
    """For each column with an enum or a boolean, a row for each value with its count, the commonest first."""
    if not rows:
        return []
    row_schema = _row_schema(schema)
    fields = row_schema.get("properties") or {"value": row_schema}
    columns = list(rows[0])[len(OWN_COLUMNS) :]  # In the fields' order, but perhaps renamed.
    found = []
    for column, field in zip(columns, fields.values(), strict=False):
        if allowed := _allowed_values(field):
            counts = Counter({as_text(value): 0 for value in allowed if value is not None})
            counts.update(NO_VALUE if row[column] is None else as_text(row[column]) for row in rows)
            heading = _unused("rows", {column: "text"})
            found.append([{column: value, heading: times} for value, times in counts.most_common()])
    return found


def _allowed_values(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    if "boolean" in _elements(schema.get("type")):
        return [True, False]
    return list(schema.get("enum", ()))


def markdown(rows: Sequence[dict[str, Any]], longest_cell: int | None = LONGEST_CELL_SHOWN) -> str:
    """Rows as a Markdown table, without the column node_id."""
    names = [name for name in rows[0] if name != "node_id"] if rows else []
    lines = [names, ["---"] * len(names), *([row[name] for name in names] for row in rows)]
    return "\n".join("| " + " | ".join(_markdown_cell(cell, longest_cell) for cell in line) + " |" for line in lines)


def _markdown_cell(value: Any, longest: int | None) -> str:
    text = "" if value is None else " ".join(as_text(value).split())
    return shorten(text, longest or len(text)).replace("|", "\\|")


def _csv_cell(value: Any) -> str:
    if value is None:
        return ""
    text = as_text(value)
    if isinstance(value, str) and _LIKE_A_FORMULA.match(text) and not _PLAIN_NUMBER.fullmatch(text):
        return f"'{text}"
    return text


def _elements(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _fields_of(element: Any) -> dict[str, Any]:
    if element is None:
        return {}
    return element if isinstance(element, dict) else {"value": element}


def _row_schema(schema: dict[str, Any]) -> dict[str, Any]:
    if schema.get("type") != "array":
        return schema
    inner = schema.get("items")
    return inner if isinstance(inner, dict) else {}


def _unused(name: str, columns: dict[str, str]) -> str:
    """SQL ignores the case of a column's name."""
    taken = {column.lower() for column in columns}
    candidate = name or "value"
    copies = 1
    while candidate.lower() in taken:
        copies += 1
        candidate = f"{name or 'value'}_{copies}"
    return candidate


def _type_of(schema: Any, cells: Sequence[Any]) -> str:
    """The values decide, since a schema may allow several types. Where there are none, the schema does."""
    schema = schema if isinstance(schema, dict) else {}
    declared = next((kind for kind in _elements(schema.get("type")) if kind != "null"), None)
    kinds = {type(cell) for cell in cells if cell is not None}
    if kinds <= {str} and schema.get("format") == "date":
        return "date"
    if not kinds:
        return _TYPES_BY_SCHEMA.get(str(declared), "text")
    if kinds == {int} and declared != "number":
        return "integer"
    if kinds <= {int, float}:
        return "number"
    if kinds == {bool}:
        return "boolean"
    return "json" if kinds & {list, dict} else "text"  # As JSON, a text among numbers would gain quotes.
