"""Clearing runs away."""

import re
import shutil
import time
from pathlib import Path
from typing import Annotated

import typer

from roma_engine.errors import DiskFull
from roma_engine.storage.databases import sqlite
from roma_engine.storage.queries import no_such_run
from roma_server.cli.commands.common import OPERATOR, with_runs
from roma_server.config.settings import home, load
from roma_server.service.runs import Runs
from roma_server.terminal import counted, say

PANEL = "Keep"
commands = typer.Typer()

_AGE = re.compile(r"(?P<number>\d+(?:\.\d+)?) ?(?P<unit>[smhdw]?)")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


@commands.command(rich_help_panel=PANEL)
def delete(run_ids: Annotated[list[str], typer.Argument(metavar="RUN...")]) -> None:
    """Delete runs and their files, for good. One that has not ended is cancelled first."""

    async def action(runs: Runs) -> None:
        # All are looked up first, so that one mistyped id deletes nothing.
        found = [await runs.get(OPERATOR, run_id) for run_id in dict.fromkeys(run_ids)]
        await _delete(runs, [run.id for run in found])
        for run in found:
            say(f"Deleted {run.id}.")

    try:
        with_runs(action)
    except DiskFull:
        if _stores_elsewhere():
            raise
        stored = sqlite.stored_runs(_database())
        wanted = list(dict.fromkeys(run_id.strip() for run_id in run_ids))
        for run_id in wanted:
            if run_id not in stored:
                raise no_such_run(run_id) from None
        _delete_without_upgrading(wanted)


@commands.command(rich_help_panel=PANEL)
def prune(
    older_than: Annotated[str, typer.Option(help="An age such as 30d, 12h or 2w.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
) -> None:
    """Delete the runs that ended longer ago than an age. Those that wait or can be resumed are kept."""
    cutoff = time.time() - _age_in_seconds(older_than)

    async def action(runs: Runs) -> None:
        old = await runs.store.runs_ended_before(cutoff)
        if dry_run:
            for run in old:
                say(run.id)
        else:
            await _delete(runs, [run.id for run in old])
        action_taken = "Would delete" if dry_run else "Deleted"
        say(f"{action_taken} {counted(len(old), 'run')}.")

    try:
        with_runs(action)
    except DiskFull:
        if dry_run or _stores_elsewhere():
            raise
        stored = sqlite.stored_runs(_database())
        _delete_without_upgrading([run_id for run_id, ended in stored.items() if ended and ended < cutoff])


async def _delete(runs: Runs, run_ids: list[str]) -> None:
    for warning in await runs.delete(OPERATOR, *run_ids):
        say(f"Warning: {warning}", aside=True)


def _delete_without_upgrading(run_ids: list[str]) -> None:
    """An older database is copied before it is opened, which a full disk does not allow."""
    for run_id in run_ids:
        shutil.rmtree(home() / "runs" / run_id, ignore_errors=True)
    for warning in sqlite.delete_without_upgrading(_database(), run_ids):
        say(f"Warning: {warning}", aside=True)
    for run_id in run_ids:
        say(f"Deleted {run_id}.")


def _stores_elsewhere() -> bool:
    current = load()
    return bool(current.database_url or current.storage_url)


def _database() -> Path:
    return home() / "roma.db"


def _age_in_seconds(age: str) -> float:
    match = _AGE.fullmatch(age.strip().lower())
    if not match:
        raise typer.BadParameter("Write --older-than as a number and s, m, h, d or w, such as 30d.")
    return float(match["number"]) * _UNIT_SECONDS[match["unit"] or "d"]
