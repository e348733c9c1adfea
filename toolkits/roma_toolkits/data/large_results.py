"""Large tabular tool results become Parquet files, so that a model queries them rather than reads them."""

import json
from contextlib import suppress
from typing import Any

from roma_engine import ToolContext, ToolError, ToolResult
from roma_toolkits.data.database import to_parquet
from roma_toolkits.data.sql import render
from roma_toolkits.formats.delimited import split
from roma_toolkits.formats.notes import NOTE, note_line
from roma_toolkits.formats.sheets import from_text
from roma_toolkits.formats.sheets.records import Keys, from_records, record_lists
from roma_toolkits.formats.sheets.rows import is_labels
from roma_toolkits.formats.sheets.sheet import Sheet
from roma_toolkits.isolated import isolated
from roma_toolkits.paths import Mask

MIN_ROWS = 5
SAMPLE_ROWS = 5
MAX_BESIDE_CHARACTERS = 2_000  # With more than this beside its rows, a result is not mainly a table.

# The parts of a description together stay under the size at which the engine cuts results.
_MAX_PART_CHARACTERS = 2_000
_MAX_NOTES_CHARACTERS = 800
_MAX_CELL_CHARACTERS = 100
_LINES_WITH_NOTES = 20  # A tool puts its notes first.
_MAX_NAME_CHARACTERS = 60
_MAX_WORDS_PER_NAME = 3


async def save_table(result: ToolResult, name: str, context: ToolContext) -> ToolResult:
    """Write a tabular result to `name`.parquet and return a copy that describes it. Return any other unchanged."""
    if result.is_error:
        return result
    try:
        converted = await isolated(_convert, result.text, result.data, name, context.mask)
        if converted is None:
            return result
        parquet, description = converted
        await context.write(f"{name}.parquet", parquet)
    except ToolError:  # The call itself succeeded, and its text is still good.
        return result
    return result.model_copy(update={"text": description})


def _convert(text: str, data: Any, name: str, mask: Mask) -> tuple[bytes, str] | None:
    text = mask(text)  # The description cuts cells, and the table outlives the call.
    data = _masked(data, mask)
    sheet, beside = _find_table(text, data)
    if sheet is None or sheet.length < MIN_ROWS:
        return None
    return to_parquet(sheet), _describe(sheet, name, text, beside)


def _masked(value: Any, mask: Mask) -> Any:
    if isinstance(value, dict):
        return {key: _masked(inner, mask) for key, inner in value.items()}
    if isinstance(value, list):
        return [_masked(inner, mask) for inner in value]
    return mask(value) if isinstance(value, str) else value


def _describe(sheet: Sheet, name: str, text: str, beside: str) -> str:
    columns = ", ".join(f"{label} {column.type}" for label, column in sheet.columns.items())
    first_lines = text.split("\n", _LINES_WITH_NOTES)[:_LINES_WITH_NOTES]
    tool_notes = [line for line in first_lines if line.startswith(NOTE)]
    sample = []
    for index in range(SAMPLE_ROWS):
        sample.append([_shorten(column.values[index], _MAX_CELL_CHARACTERS) for column in sheet.columns.values()])

    lines = [
        f"Saved as the table {name} ({name}.parquet), with {sheet.length:,} rows. Read it with data__query.",
        f"Columns: {_shorten(columns, _MAX_PART_CHARACTERS)}",
        _shorten("\n".join(tool_notes), _MAX_NOTES_CHARACTERS),
        _shorten("\n".join(map(note_line, sheet.notes)), _MAX_NOTES_CHARACTERS),
    ]
    if beside:
        lines.append(f"Beside the rows: {beside}")
    lines.append(f"First rows:\n{_shorten(render(list(sheet.columns), sample), _MAX_PART_CHARACTERS)}")
    return "\n".join(line for line in lines if line)


def _find_table(text: str, data: Any) -> tuple[Sheet | None, str]:
    """The table, and as JSON whatever came with it, such as units or a cursor."""
    if data in (None, {"result": text}):  # The Python SDK wraps a tool's text so.
        with suppress(ValueError):
            data = json.loads(text)
    lists = record_lists(data)
    if len(lists) == 1:
        [(keys, records)] = lists.items()
        rest = _without(data, keys)
        beside = json.dumps(rest, ensure_ascii=False) if rest else ""
        if len(beside) <= MAX_BESIDE_CHARACTERS:
            return from_records(records), beside
    elif _is_csv(text):
        return from_text(text), ""
    return None, ""


def _is_csv(text: str) -> bool:
    """Prose has commas too, so only a header of short names over rows of just that width counts."""
    if text.lstrip().startswith(("{", "[")):
        return False
    grid, _ = split(text)
    rows = [row for row in grid if any(row)]
    return bool(rows) and _is_short_names(rows[0]) and all(len(row) == len(rows[0]) for row in rows)


def _is_short_names(row: list[str]) -> bool:
    if len(row) < 2 or len(set(row)) < len(row) or not is_labels(row):
        return False
    is_sentence = row[-1].endswith(".") or len(" ".join(row).split()) > _MAX_WORDS_PER_NAME * len(row)
    return not is_sentence and max(map(len, row)) <= _MAX_NAME_CHARACTERS


def _without(value: Any, keys: Keys) -> Any:
    """A JSON value without what `keys` lead to, and without the objects that this leaves empty."""
    if not keys:
        return None
    rest = dict(value)
    inner = _without(rest.pop(keys[0]), keys[1:])
    if inner:
        rest[keys[0]] = inner
    return rest


def _shorten(value: Any, limit: int) -> Any:
    if isinstance(value, str) and len(value) > limit:
        return f"{value[:limit]}…"
    return value
