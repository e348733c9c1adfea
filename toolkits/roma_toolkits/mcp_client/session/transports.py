"""The ways to reach a server: a child process, Streamable HTTP and legacy SSE."""

import logging
import os
import re
import shlex
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO
from urllib.parse import urlsplit

import anyio
import httpx2
from mcp.client.sse import sse_client
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from platformdirs import user_data_path

from roma_engine import ToolError
from roma_engine.support.tether import tethered
from roma_toolkits.mcp_client.config import Entry
from roma_toolkits.mcp_client.session.oauth import stored_login

MAX_CHAIN_DEPTH = 3
MAX_EVENT_BYTES = 128 * 1024 * 1024
CONNECT_SECONDS = 15
KEEPALIVE_SECONDS = 2  # Shorter than servers keep an idle connection, so that none is used just as it closes.

_LAUNCHER = re.compile(r"uvx?|pipx|py(thon[\d.]*)?")
_OUR_PACKAGE = re.compile(r"roma-mcp([\[@=].*)?|roma_server.*")

logging.getLogger("mcp.client").setLevel(logging.CRITICAL)  # Its tracebacks quote addresses, which may hold keys.


class Route(NamedTuple):
    transport: Literal["stdio", "http", "sse"]
    handshake: Literal["auto", "legacy"]


def routes(entry: Entry) -> list[Route]:
    """The transports and handshakes to try, in order."""
    if entry.launch.command:
        # Some old servers exit on a method that they don't know, such as the probe for the modern protocol.
        return [Route("stdio", "auto"), Route("stdio", "legacy")]
    http = Route("http", "auto")
    sse = Route("sse", "legacy")
    looks_like_sse = urlsplit(entry.launch.url).path.rstrip("/").endswith("/sse")
    if entry.launch.type == "sse" or (not entry.launch.type and looks_like_sse):
        return [sse, http]
    return [http, sse]


@asynccontextmanager
async def open_streams(
    entry: Entry, transport: str, log: TextIO, on_response: Callable[[httpx2.Response], Awaitable[None]]
) -> AsyncIterator[tuple[Any, Any]]:
    """The read and write streams. A child's standard error goes to `log`."""
    if transport == "stdio":
        child = await anyio.to_thread.run_sync(_child, entry)
        async with stdio_client(child, errlog=log) as streams:
            yield streams
        return

    def build() -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers=entry.launch.headers,
            auth=None if entry.has_credentials else stored_login(entry),
            # Each call has a timeout of its own, and the policy limits how many there are.
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=KEEPALIVE_SECONDS),
            event_hooks={"response": [on_response]},
        )

    url = entry.launch.url
    http = await anyio.to_thread.run_sync(build)  # Loading certificates blocks.
    if transport == "sse":
        async with sse_client(
            url, httpx_client_factory=lambda *_, **__: http, max_sse_event_size=MAX_EVENT_BYTES
        ) as streams:
            yield streams
        return
    async with (
        http,
        streamable_http_client(
            url, http_client=http, max_sse_event_size=MAX_EVENT_BYTES, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


def _child(entry: Entry) -> StdioServerParameters:
    if not entry.folder.is_dir():
        raise ToolError(f'its "cwd" {entry.folder} is not a folder. Correct it in mcp.json.')
    words = [entry.launch.command, *entry.launch.args]
    if not _find(words[0], entry) and " " in words[0]:
        words[:1] = shlex.split(words[0], posix=os.name == "posix")  # Some hosts take a whole command line.
    written = os.environ.get("ROMA_CHAIN_DEPTH", "")
    depth = int(written) if written.isdecimal() else 0
    _refuse_endless_chain(entry, words, depth)
    program = _find(words[0], entry)
    if not program:
        raise ToolError(
            f"its command {words[0]!r} was not found, or is not executable. Install it, or give its absolute path in "
            "mcp.json: hosts often start roma-mcp with a short PATH."
        )
    # On Windows, where there is no tether, the SDK's job object ends the server's processes.
    command, *arguments = tethered([program, *words[1:]], print_status=True)
    env = entry.launch.env | {"ROMA_CHAIN_DEPTH": str(depth + 1)}
    return StdioServerParameters(command=command, args=arguments, env=env, cwd=entry.folder)


def _find(command: str, entry: Entry) -> str | None:
    command = os.path.expanduser(command)
    if os.path.dirname(command):
        return shutil.which(str(entry.folder / command))
    found = shutil.which(command, path=entry.launch.env.get("PATH"))
    return found and os.path.abspath(found)


def _starts_roma(words: list[str]) -> bool:
    program = Path(words[0]).stem.lower()
    if _LAUNCHER.fullmatch(program):
        return any(_OUR_PACKAGE.fullmatch(word) for word in words[1:])
    return program == "roma-mcp"


def _refuse_endless_chain(entry: Entry, words: list[str], depth: int) -> None:
    is_roma = _starts_roma(words)
    written_home = entry.launch.env.get("ROMA_HOME") or user_data_path("roma-mcp", appauthor=False)
    home = entry.folder / os.path.expanduser(written_home)
    if is_roma and home.resolve() == entry.home.resolve():
        raise ToolError('it is this roma-mcp itself. Remove it, or give it another ROMA_HOME in its "env".')
    # A copy behind a wrapper script is not recognised. It starts, one level too deep, and then starts nothing.
    new_depth = depth + 1 if is_roma else depth
    if new_depth > MAX_CHAIN_DEPTH:
        raise ToolError(f"a chain of roma-mcp servers may be {MAX_CHAIN_DEPTH} deep. Look for a loop in mcp.json.")
