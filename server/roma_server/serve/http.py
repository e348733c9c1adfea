"""Serving many callers over HTTP."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio
import uvicorn
from mcp.server.transport_security import TransportSecuritySettings
from starlette.routing import Route
from starlette.types import ASGIApp

from roma_engine import RomaError
from roma_server.app import open_runs
from roma_server.config import settings
from roma_server.mcp.server import RomaServer
from roma_server.rest.routes import rest_app
from roma_server.serve.guard import guarded
from roma_server.service.inputs import uploads
from roma_server.terminal import say

GRACE_SECONDS = 2  # How long a shutdown waits for requests. Event streams never end by themselves.


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Stop on a signal without raising it again, so that leases are freed and children ended afterwards."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)
        yield


async def serve_http(host: str, port: int) -> None:
    """MCP, REST and the viewer."""
    async with open_runs() as runs:
        server = RomaServer(runs)
        app = rest_app(runs)
        unguarded = TransportSecuritySettings(enable_dns_rebinding_protection=False)  # Our guard covers every route.
        app.router.routes.insert(0, Route("/mcp", server.streamable_http_app(transport_security=unguarded)))
        behind_guard = await guarded(app, runs, settings.load(), host)
        listener, address = _listen(host, port)
        say(f"Serving MCP at {address}/mcp and the viewer at {address}/", aside=True)
        runs.wiring.warm_up(settings.load())
        async with server.session_manager.run():
            await _serve(behind_guard, listener)


async def serve_viewer(port: int, on_listening: Callable[[str], None]) -> None:
    """The viewer and the REST routes that it uses, for this machine alone."""
    async with open_runs() as runs:
        behind_guard = await guarded(rest_app(runs), runs, settings.load(), "127.0.0.1")
        listener, address = _listen("127.0.0.1", port)
        on_listening(address)
        await _serve(behind_guard, listener)


def _listen(host: str, port: int) -> tuple[socket.socket, str]:
    """A listening socket, and its URL."""
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except OSError as error:
        raise RomaError(f"Cannot listen on {host} port {port}: {error.strerror}. Choose another --port.") from None
    # Accepted sockets inherit this. Without it, a reply's body waits some 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url_host = f"[{host}]" if is_ipv6 else host
    return listener, f"http://{url_host}:{listener.getsockname()[1]}"


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Cutting open streams at shutdown is no error."""
    cut = record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError)
    return not cut and "graceful shutdown exceeded" not in record.getMessage()


async def _serve(app: ASGIApp, listener: socket.socket) -> None:
    config = uvicorn.Config(
        app, log_level="warning", ws="none", lifespan="off", timeout_graceful_shutdown=GRACE_SECONDS
    )
    logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(uploads.sweep_for_ever)
        await _Server(config).serve([listener])
        tasks.cancel_scope.cancel()
