"""REST and the viewer on a real socket, in this process, so that a scripted model can wait on the test's events."""

import socket
from contextlib import asynccontextmanager, nullcontext

import anyio
import httpx
import uvicorn

from roma_engine.errors import first_cause
from roma_server.config import settings
from roma_server.rest.routes import rest_app
from roma_server.serve.guard import guarded
from tests.harness import inside


class ServerWithoutSignals(uvicorn.Server):
    def capture_signals(self):
        """Leave Ctrl-C to pytest."""
        return nullcontext()


@asynccontextmanager
async def served(script=None, **options):
    """Yields the host of `inside`, with the server's `url` and an `http` client for it."""
    listener = socket.create_server(("127.0.0.1", 0))
    try:
        async with inside(script, **options) as host, anyio.create_task_group() as tasks:
            app = await guarded(rest_app(host.runs), host.runs, settings.load(), "127.0.0.1")
            config = uvicorn.Config(app, log_level="warning", ws="none", lifespan="off", timeout_graceful_shutdown=0)
            server = ServerWithoutSignals(config)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            tasks.start_soon(server.serve, [listener])
            host.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            async with httpx.AsyncClient(base_url=host.url, timeout=60, trust_env=False) as host.http:
                try:
                    yield host
                finally:
                    server.should_exit = True
                    # A failed test cancels uvicorn before its shutdown. The event loop would go on watching the
                    # listener's file descriptor, and the next test's socket, which reuses it, would never answer.
                    for accepting in getattr(server, "servers", ()):
                        accepting.close()
    except BaseExceptionGroup as group:
        raise first_cause(group) from None
    finally:
        listener.close()  # A failed test would otherwise fail the next one too, with a warning.
