"""The journal as pages of a trace: runs, a run's nodes, or a node's steps."""

import json
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, TypeVar

from roma_engine import RomaError, Usage
from roma_engine.errors import NotFound
from roma_engine.history.reuse import Provenance
from roma_engine.history.tree import Node, read_shape, read_states
from roma_engine.storage.records import USAGE, RunRecord, Step
from roma_engine.storage.store import Store
from roma_engine.text.strings import head, shorten
from roma_server.contract import results
from roma_server.contract.caller import Caller
from roma_server.contract.results import Json
from roma_server.runner import Runner
from roma_server.service.replies.fitting import COMMA, LARGEST_RESULT, clipped, weight
from roma_server.service.replies.state import reported_usage, summary

ROOM = LARGEST_RESULT - 1000  # The rest is for a page's own fields.
RUNS_A_PAGE = 30
MOST_NODES_A_PAGE = 500
MOST_DEPENDENCIES = 200  # In one node's entry. Its parent's plan step has them all.
MOST_FILES = 20  # In one step's entry.
_FIELD_NAMES = 100  # Room for the JSON keys around what is measured.
_SMALLEST_PIECE = 1000  # With less room than this, a long step starts on the next page.

Page = Json
Entry = TypeVar("Entry", bound=results.Output | str)


def moment(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


# The list of runs. Its cursor is the start and id of the last run shown.


async def runs_page(store: Store, runner: Runner, caller: Caller, cursor: str | None, query: str) -> results.RunList:
    before = None
    if cursor:
        started, run_id = _parse_cursor(r"(\d+\.\d+):(\w+)", cursor)
        before = (float(started), run_id)
    runs = await store.recent_runs(caller=caller.only_runs_of, before=before, query=query, limit=RUNS_A_PAGE + 1)

    entries = _as_many_as_fit([await listed_run(store, runner, run) for run in runs[:RUNS_A_PAGE]])

    if len(entries) == len(runs):
        return results.RunList(runs=entries, next_cursor=None)
    last = runs[len(entries) - 1]
    return results.RunList(runs=entries, next_cursor=f"{last.started!r}:{last.id}")


async def listed_run(store: Store, runner: Runner, run: RunRecord) -> results.ListedRun:
    fields = dict(await summary(store, runner, run))
    fields.update(goal=shorten(run.goal, 200), started_at=moment(run.started))
    return results.ListedRun(**fields)


def runs_text(page: results.RunList, *, is_search: bool) -> str:
    lines = []
    for run in page.runs:
        minute = run.started_at[: len("2026-01-31T12:00")]
        progress = f"{run.progress.done}/{run.progress.total}"
        lines.append(f"{run.run_id}  {minute}  {run.status:<14} {progress}  {_one_line(run.goal, 80)}")
    if lines:
        return "\n".join(lines)
    return "No run's goal or answer has those words." if is_search else "There are no runs yet."


# A run's nodes. The cursor is the id of the last node shown.


async def nodes_page(store: Store, run: RunRecord, format: str, cursor: str | None) -> Page:
    tree = await read_shape(store, run)
    remaining = list(tree.values())
    if cursor:
        if cursor not in tree:
            raise _bad_cursor()
        remaining = remaining[list(tree).index(cursor) + 1 :]
    nodes = await read_states(store, run, remaining[:MOST_NODES_A_PAGE])

    page = results.TracePage(next_cursor=None)
    if format == "json":
        page.nodes = _as_many_as_fit(map(_reported_node, nodes))
        shown = len(page.nodes)
    else:
        render = _mermaid_lines if format == "mermaid" else node_line
        lines = _as_many_as_fit(map(render, nodes))
        shown = len(lines)
        if format == "mermaid" and not cursor:
            lines.insert(0, "flowchart TD")
        page.text = "\n".join(lines)
    if shown < len(remaining):
        page.next_cursor = remaining[shown - 1].id
    return page.as_json()


def node_entry(node: Node) -> Json:
    return _reported_node(node).as_json()


def _reported_node(node: Node) -> results.Node:
    seconds = node.ended - node.started if node.ended and node.started else 0.0
    usage = Usage.model_validate(dict(zip(USAGE, node.usage, strict=False)))  # A pending node has no amounts.
    entry = results.Node(
        id=node.id,
        key=node.key,
        goal=clipped(shorten(node.goal, 1000), 3000),
        kind=node.kind,
        status=node.status,  # type: ignore[arg-type, unused-ignore]  # The model checks it.
        depends_on=node.depends_on[:MOST_DEPENDENCIES],
        started_at=moment(node.started),
        ended_at=moment(node.ended),
        usage=reported_usage(usage, seconds),
    )
    if node.note:
        entry.note = clipped(shorten(node.note, 600), 1800)
    return entry


def node_line(node: Node) -> str:
    indent = "  " * node.id.count(".")
    line = f"{indent}{node.id} [{node.status}] {_one_line(node.goal, 200)}"
    if node.depends_on:
        line += f" (after {', '.join(node.depends_on[:10])})"
    if node.note:
        line += f" - {_one_line(node.note, 300)}"
    return line


def _mermaid_lines(node: Node) -> str:
    name = _mermaid_name(node.id)
    # Anything that Mermaid might read as syntax becomes a numeric entity.
    label = re.sub(r"[^\w .,?'-]", lambda match: f"#{ord(match[0])};", _one_line(node.goal, 60))
    lines = [f'  {name}["{node.id} {label} ({node.status})"]']
    if node.parent:
        lines.append(f"  {_mermaid_name(node.parent)} --> {name}")
    for dependency in node.depends_on[:MOST_DEPENDENCIES]:
        lines.append(f"  {_mermaid_name(dependency)} -.-> {name}")
    return "\n".join(lines)


def _mermaid_name(node_id: str) -> str:
    return "n" + node_id.replace(".", "_")


# One node. The cursor is an item's number and an offset in it: item 0 is the result's text, and the steps follow.


async def find_node(store: Store, run: RunRecord, node_id: str) -> Node:
    tree = await read_shape(store, run)
    if node_id not in tree:
        raise NotFound(f"Node {node_id!r} was not found. get_trace with only this run_id lists the nodes.")
    [node] = await read_states(store, run, [tree[node_id]])
    return node


async def node_page(store: Store, run: RunRecord, node_id: str, cursor: str | None) -> Page:
    """The node's result, then its steps.

    A step that is too long for a page comes in pieces: `inputs` and `output` are then parts of their JSON text, and
    `offset` says where the piece starts.
    """
    first, offset = map(int, _parse_cursor(r"(\d{1,9}):(\d{1,12})", cursor or "0:0"))
    entry = _reported_node(await find_node(store, run, node_id))
    await _add_provenance(store, run, entry)
    page = _NodePage(entry)
    steps = await store.node_steps(run.id, node_id)
    steps.sort(key=lambda step: step.role == "result")

    if first == 0:
        stopped_at = page.add_result(_result_text(steps), offset)
        if stopped_at is not None:
            return page.finish(next_cursor=f"0:{stopped_at}")
        first = 1
        offset = 0
    for number, listed in enumerate(steps[first - 1 :], first):
        step = await store.step(run.id, node_id, listed.path, inputs=True)
        stopped_at = page.add_step(step or listed, offset)
        if stopped_at is not None:
            return page.finish(next_cursor=f"{number}:{stopped_at}")
        offset = 0
    return page.finish(next_cursor=None)


async def _add_provenance(store: Store, run: RunRecord, entry: results.Node) -> None:
    """Say where to look, if the node's own steps do not hold the call that gave its result."""
    step = await store.step(run.id, entry.id, "result", inputs=True)
    if step is None:
        return
    provenance = Provenance.model_validate_json(step.inputs or "{}")
    if provenance.answered_in:
        entry.answered_in = provenance.answered_in
    if provenance.reused_from:
        entry.reused_from = provenance.reused_from


class _NodePage:
    """A page being filled. The `add` methods return None, or if the page is full the offset to go on from."""

    def __init__(self, entry: results.Node) -> None:
        self._page = results.TracePage(node=entry, result=None, steps=[], next_cursor=None)
        self._room = ROOM - weight(self._page.as_json())
        self._room_when_empty = ROOM - weight(entry.as_json()) - _FIELD_NAMES

    def add_result(self, text: str | None, offset: int) -> int | None:
        if text is not None:
            self._page.result = head(text[offset : offset + self._room], self._room, weight)
            end = offset + len(self._page.result)
            if end < len(text):
                return end
        self._room -= weight(self._page.result)
        return None

    def add_step(self, step: Step, offset: int) -> int | None:
        about = _step_summary(step)
        inputs = step.inputs or "null"
        output = _output_shown(step)
        if offset == 0 and len(inputs) + len(output) < self._room_when_empty:
            whole = results.Step(**dict(about), inputs=json.loads(inputs), output=json.loads(output))
            needed = weight(whole.as_json())
            if needed <= self._room_when_empty:
                if needed > self._room:
                    return 0  # The next page can take it whole.
                self._append(whole)
                return None
        return self._add_piece(about, inputs, output, offset)

    def _add_piece(self, about: results.StepSummary, inputs: str, output: str, offset: int) -> int | None:
        room = self._room - weight(about.as_json())
        if room < _SMALLEST_PIECE:
            return offset
        text = inputs + output
        piece = head(text[offset : offset + self._room], room - _FIELD_NAMES, weight)
        inputs_left = max(len(inputs) - offset, 0)
        self._append(results.Step(**dict(about), offset=offset, inputs=piece[:inputs_left], output=piece[inputs_left:]))
        end = offset + len(piece)
        return end if end < len(text) else None

    def _append(self, step: results.Step) -> None:
        self._page.steps.append(step)
        self._room -= weight(step.as_json()) + COMMA

    def finish(self, next_cursor: str | None) -> Page:
        self._page.next_cursor = next_cursor
        return self._page.as_json()


def _result_text(steps: Iterable[Step]) -> str | None:
    for step in steps:
        if step.role == "result":
            text: str | None = json.loads(step.output).get("text")
            return text
    return None


def _output_shown(step: Step) -> str:
    """The step's output as JSON text. A result's `text` is left out, since the page has it already."""
    if step.role != "result":
        return step.output or "null"
    result = json.loads(step.output)
    result.pop("text", None)
    return json.dumps(result, ensure_ascii=False)


def step_entry(step: Step) -> Json:
    """A step without its inputs and output."""
    return _step_summary(step).as_json()


def _step_summary(step: Step) -> results.StepSummary:
    seconds = step.ended - step.started if step.ended else 0.0
    return results.StepSummary(
        path=step.path,
        role=step.role,
        state="failed" if step.outcome == "error" else step.state,
        model=step.model or None,
        started_at=moment(step.started) or "",
        ended_at=moment(step.ended),
        usage=reported_usage(step.usage or Usage(), seconds),
        files=[clipped(name, 150) for name in list(step.files)[:MOST_FILES]],
    )


def node_text(page: Page) -> str:
    """A page of a node for a person, with prompts and replies as they were written."""
    node = page["node"]
    parts = [f"{node['id']} [{node['status']}] {node['goal']}"]
    if "answered_in" in node:
        parts.append(f"Answered in a batch, whose call is among the steps of node {node['answered_in']}.")
    if "reused_from" in node:
        parts.append(f"Reused from {node['reused_from']}.")
    if page["result"]:
        parts.append(page["result"])
    for step in page["steps"]:
        facts = [step[name] for name in ("role", "model", "state") if step[name]]
        parts.append(f"--- {step['path']} ({', '.join(facts)})")
        for side in ("inputs", "output"):
            if step[side]:
                parts.append(f"[{side}]\n{_plain_text(step[side])}")
    return "\n\n".join(parts)


def _plain_text(value: Any) -> str:
    if isinstance(value, dict):
        return "\n".join(f"{key}: {_plain_text(inner)}" for key, inner in value.items() if inner not in ("", [], {}))
    if isinstance(value, list):
        return "\n".join(map(_plain_text, value))
    return str(value)


def _as_many_as_fit(entries: Iterable[Entry]) -> list[Entry]:
    taken = []
    room = ROOM
    for entry in entries:
        sent = entry.as_json() if isinstance(entry, results.Output) else entry
        room -= weight(sent) + COMMA
        if room < 0:
            break
        taken.append(entry)
    return taken


def _one_line(text: str, length: int) -> str:
    start = text[: length * 4]  # Enough even if most of it is white space, and quick for a huge goal.
    return shorten(" ".join(start.split()), length)


def _parse_cursor(pattern: str, cursor: str) -> tuple[str, ...]:
    match = re.fullmatch(pattern, cursor)
    if not match:
        raise _bad_cursor()
    return match.groups()


def _bad_cursor() -> RomaError:
    return RomaError("That cursor is not from this trace. Pass next_cursor as it came, or leave cursor out.")
