"""Serving hosts."""

from typing import Annotated

import anyio
import typer

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8765
commands = typer.Typer()


@commands.command(rich_help_panel="Serve")
def serve(
    http: Annotated[bool, typer.Option("--http", help="In place of stdio: MCP at /mcp, REST and the viewer.")] = False,
    host: Annotated[str | None, typer.Option(help="Default: 127.0.0.1. Any other address needs a token.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="Default: 8765.")] = None,
) -> None:
    """Serve MCP."""
    if http:
        from roma_server.serve.http import serve_http

        anyio.run(serve_http, host or DEFAULT_HOST, DEFAULT_PORT if port is None else port)
    elif host or port is not None:
        raise typer.BadParameter("--host and --port go with --http.")
    else:
        from roma_server.serve.stdio import serve_stdio

        anyio.run(serve_stdio)
