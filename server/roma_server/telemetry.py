"""The journal as OpenTelemetry spans."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from roma_server.wiring import Wiring


@asynccontextmanager
async def exporting(wiring: Wiring) -> AsyncIterator[None]:
    yield
