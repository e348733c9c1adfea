"""Columns of dates and times."""

import re
from collections.abc import Sequence
from datetime import UTC, date, datetime, time
from functools import partial
from itertools import product
from typing import Any

from roma_toolkits.formats.cells.column import Column, parse_all, stays_text

_ISO_DAY = re.compile(r"\d{4}-\d\d-\d\d")
_DAYS = ("%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y")
_AMBIGUOUS_DAYS = ("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d/%m/%y", "%m/%d/%y")
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


def read_dates(cells: Sequence[Any]) -> Column | None:
    """The column, if one format fits every cell."""
    readings = _readings(cells)
    if not readings:
        return None
    moments, *others = readings.values()
    if any(other != moments for other in others):
        formats = " or ".join(map(repr, readings))
        return stays_text(f"{cells[0]!r} may be day or month first: use strptime with {formats}")
    if any(moment.tzinfo for moment in moments):
        return Column("TIMESTAMP", [_in_utc(moment) for moment in moments], "is UTC")
    if all(moment.time() == time() for moment in moments):
        return Column("DATE", [moment.date() for moment in moments])
    return Column("TIMESTAMP", moments)


def _readings(cells: Sequence[Any]) -> dict[str, list[datetime]]:
    """The cells as read by the first unambiguous format that fits, or else by each ambiguous one that does."""
    readings = {}
    for day, clock in product(_DAYS + _AMBIGUOUS_DAYS, _TIMES):
        moments = parse_all(partial(_parse, pattern=day + clock), cells)
        if not moments:
            continue
        readings[day + clock] = moments
        if day in _DAYS:
            break
    return readings


def _parse(cell: Any, pattern: str) -> datetime:
    if isinstance(cell, date) or _ISO_DAY.match(cell):
        return datetime.fromisoformat(str(cell))
    return datetime.strptime(cell, pattern)


def _in_utc(moment: datetime) -> datetime:
    if moment.tzinfo is None:
        return moment
    return moment.astimezone(UTC).replace(tzinfo=None)
