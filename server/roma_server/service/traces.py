"""The journal as pages of a trace: runs, a run's nodes, or a node's steps."""

import json
import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any

from roma_engine import RomaError, Usage
from roma_engine.errors import NotFound
from roma_engine.history.tree import Node, read_shape, read_states
from roma_engine.storage.records import USAGE, RunRecord, Step
from roma_engine.storage.store import Store
from roma_engine.text.strings import head, shorten, size
from roma_server.contract.caller import Caller
from roma_server.service.state import LARGEST_RESULT, summary, usage_of

ROOM = LARGEST_RESULT - 1000  # The rest is for a page's own fields.
RUNS_A_PAGE = 30
MOST_NODES_A_PAGE = 500
MOST_DEPENDENCIES = 200  # In one node's entry. Its parent's plan step has them all.
Page = dict[str, Any]


def moment(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def _bad_cursor() -> RomaError:
    return RomaError("That cursor is not from this trace. Pass next_cursor as it came, or leave cursor out.")


async def runs_page(store: Store, caller: Caller, cursor: str | None, is_attended: Callable[[RunRecord], bool]) -> Page:
    before = None
    if cursor:
        if not (match := re.fullmatch(r"(\d+\.\d+):(\w+)", cursor)):
            raise _bad_cursor()
        before = (float(match[1]), match[2])
    runs = await store.recent_runs(caller=None if caller.admin else caller.name, before=before, limit=RUNS_A_PAGE + 1)
    entries = [
        await summary(store, run, kept=is_attended(run))
        | {"goal": shorten(run.goal, 200), "started_at": moment(run.started)}
        for run in runs[:RUNS_A_PAGE]
    ]
    entries = _take(entries)
    last = runs[len(entries) - 1] if len(runs) > len(entries) else None
    return {"runs": entries, "next_cursor": last and f"{last.started!r}:{last.id}"}


def runs_text(page: Page) -> str:
    lines = [
        f"{run['run_id']}  {run['started_at'][:16]}  {run['status']:<14} "
        f"{run['progress']['done']}/{run['progress']['total']}  {_one_line(run['goal'], 80)}"
        for run in page["runs"]
    ]
    return "\n".join(lines) or "There are no runs yet."


def node_entry(node: Node) -> Page:
    seconds = node.ended - node.started if node.ended and node.started else 0.0
    return {
        "id": node.id,
        "key": node.key,
        "goal": shorten(node.goal, 1000),
        "kind": node.kind,
        "status": node.status,
        "depends_on": node.depends_on[:MOST_DEPENDENCIES],
        "started_at": moment(node.started),
        "ended_at": moment(node.ended),
        "usage": usage_of(Usage.model_validate(dict(zip(USAGE, node.usage, strict=False))), seconds),
    } | ({"note": shorten(node.note, 600)} if node.note else {})


def node_line(node: Node) -> str:
    after = f" (after {', '.join(node.depends_on[:10])})" if node.depends_on else ""
    note = f" - {_one_line(node.note, 300)}" if node.note else ""
    return f"{'  ' * node.id.count('.')}{node.id} [{node.status}] {_one_line(node.goal, 200)}{after}{note}"


def _mermaid_lines(node: Node) -> str:
    def name(node_id: str) -> str:
        return "n" + node_id.replace(".", "_")

    label = re.sub(r"[^\w .,?'-]", lambda match: f"#{ord(match[0])};", _one_line(node.goal, 60))
    lines = [f'  {name(node.id)}["{node.id} {label} ({node.status})"]']
    lines += [f"  {name(node.parent)} --> {name(node.id)}"] if node.parent else []
    return "\n".join(lines + [f"  {name(other)} -.-> {name(node.id)}" for other in node.depends_on[:MOST_DEPENDENCIES]])


async def nodes_page(store: Store, run: RunRecord, form: str, cursor: str | None) -> Page:
    tree = await read_shape(store, run)
    if cursor and cursor not in tree:
        raise _bad_cursor()
    nodes = list(tree.values())[list(tree).index(cursor) + 1 if cursor else 0 :]
    render: dict[str, Callable[[Node], Any]] = {"json": node_entry, "text": node_line, "mermaid": _mermaid_lines}
    entries = _take(map(render[form], await read_states(store, run, nodes[:MOST_NODES_A_PAGE])))
    header = ["flowchart TD"] if form == "mermaid" and not cursor else []
    body = {"nodes": entries} if form == "json" else {"text": "\n".join([*header, *entries])}
    return body | {"next_cursor": nodes[len(entries) - 1].id if len(entries) < len(nodes) else None}


def step_entry(step: Step) -> Page:
    """A step without its inputs and output."""
    entry = {"path": step.path, "role": step.role, "state": "failed" if step.outcome == "error" else step.state}
    timing = {"started_at": moment(step.started), "ended_at": moment(step.ended)}
    usage = usage_of(step.usage or Usage(), step.ended - step.started if step.ended else 0.0)
    return {
        **entry,
        "model": step.model or None,
        **timing,
        "usage": usage,
        "files": [shorten(name, 100) for name in step.files][:20],
    }


async def find_node(store: Store, run: RunRecord, node_id: str) -> Node:
    if node := (await read_shape(store, run)).get(node_id):
        return (await read_states(store, run, [node]))[0]
    raise NotFound(f"Node {node_id!r} was not found. get_trace with only this run_id lists the nodes.")


async def node_page(store: Store, run: RunRecord, node_id: str, cursor: str | None) -> Page:
    """The node's result, then its steps. The cursor is an item's number and an offset in it.

    A step that is too long for a page comes in pieces: `inputs` and `output` are then parts of their JSON text, and
    `offset` says where the piece starts.
    """
    if not (match := re.fullmatch(r"(\d{1,9}):(\d{1,12})", cursor or "0:0")):
        raise _bad_cursor()
    index, offset = int(match[1]), int(match[2])
    node = await find_node(store, run, node_id)
    steps = sorted(await store.node_steps(run.id, node_id), key=lambda step: step.role == "result")
    result = json.loads(steps[-1].output) if steps and steps[-1].role == "result" else {}
    text = result.pop("text", None)
    page: Page = {"node": node_entry(node), "result": None, "steps": [], "next_cursor": None}
    room = ROOM - size(page)
    if index == 0:
        page["result"] = text and head(text[offset : offset + room], room)
        if text and (end := offset + len(page["result"])) < len(text):
            return page | {"next_cursor": f"0:{end}"}
        index, offset, room = 1, 0, room - size(page["result"])
    whole_page = ROOM - size(page["node"]) - 100
    for number, listed in enumerate(steps[index - 1 :], index):
        step = await store.step(run.id, node_id, listed.path, inputs=True) or listed
        inputs, output = (
            step.inputs or "null",
            json.dumps(result, ensure_ascii=False) if step.role == "result" else step.output or "null",
        )
        entry = step_entry(step)
        small = len(inputs) + len(output) < whole_page
        whole = entry | {"inputs": json.loads(inputs), "output": json.loads(output)} if small else None
        if whole and size(whole) <= whole_page and not offset:
            if size(whole) > room:
                return page | {"next_cursor": f"{number}:0"}
            entry = whole
        else:
            if room < size(entry) + 1000:
                return page | {"next_cursor": f"{number}:{offset}"}
            piece = head((inputs + output)[offset : offset + room], room - size(entry) - 100)
            split = max(len(inputs) - offset, 0)
            entry |= {"offset": offset, "inputs": piece[:split], "output": piece[split:]}
            if (offset := offset + len(piece)) < len(inputs) + len(output):
                return page | {"steps": [*page["steps"], entry], "next_cursor": f"{number}:{offset}"}
        page["steps"].append(entry)
        offset, room = 0, room - size(entry) - 2
    return page


def node_text(page: Page) -> str:
    """A page of a node for a person, with prompts and replies as they were written."""
    node = page["node"]
    parts = [f"{node['id']} [{node['status']}] {node['goal']}", *([page["result"]] if page["result"] else [])]
    for step in page["steps"]:
        parts.append(f"--- {step['path']} ({', '.join(filter(None, [step['role'], step['model'], step['state']]))})")
        parts += [f"[{side}]\n{_plain(step[side])}" for side in ("inputs", "output") if step[side]]
    return "\n\n".join(parts)


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        return "\n".join(f"{key}: {_plain(inner)}" for key, inner in value.items() if inner not in ("", [], {}))
    return "\n".join(map(_plain, value)) if isinstance(value, list) else str(value)


def _take(entries: Iterable[Any]) -> list[Any]:
    taken, room = [], ROOM
    for entry in entries:
        if (room := room - size(entry) - 2) < 0:
            break
        taken.append(entry)
    return taken


def _one_line(text: str, length: int) -> str:
    return shorten(" ".join(text[: length * 4].split()), length)
