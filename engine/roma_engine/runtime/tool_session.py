"""What a run's tool calls have in common in one process."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import anyio

from roma_engine.runtime.activity import Gate
from roma_engine.tools.protocol import ToolResult

CLEANUP_SECONDS = 10
log = logging.getLogger(__name__)


class ToolSession:
    def __init__(self) -> None:
        self.state: dict[str, Any] = {}
        """What toolkits keep, such as a sandbox."""
        self.reads: dict[str, Gate | ToolResult] = {}
        """Read-only calls by key: a Gate while the call is in flight, and then its result."""
        self.cleanups: list[Callable[[], Awaitable[None]]] = []
        self.writers: dict[str, tuple[str, str | None]] = {}
        """For each file written in this process, the node that wrote it last, and the digest."""
        self._users = 0

    @property
    def in_use(self) -> bool:
        return self._users > 0

    @asynccontextmanager
    async def use(self) -> AsyncIterator[None]:
        """On a worker, several leaves of one run use the session. The last to leave releases what the tools opened."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self.in_use:
                await self._clean_up()

    async def _clean_up(self) -> None:
        for cleanup in reversed(self.cleanups):
            with anyio.move_on_after(CLEANUP_SECONDS, shield=True):
                try:
                    await cleanup()
                except Exception as error:  # The other cleanups must still run.
                    log.warning("A toolkit's cleanup raised %s.", type(error).__name__)
