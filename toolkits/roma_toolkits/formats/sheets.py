"""Typed tables from CSV, JSON and xlsx files, with a note on each liberty taken. Everything here blocks."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from roma_engine import ToolError
from roma_toolkits.formats import cells
from roma_toolkits.formats.delimited import (
    check_columns,
    check_widths,
    filled,
    find_header,
    is_labels,
    split,
    tidy,
    unfenced,
)
from roma_toolkits.formats.text import decode
from roma_toolkits.formats.workbooks import read_grids

_TOTAL = re.compile(r"(?i)(grand |sub)?(totals?|totale|totaal|sum|summe|gesamt|suma|итого|合计|合計)\b.{0,20}|all")
_STATISTIC = re.compile(r"(?i)(average|avg|mean|median|min(imum)?|max(imum)?|count|std)\b.{0,20}")


@dataclass
class Sheet:
    columns: dict[str, cells.Column]
    notes: list[str] = field(default_factory=list)

    @property
    def length(self) -> int:
        return max((len(column.values) for column in self.columns.values()), default=0)


def read_sheets(content: bytes, suffix: str) -> dict[str, Sheet]:
    """A file's tables by sheet name or JSON key, the largest first."""
    if not content.strip():
        raise ToolError("The file is empty. Export it again.")
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise ToolError("It is an old or password-protected workbook. Save it as xlsx or CSV, without a password.")
    if content.startswith(b"PK\x03\x04"):
        sheets = _workbook(content)
    elif suffix in (".json", ".jsonl", ".ndjson"):
        sheets = _json(unfenced(decode(content)))
    else:
        sheets = {"": from_text(decode(content))}
    sheets = {name: sheet for name, sheet in sheets.items() if sheet.columns}
    if not sheets:
        raise ToolError("It holds no table. A table is a header with rows below it, or a JSON list of objects.")
    return dict(sorted(sheets.items(), key=lambda item: -item[1].length * len(item[1].columns)))


def from_text(text: str) -> Sheet:
    grid, delimiter = split(text)
    return _from_grid(grid, semicolons=delimiter == ";")


def from_records(records: Sequence[Any]) -> Sheet:
    """Nested objects become columns such as `address_city`, and lists stay JSON."""
    flat = [dict(_flatten(record if isinstance(record, dict) else {"value": record})) for record in records]
    keys = list(dict.fromkeys(key for record in flat for key in record))
    check_columns(len(keys))
    rows = [[record.get(key, "") for key in keys] for record in flat]
    return _typed(["_".join(key) for key in keys], rows, [], is_json=True)


def record_lists(value: Any, depth: int = 2) -> dict[tuple[str, ...], list[Any]]:
    """The lists of objects in a JSON value, by the keys that lead to them."""
    if isinstance(value, list):
        return {(): value} if value and all(isinstance(item, dict) for item in value) else {}
    if not isinstance(value, dict) or not depth:
        return {}
    return {(key, *path): rows for key, item in value.items() for path, rows in record_lists(item, depth - 1).items()}


def _flatten(record: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and len(path) < 2:
            yield from _flatten(value, (*path, key))
        elif isinstance(value, dict | list):
            yield (*path, key), cells.Nested(json.dumps(value, ensure_ascii=False))
        else:
            yield (*path, key), tidy(value)


def _json(text: str) -> dict[str, Sheet]:
    value = _parse_json(text)
    if lists := record_lists(value):
        return {"_".join(path): from_records(records) for path, records in lists.items()}
    if isinstance(value, list):
        if value and all(isinstance(row, list) for row in value):
            grid = [[json.dumps(c) if isinstance(c, dict | list) else tidy(c) for c in row] for row in value]
            return {"": _from_grid(grid, is_json=True)}
        return {"": from_records([item for item in value if item is not None])}
    if isinstance(value, dict) and value:
        if all(isinstance(item, dict) for item in value.values()):
            label = "key" if all("key" not in item for item in value.values()) else "_key"
            return {"": from_records([{label: key, **item} for key, item in value.items()])}
        if all(isinstance(item, list) for item in value.values()) and len(set(map(len, value.values()))) == 1:
            rows = zip(*value.values(), strict=True)
            return {"": from_records([dict(zip(value, row, strict=True)) for row in rows])}
        return {"": from_records([value])}
    return {}


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        line, reason = error.lineno, error.msg
    # Comments and trailing commas are dropped. Strings are matched first, so they stay as they are.
    for pattern in (r"//[^\n]*|/\*.*?\*/", r",(?=\s*[\]}])"):
        text = re.sub(rf'("(?:[^"\\]|\\.)*+")|{pattern}', lambda m: m[1] or "\n" * m[0].count("\n"), text, flags=re.S)
    with suppress(ValueError):
        return json.loads(text, strict=False)
    if reason == "Extra data":
        records = []
        try:
            for line, record in enumerate(text.split("\n"), 1):  # noqa: B007
                records += [json.loads(record, strict=False)] if record.strip() else []
            return records
        except json.JSONDecodeError as error:
            reason = error.msg
    raise ToolError(f"Line {line} is not valid JSON ({reason}). Mend it, or export the file again.")


def _workbook(content: bytes) -> dict[str, Sheet]:
    sheets = {}
    for name, (grid, notes) in read_grids(content).items():
        sheets[name] = _from_grid(grid)
        sheets[name].notes += notes
    return sheets


def _from_grid(grid: list[list[Any]], semicolons: bool = False, is_json: bool = False) -> Sheet:
    if not any(map(filled, grid)):
        return Sheet({})
    start, notes = find_header(grid), []
    if _repeats(grid[start]) and start + 2 < len(grid) and is_labels(grid[start + 1]):
        start += not is_labels(grid[start + 2]) and filled(grid[start + 1]) >= filled(grid[start])
    check_widths(grid, start)
    width = len(grid[start])
    check_columns(width)
    header, body = grid[start], grid[start + 1 :]
    if above := [row for row in grid[:start] if filled(row)]:
        notes.append(f"Left out above the header: {_quote(above)}")
    if (footer := _footer(body)) < len(body) and filled(header) > 1:
        notes.append(f"Left out below the table: {_quote(body[footer:])}")
        body = body[:footer]
    rows = [row if len(row) == width else (row + [""] * width)[:width] for row in body if filled(row) and row != header]
    if not above and _is_data(header):
        notes.append("There is no header, so the columns are numbered")
        header, rows = [""] * width, [header, *body] if all(len(row) == width for row in body) else [header, *rows]
    elif above and _repeats(header):
        group, groups = "", []
        for cell in (above[-1] + [""] * width)[:width]:
            groups.append(group := cell or group)
        header = [f"{group} {name}" for group, name in zip(groups, header, strict=True)]
    if _is_units(rows):
        units = ", ".join(f"{name}: {unit}" for name, unit in zip(header, rows.pop(0), strict=True) if unit)
        notes.append(f"Left out a row of units ({units[:300]})")
    used = [i for i in range(width) if str(header[i]).strip() or any(row[i] != "" for row in rows)]
    if len(used) < width:
        header, rows = [header[i] for i in used], [[row[i] for i in used] for row in rows]
    if (end := _totals(rows)) < len(rows):
        notes.append(f"Left out a row of totals{' and what follows' * (end + 1 < len(rows))}: {_quote(rows[end:])}")
        rows = rows[:end]
    if doubtful := [row for row in rows if _TOTAL.fullmatch(_label(row))]:
        notes.append(f"Kept, though each may be a total: {_quote(doubtful[-5:])}")
    return _typed(header, rows, notes, semicolons, is_json)


def _typed(
    header: Sequence[Any], rows: list[list[Any]], notes: list[str], semicolons: bool = False, is_json: bool = False
) -> Sheet:
    mark = cells.decimal_mark(rows)
    columns: dict[str, cells.Column] = {}
    taken, quoted = set[str](), []
    for index, label in enumerate(header):
        stem = unicodedata.normalize("NFC", " ".join(str(label).removesuffix(" 00:00:00").split()))
        name, copies = stem or f"column{index + 1}", 1
        while name.lower() in taken:
            name = f"{stem or 'column'}_{(copies := copies + 1)}"
        taken.add(name.lower())
        column = columns[name] = cells.column([row[index] for row in rows], mark, semicolons)
        if column.note:
            notes.append(f"Column {name} {column.note}")
        elif column.type == "BIGINT" and all(30_000 < value < 55_000 for value in column.values if value is not None):
            notes.append(f"If column {name} holds spreadsheet dates, use DATE '1899-12-30' + the number::INT")
        if is_json and column.type in cells.NUMERIC:
            read = (row[index] for row, value in zip(rows, column.values, strict=True) if value is not None)
            quoted += [name] if any(isinstance(cell, str) for cell in read) else []
    if quoted:
        notes.append(f"Strings were read as numbers in {', '.join(quoted)[:300]}")
    return Sheet(columns, notes)


def _quote(rows: list[list[Any]]) -> str:
    return repr(" / ".join(", ".join(str(cell) for cell in row if cell != "") for row in rows if filled(row))[:200])


def _repeats(row: list[Any]) -> bool:
    return len(set(row) - {""}) < filled(row)


def _footer(body: list[list[Any]]) -> int:
    """Where the footnotes start: lone cells at the end, after a blank row."""
    end = len(body)
    while end and filled(body[end - 1]) <= 1:
        end -= 1
    blank = next((i for i in range(end, len(body)) if not filled(body[i])), len(body))
    return blank if end and any(map(filled, body[blank:])) else len(body)


def _is_data(header: list[Any]) -> bool:
    """Names may be years or count upwards, but other numbers mean that the file starts with data."""
    amounts = [parsed[0] for cell in header if (parsed := cells.number(cell, ".")) and not parsed[1]]
    counting = len(amounts) > 2 and amounts == sorted(set(amounts)) and all(a == a.to_integral() for a in amounts)
    years = all(a.is_finite() and 1800 <= a <= 2200 and a == a.to_integral() for a in amounts)
    return len(amounts) * 3 >= len(header) and not counting and not years


def _is_units(rows: list[list[Any]]) -> bool:
    """Whether the first row has short labels over columns of numbers, and nothing but brackets over the others."""
    if len(rows) < 3 or not is_labels([cell for cell in rows[0] if cell not in ("1", "-")]):
        return False
    labelled = [i for i, cell in enumerate(rows[0]) if cell not in ("", "-")]
    return bool(labelled) and all(
        len(rows[0][i]) <= 15
        and (rows[0][i][0] in "([" or (len(rows[0]) > 1 and not any(is_labels([r[i]]) and r[i] for r in rows[1:50])))
        for i in labelled
    )


def _label(row: list[Any]) -> str:
    return str(next((cell for cell in row if cell != ""), ""))


def _totals(rows: list[list[Any]]) -> int:
    """Where the data ends: at a row of totals that only statistics and lone cells follow."""
    for index in reversed(range(len(rows))[-10:]):
        row, label = rows[index], _label(rows[index])
        is_named = bool(_TOTAL.fullmatch(label))
        lacks_a_name = index > 1 and row[0] == "" and not is_labels([label]) and all(r[0] != "" for r in rows[:index])
        if (is_named and filled(row) == 1 < len(row)) or ((is_named or lacks_a_name) and _adds_up(row, rows[:index])):
            return index
        if filled(row) > 1 and not _STATISTIC.fullmatch(label):
            break
    return len(rows)


def _adds_up(row: list[Any], above: list[list[Any]]) -> bool:
    """Whether the row holds the sum of some column. A firm may be called Total."""
    for index, mark in ((index, mark) for index in range(len(row)) for mark in ".,"):
        if last := cells.number(row[index], mark):
            total = sum(float(parsed[0]) for other in above if (parsed := cells.number(other[index], mark)))
            if total and abs(total - float(last[0])) <= abs(total) / 1000:
                return True
    return False
