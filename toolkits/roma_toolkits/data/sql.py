"""DuckDB over a workspace's tables. All of this runs in a worker process."""

import csv
import hashlib
import json
import math
import os
import re
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from roma_engine import ToolError, ToolResult
from roma_toolkits.formats.notes import NOTE
from roma_toolkits.formats.sheets import Sheet, read_sheets
from roma_toolkits.paths import Place, Places

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection as Connection

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xlsx", ".xlsm", ".parquet")
MAX_ROWS = 50_000
MAX_CHARACTERS = 10_000_000
_PLAIN_TYPES = re.compile(r"BOOLEAN|U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\([\d, ]+\)")


class Table(NamedTuple):
    names: list[str]
    place: Place
    parquet: str
    notes: list[str]


class Catalogue(NamedTuple):
    tables: list[Table]
    problems: list[str]
    names: list[str]


def connect() -> "Connection":
    import duckdb

    return duckdb.connect(
        config={
            "memory_limit": "1GB",
            "threads": min(4, os.cpu_count() or 1),
            "temp_directory": "",
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "allow_persistent_secrets": False,
            "python_enable_replacements": False,
        }
    )


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def to_parquet(sheet: Sheet) -> bytes:
    with tempfile.TemporaryDirectory() as folder, connect() as connection:
        rows, parquet = Path(folder, "rows.csv"), Path(folder, "rows.parquet")
        with rows.open("w", encoding="utf-8", errors="replace", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(range(len(sheet.columns)))
            writer.writerows(zip(*(column.values for column in sheet.columns.values()), strict=True))
        connection.sql(
            "FROM read_csv($path, columns = $columns, header = true, auto_detect = false, delim = ',', quote = '\"',"
            " escape = '\"', new_line = '\\r\\n', max_line_size = 16000000, buffer_size = 32000000)",
            params={"path": str(rows), "columns": {name: column.type for name, column in sheet.columns.items()}},
        ).write_parquet(str(parquet))
        return parquet.read_bytes()


def catalogue(folder: Path, cache: Path, sql: str | None) -> Catalogue:
    """The tables that `sql` may mean, or all. Each file is converted to Parquet in `cache` once."""
    files = _files(folder)
    text = unicodedata.normalize("NFC", sql or "").lower()
    everything = sql is None or re.search(r"\bshow\b|information_schema|duckdb_(tables|columns)", text)
    found = Catalogue([], [], list(files))
    for name, place in files.items():
        if everything or name in text or place.name.lower() in text:
            try:
                found.tables.extend(_tables(name, place, cache, set(files)))
            except ToolError as error:
                found.problems.append(f"{place.name} is not a table. {error}")
    return found


def describe(found: Catalogue) -> str:
    blocks = []
    with connect() as connection:
        for table in found.tables:
            relation = connection.read_parquet(_literal(table.parquet))
            columns = ", ".join(f"{_shown(n)} {t}" for n, t in zip(relation.columns, relation.types, strict=True))
            heading = f"{_shown(table.names[0])} ({table.place.name}, {len(relation):,} rows): {columns}"
            blocks.append("\n".join([heading, *(f"{NOTE}{note}." for note in table.notes)]))
    return "\n".join([*blocks, *found.problems]) or "The workspace has no CSV, JSON, xlsx or Parquet file."


def query(found: Catalogue, sql: str) -> ToolResult:
    import duckdb

    with connect() as connection:
        try:
            used = _used(connection, found.tables, sql)
            for table in used:
                name, *aliases = map(identifier, table.names)
                connection.execute(f"CREATE TABLE {name} AS FROM read_parquet(?)", [_literal(table.parquet)])
                for alias in aliases:
                    connection.execute(f"CREATE VIEW IF NOT EXISTS {alias} AS FROM {name}")
            connection.execute(
                "SET TimeZone = 'UTC'; SET enable_external_access = false; SET lock_configuration = true"
            )
            relation = connection.sql(unicodedata.normalize("NFC", sql))
            if relation is None:
                raise ToolError("That gives no rows, and nothing is kept between queries. End with a SELECT.")
            names = _unique(relation.columns)
            plain = [_PLAIN_TYPES.fullmatch(str(kind)) for kind in relation.types]
            casts = ", ".join(f"#{i}" if keep else f"#{i}::VARCHAR" for i, keep in enumerate(plain, 1))
            rows = relation.project(casts).limit(MAX_ROWS + 1).fetchall()
        except duckdb.Error as error:
            message = str(error)[:1500]
            if isinstance(error, duckdb.PermissionException):
                message = "SQL reaches only the workspace's tables, and no other file or address."
            elif isinstance(error, duckdb.OutOfMemoryException):
                message = "Stopped at the memory limit. Ask for something smaller."
            notes = [f"{NOTE}{note}." for table in found.tables for note in table.notes][:10]
            tables = f"Tables: {', '.join(map(_shown, found.names[:50])) or '(there are none)'}."
            raise ToolError("\n".join([*found.problems, message, tables, *notes])) from None
    if len(rows) > MAX_ROWS or sum(len(str(cell)) for row in rows for cell in row) > MAX_CHARACTERS:
        raise ToolError(
            f"The result is over {MAX_ROWS:,} rows or {MAX_CHARACTERS:,} characters. Aggregate, or add LIMIT."
        )
    records: list[Any] = [dict(zip(names, map(_value, row), strict=True)) for row in rows]
    notes = [f"{NOTE}{table.names[0]}: {note}." for table in used for note in table.notes][:20]
    text = "\n".join([*notes, render(names, [list(record.values()) for record in records]), f"(rows: {len(rows):,})"])
    sources = {table.place.name: table.place.source() for table in used}
    return ToolResult(text=text, data=records, sources=list(sources.values()))


def render(names: list[str], rows: list[list[Any]]) -> str:
    def cell(value: Any) -> str:
        return "NULL" if value is None else str(value).replace("|", "\\|").replace("\n", "\\n")

    return "\n".join(" | ".join(map(cell, row)) for row in [names, *rows])


def _files(folder: Path) -> dict[str, Place]:
    """Files that share a stem are all named by their whole path, so that a new file never takes over a name."""
    places = [place for place in Places(folder).walk() if place.path.suffix.lower() in SUFFIXES]
    stems = [_slug(Path(place.name).stem) for place in places]
    counts = Counter(stems)
    names = [stem if counts[stem] == 1 else _slug(place.name) for stem, place in zip(stems, places, strict=True)]
    return dict(zip(_unique(names), places, strict=True))


def _tables(name: str, place: Place, cache: Path, taken: set[str]) -> Iterator[Table]:
    if place.path.suffix.lower() == ".parquet":
        import duckdb

        try:
            with connect() as connection:
                connection.read_parquet(_literal(str(place.path)))
        except duckdb.Error:
            raise ToolError("It is not valid Parquet. Export it again.") from None
        yield Table([name, place.name], place, str(place.path), [])
        return
    index = cache / hashlib.sha256(f"{place.name} {place.stamp()}".encode()).hexdigest()
    if not index.exists():
        entries = []
        for number, (title, sheet) in enumerate(read_sheets(place.content(), place.path.suffix.lower()).items()):
            parquet = Path(f"{index}-{os.getpid()}-{number}.parquet")
            parquet.write_bytes(to_parquet(sheet))
            entries.append((title, str(parquet), sheet.notes))
        draft = index.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(entries))
        draft.replace(index)
    entries = json.loads(index.read_text())
    names = _unique([*taken, *(f"{name}_{_slug(title)}" for title, _, _ in entries)])[len(taken) :]
    for number, (_, path, notes) in enumerate(entries):
        if number:
            yield Table([names[number]], place, path, notes)
        elif len(entries) > 1:
            others = f"This is {names[0]}, the largest table in {place.name}, which also has {', '.join(names[1:])}"
            yield Table([name, names[0], place.name], place, path, [others, *notes])
        else:
            yield Table([name, place.name], place, path, notes)


def _used(connection: "Connection", tables: list[Table], sql: str) -> list[Table]:
    """The tables that the query's syntax tree names. Where it does not tell, all candidates."""
    [(tree,)] = connection.execute("SELECT json_serialize_sql(?)", [unicodedata.normalize("NFC", sql)]).fetchall()
    named = {json.loads(name).lower() for name in re.findall(r'"table_name":("(?:[^"\\]|\\.)*")', tree)}
    return [table for table in tables if named & {name.lower() for name in table.names}] or tables


def _literal(path: str) -> str:
    return re.sub(r"[*?\[]", r"[\g<0>]", path)  # DuckDB takes a path for a pattern.


def _slug(name: str) -> str:
    return re.sub(r"\W+", "_", unicodedata.normalize("NFC", name).lower()).strip("_") or "unnamed"


def _shown(name: str) -> str:
    return name if name.isidentifier() else identifier(name)


def _unique(names: list[str]) -> list[str]:
    unique: dict[str, None] = {}
    for name in names:
        candidate, copies = name, 1
        while candidate in unique:
            candidate = f"{name}_{(copies := copies + 1)}"
        unique[candidate] = None
    return list(unique)


def _value(value: Any) -> Any:
    if isinstance(value, Decimal):
        if value == value.to_integral():
            return int(value)
        return float(value) if Decimal(str(float(value))) == value else str(value)
    if isinstance(value, float):
        return float(f"{value:.15g}") if math.isfinite(value) else str(value)
    return value
