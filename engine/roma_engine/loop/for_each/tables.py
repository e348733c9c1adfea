"""Saving a for_each's table in the workspace, and describing it to the nodes that come later."""

import re
import unicodedata
from collections import Counter
from pathlib import PurePosixPath

from anyio import to_thread
from pydantic import BaseModel

from roma_engine.loop.node import Node
from roma_engine.runtime.run import Run
from roma_engine.storage.records import Step
from roma_engine.storage.workspace import REFERENCES
from roma_engine.values.tables import Table, markdown
from roma_engine.values.tasks import SQL_TOOL, Result

ROWS_SHOWN = 5
MOST_ROWS_SHOWN_WHOLE = 12
LONGEST_NAME = 60
_FILE_NAME = re.compile(rf"[^\W_][\w-]{{0,{LONGEST_NAME - 1}}}")
TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")


class _Saved(BaseModel):
    name: str


async def save(node: Node, table: Table, statuses: Counter[str]) -> Result:
    run = node.run

    async def write(step: Step) -> _Saved:
        name = _claim_name(node)
        await run.workspace.write(step, f"{name}.csv", (await to_thread.run_sync(table.as_csv)).encode())
        await run.workspace.write(step, f"{REFERENCES}/tables/{name}.json", table.as_json().encode())
        return _Saved(name=name)

    name = (await node.at("aggregate/table").step("table", _Saved, write)).name
    rows = table.as_objects()
    counts = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
    columns = ", ".join(f"{column} ({kind})" for column, kind in table.columns.items())
    result = Result(text=f'The table "{name}" ({name}.csv) has {len(rows):,} rows, for {statuses.total():,} items')
    result.text += f": {counts}.\nColumns: {columns}." if counts else f".\nColumns: {columns}."
    result.data = rows

    if not await run.toolbox.find(SQL_TOOL):
        result.text += f"\n\n{markdown(rows, longest_cell=None)}"  # With no SQL, later nodes must be shown it all.
        result.joined = True
        return result
    result.table = name
    if len(rows) > MOST_ROWS_SHOWN_WHOLE:
        result.text += f"\nThe first {ROWS_SHOWN} rows:\n\n{markdown(rows[:ROWS_SHOWN])}"
    elif rows:
        result.text += f"\n\n{markdown(rows)}"
    return result


def _claim_name(node: Node) -> str:
    """The subtask's id, with a number after it if an input file or another node's table has that name."""
    owners = node.run.cached(_table_owners)
    stem = node.task.subtask.id
    if not _FILE_NAME.fullmatch(stem):
        stem = _sql_name(stem)[:LONGEST_NAME]
    name = stem
    copies = 1
    while owners.setdefault(_sql_name(name), node.task.id) != node.task.id:
        copies += 1
        name = f"{stem}_{copies}"
    return name


def _table_owners(run: Run) -> dict[str, str]:
    """For each table's name in its plainest spelling, the node that has it."""
    inputs = [PurePosixPath(name) for name in run.spec.files]
    owners = {_sql_name(path.stem): "" for path in inputs if path.suffix.lower() in TABLE_SUFFIXES}
    for step in run.journal.recorded.values():
        if step.role == "table" and step.state == "done" and step.outcome != "error":
            owners[_sql_name(_Saved.model_validate_json(step.output).name)] = step.node_id
    return owners


def _sql_name(name: str) -> str:
    return re.sub(r"\W+", "_", unicodedata.normalize("NFC", name).lower()).strip("_") or "items"
