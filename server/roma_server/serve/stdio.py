"""Serving one host on standard input and output."""

import os
import signal
import sys
from contextlib import suppress

import anyio

from roma_server.app import open_runs
from roma_server.config import settings
from roma_server.mcp.server import RomaServer


async def serve_stdio() -> None:
    """Serve until the host closes our input or signals us. Either way leases are freed and children ended."""
    stopped, signalled = anyio.Event(), False

    async def serve(server: RomaServer) -> None:
        await server.run_stdio_async()
        stopped.set()

    async def watch() -> None:
        nonlocal signalled
        with suppress(NotImplementedError), anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async for _ in signals:
                signalled = True
                stopped.set()

    async with anyio.create_task_group() as tasks:
        async with open_runs() as runs:
            tasks.start_soon(serve, RomaServer(runs))
            tasks.start_soon(watch)
            runs.wiring.warm_up(settings.load())
            await stopped.wait()
        if signalled:  # The thread that reads our input cannot be woken, and would keep the process alive.
            sys.stderr.flush()
            os._exit(0)
        tasks.cancel_scope.cancel()
