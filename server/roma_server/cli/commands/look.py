"""Looking at runs and at the set-up."""

import json
import shlex
import sys
from dataclasses import replace
from importlib.util import find_spec
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

import anyio
import typer

from roma_engine import RomaError
from roma_server.cli.commands.common import OPERATOR, AsJson, parse_arguments, with_runs
from roma_server.contract import arguments
from roma_server.service.runs import Runs
from roma_server.terminal import say, say_json

PANEL = "Look"
commands = typer.Typer()


@commands.command(rich_help_panel=PANEL)
def trace(
    run_id: Annotated[str | None, typer.Argument(metavar="[RUN]")] = None,
    node_id: Annotated[str | None, typer.Argument(metavar="[NODE]")] = None,
    form: Annotated[Literal["text", "json", "mermaid"], typer.Option("--format")] = "text",
    cursor: Annotated[str | None, typer.Option(help="Go on to older runs.")] = None,
    query: Annotated[str | None, typer.Option(help="List only the runs whose goal or answer has these words.")] = None,
    as_json: AsJson = False,
) -> None:
    """List recent runs, a run's nodes, or a node's steps."""
    given = parse_arguments(
        arguments.GetTrace,
        run_id=run_id,
        node_id=node_id,
        format="json" if as_json else form,
        cursor=cursor,
        query=query,
    )
    whole = with_runs(lambda runs: _read_trace(runs, given))
    if given.format == "json":
        say_json(whole)
    else:
        say(whole["text"])
    if whole["next_cursor"]:
        same_query = ["--query", query] if query else []
        command = shlex.join(["roma-mcp", "trace", *same_query, "--cursor", whole["next_cursor"]])
        say(f"Older runs: {command}", aside=True)


async def _read_trace(runs: Runs, given: arguments.GetTrace) -> dict[str, Any]:
    """All the pages of a run or a node, joined. The list of runs is read a page at a time."""
    whole = await runs.trace(OPERATOR, given)
    while given.run_id and whole["next_cursor"]:
        page = await runs.trace(OPERATOR, given.model_copy(update={"cursor": whole["next_cursor"]}))
        for name in ("nodes", "steps", "result"):
            if page.get(name):
                whole[name] += page[name]
        if page.get("text"):
            whole["text"] += "\n" + page["text"]
        whole["next_cursor"] = page["next_cursor"]
    return whole


@commands.command(rich_help_panel=PANEL)
def describe(as_json: AsJson = False) -> None:
    """Show the models, profiles, limits, roots and executors."""
    description = with_runs(Runs.describe)
    if as_json:
        say_json(description)
        return
    description["executors"] = {
        kit["name"]: f"{kit['health']}, tools: {len(kit['tools'])}" for kit in description["executors"]
    }
    description["recipes"] = {
        name: recipe.get("error") or recipe["description"] for name, recipe in description["recipes"].items()
    }
    for name, value in description.items():
        if name != "omitted" or isinstance(value, dict):
            say(_field_text(name, value))


def _field_text(name: str, value: Any) -> str:
    if isinstance(value, dict):
        lines = [f"  {key}: {inner}" for key, inner in value.items()]
        return "\n".join([f"{name}:", *lines])
    if isinstance(value, str):
        return f"{name}: {value}"
    return f"{name}: {json.dumps(value, ensure_ascii=False)}"


@commands.command(rich_help_panel=PANEL)
def ui(
    run_id: Annotated[str | None, typer.Argument(metavar="[RUN]", help="The run to show first.")] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8766,
    browser: Annotated[bool, typer.Option(help="Open the page in your browser, when run from a terminal.")] = True,
) -> None:
    """See and steer runs in a browser, those that hosts started included."""
    from roma_server.serve.http import serve_viewer

    def announce(address: str) -> None:
        url = f"{address}/"
        if run_id:
            url += "#" + urlencode({"run": run_id})
        say(f"The viewer is at {url} (Ctrl+C stops it)", aside=True)
        if browser and sys.stderr.isatty():
            typer.launch(url)

    anyio.run(serve_viewer, port, announce)


@commands.command(rich_help_panel=PANEL)
def watch(
    run_id: Annotated[str | None, typer.Argument(metavar="[RUN]", help="Leave it out to choose from a list.")] = None,
) -> None:
    """Follow a run's tree live, read its nodes, and decide its approvals."""
    if not find_spec("textual"):
        raise RomaError("watch needs Textual. Install roma-mcp[tui], or use `roma-mcp trace`.")
    raise typer.Exit(with_runs(lambda runs: _watch(runs, run_id)))


async def _watch(runs: Runs, run_id: str | None) -> int:
    from roma_server.cli.tui.app import WatchApp

    run = await runs.get(OPERATOR, run_id) if run_id else None
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise RomaError("watch needs a terminal. In a script, use `roma-mcp trace`.")
    app = WatchApp(runs, run.id if run else None)
    await app.run_async()

    # Approving a run resumes it in this process, so quitting stops it again.
    for unfinished in await runs.store.runs_with_work_left():
        if runs.runner.is_attended(replace(unfinished, owned=False)):
            say(f"Run {unfinished.id} has not ended. To go on: roma-mcp solve --run-id {unfinished.id}", aside=True)
    return app.return_code or 0
