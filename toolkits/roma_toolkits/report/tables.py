"""A query's rows with their types. The data toolkit gives a model dates as text, which a workbook cannot use."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from roma_engine import Source, ToolError
from roma_toolkits.data.catalogue import load_catalogue
from roma_toolkits.data.database import connect, unique_names
from roma_toolkits.data.sql import describe_tables, open_query

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation as Relation

_MAX_ERROR_CHARACTERS = 1_500
_NATIVE_TYPES = re.compile(r"BOOLEAN|U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\([\d, ]+\)|DATE|TIME")


class Rows(NamedTuple):
    columns: list[str]
    rows: Sequence[Sequence[Any]]
    notes: Sequence[str] = ()
    sources: Sequence[Source] = ()


def select(workspace: Path, cache: Path, sql: str, max_rows: int) -> Rows:
    import duckdb

    catalogue = load_catalogue(workspace, cache, sql)
    try:
        with connect() as connection:
            relation, tables = open_query(connection, catalogue, sql)
            columns, rows = _fetch(relation, max_rows + 1)
    except duckdb.PermissionException:
        raise ToolError("SQL reaches only the workspace's tables, and no other file or address.") from None
    except duckdb.Error as error:
        # A leaf that writes has no tool to list the tables, so the error does.
        known = describe_tables(catalogue if catalogue.tables else load_catalogue(workspace, cache, None))
        raise ToolError(f"{str(error)[:_MAX_ERROR_CHARACTERS]}\nTables:\n{known}") from None
    if len(rows) > max_rows:
        raise ToolError(f"The query gives over {max_rows:,} rows. Aggregate, or add LIMIT.")
    notes = [f"{table.name}: {note}" for table in tables for note in table.notes]
    return Rows(columns, rows, notes, [table.file.source() for table in tables])


def _fetch(relation: "Relation", limit: int) -> tuple[list[str], list[Any]]:
    columns = [f"#{position}{_cast(str(kind))}" for position, kind in enumerate(relation.types, 1)]
    return unique_names(relation.columns), relation.project(", ".join(columns)).limit(limit).fetchall()


def _cast(kind: str) -> str:
    """A cell has no time zone, and holds no list or structure."""
    if kind.startswith("TIMESTAMP") and not kind.endswith("]"):
        return "::TIMESTAMP"
    return "" if _NATIVE_TYPES.fullmatch(kind) else "::VARCHAR"
