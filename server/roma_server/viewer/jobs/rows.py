"""A for_each's table as it stands, put together from its items' results while the others are still being done."""

import json
from base64 import b64encode
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Any

from anyio import to_thread

from roma_engine import Result, RomaError, Subtask, ToolError
from roma_engine.errors import NotFound
from roma_engine.history.tree import Node, read_shape
from roma_engine.loop.for_each.gather import status_of_item
from roma_engine.loop.for_each.items import name_of, subtask_id
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.store import Store
from roma_engine.text.json_replies import unwrap_list
from roma_engine.text.strings import shorten
from roma_engine.text.templates import as_text
from roma_engine.values.tables import Record, Table
from roma_engine.values.tasks import Item
from roma_server.contract.results import Json
from roma_server.service.replies.state import mime_type

MOST_ROWS = 100_000  # That the page is sent. A download has them all.
LONGEST_CELL = 1000  # Characters that the page is sent. The row's node, and a download, have it whole.
_LISTS_REMEMBERED = 8
_OF_TEXT = {"type": "object", "properties": {"result": {"type": "string"}}}

_lists: dict[tuple[str, str], list[Item]] = {}
"""By run and node. A list's result holds every item's content and never changes, so it is read only once."""


@dataclass(frozen=True)
class _Gathered:
    name: str
    table: Table
    statuses: Counter[str]
    """Of the items, each of which may have several rows."""
    reasons: dict[str, str]
    """What is wrong with a row, by its node."""


async def tables(store: Store, run: RunRecord) -> list[Json]:
    """The for_each nodes whose items have been planned."""
    nodes = await read_shape(store, run)
    parents = {node.parent for node in nodes.values()}
    return [{"node_id": node.id, "name": node.key} for node in nodes.values() if node.is_each and node.id in parents]


async def rows(store: Store, run: RunRecord, node_id: str) -> Json:
    gathered = await _gather(store, run, node_id)
    table = gathered.table
    shown = await to_thread.run_sync(lambda: [list(map(shown_cell, row)) for row in table.rows[:MOST_ROWS]])
    return {
        "columns": [{"name": name, "type": kind} for name, kind in table.columns.items()],
        "rows": shown,
        "omitted": len(table.rows) - len(shown),
        "statuses": gathered.statuses,
        "reasons": gathered.reasons,
    }


async def download(store: Store, run: RunRecord, node_id: str, form: str) -> Json:
    """Every row as a file. It travels inside JSON, since a host hands the page nothing else."""
    gathered = await _gather(store, run, node_id)
    notes: Sequence[str] = ()
    if form == "csv":
        content = (await to_thread.run_sync(gathered.table.as_csv)).encode("utf-8-sig")  # Excel needs the mark.
    elif form == "xlsx":
        content, notes = await _workbook(gathered)
    else:
        raise RomaError("A table is downloaded as csv or xlsx.")
    name = f"{gathered.name.replace('/', '_')}.{form}"
    return {"name": name, "mime_type": mime_type(name), "base64": b64encode(content).decode(), "notes": list(notes)}


def shown_cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    return shorten(as_text(value), LONGEST_CELL)


async def _gather(store: Store, run: RunRecord, node_id: str) -> _Gathered:
    nodes = await read_shape(store, run)
    node = nodes.get(node_id)
    if node is None or not node.is_each:
        raise NotFound(f"Node {node_id!r} has no table of rows. Only a for_each has one.")
    # This is read first, so that an item which ends meanwhile is not taken for one that was left out.
    is_over = run.final or await store.has_result(run.id, node.id)
    items = await _listed(store, run, nodes, node)
    results = await store.child_results(run.id, node.id)
    return await to_thread.run_sync(_tabulate, nodes, node, items, results, "skipped" if is_over else "pending")


def _tabulate(
    nodes: Mapping[str, Node], parent: Node, items: Sequence[Item], steps: Sequence[Step], status_of_undone: str
) -> _Gathered:
    outputs = {step.node_id: step.output for step in steps}
    # A sample that was revised has its items twice, and the later ones stand.
    child_ids = {node.key: node.id for node in nodes.values() if node.parent == parent.id}
    template = Subtask(id=parent.key, goal=parent.goal)
    pairs = [(item, child_ids.pop(subtask_id(template, index), None)) for index, item in enumerate(items)]
    pairs += [(Item(name=key), child_id) for key, child_id in child_ids.items()]

    records = []
    reasons = {}
    for item, child_id in pairs:
        if child_id is None or child_id not in outputs:
            records.append(Record(item.name, child_id, status_of_undone, None))
            continue
        result = Result.model_validate_json(outputs[child_id])
        value = {"result": result.text or None} if parent.schema is None else result.data
        records.append(Record(item.name, child_id, status_of_item(item, result), value))
        if result.gaps:
            reasons[child_id] = shorten(result.gaps[0].reason, LONGEST_CELL)
    table = Table.of(_OF_TEXT if parent.schema is None else parent.schema, records)
    return _Gathered(parent.key, table, Counter(record.status for record in records), reasons)


async def _listed(store: Store, run: RunRecord, nodes: Mapping[str, Node], node: Node) -> list[Item]:
    """A for_each's items, without their contents. Over one that still works, they are that one's items."""
    source = nodes.get(node.list_id)
    if source is None:
        return []
    key = (run.id, source.id)
    if key in _lists:
        return _lists[key]
    step = await store.step(run.id, source.id, "result")
    if step is None or step.state != "done":
        return await _listed(store, run, nodes, source)
    items = await to_thread.run_sync(_items_in, step.output)
    if len(_lists) >= _LISTS_REMEMBERED:
        del _lists[next(iter(_lists))]
    _lists[key] = items
    return items


def _items_in(output: str) -> list[Item]:
    result = Result.model_validate_json(output)
    if result.items is not None:
        return [Item(name=item.name, is_partial=item.is_partial) for item in result.items]
    values = unwrap_list(result.data)
    if not isinstance(values, list):
        return []
    return [Item(name=name_of(value)) for value in values]


async def _workbook(gathered: _Gathered) -> tuple[bytes, Sequence[str]]:
    # These load the libraries for SQL and Excel, which a page that only watches never needs.
    from roma_toolkits.isolated import isolated
    from roma_toolkits.report.tables import Rows
    from roma_toolkits.report.workbook import write_workbook

    table = gathered.table
    kinds = list(table.columns.values())
    cells = await to_thread.run_sync(lambda: [list(map(_workbook_cell, row, kinds)) for row in table.rows])
    try:
        output = await isolated(write_workbook, {gathered.name: Rows(list(table.columns), cells)})
    except ToolError as error:
        raise RomaError(f"{error} A CSV file has no such limit.") from None
    return output.content, output.notes


def _workbook_cell(value: Any, kind: str) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if kind == "date" and value:
        with suppress(ValueError):  # What a model wrote in place of a date stays text.
            return date.fromisoformat(value)
    return value
