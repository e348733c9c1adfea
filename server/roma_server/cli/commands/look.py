"""Watching runs in the terminal."""

import sys
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

import typer

from roma_engine import RomaError
from roma_server.cli.commands import app, with_runs

if TYPE_CHECKING:
    from roma_server.service.runs import Runs


@app.command(rich_help_panel="Look")
def watch(
    run_id: Annotated[str | None, typer.Argument(metavar="[RUN]", help="Leave it out to choose from a list.")] = None,
) -> None:
    """Follow a run's tree live, read its nodes, and decide its approvals."""
    if not find_spec("textual"):
        raise RomaError("watch needs Textual. Install roma-mcp[tui], or use `roma-mcp trace`.")
    from roma_server.cli.tui.app import WatchApp
    from roma_server.contract.caller import Caller
    from roma_server.terminal import say

    async def action(runs: "Runs") -> int:
        run = await runs.get(Caller(), run_id) if run_id else None
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise RomaError("watch needs a terminal. In a script, use `roma-mcp trace`.")
        await (screen := WatchApp(runs, run.id if run else None)).run_async()
        for left in await runs.store.runs_with_work_left():
            if runs.runner.is_attended(replace(left, owned=False)):  # This process took it up, with an approval.
                say(f"Run {left.id} has not ended. To go on: roma-mcp solve --run-id {left.id}", aside=True)
        return screen.return_code or 0

    raise typer.Exit(with_runs(action))
