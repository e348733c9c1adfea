"""Looking at runs in a browser."""

import sys
from typing import Annotated
from urllib.parse import urlencode

import anyio
import typer

from roma_server.cli.commands import app


@app.command(rich_help_panel="Look")
def ui(
    run_id: Annotated[str | None, typer.Argument(metavar="[RUN]", help="The run to show first.")] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8766,
    browser: Annotated[bool, typer.Option(help="Open the page in your browser, when run from a terminal.")] = True,
) -> None:
    """See and steer runs in a browser, those that hosts started included."""
    from roma_server.serve.http import serve_viewer
    from roma_server.terminal import say

    def announce(address: str) -> None:
        url = f"{address}/#{urlencode({'run': run_id})}" if run_id else f"{address}/"
        say(f"The viewer is at {url} (Ctrl+C stops it)", aside=True)
        if browser and sys.stderr.isatty():
            typer.launch(url)

    anyio.run(serve_viewer, port, announce)
