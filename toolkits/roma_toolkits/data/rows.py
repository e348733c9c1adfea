"""A file's tables as records. This runs in a worker process."""

from typing import Any, NamedTuple

from roma_engine import ToolError
from roma_toolkits.data.database import connect, escape_glob
from roma_toolkits.data.kinds import DOCUMENTS, TABLES, NoTable, check_parquet_file, sheets_of
from roma_toolkits.data.sql import fetch, json_value
from roma_toolkits.formats.kinds.containers import ARCHIVES
from roma_toolkits.formats.sheets import LEFT_OUT
from roma_toolkits.formats.sheets.sheet import Sheet
from roma_toolkits.paths import AllowedPath


class Rows(NamedTuple):
    title: str
    records: list[dict[str, Any]]
    """Typed as SQL would give them."""
    cells: list[dict[str, Any]]
    """As they are written in the file."""
    notes: list[str]


def read_rows(file: AllowedPath, limit: int) -> list[Rows]:
    """Each table of the file, with at most one row over the limit. A .txt file is a list of lines."""
    if file.suffix == ".txt":
        lines = [{"text": line} for line in file.document().text.split("\n") if line.strip()][: limit + 1]
        return [Rows("", lines, lines, [])]
    if file.suffix not in (*TABLES, *DOCUMENTS, *ARCHIVES):
        raise ToolError(f"{file.name} is not a table. List it by file, page or chunk.")
    try:
        if file.suffix == ".parquet":
            return [_parquet_rows(file, limit)]
        sheets = sheets_of(file)
    except NoTable:
        raise
    except ToolError as error:
        raise ToolError(f"{file.name} is not a table. {error}") from None
    titles = sorted(title for title in sheets if not title.endswith(LEFT_OUT))
    if file.suffix in DOCUMENTS:
        titles.sort(key=int)
    return [_sheet_rows(title, sheets[title], limit) for title in titles]


def table_shapes(file: AllowedPath) -> list[tuple[str, list[str], int]]:
    """Each table's title, columns and number of rows."""
    if file.suffix == ".parquet":
        check_parquet_file(file)
        with connect() as connection:
            relation = connection.read_parquet(escape_glob(str(file.path)))
            return [("", relation.columns, len(relation))]
    sheets = sheets_of(file)
    return [(title, list(sheet.columns), sheet.length) for title, sheet in sheets.items() if LEFT_OUT not in title]


def _sheet_rows(title: str, sheet: Sheet, limit: int) -> Rows:
    names = list(sheet.columns)
    columns = [column.json_values(limit + 1) for column in sheet.columns.values()]
    records = [dict(zip(names, map(json_value, row), strict=True)) for row in zip(*columns, strict=True)]
    cells = [dict(zip(names, map(json_value, row), strict=True)) for row in sheet.rows[: limit + 1]]
    return Rows(title, records, cells, sheet.notes)


def _parquet_rows(file: AllowedPath, limit: int) -> Rows:
    check_parquet_file(file)
    with connect() as connection:
        names, rows = fetch(connection.read_parquet(escape_glob(str(file.path))), limit)
    records = [dict(zip(names, map(json_value, row), strict=True)) for row in rows]
    return Rows("", records, records, [])
