"""What a run's table says about each labelled item, and how much of that is right."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from roma_engine import Item, Result, RomaError
from roma_engine.errors import unknown
from roma_engine.history.tree import Node
from roma_engine.loop.for_each.items import items_in
from roma_engine.storage.workspace import REFERENCES
from roma_engine.values.tables import OWN_COLUMNS
from roma_server.evaluation.jobs import OPERATOR
from roma_server.evaluation.tables.cells import is_right
from roma_server.evaluation.tables.labels import Example, Labelled, Labels, Shape
from roma_server.service.runs import Runs

Row = dict[str, Any]


@dataclass
class Mark:
    example: Example
    status: str
    run_id: str | None = None
    node_id: str | None = None
    given: list[Row] = field(default_factory=list)
    columns: dict[str, bool] = field(default_factory=dict)
    """Whether each is right. It is empty for an item that has not been done, which is neither right nor wrong."""
    is_right: bool = False


@dataclass(frozen=True)
class StoredTable:
    run_id: str
    shape: Shape
    rows: dict[str, list[Row]]
    """By item."""

    def mark(self, example: Example, columns: Sequence[str]) -> Mark:
        rows = self.rows.get(example.item.name, [])
        mark = Mark(example, "completed", self.run_id)  # An item whose value is an empty list has no row.
        if rows:
            mark.status = rows[0]["status"]
            mark.node_id = rows[0]["node_id"]
        if mark.status == "skipped":
            return mark
        mark.given = [{name: row.get(name) for name in columns} for row in rows]
        has_answer = mark.status != "failed"
        mark.columns = {name: has_answer and is_right(example.gold, rows, [name]) for name in columns}
        mark.is_right = has_answer and is_right(example.gold, rows, columns)
        return mark


async def table_names(runs: Runs, run_id: str) -> dict[str, str]:
    """The name of each of a run's tables, by the node that made it."""
    steps = await runs.store.finished_steps(run_id, "table")
    return {step.node_id: json.loads(step.output)["name"] for step in steps}


async def read_table(runs: Runs, run_id: str, name: str, *, has_lists: bool) -> StoredTable:
    stored = json.loads(await runs.file(OPERATOR, run_id, f"{REFERENCES}/tables/{name}.json"))
    names = [column["name"] for column in stored["columns"]]
    rows = defaultdict(list)
    for cells in stored["rows"]:
        rows[cells[0]].append(dict(zip(names, cells, strict=True)))
    return StoredTable(run_id, Shape(names[len(OWN_COLUMNS) :], has_lists), rows)


async def mark_run(runs: Runs, run_id: str, wanted: str | None, labels: Labels) -> tuple[Labelled, list[Mark]]:
    """Score a table of a run that is already there. Nothing is paid for."""
    run = await runs.get(OPERATOR, run_id)
    nodes = {name: node_id for node_id, name in (await table_names(runs, run.id)).items()}
    if not nodes:
        raise RomaError(f"Run {run.id} has no table. A for_each with an output_schema makes one, when it has finished.")
    name = choose_table(wanted, list(nodes))
    tree = await runs.tree(run)
    maker = tree[nodes[name]]
    table = await read_table(runs, run.id, name, has_lists=(maker.schema or {}).get("type") == "array")
    items = await _listed_items(runs, run.id, tree, maker)
    items |= {item: Item(name=item) for item in table.rows if item not in items}  # A person may add some to a plan.
    labelled = labels.tied_to(list(items.values()), table.shape)
    return labelled, [table.mark(example, labelled.columns) for example in labelled.examples]


def choose_table(wanted: str | None, names: Sequence[str]) -> str:
    if wanted is None and len(names) > 1:
        raise RomaError(f"There are several tables: {', '.join(names)}. Choose one with --table.")
    if wanted is not None and wanted not in names:
        raise RomaError(unknown("table", wanted, names))
    return wanted or names[0]


async def _listed_items(runs: Runs, run_id: str, tree: Mapping[str, Node], maker: Node) -> dict[str, Item]:
    """By name, the items of the list from which a table was made, through however many for_each."""
    source = maker
    while source.is_each:
        lists = [tree[node_id] for node_id in source.depends_on if tree[node_id].is_list]
        if not lists:
            return {}
        source = lists[-1]
    step = await runs.store.step(run_id, source.id, "result")
    items = items_in(Result.model_validate_json(step.output)) if step and step.output else None
    return {item.name: item for item in items or ()}
