"""Runs and nodes as styled text."""

import time
from typing import Any

from rich.text import Text

from roma_engine.history.tree import Node
from roma_engine.storage.records import RunRecord
from roma_engine.text.strings import shorten
from roma_server.service import traces
from roma_server.terminal import MARKS, dollars, inert

_ADVICE = {
    "needs_input": "It waits for its host's answers. To see the requests: roma-mcp solve --run-id {run_id}",
    "interrupted": "Watching does not resume it. To resume: roma-mcp solve --run-id {run_id}",
    "partial": "To redo the gaps: roma-mcp rerun {run_id}",
}


def plain(text: str, style: str = "") -> Text:
    return Text(inert(text), style)


def line(text: str, length: int = 200) -> Text:
    return plain(shorten(" ".join(text[: length * 4].split()), length))


def status(name: str) -> Text:
    mark, colour = MARKS.get(name) or MARKS["waiting" if name.startswith("needs") else "stopped"]
    return Text(f"{mark} {name.replace('_', ' ')}", colour)


def cost(usage: dict[str, Any]) -> str:
    return dollars(usage["cost_usd"])


def spending(usage: dict[str, Any]) -> str:
    tokens = usage["input_tokens"] + usage["output_tokens"]
    return f"{usage['model_calls']} model calls · {tokens:,} tokens · {cost(usage)} · {usage['seconds']:.1f} s"


def row(run: RunRecord, summary: dict[str, Any]) -> list[Text]:
    started = Text(time.strftime("%b %d %H:%M", time.localtime(run.started)))
    counts = Text(f"{run.done}/{run.nodes}"), Text(cost(summary["usage"]))
    return [Text(run.id, "dim"), started, status(summary["status"]), *counts, line(run.goal, 100)]


def heading(run: RunRecord, state: dict[str, Any]) -> Text:
    facts = f"  {run.done} of {run.nodes} nodes · {spending(state['usage'])} · {run.id}"
    lines = [Text.assemble(line(run.goal), style="bold"), Text.assemble(status(state["status"]), (facts, "dim"))]
    if state["error"]:
        lines.append(Text.assemble(line(state["error"]["message"], 400), style="red"))
    if advice := _ADVICE.get(state["status"]):
        lines.append(Text(advice.format(run_id=run.id)))
    return Text("\n").join(lines)


def node(shown: Node) -> Text:
    after = f"  after {', '.join(shown.depends_on[:5])}" if shown.depends_on else ""
    return Text.assemble(MARKS[shown.status], (f" {shown.id} ", "dim"), line(shown.goal), (after, "dim"))


def node_summary(page: traces.Page) -> Text:
    entry = page["node"]
    facts = f"  {entry['kind']} · {spending(entry['usage'])}"
    lines = [plain(entry["goal"], "bold"), Text.assemble(status(entry["status"]), (facts, "dim"))]
    return Text("\n").join(lines + ([plain(entry["note"], "yellow")] if "note" in entry else []))


def step_title(step: traces.Page) -> str:
    more = "continued" if step.get("offset") else f"{step['usage']['seconds']:.1f} s"
    return inert(" · ".join(filter(None, [step["path"], step["model"], step["state"], more])))


def step_body(page: traces.Page, step: traces.Page) -> Text:
    """The step as `roma-mcp trace` prints it, less the two headings that are on the screen already."""
    alone = {"node": page["node"] | {"goal": ""}, "result": None, "steps": [step]}
    body = plain("".join(traces.node_text(alone).split("\n\n", 2)[2:]) or "(It has no inputs or output yet.)")
    body.highlight_regex(r"(?m)^\[(inputs|output)\]$", "bold cyan")
    return body
