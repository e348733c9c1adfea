"""Tables from JSON and JSON Lines."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from roma_engine import ToolError
from roma_toolkits.formats import jsonc
from roma_toolkits.formats.cells import Nested
from roma_toolkits.formats.sheets.grids import from_grid
from roma_toolkits.formats.sheets.rows import check_columns, tidy
from roma_toolkits.formats.sheets.sheet import Sheet, typed_sheet

_MAX_DEPTH = 2  # How many levels of objects are searched for lists of records, or flattened into columns.

Keys = tuple[str, ...]


def from_json(text: str) -> dict[str, Sheet]:
    """The tables, by the keys that lead to them."""
    value = _parse(text)
    lists = record_lists(value)
    if lists:
        return {"_".join(keys): from_records(records) for keys, records in lists.items()}
    if isinstance(value, list):
        return {"": _from_list(value)}
    if isinstance(value, dict) and value:
        return {"": from_records(_object_as_records(value))}
    return {}


def from_records(records: Sequence[Any]) -> Sheet:
    """Nested objects become columns such as `address_city`, and lists stay JSON."""
    flattened = []
    columns: dict[Keys, Any] = {}
    for record in records:
        if not isinstance(record, dict):
            record = {"value": record}
        cells = dict(_flatten(record))
        flattened.append(cells)
        columns.update(cells)
    check_columns(len(columns))
    header = ["_".join(keys) for keys in columns]
    rows = [[cells.get(keys, "") for keys in columns] for cells in flattened]
    return typed_sheet(header, rows, is_json=True)


def record_lists(value: Any, keys: Keys = ()) -> dict[Keys, list[Any]]:
    """The lists of objects in a JSON value, by the keys that lead to them."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        return {keys: value}
    found = {}
    if isinstance(value, dict) and len(keys) < _MAX_DEPTH:
        for key, item in value.items():
            found.update(record_lists(item, (*keys, key)))
    return found


def _flatten(record: dict[str, Any], parents: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    for key, value in record.items():
        keys = (*parents, key)
        if isinstance(value, dict) and len(parents) < _MAX_DEPTH:
            yield from _flatten(value, keys)
        elif isinstance(value, dict | list):
            yield keys, Nested(json.dumps(value, ensure_ascii=False))
        else:
            yield keys, tidy(value)


def _from_list(items: list[Any]) -> Sheet:
    if items and all(isinstance(item, list) for item in items):
        grid = [list(map(_as_cell, row)) for row in items]
        return from_grid(grid, is_json=True)
    return from_records([item for item in items if item is not None])


def _as_cell(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, dict | list) else tidy(value)


def _object_as_records(value: dict[str, Any]) -> list[dict[str, Any]]:
    """An object holds records by key, or columns of one length, or is itself one record."""
    items = list(value.values())
    if all(isinstance(item, dict) for item in items):
        key_column = "_key" if any("key" in item for item in items) else "key"
        return [{key_column: key, **item} for key, item in value.items()]
    if all(isinstance(item, list) for item in items) and len(set(map(len, items))) == 1:
        return [dict(zip(value, row, strict=True)) for row in zip(*items, strict=True)]
    return [value]


def _parse(text: str) -> Any:
    with suppress(json.JSONDecodeError):  # Looking for comments is slow, and most files have none.
        return json.loads(text, strict=False)
    text = jsonc.without_trailing_commas(jsonc.without_comments(text))
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise _invalid(error.lineno, error) from None
    return _parse_lines(text)


def _parse_lines(text: str) -> list[Any]:
    records = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            records.append(json.loads(line, strict=False))
        except json.JSONDecodeError as error:
            raise _invalid(number, error) from None
    return records


def _invalid(line: int, error: json.JSONDecodeError) -> ToolError:
    return ToolError(f"Line {line} is not valid JSON ({error.msg}). Mend it, or export the file again.")
