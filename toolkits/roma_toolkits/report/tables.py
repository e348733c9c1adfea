"""A query's rows with their types. The data toolkit gives a model dates as text, which a workbook cannot use."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from roma_engine import Source, ToolError
from roma_toolkits.data.catalogue import Table, load_catalogue
from roma_toolkits.data.database import connect, escape_glob, identifier, unique_names
from roma_toolkits.data.sql import describe_tables

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection as Connection

_MAX_ERROR_CHARACTERS = 1_500
_NATIVE_TYPES = re.compile(r"BOOLEAN|U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\([\d, ]+\)|DATE|TIME")


class Rows(NamedTuple):
    columns: list[str]
    rows: Sequence[Sequence[Any]]
    notes: Sequence[str] = ()
    sources: Sequence[Source] = ()


def select(workspace: Path, cache: Path, sql: str, max_rows: int) -> Rows:
    import duckdb

    sql = unicodedata.normalize("NFC", sql)
    catalogue = load_catalogue(workspace, cache, sql)
    tables = [table for table in catalogue.tables if _is_named(table, sql)]
    try:
        with connect() as connection:
            _load_and_lock(connection, tables)
            columns, rows = _fetch(connection, sql, max_rows + 1)
    except duckdb.PermissionException:
        raise ToolError("SQL reaches only the workspace's tables, and no other file or address.") from None
    except duckdb.Error as error:
        # A leaf that writes has no tool to list the tables, so the error does.
        known = describe_tables(catalogue if tables else load_catalogue(workspace, cache, None))
        raise ToolError(f"{str(error)[:_MAX_ERROR_CHARACTERS]}\nTables:\n{known}") from None
    if len(rows) > max_rows:
        raise ToolError(f"The query gives over {max_rows:,} rows. Aggregate, or add LIMIT.")
    notes = [f"{table.name}: {note}" for table in tables for note in table.notes]
    return Rows(columns, rows, notes, [table.file.source() for table in tables])


def _is_named(table: Table, sql: str) -> bool:
    names = "|".join(re.escape(name) for name in (table.name, *table.aliases))
    return bool(re.search(rf"(?<!\w)({names})(?!\w)", sql, re.IGNORECASE))


def _load_and_lock(connection: "Connection", tables: list[Table]) -> None:
    """Copy the tables into memory, and then cut the connection off from files and the network."""
    for table in tables:
        name = identifier(table.name)
        connection.execute(f"CREATE TABLE {name} AS FROM read_parquet(?)", [escape_glob(table.parquet)])
        for alias in set(table.aliases) - {table.name}:
            connection.execute(f"CREATE VIEW IF NOT EXISTS {identifier(alias)} AS FROM {name}")
    connection.execute("SET TimeZone = 'UTC'; SET enable_external_access = false; SET lock_configuration = true")


def _fetch(connection: "Connection", sql: str, limit: int) -> tuple[list[str], list[Any]]:
    relation = connection.sql(sql)
    if relation is None:
        raise ToolError("That gives no rows. End with a SELECT.")
    columns = [f"#{position}{_cast(str(kind))}" for position, kind in enumerate(relation.types, 1)]
    return unique_names(relation.columns), relation.project(", ".join(columns)).limit(limit).fetchall()


def _cast(kind: str) -> str:
    """A cell has no time zone, and holds no list or structure."""
    if kind.startswith("TIMESTAMP") and not kind.endswith("]"):
        return "::TIMESTAMP"
    return "" if _NATIVE_TYPES.fullmatch(kind) else "::VARCHAR"
