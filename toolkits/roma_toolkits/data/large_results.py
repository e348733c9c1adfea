"""Large tabular tool results become Parquet files, so that a model queries them rather than reads them."""

import json
from contextlib import suppress
from typing import Any

from roma_engine import ToolContext, ToolError, ToolResult
from roma_toolkits.data.sql import render, to_parquet
from roma_toolkits.formats.delimited import is_labels, split
from roma_toolkits.formats.notes import NOTE
from roma_toolkits.formats.sheets import Sheet, from_records, from_text, record_lists
from roma_toolkits.isolated import isolated

MIN_ROWS = 5
SAMPLE_ROWS = 5
MAX_BESIDE_CHARACTERS = 2_000


async def save_table(result: ToolResult, name: str, context: ToolContext) -> ToolResult:
    """Write a tabular result to `name`.parquet and return a copy that describes it. Return any other unchanged."""
    if result.is_error:
        return result
    try:
        converted = await isolated(_convert, result.text, result.data, name)
        if converted is None:
            return result
        await context.write(f"{name}.parquet", converted[0])
    except ToolError:  # The call itself succeeded, and its text is still good.
        return result
    return result.model_copy(update={"text": converted[1]})


def _convert(text: str, data: Any, name: str) -> tuple[bytes, str] | None:
    sheet, beside = _find(text, data)
    if sheet is None or not sheet.columns or sheet.length < MIN_ROWS:
        return None
    columns = ", ".join(f"{label} {column.type}" for label, column in sheet.columns.items())
    sample = [[_short(column.values[i]) for column in sheet.columns.values()] for i in range(SAMPLE_ROWS)]
    lines = [
        f"Saved as the table {name} ({name}.parquet), with {sheet.length:,} rows. Read it with data__query.",
        f"Columns: {_short(columns, 2000)}",
        _short("\n".join(line for line in text.split("\n", 20)[:20] if line.startswith(NOTE)), 800),
        _short("\n".join(f"{NOTE}{note}." for note in sheet.notes), 800),
        beside and f"Beside the rows: {beside}",
        f"First rows:\n{_short(render(list(sheet.columns), sample), 2000)}",
    ]
    return to_parquet(sheet), "\n".join(filter(None, lines))


def _find(text: str, data: Any) -> tuple[Sheet | None, str]:
    """The table, and as JSON whatever came with it, such as units or a cursor."""
    if data in (None, {"result": text}):  # The Python SDK wraps a tool's text so.
        with suppress(ValueError):
            data = json.loads(text)
    if len(lists := record_lists(data)) == 1:
        [(path, records)] = lists.items()
        beside = json.dumps(rest, ensure_ascii=False) if (rest := _without(data, path)) else ""
        return (from_records(records), beside) if len(beside) <= MAX_BESIDE_CHARACTERS else (None, "")
    if text.lstrip().startswith(("{", "[")):
        return None, ""
    # Prose has commas too, so only a header of short names over rows of just that width counts as CSV.
    header, *rows = [row for row in split(text)[0] if any(row)] or [[]]
    named = len(set(header)) == len(header) > 1 and is_labels(header) and max(map(len, header)) <= 60
    named = named and len(" ".join(header).split()) <= 3 * len(header) and not header[-1].endswith(".")
    return from_text(text) if named and all(len(row) == len(header) for row in rows) else None, ""


def _without(value: Any, path: tuple[str, ...]) -> Any:
    if not path:
        return None
    rest = {key: item for key, item in value.items() if key != path[0]}
    return {**rest, path[0]: inner} if (inner := _without(value[path[0]], path[1:])) else rest


def _short(value: Any, most: int = 100) -> Any:
    return f"{value[:most]}…" if isinstance(value, str) and len(value) > most else value
