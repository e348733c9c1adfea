"""DuckDB connections, names and Parquet files. This runs in a worker process."""

import json
import os
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from roma_engine import ToolError
from roma_toolkits.formats.sheets.sheet import Sheet

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection as Connection

_MAX_THREADS = 4


def connect() -> "Connection":
    """A database in memory that never spills to disk, loads extensions or sees Python's variables."""
    import duckdb

    return duckdb.connect(
        config={
            "memory_limit": "1GB",
            "threads": min(_MAX_THREADS, os.cpu_count() or 1),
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
    """The rows pass through a file, which DuckDB loads far faster than Python values. Each cell is text or null."""
    with tempfile.TemporaryDirectory() as folder, connect() as connection:
        rows = Path(folder, "rows.jsonl")
        parquet = Path(folder, "rows.parquet")
        with rows.open("w", encoding="utf-8", errors="replace") as file:
            for row in zip(*(column.values for column in sheet.columns.values()), strict=True):
                cells = [None if value is None else str(value) for value in row]
                file.write(json.dumps({"cells": cells}, ensure_ascii=False) + "\n")
        casts = []
        for position, (name, column) in enumerate(sheet.columns.items(), 1):
            casts.append(f"cells[{position}]::{column.type} AS {identifier(name)}")
        connection.sql(
            f"SELECT {', '.join(casts)} FROM read_json($path, columns = {{cells: 'VARCHAR[]'}},"
            " format = 'newline_delimited', maximum_object_size = 32000000)",
            params={"path": escape_glob(str(rows))},
        ).write_parquet(str(parquet))
        return parquet.read_bytes()


def check_parquet(path: Path) -> None:
    import duckdb

    try:
        with connect() as connection:
            connection.read_parquet(escape_glob(str(path)))
    except duckdb.Error:
        raise ToolError("It is not valid Parquet. Export it again.") from None


def escape_glob(path: str) -> str:
    """DuckDB takes every path for a pattern."""
    return re.sub(r"[*?\[]", r"[\g<0>]", path)


def unique_names(names: list[str]) -> list[str]:
    """The names in order, with _2, _3 and so on after repeats."""
    unique: dict[str, None] = {}
    for name in names:
        candidate = name
        copies = 1
        while candidate in unique:
            copies += 1
            candidate = f"{name}_{copies}"
        unique[candidate] = None
    return list(unique)
