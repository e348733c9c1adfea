"""Adding this server to a host."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from roma_server.cli.commands import app
from roma_server.terminal import say

HostName = Literal["claude-desktop", "claude-code", "cursor", "vscode", "codex"]


@app.command(rich_help_panel="Set up")
def install(
    host: Annotated[HostName, typer.Argument(metavar="HOST", case_sensitive=False, help="The host to add it to.")],
    only_print: Annotated[bool, typer.Option("--print", help="Print the entry, and change no file.")] = False,
    importing: Annotated[
        bool, typer.Option("--import-servers", help="Also copy the host's other servers, for leaves to use.")
    ] = False,
    config: Annotated[Path | None, typer.Option(help="The file to change, in place of the host's usual one.")] = None,
) -> None:
    """Add this server to claude-desktop, claude-code, cursor, vscode or codex."""
    from roma_server.cli.install.config import Config
    from roma_server.cli.install.entries import NAME, import_servers, register
    from roma_server.cli.install.hosts import place
    from roma_server.config.settings import home

    if only_print and importing:
        raise typer.BadParameter("--print changes no file, so it does not go with --import-servers.")
    where = place(host)
    theirs = Config(config.expanduser().absolute() if config else where.path, toml=where.toml, blank=only_print)
    register(theirs, where)
    if any(part.startswith("archive-v") for part in Path(sys.prefix).parts):
        say("This copy is in uv's cache, which may be cleared. For one that lasts, use `uv tool install`.", aside=True)
    if only_print:
        say(f"Merge this into {theirs.path}:", aside=True)
        say(theirs.text.strip())
        return
    ours = Config(home() / "mcp.json") if importing else None
    notes = list(import_servers(theirs, where, ours)) or [f"{where.title} has no other servers."] if ours else []
    for file in filter(None, (theirs, ours)):
        backup = file.save()
        if file.changed:
            say(f"Wrote {file.path}." + (f" The file as it was is {backup}." if backup else ""))
    for note in notes:
        say(note)
    restart = f"Restart {where.title} to use the server {NAME!r}."
    say(restart if theirs.changed else f"{theirs.path} already starts this server.")
