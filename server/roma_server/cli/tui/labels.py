"""Runs and nodes as styled text."""

import time
from typing import Any

from rich.text import Text

from roma_engine.history.tree import Node
from roma_engine.storage.records import RunRecord
from roma_engine.text.strings import shorten
from roma_server.service.replies import traces
from roma_server.terminal import MARKS, NEXT_STEPS, dollars, inert, one_line

_ADVICE = {
    "needs_input": "It waits for its host's answers. To see the requests: roma-mcp solve --run-id {run_id}",
    "interrupted": "Watching does not resume it. To resume: roma-mcp solve --run-id {run_id}",
    "partial": NEXT_STEPS["partial"],
}


def plain(text: str, style: str = "") -> Text:
    return Text(inert(text), style)


def line(text: str, length: int = 200) -> Text:
    start = text[: length * 4]  # Enough to fill the line once white space is folded, without reading a huge text.
    return plain(shorten(one_line(start), length))


def status(name: str) -> Text:
    """A node's status or a run's. Those that only runs have borrow a node's mark."""
    nearest = "waiting" if name.startswith("needs") else "stopped"
    mark, colour = MARKS.get(name, MARKS[nearest])
    return Text(f"{mark} {name.replace('_', ' ')}", colour)


def cost(usage: dict[str, Any]) -> str:
    return dollars(usage["cost_usd"])


def spending(usage: dict[str, Any]) -> str:
    tokens = usage["input_tokens"] + usage["output_tokens"]
    return f"{usage['model_calls']} model calls · {tokens:,} tokens · {cost(usage)} · {usage['seconds']:.1f} s"


def row(run: RunRecord, summary: dict[str, Any]) -> list[Text]:
    started = Text(time.strftime("%b %d %H:%M", time.localtime(run.started)))
    progress = Text(f"{run.done}/{run.nodes}")
    spent = Text(cost(summary["usage"]))
    return [Text(run.id, "dim"), started, status(summary["status"]), progress, spent, line(run.goal, 100)]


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
    if "note" in entry:
        lines.append(plain(entry["note"], "yellow"))
    return Text("\n").join(lines)


def step_title(step: traces.Page) -> str:
    more = "continued" if step.get("offset") else f"{step['usage']['seconds']:.1f} s"
    return inert(" · ".join(filter(None, [step["path"], step["model"], step["state"], more])))


def step_body(page: traces.Page, step: traces.Page) -> Text:
    """The step as `roma-mcp trace` prints it, less the two headings that are on the screen already."""
    alone = {"node": page["node"] | {"goal": ""}, "result": None, "steps": [step]}
    after_headings = traces.node_text(alone).split("\n\n", 2)[2:]
    body = plain("".join(after_headings) or "(It has no inputs or output yet.)")
    body.highlight_regex(r"(?m)^\[(inputs|output)\]$", "bold cyan")
    return body
