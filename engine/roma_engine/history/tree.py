"""A run's tree, read from its journal."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from anyio import to_thread

from roma_engine.storage.queries import NodeTotals
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.store import Store
from roma_engine.values.spec import ROOT

SHAPING_ROLES = ("plan", "override")
"""The roles of the steps from which the shape of a tree follows."""


@dataclass(slots=True)
class Node:
    id: str
    key: str
    goal: str
    kind: str = "think"
    depends_on: list[str] = field(default_factory=list)
    round: int = 1
    """The parent's round that added this node."""
    is_list: bool = False
    """A sibling is done for each of its items."""
    is_each: bool = False
    """It is done for each of a sibling's items."""
    list_id: str = ""
    """That sibling's node id."""
    is_call: bool = False
    schema: dict[str, Any] | None = None
    """Its subtask's output_schema."""
    note: str = ""
    status: str = "pending"
    started: float | None = None
    ended: float | None = None
    usage: tuple[float, ...] = ()
    """This node's own calls, in the order of USAGE."""

    @property
    def parent(self) -> str:
        return self.id.rpartition(".")[0]


def round_of(path: str) -> int:
    """The round that a step belongs to; 0 if none."""
    match = re.match(r"round(\d+)/", path)
    return int(match[1]) if match else 0


def shape(goal: str, steps: Iterable[Step]) -> dict[str, Node]:
    """The nodes by id, each before its children. `steps` are the successful ones of SHAPING_ROLES."""
    nodes = {ROOT: Node(ROOT, "root", goal)}
    child_ids: dict[str, dict[str, str]] = defaultdict(dict)  # By parent, and then by the subtask's id in its plan.
    for step in sorted(steps, key=lambda step: (step.node_id.count("."), round_of(step.path))):
        node = nodes.get(step.node_id)
        if node is None:
            continue  # A rerun has kept the step for a plan that is yet to be accepted.
        output = json.loads(step.output)
        if step.role == "override":
            node.goal = output.get("goal") or node.goal
            continue
        node.note = output.get("note") or node.note
        for child in _children(step, output, child_ids[node.id]):
            nodes[child.id] = child
    return {node_id: nodes[node_id] for node_id in sorted(nodes, key=_position)}


def _children(step: Step, plan: dict[str, Any], ids: dict[str, str]) -> Iterator[Node]:
    entries = plan.get("subtasks", [])
    for number, entry in enumerate(entries, plan.get("first", 1)):
        ids[entry["id"]] = f"{step.node_id}.{number}"
    lists = {entry.get("for_each") for entry in entries}
    round_number = round_of(step.path)
    for entry in entries:
        yield Node(
            id=ids[entry["id"]],
            key=entry["id"],
            goal=entry["goal"],
            kind=entry.get("kind", "think"),
            depends_on=[ids[key] for key in entry.get("depends_on", ()) if key in ids],
            round=round_number,
            is_list=entry["id"] in lists,
            is_each="for_each" in entry,
            list_id=ids.get(entry.get("for_each"), ""),
            is_call="arguments" in entry,
            schema=entry.get("output_schema"),
        )


def result_schema(nodes: Mapping[str, Node], node: Node) -> dict[str, Any] | None:
    """What a result that a person writes for a node below the root must satisfy."""
    parent = nodes[node.parent]
    if parent.is_each:
        return parent.schema
    if node.schema is not None and not node.is_each:
        return node.schema
    return {"type": "array"} if node.is_list else None


def _position(node_id: str) -> list[int]:
    return [int(part) for part in node_id.split(".")]


@lru_cache(maxsize=4)
def _cached_shape(goal: str, steps: tuple[tuple[str, str, str, str], ...]) -> dict[str, Node]:
    return shape(goal, (Step(node_id, path, role, output=output) for node_id, path, role, output in steps))


async def read_shape(store: Store, run: RunRecord) -> Mapping[str, Node]:
    """The nodes without their state. A watched run's shape is worked out again only when a plan is added."""
    steps = await store.finished_steps(run.id, *SHAPING_ROLES)
    hashable = tuple((step.node_id, step.path, step.role, step.output) for step in steps)
    return await to_thread.run_sync(_cached_shape, run.goal, hashable)


async def read_states(store: Store, run: RunRecord, nodes: Sequence[Node]) -> list[Node]:
    """These nodes with their status, timing and usage.

    A node is pending, running, waiting (for someone), stopped (unfinished in a run that nobody works on), or has a
    result: completed, partial, failed or skipped.
    """
    found = await store.node_totals(run.id, [node.id for node in nodes])

    def with_state(node: Node) -> Node:
        totals = found.get(node.id)
        if totals is None:
            return node
        started = totals.started or totals.ended
        return replace(node, status=_status(run, totals), started=started, ended=totals.ended, usage=totals.usage)

    return await to_thread.run_sync(list, map(with_state, nodes))


def _status(run: RunRecord, totals: NodeTotals) -> str:
    if totals.outcome:
        return totals.outcome
    if totals.waiting:
        return "waiting"
    if not totals.started:
        return "pending"
    if run.idle:
        return "waiting"
    return "running" if run.owned else "stopped"


async def read_tree(store: Store, run: RunRecord) -> dict[str, Node]:
    nodes = list((await read_shape(store, run)).values())
    return {node.id: node for node in await read_states(store, run, nodes)}
