"""Giving people tokens for the HTTP server, and taking them back."""

from typing import Annotated

import typer

from roma_server.cli.commands import AsJson, app, with_runs
from roma_server.identity import tokens
from roma_server.service.traces import moment
from roma_server.terminal import say, say_json

Name = Annotated[str, typer.Argument(metavar="NAME", help="Whose token it is. Runs and quotas go by this name.")]

group = typer.Typer(help="Manage named tokens for the HTTP server.", no_args_is_help=True)
app.add_typer(group, name="token", rich_help_panel="Team")


@group.command()
def add(
    name: Name,
    admin: Annotated[bool, typer.Option("--admin", help="May reach everyone's runs, and the metrics.")] = False,
) -> None:
    """Make a token and print it, once. From then on the HTTP server wants a token from everyone."""
    say(with_runs(lambda runs: tokens.add(runs.store, name, admin=admin)))
    say(f"Give this to {name}, to send as Authorization: Bearer. It cannot be shown again.", aside=True)


@group.command("list")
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
        role = "revoked" if token.revoked else "admin" if token.admin else "member"
        say(f"{token.name:<24} {role:<8} {moment(token.created)!s:.16}")


@group.command()
def revoke(name: Name) -> None:
    """Stop a token from working, at once and on every server. Its runs are kept."""
    with_runs(lambda runs: tokens.revoke(runs.store, name))
    say(f"Revoked the token of {name}.")
