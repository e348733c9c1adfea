"""Runs as a person at a terminal sees them. Text from models and tools can move no cursor and set no colour."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import anyio

from roma_engine.calls.check import CHECK_TOOL
from roma_engine.history.tree import Node, read_tree
from roma_engine.loop.repository.deliver import APPLY_TOOL, PATCH_FILE
from roma_engine.storage.records import RunRecord
from roma_engine.storage.store import Store

MARKS = {
    "pending": ("·", "dim"),
    "running": ("▶", "cyan"),
    "waiting": ("?", "yellow"),
    "stopped": ("■", "yellow"),
    "completed": ("✓", "green"),
    "partial": ("◐", "yellow"),
    "failed": ("✗", "red"),
    "skipped": ("-", "dim"),
}
MOST_SOURCES = 30  # That are printed under an answer. --json has them all.
MOST_GAPS = 20
MOST_FILES = 20
LONGEST_TREE_GOAL = 400  # Characters: wider than any terminal.
REDRAW_FACTOR = 10  # Drawing takes at most one part in this many of the time, so a huge tree is drawn less often.
PROGRESS_BAR_WIDTH = 20
SPEED_SECONDS = 300  # The time left follows the pace of this long, since batches end in bursts.
NEXT_STEPS = {
    "needs_approval": "Next: roma-mcp approve {run_id} {pending_id}   (or with --decision revise or reject)",
    "needs_input": "No model is set, so the run asks you. Next: roma-mcp respond {run_id} {pending_id} 'TEXT'\n"
    "Or set ROMA_MODEL to a provider/model, then: roma-mcp solve --run-id {run_id}",
    "interrupted": "To resume: roma-mcp solve --run-id {run_id}",
    "running": "To go on: roma-mcp solve --run-id {run_id}",
    "partial": "To redo the gaps: roma-mcp rerun {run_id}",
}
QUESTIONS = {CHECK_TOOL: "Run this check?", APPLY_TOOL: "Apply these changes?"}
DECISIONS: dict[str, Literal["approve", "reject"]] = {"y": "approve", "yes": "approve", "n": "reject", "no": "reject"}
# Control characters other than tab and newline, and the marks that reverse the direction of text.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def inert(text: str) -> str:
    """Control characters spelled out, as JSON spells them."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return " ".join(text.split())


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def dollars(cost: float | None) -> str:
    return "cost unknown" if cost is None else f"${cost:.4f}"


def say(text: str, *, aside: bool = False) -> None:
    """Print the result to stdout, and anything about it to stderr."""
    print(inert(text), file=sys.stderr if aside else sys.stdout, flush=True)


def say_json(value: Any) -> None:
    say(json.dumps(value, ensure_ascii=False, indent=2))


@contextmanager
def live_tree(store: Store) -> Iterator[Any]:
    """Yields a progress callback that keeps the run's tree and a bar on stderr, or None if that is no terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
    from rich.text import Text

    console = Console(stderr=True)
    bar = Progress(
        BarColumn(bar_width=PROGRESS_BAR_WIDTH),
        TextColumn("{task.completed} of {task.total} nodes done, {task.description},"),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=console,
        speed_estimate_period=SPEED_SECONDS,
    )
    bar_task = bar.add_task("", total=1)
    next_draw = 0.0

    def line(node: Node) -> Text:
        indent = "  " * node.id.count(".")
        goal = inert(one_line(node.goal[:LONGEST_TREE_GOAL]))
        return Text.assemble(
            indent, MARKS[node.status], (f" {node.id} ", "dim"), goal, no_wrap=True, overflow="ellipsis"
        )

    async def draw(run: RunRecord) -> None:
        nonlocal next_draw
        started = anyio.current_time()
        spent = "cost unknown" if run.usage.unpriced_calls else f"{dollars(run.usage.cost_usd)} so far"
        bar.update(bar_task, total=run.nodes, completed=run.done, description=spent)
        if started < next_draw and not run.settled:
            live.refresh()
            return
        tree = await read_tree(store, run)
        lines = [line(node) for node in _nodes_that_fit(list(tree.values()), console.height)]
        live.update(Group(*lines, bar), refresh=True)
        next_draw = started + REDRAW_FACTOR * (anyio.current_time() - started)

    with Live(console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as live:
        yield draw


def _nodes_that_fit(nodes: list[Node], height: int) -> list[Node]:
    """The nodes for a terminal of this height, in their order. Those at work are the last to be left out."""
    room = max(height - 3, 5)  # The count and the prompt need lines too.
    active_first = sorted(nodes, key=lambda node: node.status not in ("running", "waiting"))
    shown = {node.id for node in active_first[:room]}
    return [node for node in nodes if node.id in shown]


def show(state: dict[str, Any]) -> None:
    """Print a run's answer, or what it waits for, to stdout, and the rest of its result to stderr."""
    if state["answer"]:
        say(state["answer"])
    if diff := _diff_to_show(state):
        say(diff)
    for approval in state["approvals"]:
        say(describe_approval(approval))
    for request in state["requests"]:
        say(_describe_request(request))
    say("\n".join(["", *_notes(state), _status_line(state), _next_step(state)]), aside=True)


def _diff_to_show(state: dict[str, Any]) -> str:
    """A repository's patch, when it is up for approval or the run has ended with gaps."""
    is_offered = any(approval.get("tool") == APPLY_TOOL for approval in state["approvals"])
    has_gaps = state["status"] == "partial"
    paths = [artifact["path"] for artifact in state["artifacts"] if artifact["name"] == PATCH_FILE]
    if not paths or not (is_offered or has_gaps):
        return ""
    return Path(paths[0]).read_bytes().decode(errors="replace")


def ask_about_repository(state: dict[str, Any]) -> Literal["approve", "reject"] | None:
    """What a person at a terminal decides on the check or patch that was just shown. None leaves the run waiting."""
    tools = [approval.get("tool") for approval in state["approvals"]]
    if len(tools) != 1 or tools[0] not in QUESTIONS or not (sys.stdin.isatty() and sys.stdout.isatty()):
        return None
    try:
        return DECISIONS.get(input(f"{QUESTIONS[tools[0]]} y, n, or Enter to decide later: ").strip().lower())
    except EOFError:
        return None


def show_work(result: dict[str, Any]) -> None:
    """Print what a worker is to read to stdout, and what to do next to stderr."""
    if result["shared"]:
        say(f"{result['shared']}\n")
    for request in result["requests"]:
        say(_describe_request(request))
    say(f"Worker {result['worker']}. {result['next']}", aside=True)
    for request in result["requests"][:1]:
        say(f"Next: roma-mcp work {result['run_id']} --worker {result['worker']} {request['id']} 'TEXT'", aside=True)


def _describe_request(request: dict[str, Any]) -> str:
    return f"=== Request {request['id']} ({request['role']}) ===\n{request['prompt']}\n"


def _notes(state: dict[str, Any]) -> Iterator[str]:
    for number, source in enumerate(state["sources"][:MOST_SOURCES], 1):
        remark = "" if source["cited"] else " (found, not cited)"
        yield f"[{number}] {source['title']} {source['uri']}{remark}"
    for gap in state["gaps"][:MOST_GAPS]:
        yield f"Gap at {gap['node_id']} ({gap['goal'][:80]}): {gap['reason']}"
    for artifact in state["artifacts"][:MOST_FILES]:
        yield f"File: {artifact['path']}"
    for warning in state["warnings"]:
        yield f"Warning: {warning}"
    if state["error"]:
        yield f"Error: {state['error']['message']}"


def _status_line(state: dict[str, Any]) -> str:
    status = state["status"]
    if state["verified"]:
        status += f", verified by {state['verified_by']}"
    elif state["verified"] is False:
        status += ", rejected by the verifier"
    usage = state["usage"]
    calls = counted(usage["model_calls"], "model call")
    spent = f"{calls}, {dollars(usage['cost_usd'])}, {usage['seconds']:.1f} s"
    return f"Run {state['run_id']}: {status}. {spent}."


def _next_step(state: dict[str, Any]) -> str:
    pending = state["approvals"] or state["requests"]
    if state["status"] == "needs_input" and not pending:
        return f"Its requests are for workers. To be one: roma-mcp work {state['run_id']}"
    advice = NEXT_STEPS.get(state["status"], "To see each step: roma-mcp trace {run_id}")
    return advice.format(run_id=state["run_id"], pending_id=pending[0]["id"] if pending else "")


def describe_approval(approval: dict[str, Any]) -> str:
    lines = [f"=== Approval {approval['id']} ({approval['kind']}) ===", approval["goal"]]
    lines += map(_subtask_line, approval.get("subtasks", ()))
    if "tool" in approval:
        lines.append(f"{approval['tool']} {json.dumps(approval['arguments'], ensure_ascii=False, indent=2)}")
    lines += [approval[key] for key in ("result", "note") if key in approval]
    if estimate := approval.get("estimate"):
        cost = "" if estimate.get("cost_usd") is None else f" and ${estimate['cost_usd']:.2f}"
        lines.append(f"About {estimate['model_calls']} model calls{cost}. {estimate['note']}")
    return "\n".join(lines) + "\n"


def _subtask_line(subtask: dict[str, Any]) -> str:
    line = f"  {subtask['id']} [{subtask['kind']}] {subtask['goal']}"
    if subtask["depends_on"]:
        line += f" (after {', '.join(subtask['depends_on'])})"
    if subtask["executors"]:
        line += f" with {', '.join(subtask['executors'])}"
    if "arguments" in subtask:
        line += f" {json.dumps(subtask['arguments'], ensure_ascii=False)}"
    return line
