"""Serving one host on standard input and output."""

import os
import signal
import sys
from contextlib import suppress

import anyio

from roma_server.app import open_runs
from roma_server.config import settings
from roma_server.mcp.roots import HostRoots
from roma_server.mcp.server import RomaServer


async def serve_stdio() -> None:
    """Serve until the host closes our input or signals us. Either way leases are freed and children ended."""
    stopped = anyio.Event()
    signalled = False

    async def serve(server: RomaServer) -> None:
        await server.run_stdio_async()
        stopped.set()

    async def watch_signals() -> None:
        nonlocal signalled
        # Windows has no signal receivers.
        with suppress(NotImplementedError), anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async for _ in signals:
                signalled = True
                stopped.set()

    async with anyio.create_task_group() as tasks:
        async with open_runs() as runs:
            tasks.start_soon(serve, RomaServer(runs, HostRoots()))
            tasks.start_soon(watch_signals)
            runs.wiring.warm_up(settings.load())
            await stopped.wait()
        if signalled:  # The thread that reads our input cannot be woken, and would keep the process alive.
            sys.stderr.flush()
            os._exit(0)
        tasks.cancel_scope.cancel()
