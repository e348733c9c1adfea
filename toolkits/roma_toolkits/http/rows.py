"""Turn a service's JSON into flat rows with plain times, and rows into a result."""

import csv
import io
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

from anyio import to_thread
from pydantic import Field

from roma_engine import ToolError, ToolResult
from roma_toolkits.formats.notes import NOTE
from roma_toolkits.http.client import Reply

Row = dict[str, Any]
Moment = Annotated[str, Field(description="ISO date or time, UTC unless it has an offset; a date alone is 00:00.")]
Page = Annotated[int, Field(ge=1, le=10_000)]

MILLISECONDS = 1000
"""The `per_second` of a service that counts time in milliseconds."""
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def pick(item: Any, /, *same: str, **renamed: str) -> Row:
    """A row from a JSON object. `same` keeps a field under its own name, and `renamed` maps columns to dotted paths.

    What is absent is None, and a list becomes one text.
    """
    paths = {name: name for name in same} | renamed
    return {column: _cell(item, path) for column, path in paths.items()}


def _cell(item: Any, path: str) -> Any:
    value = item
    for name in path.split("."):
        if value is None:
            return None
        value = value.get(name)
    if isinstance(value, list):
        return ", ".join(str(part) for part in value if part)
    return value


def numbers(item: Any, /, **renamed: str) -> Row:
    """As `pick`, for numbers that may arrive as text."""
    row = pick(item, **renamed)
    for column, value in row.items():
        row[column] = None if value in (None, "") else float(value)
    return row


def iso(value: float | str | None, per_second: int = 1) -> str | None:
    """A count since 1970, or a time in any zone, as ISO UTC to the second."""
    if not value:
        return None
    if isinstance(value, str) and not value.isdigit():
        moment = _aware(value)
    else:
        moment = _EPOCH + timedelta(seconds=int(value) // per_second)
    return f"{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


def span(start: str, end: str, per_second: int = 1) -> tuple[int | None, int | None]:
    """A caller's two times as counts since 1970; None for one that is not given."""
    first = _since_epoch(start, per_second)
    last = _since_epoch(end, per_second)
    if first is not None and last is not None and first > last:
        raise ToolError("start is after end. Swap them.")
    return first, last


def _since_epoch(text: str, per_second: int) -> int | None:
    if not text:
        return None
    try:
        return int(_aware(text).timestamp() * per_second)
    except ValueError:
        raise ToolError("Write start and end in ISO form, such as 2025-03-01 or 2025-03-01T12:00:00Z.") from None


def _aware(text: str) -> datetime:
    moment = datetime.fromisoformat(text.strip())
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


async def table(reply: Reply, rows: Iterable[Row], note: str = "") -> ToolResult:
    """Every row, as data and as text after `note`. A generator of rows is consumed off the event loop."""

    def build() -> ToolResult:
        data: list[Any] = list(rows)
        text = _as_text(data) if data else f"{reply.source.title} has nothing for this request."
        if note:
            text = f"{NOTE}{note}\n{text}"  # With this prefix, the note is kept when the rows are saved as a table.
        return ToolResult(text=text.strip(), data=data, sources=[reply.source] if data else [])

    return await to_thread.run_sync(build)


def _as_text(rows: list[Row]) -> str:
    """A single row as a line for each column, and several as CSV."""
    text = io.StringIO()
    if len(rows) == 1:
        for column, value in rows[0].items():
            text.write(f"{column}: {'unknown' if value is None else value}\n")
    else:
        writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    return text.getvalue()


def absent(wanted: Iterable[str], found: Iterable[str], remedy: str) -> str:
    """A note on the names that a service silently left out."""
    present = {name.lower() for name in found}
    missing = [name for name in wanted if name.strip().lower() not in present]
    return f"Not found: {', '.join(missing)}. {remedy}" if missing else ""
