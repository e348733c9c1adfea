"""The tables that the engine gathers from a for_each. Their types are stated, so nothing is guessed."""

import json
import re
from datetime import date
from decimal import Decimal
from typing import Any

from roma_engine import ToolError
from roma_toolkits.formats.cells.column import Column, parse_all
from roma_toolkits.formats.sheets.sheet import Sheet, distinct_names

_BIGINTS = range(-(2**63), 2**63)
_EXACT_IN_DOUBLE = 2**53
_DECIMAL_DIGITS = 38
_MAX_SCALE = 18  # A product of two columns has the sum of their scales, which must fit in the digits.
_DIGITS_FOR_SUMS = 6  # Room for the sum of a million rows.
_ISO_DAY = re.compile(r"\d{4}-\d\d-\d\d")


def read_typed(content: bytes) -> Sheet:
    """The file is {"columns": [{"name": ..., "type": ...}], "rows": [[...]]}."""
    try:
        table = json.loads(content)
        names = distinct_names([column["name"] for column in table["columns"]])
        columns = {}
        for index, (name, column) in enumerate(zip(names, table["columns"], strict=True)):
            columns[name] = _column(column["type"], [row[index] for row in table["rows"]])
    except (ValueError, LookupError, TypeError) as error:
        raise ToolError(f"Its stored form is damaged ({error}). Rerun the subtask that made it.") from None
    return Sheet(columns, [f"Column {name} {column.note}" for name, column in columns.items() if column.note])


def _column(kind: str, values: list[Any]) -> Column:
    if kind == "json":
        return Column("VARCHAR", [None if value is None else _as_json(value) for value in values])
    present = [value for value in values if value is not None]
    sql_type = _sql_type(kind, present)
    if sql_type:
        return Column(sql_type, values)
    texts = [value if value is None or isinstance(value, str) else _as_json(value) for value in values]
    note = "" if kind == "text" else f"is text, as some of its values do not fit the type {kind}: use TRY_CAST"
    return Column("VARCHAR", texts, note)


def _sql_type(kind: str, values: list[Any]) -> str | None:
    """None if the column must be text."""
    types = set(map(type, values))
    if kind == "boolean" and types <= {bool}:
        return "BOOLEAN"
    if kind == "date" and parse_all(_parse_day, values) is not None:
        return "DATE"
    if kind in ("integer", "number") and types <= {int, float}:
        if kind == "integer" and all(type(value) is int and value in _BIGINTS for value in values):
            return "BIGINT"
        return _exact_type(values)
    return None


def _exact_type(values: list[int | float]) -> str | None:
    numbers = [Decimal(repr(value)) for value in values]
    if not all(number.is_finite() for number in numbers):
        return "DOUBLE"
    scale = max((-int(number.as_tuple().exponent) for number in numbers if number != int(number)), default=0)
    digits = max((number.adjusted() + 1 for number in numbers), default=0)
    if scale == 0 and digits <= _DECIMAL_DIGITS:
        return f"DECIMAL({_DECIMAL_DIGITS},0)"
    if scale <= _MAX_SCALE and digits + scale + _DIGITS_FOR_SUMS <= _DECIMAL_DIGITS:
        return f"DECIMAL({_DECIMAL_DIGITS},{scale})"
    would_round = any(type(value) is int and abs(value) > _EXACT_IN_DOUBLE for value in values)
    return None if would_round else "DOUBLE"


def _parse_day(value: Any) -> date | None:
    return date.fromisoformat(value) if _ISO_DAY.fullmatch(value) else None


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
