"""Signing in to a remote server of mcp.json."""

from typing import Annotated

import anyio
import typer

from roma_server.cli.commands import app
from roma_server.terminal import say


@app.command(rich_help_panel="Set up")
def login(server: Annotated[str, typer.Argument(metavar="SERVER", help="Its name in mcp.json.")]) -> None:
    """Sign in to a remote MCP server with OAuth, so that runs can use it."""
    from roma_server.config.settings import home
    from roma_toolkits import mcp_client as servers

    anyio.run(servers.login, home(), server, lambda line: say(line, aside=True))
    say(f"Logged in to {server}.")
