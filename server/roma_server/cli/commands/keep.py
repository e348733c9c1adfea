"""Taking runs out, and clearing them away."""

import json
import re
import time
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from roma_engine import RomaError
from roma_engine.history.tree import read_tree
from roma_server.cli.commands.common import OPERATOR, AsJson, RunId, with_runs
from roma_server.service.runs import Runs
from roma_server.service.traces import moment, node_entry, step_entry
from roma_server.terminal import counted, dollars, inert, one_line, say

PANEL = "Keep"
commands = typer.Typer()

_AGE = re.compile(r"(?P<number>\d+(?:\.\d+)?) ?(?P<unit>[smhdw]?)")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


@commands.command(rich_help_panel=PANEL)
def export(
    run_id: RunId,
    form: Annotated[Literal["json", "markdown", "md"] | None, typer.Option("--format", help="Default: json.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A file to write, in place of stdout.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a whole run: as JSON with every step, or as a Markdown report."""
    whole = with_runs(lambda runs: _read_whole_run(runs, run_id))
    suffix = output.suffix.removeprefix(".") if output else None
    if not as_json and (form or suffix) in ("markdown", "md"):
        text = _markdown(whole)
    else:
        text = json.dumps(whole, ensure_ascii=False, indent=2)
    if output is None:
        say(text)
        return
    try:
        output.touch(mode=0o600)
        output.write_text(inert(text) + "\n", encoding="utf-8")
    except OSError as error:
        raise RomaError(f"Cannot write {output}: {error.strerror}.") from error


async def _read_whole_run(runs: Runs, run_id: str) -> dict[str, Any]:
    run = await runs.get(OPERATOR, run_id)
    spec = await runs.store.spec(run.id)
    steps = await runs.store.steps(run.id, inputs=True)
    tree = await read_tree(runs.store, run)

    nodes: dict[str, Any] = {}
    for node in tree.values():
        nodes[node.id] = node_entry(node) | {"goal": node.goal, "result": None, "steps": []}
    for step in sorted(steps, key=lambda step: step.role == "result"):  # A node's result comes last.
        if step.node_id not in nodes:
            continue
        inputs = json.loads(step.inputs or "null")
        output = json.loads(step.output or "null")
        nodes[step.node_id]["steps"].append(step_entry(step) | {"inputs": inputs, "output": output})
        if step.role == "result":
            nodes[step.node_id]["result"] = output.get("text")

    return {
        "goal": spec.goal,
        "started_at": moment(run.started),
        "settings": spec.model_dump(mode="json"),
        **await runs.state(run),
        "nodes": list(nodes.values()),
    }


def _markdown(run: dict[str, Any]) -> str:
    usage = run["usage"]
    cost = dollars(usage["cost_usd"])
    parts = [
        f"# {one_line(run['goal'])}",
        f"Run {run['run_id']} of {run['started_at']}: {run['status']}. {usage['model_calls']} model calls, {cost}.",
        run["answer"] or "There is no answer.",
    ]
    if run["gaps"]:
        lines = [f"- {gap['node_id']} {one_line(gap['goal'])}: {one_line(gap['reason'])}" for gap in run["gaps"]]
        parts += ["## Gaps", "\n".join(lines)]
    if run["sources"]:
        numbered = enumerate(run["sources"], 1)
        lines = [f"{number}. {one_line(source['title'])} {one_line(source['uri'])}" for number, source in numbered]
        parts += ["## Sources", "\n".join(lines)]
    for node in run["nodes"][1:]:  # The first is the root, whose result is the answer.
        parts += [f"## {node['id']} {one_line(node['goal'])} ({node['status']})", node["result"] or ""]
    return "\n\n".join(parts)


@commands.command(rich_help_panel=PANEL)
def delete(run_ids: Annotated[list[str], typer.Argument(metavar="RUN...")]) -> None:
    """Delete runs and their files, for good. One that has not ended is cancelled first."""

    async def action(runs: Runs) -> None:
        # All are looked up first, so that one mistyped id deletes nothing.
        found = [await runs.get(OPERATOR, run_id) for run_id in dict.fromkeys(run_ids)]
        for run in found:
            await runs.delete(OPERATOR, run.id)
            say(f"Deleted {run.id}.")

    with_runs(action)


@commands.command(rich_help_panel=PANEL)
def prune(
    older_than: Annotated[str, typer.Option(help="An age such as 30d, 12h or 2w.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
) -> None:
    """Delete the runs that ended longer ago than an age. Those that wait or can be resumed are kept."""
    cutoff = time.time() - _age_in_seconds(older_than)

    async def action(runs: Runs) -> None:
        old = await runs.store.runs_ended_before(cutoff)
        for run in old:
            if dry_run:
                say(run.id)
            else:
                await runs.delete(OPERATOR, run.id)
        action_taken = "Would delete" if dry_run else "Deleted"
        say(f"{action_taken} {counted(len(old), 'run')}.")

    with_runs(action)


def _age_in_seconds(age: str) -> float:
    match = _AGE.fullmatch(age.strip().lower())
    if not match:
        raise typer.BadParameter("Write --older-than as a number and s, m, h, d or w, such as 30d.")
    return float(match["number"]) * _UNIT_SECONDS[match["unit"] or "d"]
