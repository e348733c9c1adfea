"""Runs as a person at a terminal sees them. Text from models and tools can move no cursor and set no colour."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import anyio

from roma_engine.history.tree import Node, read_tree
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
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def inert(text: str) -> str:
    """Control characters spelled out, as JSON spells them."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text.replace("\r\n", "\n"))


def dollars(cost: float | None) -> str:
    return "cost unknown" if cost is None else f"${cost:.4f}"


def say(text: str, *, aside: bool = False) -> None:
    """Print the result to stdout, and anything about it to stderr."""
    print(inert(text), file=sys.stderr if aside else sys.stdout, flush=True)


def say_json(value: Any) -> None:
    say(json.dumps(value, ensure_ascii=False, indent=2))


@contextmanager
def live_tree(store: Store) -> Iterator[Any]:
    """Yields a progress callback that keeps the run's tree drawn on stderr, or None if that is no terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console, Group
    from rich.live import Live
    from rich.text import Text

    console, due = Console(stderr=True), 0.0

    def line(node: Node) -> Text:
        goal = inert(" ".join(node.goal[:400].split()))
        parts = "  " * node.id.count("."), MARKS[node.status], (f" {node.id} ", "dim"), goal
        return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")

    async def draw(run: RunRecord) -> None:
        nonlocal due
        if (started := anyio.current_time()) < due and not run.settled:
            return
        nodes = list((await read_tree(store, run)).values())
        if len(nodes) > (room := max(console.height - 3, 5)):  # What is at work matters most.
            shown = {
                node.id for node in sorted(nodes, key=lambda node: node.status not in ("running", "waiting"))[:room]
            }
            nodes = [node for node in nodes if node.id in shown]
        live.update(Group(*map(line, nodes), Text(f"{run.done} of {run.nodes} nodes done", "dim")), refresh=True)
        due = started + 10 * (anyio.current_time() - started)  # A huge tree is drawn less often.

    with Live(console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as live:
        yield draw


def show(state: dict[str, Any]) -> None:
    run_id, usage = state["run_id"], state["usage"]
    if state["answer"]:
        say(state["answer"])
    for approval in state["approvals"]:
        say(describe_approval(approval))
    for request in state["requests"]:
        say(f"=== Request {request['id']} ({request['role']}) ===\n{request['prompt']}\n")
    notes = [f"[{number}] {source['title']} {source['uri']}" for number, source in enumerate(state["sources"][:30], 1)]
    notes += [f"Gap at {gap['node_id']} ({gap['goal'][:80]}): {gap['reason']}" for gap in state["gaps"][:20]]
    notes += [f"File: {artifact['path']}" for artifact in state["artifacts"][:20]]
    notes += [f"Error: {state['error']['message']}"] if state["error"] else []
    cost = dollars(usage["cost_usd"])
    spent = f"{usage['model_calls']} model calls, {cost}, {usage['seconds']:.1f} s"
    verified = {True: f", verified by {state['verified_by']}", False: ", rejected by the verifier"}.get(
        state["verified"], ""
    )
    notes.append(f"Run {run_id}: {state['status']}{verified}. {spent}.")
    first = (state["approvals"] or state["requests"] or [{"id": ""}])[0]["id"]
    advice = {
        "needs_approval": f"Next: roma-mcp approve {run_id} {first}   (or with --decision revise or reject)",
        "needs_input": f"No model is set, so the run asks you. Next: roma-mcp respond {run_id} {first} 'TEXT'\n"
        f"Or set ROMA_MODEL to a provider/model, then: roma-mcp solve --run-id {run_id}",
        "interrupted": f"To resume: roma-mcp solve --run-id {run_id}",
        "running": f"To go on: roma-mcp solve --run-id {run_id}",
        "partial": f"To redo the gaps: roma-mcp rerun {run_id}",
    }
    say(
        "\n" + "\n".join([*notes, advice.get(state["status"], f"To see each step: roma-mcp trace {run_id}")]),
        aside=True,
    )


def describe_approval(approval: dict[str, Any]) -> str:
    lines = [f"=== Approval {approval['id']} ({approval['kind']}) ===", approval["goal"]]
    for subtask in approval.get("subtasks", ()):
        after = f" (after {', '.join(subtask['depends_on'])})" if subtask["depends_on"] else ""
        call = f" with {', '.join(subtask['executors'])}" if subtask["executors"] else ""
        call += f" {json.dumps(subtask['arguments'], ensure_ascii=False)}" if "arguments" in subtask else ""
        lines.append(f"  {subtask['id']} [{subtask['kind']}] {subtask['goal']}{after}{call}")
    if "tool" in approval:
        lines.append(f"{approval['tool']} {json.dumps(approval['arguments'], ensure_ascii=False, indent=2)}")
    lines += [approval[key] for key in ("result", "note") if key in approval]
    if estimate := approval.get("estimate"):
        cost = "" if estimate.get("cost_usd") is None else f" and ${estimate['cost_usd']:.2f}"
        lines.append(f"About {estimate['model_calls']} model calls{cost}. {estimate['note']}")
    return "\n".join(lines) + "\n"
