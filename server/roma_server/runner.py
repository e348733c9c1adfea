"""Seeing that the runs which callers have asked for are worked on, here or by another process."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup

from roma_engine import RomaError
from roma_engine.errors import NotFound, first_cause
from roma_engine.owner import open_run, own
from roma_engine.storage.records import RunRecord
from roma_engine.storage.store import LEASE_SECONDS
from roma_server.config import settings
from roma_server.wiring.services import Wiring

CONTEND_SECONDS = 1  # How often to look whether another owner's lease has lapsed.


class Keeper:
    works_here = True
    """Whether the work on a run stops with this process."""

    def __init__(self, wiring: Wiring, tasks: TaskGroup) -> None:
        self._wiring, self._store, self._tasks = wiring, wiring.store, tasks
        self._asked: dict[str, bool] = {}
        self.faults: dict[str, str] = {}
        """Why runs stopped, where the database itself could not be told."""

    def is_kept(self, run: RunRecord) -> bool:
        """Whether someone works on the run, or is about to. After an outage, owners need time to renew their leases."""
        just_back = anyio.current_time() - self._store.database.last_outage < LEASE_SECONDS
        return run.owned or run.queued or run.id in self._asked or (just_back and not run.settled)

    async def resume(self, run_id: str) -> None:
        """Have the run worked on in the background until it settles, whatever becomes of the caller."""
        self.faults.pop(run_id, None)
        if run_id not in self._asked:
            self._tasks.start_soon(self._keep, run_id)
        self._asked[run_id] = True

    async def _keep(self, run_id: str) -> None:
        try:
            while True:
                signal, self._asked[run_id] = self._store.signal(run_id), False
                run = await self._store.run(run_id)
                if run.settled:
                    if not self._asked[run_id]:  # Otherwise an answer came while the state was being read.
                        return
                elif not run.owned and (claimed := await self._store.claim(run_id)):
                    await self.work(claimed)
                else:
                    await signal.wait(CONTEND_SECONDS)
        except Exception as caught:  # One run's fault must not end the others.
            if not isinstance(error := first_cause(caught), NotFound):
                self.faults[run_id] = str(error) if isinstance(error, RomaError) else f"Internal error: {error!r}"
        finally:
            del self._asked[run_id]
            self._store.wake(run_id)

    async def work(self, claimed: RunRecord) -> None:
        spec = await self._store.spec(claimed.id)
        try:
            services = self._wiring.services(settings.load(), spec)
        except RomaError as error:
            await self._store.release(claimed, claimed.seconds, "interrupted", ("settings", str(error)))
            return
        async with open_run(services, claimed, spec, await self._store.steps(claimed.id)) as run:
            await own(run)


@asynccontextmanager
async def open_keeper(current: settings.Settings, wiring: Wiring) -> AsyncIterator[Keeper]:
    """Leaving stops the work in hand and frees its leases."""
    async with anyio.create_task_group() as tasks:
        if current.cluster:
            from roma_server.cluster.queues import open_enqueuer

            yield await open_enqueuer(current, wiring, tasks)
        else:
            yield Keeper(wiring, tasks)
        tasks.cancel_scope.cancel()
