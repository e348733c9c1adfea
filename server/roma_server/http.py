"""Serving many callers over HTTP."""

import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from mcp.server.transport_security import TransportSecuritySettings

from roma_engine import RomaError
from roma_server import settings
from roma_server.guard import guarded
from roma_server.mcp_server import RomaServer
from roma_server.runs import open_runs

GRACE_SECONDS = 2  # Open streams never end by themselves.


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Stop on a signal without raising it again, so that leases are freed and children ended afterwards."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)
        yield


async def serve_http(host: str, port: int) -> None:
    async with open_runs() as runs:
        server = RomaServer(runs)
        unguarded = TransportSecuritySettings(enable_dns_rebinding_protection=False)  # Our guard covers every route.
        app = await guarded(server.streamable_http_app(transport_security=unguarded), runs, settings.load(), host)
        try:
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise RomaError(f"Cannot listen on {host} port {port}: {error.strerror}. Choose another --port.") from None
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        print(f"Serving MCP at {address}/mcp", file=sys.stderr, flush=True)
        config = uvicorn.Config(
            app, log_level="warning", ws="none", lifespan="off", timeout_graceful_shutdown=GRACE_SECONDS
        )
        async with server.session_manager.run():
            await _Server(config).serve([listener])
