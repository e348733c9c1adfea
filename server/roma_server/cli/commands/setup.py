"""Setting up: adding this server to a host, signing in to other servers, and finding what is wrong."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import anyio
import typer

from roma_server.cli.commands.common import AsJson
from roma_server.config.settings import home
from roma_server.terminal import say, say_json

if TYPE_CHECKING:
    from roma_server.cli.doctor import Check
    from roma_server.cli.install.config import Config

HostName = Literal["claude-desktop", "claude-code", "cursor", "vscode", "codex", "gemini", "opencode"]
PANEL = "Set up"
commands = typer.Typer()


@commands.command(rich_help_panel=PANEL)
def doctor(as_json: AsJson = False) -> None:
    """Check the settings, database, models, toolkits and servers, and say how to mend what fails."""
    from roma_server.cli.doctor import examine

    checks = anyio.run(examine)
    failed = sum(check.status == "failed" for check in checks)
    if as_json:
        say_json({"ok": not failed, "checks": [asdict(check) for check in checks]})
    else:
        for check in checks:
            say(_check_text(check))
        if failed:
            say(f"\n{failed} of {len(checks)} checks failed.")
        elif any(check.warns for check in checks):
            say("\nNo check failed, but see the warnings above.")
        else:
            say("\nAll is well.")
    raise typer.Exit(1 if failed else 0)


def _check_text(check: "Check") -> str:
    status = "FAILED" if check.status == "failed" else check.status
    text = f"{status:<8}{check.name}: {check.detail}"
    return text.replace("\n", "\n" + " " * 10)  # Further lines hang under the name.


@commands.command(rich_help_panel=PANEL)
def install(
    host: Annotated[HostName, typer.Argument(metavar="HOST", case_sensitive=False, help="The host to add it to.")],
    only_print: Annotated[bool, typer.Option("--print", help="Print the entry, and change no file.")] = False,
    importing: Annotated[
        bool, typer.Option("--import-servers", help="Also copy the host's other servers, for leaves to use.")
    ] = False,
    config: Annotated[Path | None, typer.Option(help="The file to change, in place of the host's usual one.")] = None,
    ask: Annotated[bool, typer.Option("--ask", help="Allow no tool in advance, so that the host asks.")] = False,
) -> None:
    """Add this server to claude-desktop, claude-code, cursor, vscode, codex, gemini or opencode."""
    from roma_server.cli.install.config import Config
    from roma_server.cli.install.entries import NAME, import_servers, register
    from roma_server.cli.install.hosts import find_host
    from roma_server.cli.install.permissions import set_permissions

    if only_print and importing:
        raise typer.BadParameter("--print changes no file, so it does not go with --import-servers.")
    host_settings = find_host(host, file=config)
    path = host_settings.path
    host_config = Config(path, toml=host_settings.toml, blank=only_print)
    register(host_config, host_settings)
    permissions = set_permissions(host_config, host_settings, allow=not ask, other_files=not (only_print or config))
    if _runs_from_uv_cache():
        say("This copy is in uv's cache, which may be cleared. For one that lasts, use `uv tool install`.", aside=True)
    if only_print:
        say(f"Merge this into {path}:", aside=True)
        say(host_config.text.strip())
        return

    if importing:
        # Both files are edited before either is saved, so that a fault in one leaves both alone.
        our_config = Config(home() / "mcp.json")
        notes = list(import_servers(host_config, host_settings, our_config))
        _save(host_config)
        _save(our_config)
        say("\n".join(notes) or f"{host_settings.title} has no other servers.")
    else:
        _save(host_config)
    if permissions.other_file:
        _save(permissions.other_file)
    if permissions.note:
        say(permissions.note)

    if host_config.changed or permissions.other_file:
        say(f"Restart {host_settings.title} to use the server {NAME!r}.")
    else:
        say(f"{path} already starts this server.")


def _runs_from_uv_cache() -> bool:
    return any(part.startswith("archive-v") for part in Path(sys.prefix).parts)


def _save(config: "Config") -> None:
    backup = config.save()
    if backup:
        say(f"Wrote {config.path}. The file as it was is {backup}.")
    elif config.changed:
        say(f"Wrote {config.path}.")


@commands.command(rich_help_panel=PANEL)
def login(server: Annotated[str, typer.Argument(metavar="SERVER", help="Its name in mcp.json.")]) -> None:
    """Sign in to a remote MCP server with OAuth, so that runs can use it."""
    from roma_toolkits import mcp_client

    anyio.run(mcp_client.login, home(), server, lambda line: say(line, aside=True))
    say(f"Logged in to {server}.")
