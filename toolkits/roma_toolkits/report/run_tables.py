"""A finished run's data and tables, as a workbook or a CSV file."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from roma_toolkits.data.database import identifier
from roma_toolkits.report.output import Output
from roma_toolkits.report.tables import Rows, select
from roma_toolkits.report.workbook import MAX_ROWS, write_workbook

TABLE_FILES = (".csv", ".tsv", ".parquet")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

Table = Rows | str
"""Its rows, or the name of a file in the workspace."""


def tables_in(data: Any) -> dict[str, Rows]:
    """A JSON value as tables. Each list of records in an object is a table, and its other fields are one row."""
    if data is None or data == []:
        return {}
    if not isinstance(data, dict):
        return {"data": _rows(data if isinstance(data, list) else [data])}
    tables = {}
    others = {}
    for name, value in data.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) and item for item in value):
            tables[name] = _rows(value)
        else:
            others[name] = value
    if others:
        tables[unused_name("data", tables)] = _rows([others])
    return tables


def unused_name(name: str, taken: Mapping[str, object]) -> str:
    while name in taken:
        name += "_"
    return name


def _rows(items: list[Any]) -> Rows:
    records = [item if isinstance(item, dict) and item else {"value": item} for item in items]
    columns = list(dict.fromkeys(name for record in records for name in record))
    return Rows(columns, [[_flat(record.get(name)) for name in columns] for record in records])


def _flat(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def as_workbook(workspace: Path, tables: Mapping[str, Table]) -> Output:
    return write_workbook({name: _load(workspace, table) for name, table in tables.items()})


def as_csv(workspace: Path, table: Table) -> Output:
    rows = _load(workspace, table)
    lines: list[Sequence[Any]] = [rows.columns, *rows.rows]
    file = io.StringIO()
    csv.writer(file).writerows([_csv_cell(value) for value in line] for line in lines)
    notes = list(rows.notes)
    if any(_looks_like_a_formula(value) for line in lines for value in line):
        notes.append("Text that a spreadsheet would run as a formula now starts with '. In .xlsx it stays as it is")
    return Output(file.getvalue().encode("utf-8-sig", errors="backslashreplace"), notes)  # Excel needs the mark.


def _load(workspace: Path, table: Table) -> Rows:
    if isinstance(table, Rows):
        return table
    with TemporaryDirectory(prefix="roma-tables-") as cache:
        return select(workspace, Path(cache), f"FROM {identifier(table)}", MAX_ROWS)


def _looks_like_a_formula(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_FORMULA_STARTS)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, bool):
        return json.dumps(value)
    return f"'{value}" if _looks_like_a_formula(value) else value
