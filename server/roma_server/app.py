"""Putting the parts together: storage, models and toolkits, a runner, and the service on top of them."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import anyio

from roma_engine import Model, Toolkit
from roma_engine.errors import first_cause
from roma_server.config import settings
from roma_server.detach import DetachingRunner
from roma_server.runner import LocalRunner, Runner
from roma_server.service.runs import Runs
from roma_server.telemetry.setup import exporting
from roma_server.wiring.services import Wiring, check_toolkits
from roma_server.wiring.storage import open_storage


@asynccontextmanager
async def open_runs(*, model: Model | None = None, toolkits: Sequence[Toolkit] = ()) -> AsyncIterator[Runs]:
    """The service, on the operator's settings. Leaving stops the work in hand and frees its leases.

    `model` stands in for every configured model, and `toolkits` are added to every run.
    """
    current = settings.load()
    check_toolkits(current)
    try:
        async with open_storage(current) as (store, blobs), anyio.create_task_group() as connections:
            wiring = Wiring(current, store, blobs, connections, model=model, toolkits=toolkits)
            try:
                async with exporting(wiring), _open_runner(current, wiring) as runner:
                    yield Runs(wiring, runner)
            finally:
                await wiring.aclose()
                connections.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        raise first_cause(group) from None


@asynccontextmanager
async def _open_runner(current: settings.Settings, wiring: Wiring) -> AsyncIterator[Runner]:
    if current.cluster:
        from roma_server.cluster.queues import open_cluster_runner  # It needs an extra.

        yield await open_cluster_runner(current, wiring.store)
        return
    async with anyio.create_task_group() as tasks:
        yield DetachingRunner(LocalRunner(wiring, tasks), wiring.store, tasks)
        tasks.cancel_scope.cancel()
