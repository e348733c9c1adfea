"""Running for a team: a shared database, workers, and tokens for the HTTP server."""

from collections import Counter
from typing import Annotated

import anyio
import typer

from roma_engine import RomaError
from roma_engine.storage.tables.identities import Identity
from roma_server.cli.commands.common import AsJson, with_runs
from roma_server.config import settings
from roma_server.identity import tokens
from roma_server.service.replies.traces import moment
from roma_server.service.runs import Runs
from roma_server.terminal import say, say_json

Name = Annotated[str, typer.Argument(metavar="NAME", help="Whose token it is. Runs and quotas go by this name.")]

PANEL = "Team"
commands = typer.Typer()
token_commands = typer.Typer(help="Manage named tokens for the HTTP server.", no_args_is_help=True)
commands.add_typer(token_commands, name="token", rich_help_panel=PANEL)


@commands.command(rich_help_panel=PANEL)
def migrate(
    to: Annotated[str, typer.Option(metavar="URL", help="A PostgreSQL URL. The password may be in PGPASSWORD.")],
) -> None:
    """Copy the SQLite history and tokens to PostgreSQL, and the files to storage_url if that is set."""
    from roma_engine.storage.databases.migrate import copy_history
    from roma_engine.storage.workspace import LocalBlobs
    from roma_server.wiring.storage import open_bucket, open_server

    source = settings.home() / "roma.db"
    folder = settings.home() / "runs"
    storage_url = settings.load().storage_url
    if not source.is_file():
        raise RomaError(f"There is no history at {source}. Set ROMA_HOME to the folder that holds roma.db.")

    async def copy() -> Counter[str]:
        async with open_server(to) as target:
            bucket = await open_bucket(storage_url) if storage_url else None
            return await copy_history(source, target, LocalBlobs(folder), bucket)

    copied = anyio.run(copy)
    say(f"Runs copied: {copied['runs']}. Already there: {copied['present']}.")
    say(f"File versions copied: {copied['files']}." if storage_url else f"The runs' files stay in {folder}.")
    say("Set database_url to use the copy.")


@commands.command(rich_help_panel=PANEL)
def worker() -> None:
    """Take runs and leaves from the cluster's queues. SIGTERM lets calls in flight finish; a second one does not."""
    current = settings.load()
    if not current.cluster:
        raise RomaError("A worker needs cluster = true and a database_url, in roma.toml or as ROMA_ variables.")

    async def work(runs: Runs) -> None:
        from roma_server.cluster.worker import serve_queues  # Opening the service has checked for its extra.

        await serve_queues(current, runs.wiring)

    with_runs(work)


@token_commands.command()
def add(
    name: Name,
    admin: Annotated[bool, typer.Option("--admin", help="May reach everyone's runs, and the metrics.")] = False,
) -> None:
    """Make a token and print it, once. From then on the HTTP server wants a token from everyone."""
    say(with_runs(lambda runs: tokens.add(runs.store, name, admin=admin)))
    say(f"Give this to {name}, to send as Authorization: Bearer. It cannot be shown again.", aside=True)


@token_commands.command("list")
def list_tokens(as_json: AsJson = False) -> None:
    """List the names that have or had a token."""
    found = with_runs(lambda runs: tokens.listed(runs.store))
    if as_json:
        entries = [
            {"name": token.name, "admin": token.admin, "revoked": token.revoked, "created_at": moment(token.created)}
            for token in found
        ]
        say_json({"tokens": entries})
        return
    if not found:
        say("There are no tokens. Make one with: roma-mcp token add NAME", aside=True)
    for token in found:
        to_the_minute = str(moment(token.created))[: len("2026-01-01T00:00")]
        say(f"{token.name:<24} {_role(token):<8} {to_the_minute}")


def _role(token: Identity) -> str:
    if token.revoked:
        return "revoked"
    return "admin" if token.admin else "member"


@token_commands.command()
def revoke(name: Name) -> None:
    """Stop a token from working, at once and on every server. Its runs are kept."""
    with_runs(lambda runs: tokens.revoke(runs.store, name))
    say(f"Revoked the token of {name}.")
