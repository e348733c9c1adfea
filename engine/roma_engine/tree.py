"""A run's tree, read from its journal."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from anyio import to_thread

from roma_engine.spec import ROOT
from roma_engine.storage.records import USAGE, RunRecord, Step
from roma_engine.storage.store import Store

SHAPING = "state = 'done' AND outcome <> 'error' AND role IN ('plan', 'override')"
"""The steps from which the shape of a tree follows."""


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
    return int(match[1]) if (match := re.match(r"round(\d+)/", path)) else 0


def shape(goal: str, steps: Iterable[Step]) -> dict[str, Node]:
    """The nodes by id, each before its children. `steps` are those that meet SHAPING."""
    nodes = {ROOT: Node(ROOT, "root", goal)}
    ids: dict[str, dict[str, str]] = {}
    for step in sorted(steps, key=lambda step: (step.node_id.count("."), round_of(step.path))):
        output = json.loads(step.output)
        if step.role == "override":
            nodes[step.node_id].goal = output.get("goal") or nodes[step.node_id].goal
            continue
        nodes[step.node_id].note = output.get("note") or nodes[step.node_id].note
        entries: list[dict[str, Any]] = output.get("subtasks", [])
        known, number = ids.setdefault(step.node_id, {}), round_of(step.path)
        known.update((entry["id"], f"{step.node_id}.{n}") for n, entry in enumerate(entries, output.get("first", 1)))
        listed = {entry.get("for_each") for entry in entries}
        for entry in entries:
            key, needs = entry["id"], [known[key] for key in entry.get("depends_on", ())]
            nodes[known[key]] = Node(
                known[key], key, entry["goal"], entry.get("kind", "think"), needs, number, key in listed
            )
    return dict(sorted(nodes.items(), key=lambda item: [int(part) for part in item[0].split(".")]))


async def read_tree(store: Store, run: RunRecord) -> dict[str, Node]:
    """The nodes with their status, timing and usage.

    A node is pending, running, waiting (for someone), stopped (unfinished in a run that nobody works on), or has a
    result: completed, partial, failed or skipped.
    """
    rows = await store.database.read(
        "SELECT node_id, min(CASE WHEN role IN ('result', 'override', 'files') THEN NULL ELSE started END),"
        " max(CASE WHEN role = 'result' THEN ended END), max(CASE WHEN role = 'result' THEN outcome END),"
        f" count(CASE WHEN state = 'waiting' THEN 1 END), {', '.join(f'sum({name})' for name in USAGE)}"
        " FROM steps WHERE run_id = ? GROUP BY node_id",
        (run.id,),
    )
    steps = await store.steps(run.id, SHAPING)

    def build() -> dict[str, Node]:
        nodes = shape(run.goal, steps)
        unfinished = "waiting" if run.idle else "running" if run.owned else "stopped"
        for node_id, started, ended, outcome, waiting, *usage in rows:
            node = nodes[node_id]
            node.started, node.ended, node.usage = started or ended, ended, tuple(map(float, usage))
            node.status = outcome or ("waiting" if waiting else unfinished if started else "pending")
        return nodes

    return await to_thread.run_sync(build)
