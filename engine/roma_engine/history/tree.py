"""A run's tree, read from its journal."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from anyio import to_thread

from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.store import Store
from roma_engine.values.spec import ROOT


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
    is_each: bool = False
    is_call: bool = False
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
        if step.node_id not in nodes:  # A rerun has kept it for a plan that is yet to be accepted.
            continue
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
                known[key],
                key,
                entry["goal"],
                entry.get("kind", "think"),
                needs,
                number,
                key in listed,
                "for_each" in entry,
                "arguments" in entry,
            )
    return dict(sorted(nodes.items(), key=lambda item: [int(part) for part in item[0].split(".")]))


@lru_cache(maxsize=4)
def _shape(goal: str, steps: tuple[tuple[str, str, str, str], ...]) -> dict[str, Node]:
    return shape(goal, (Step(node_id, path, role, output=output) for node_id, path, role, output in steps))


async def read_shape(store: Store, run: RunRecord) -> Mapping[str, Node]:
    """The nodes without their state. A watched run's shape is worked out again only when a plan is added."""
    steps = await store.finished_steps(run.id, "plan", "override")
    return await to_thread.run_sync(_shape, run.goal, tuple((s.node_id, s.path, s.role, s.output) for s in steps))


async def read_states(store: Store, run: RunRecord, nodes: Sequence[Node]) -> list[Node]:
    """These nodes with their status, timing and usage.

    A node is pending, running, waiting (for someone), stopped (unfinished in a run that nobody works on), or has a
    result: completed, partial, failed or skipped.
    """
    found = await store.node_totals(run.id, [node.id for node in nodes])
    unfinished = "waiting" if run.idle else "running" if run.owned else "stopped"

    def with_state(node: Node) -> Node:
        if node.id not in found:
            return node
        totals = found[node.id]
        status = totals.outcome or ("waiting" if totals.waiting else unfinished if totals.started else "pending")
        return replace(
            node, status=status, started=totals.started or totals.ended, ended=totals.ended, usage=totals.usage
        )

    return await to_thread.run_sync(list, map(with_state, nodes))


async def read_tree(store: Store, run: RunRecord) -> dict[str, Node]:
    nodes = list((await read_shape(store, run)).values())
    return {node.id: node for node in await read_states(store, run, nodes)}
