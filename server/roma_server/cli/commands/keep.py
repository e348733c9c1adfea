"""Taking runs out, and clearing them away."""

import json
import re
import time
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from roma_engine import RomaError
from roma_engine.history.tree import read_tree
from roma_server.cli.commands import AsJson, RunId, app, with_runs
from roma_server.contract.caller import Caller
from roma_server.service.runs import Runs
from roma_server.service.traces import moment, node_entry, step_entry
from roma_server.terminal import dollars, inert, say

PANEL = "Keep"
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


@app.command(rich_help_panel=PANEL)
def export(
    run_id: RunId,
    form: Annotated[Literal["json", "markdown", "md"] | None, typer.Option("--format", help="Default: json.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A file to write, in place of stdout.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a whole run: as JSON with every step, or as a Markdown report."""
    whole = with_runs(lambda runs: _whole(runs, run_id))
    markdown = not as_json and (form or (output and output.suffix.removeprefix("."))) in ("markdown", "md")
    text = _markdown(whole) if markdown else json.dumps(whole, ensure_ascii=False, indent=2)
    if output is None:
        say(text)
        return
    try:
        output.touch(mode=0o600)
        output.write_text(inert(text) + "\n", encoding="utf-8")
    except OSError as error:
        raise RomaError(f"Cannot write {output}: {error.strerror}.") from error


async def _whole(runs: Runs, run_id: str) -> dict[str, Any]:
    run = await runs.get(Caller(), run_id)
    spec, steps = await runs.store.spec(run.id), await runs.store.steps(run.id, inputs=True)
    tree = await read_tree(runs.store, run)
    nodes: dict[str, Any] = {
        node.id: node_entry(node) | {"goal": node.goal, "result": None, "steps": []} for node in tree.values()
    }
    for step in sorted((step for step in steps if step.node_id in nodes), key=lambda step: step.role == "result"):
        values = {"inputs": json.loads(step.inputs or "null"), "output": json.loads(step.output or "null")}
        nodes[step.node_id]["steps"].append(step_entry(step) | values)
        if step.role == "result":
            nodes[step.node_id]["result"] = values["output"].get("text")
    start = {"goal": spec.goal, "started_at": moment(run.started), "settings": spec.model_dump(mode="json")}
    return start | await runs.state(run) | {"nodes": list(nodes.values())}


def _markdown(run: dict[str, Any]) -> str:
    def line(text: str) -> str:
        return " ".join(text.split())

    usage = run["usage"]
    cost = dollars(usage["cost_usd"])
    parts = [
        f"# {line(run['goal'])}",
        f"Run {run['run_id']} of {run['started_at']}: {run['status']}. {usage['model_calls']} model calls, {cost}.",
        run["answer"] or "There is no answer.",
    ]
    lists = {
        "Gaps": [f"- {gap['node_id']} {line(gap['goal'])}: {line(gap['reason'])}" for gap in run["gaps"]],
        "Sources": [
            f"{n}. {line(source['title'])} {line(source['uri'])}" for n, source in enumerate(run["sources"], 1)
        ],
    }
    parts += [f"## {title}\n\n" + "\n".join(lines) for title, lines in lists.items() if lines]
    parts += [
        f"## {node['id']} {line(node['goal'])} ({node['status']})\n\n{node['result'] or ''}"
        for node in run["nodes"][1:]
    ]
    return "\n\n".join(parts)


@app.command(rich_help_panel=PANEL)
def delete(run_ids: Annotated[list[str], typer.Argument(metavar="RUN...")]) -> None:
    """Delete runs and their files, for good. One that has not ended is cancelled first."""

    async def action(runs: Runs) -> None:
        for run in [await runs.get(Caller(), run_id) for run_id in dict.fromkeys(run_ids)]:
            await runs.delete(Caller(), run.id)
            say(f"Deleted {run.id}.")

    with_runs(action)


@app.command(rich_help_panel=PANEL)
def prune(
    older_than: Annotated[str, typer.Option(help="An age such as 30d, 12h or 2w.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
) -> None:
    """Delete the runs that ended longer ago than an age. Those that wait or can be resumed are kept."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw]?)", older_than.strip().lower())):
        raise typer.BadParameter("Write --older-than as a number and s, m, h, d or w, such as 30d.")
    cutoff = time.time() - float(match[1]) * _UNITS[match[2] or "d"]

    async def action(runs: Runs) -> None:
        old = await runs.store.runs_ended_before(cutoff)
        for run in old:
            if dry_run:
                say(run.id)
            else:
                await runs.delete(Caller(), run.id)
        say(f"{'Would delete' if dry_run else 'Deleted'} {len(old)} run{'s' * (len(old) != 1)}.")

    with_runs(action)
