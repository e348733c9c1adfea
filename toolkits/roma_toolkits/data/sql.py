"""Queries over a catalogue's tables, and their results as text. This runs in a worker process."""

import json
import math
import re
import unicodedata
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cache
from typing import TYPE_CHECKING, Any

from roma_engine import ToolError, ToolResult
from roma_toolkits.data.catalogue import Catalogue, Table
from roma_toolkits.data.database import connect, escape_glob, identifier, unique_names
from roma_toolkits.formats.notes import note_line
from roma_toolkits.paths import Mask

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection as Connection
    from duckdb import DuckDBPyRelation as Relation

MAX_ROWS = 50_000
MAX_CHARACTERS = 10_000_000

_MAX_NOTES = 20
_MAX_NOTES_IN_ERROR = 10
_MAX_NAMES_IN_ERROR = 50
_MAX_ERROR_CHARACTERS = 1_500
_JSON_TYPES = re.compile(r"BOOLEAN|U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\([\d, ]+\)")
_TABLE_IN_SYNTAX_TREE = re.compile(r'"table_name":("(?:[^"\\]|\\.)*")')


def describe_tables(catalogue: Catalogue) -> str:
    lines = []
    with connect() as connection:
        for table in catalogue.tables:
            relation = connection.read_parquet(escape_glob(table.parquet))
            types = zip(relation.columns, relation.types, strict=True)
            columns = ", ".join(f"{_as_typed(name)} {kind}" for name, kind in types)
            lines.append(f"{_as_typed(table.name)} ({table.file.name}, {len(relation):,} rows): {columns}")
            lines += map(note_line, table.notes)
    return "\n".join(lines + catalogue.problems) or "The workspace has no CSV, JSON, xlsx or Parquet file."


def run_query(catalogue: Catalogue, sql: str, mask: Mask) -> ToolResult:
    import duckdb

    with connect() as connection:
        try:
            relation, tables = open_query(connection, catalogue, sql)
            names, rows = fetch(relation, MAX_ROWS)
        except duckdb.Error as error:
            raise ToolError(_explain(error, catalogue, mask)) from None
    if len(rows) > MAX_ROWS or sum(len(str(cell)) for row in rows for cell in row) > MAX_CHARACTERS:
        raise ToolError(
            f"The result is over {MAX_ROWS:,} rows or {MAX_CHARACTERS:,} characters. Aggregate, or add LIMIT."
        )
    return _result(names, rows, tables)


def open_query(connection: "Connection", catalogue: Catalogue, sql: str) -> tuple["Relation", list[Table]]:
    """The query's result, still to be fetched, and the tables that it reads."""
    tables = _tables_named(connection, catalogue.tables, sql)
    _load_and_lock(connection, tables)
    # Text is normalised as a file is converted, so the query must match that. Exact tables keep every form.
    if not any(table.is_exact for table in tables):
        sql = unicodedata.normalize("NFC", sql)
    relation = connection.sql(sql)
    if relation is None:
        raise ToolError("That gives no rows, and nothing is kept between queries. End with a SELECT.")
    return relation, tables


def render(names: list[str], rows: list[list[Any]]) -> str:
    """A table as lines of cells parted by `|`."""
    return "\n".join(" | ".join(map(_render_cell, row)) for row in [names, *rows])


def _render_cell(value: Any) -> str:
    if value is None:
        return "NULL"
    return str(value).replace("|", "\\|").replace("\n", "\\n")


def _tables_named(connection: "Connection", tables: list[Table], sql: str) -> list[Table]:
    """The tables that the query's syntax tree names. Where it does not tell, all candidates."""
    [(tree,)] = connection.execute("SELECT json_serialize_sql(?)", [sql]).fetchall()
    named = {unicodedata.normalize("NFC", json.loads(name)).lower() for name in _TABLE_IN_SYNTAX_TREE.findall(tree)}
    used = []
    for table in tables:
        if any(unicodedata.normalize("NFC", name).lower() in named for name in (table.name, *table.aliases)):
            used.append(table)
    return used or tables


def _load_and_lock(connection: "Connection", tables: list[Table]) -> None:
    """Copy the tables into memory, and then cut the connection off from files and the network."""
    for table in tables:
        name = identifier(table.name)
        connection.execute(f"CREATE TABLE {name} AS FROM read_parquet(?)", [escape_glob(table.parquet)])
        for alias in table.aliases:
            if alias != table.name:
                connection.execute(f"CREATE VIEW IF NOT EXISTS {identifier(alias)} AS FROM {name}")
    connection.execute("SET TimeZone = 'UTC'; SET enable_external_access = false; SET lock_configuration = true")


def fetch(relation: "Relation", limit: int) -> tuple[list[str], list[Any]]:
    """The column names and at most one row over the limit. Types that JSON lacks come as text."""
    columns = []
    for position, kind in enumerate(relation.types, 1):
        cast = "" if _JSON_TYPES.fullmatch(str(kind)) else "::VARCHAR"
        columns.append(f"#{position}{cast}")
    rows = relation.project(", ".join(columns)).limit(limit + 1).fetchall()
    return unique_names(relation.columns), rows


def _explain(error: Exception, catalogue: Catalogue, mask: Mask) -> str:
    """DuckDB's error, with what the model needs to mend its query."""
    import duckdb

    if isinstance(error, duckdb.PermissionException):
        message = "SQL reaches only the workspace's tables, and no other file or address."
    elif isinstance(error, duckdb.OutOfMemoryException):
        message = "Stopped at the memory limit. Ask for something smaller."
    else:
        message = mask(str(error))[:_MAX_ERROR_CHARACTERS]
    names = ", ".join(map(_as_typed, catalogue.all_names[:_MAX_NAMES_IN_ERROR])) or "(there are none)"
    notes = [note_line(note) for table in catalogue.tables for note in table.notes]
    return "\n".join([*catalogue.problems, message, f"Tables: {names}.", *notes[:_MAX_NOTES_IN_ERROR]])


def _result(names: list[str], rows: list[Any], tables: list[Table]) -> ToolResult:
    values = [list(map(json_value, row)) for row in rows]
    records: list[Any] = [dict(zip(names, row, strict=True)) for row in values]
    notes = [note_line(f"{table.name}: {note}") for table in tables for note in table.notes]
    if len(notes) > _MAX_NOTES:
        notes[_MAX_NOTES:] = [note_line(f"{len(notes) - _MAX_NOTES} more notes are listed by data__tables")]
    text = "\n".join([*notes, render(names, values), f"(rows: {len(rows):,})"])
    sources = {table.file.name: table.file.source() for table in tables}
    return ToolResult(text=text, data=records, sources=list(sources.values()))


def json_value(value: Any) -> Any:
    if isinstance(value, Decimal):
        if value == value.to_integral():
            return int(value)
        fits_a_float = Decimal(str(float(value))) == value
        return float(value) if fits_a_float else str(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            return str(value)
        return float(f"{value:.15g}")  # The digits after these are binary noise, as in 0.30000000000000004.
    if isinstance(value, date | time | timedelta):
        return str(value)
    return value


def _as_typed(name: str) -> str:
    """A name as a query must spell it."""
    return name if name.isidentifier() and name.lower() not in _reserved_words() else identifier(name)


@cache
def _reserved_words() -> set[str]:
    sql = "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category IN ('reserved', 'type_function')"
    with connect() as connection:
        return {word for (word,) in connection.execute(sql).fetchall()}
