"""Seeing that the runs which callers have asked for are worked on, here or by another process."""

from collections.abc import Mapping
from typing import Protocol

import anyio
from anyio.abc import TaskGroup

from roma_engine import RomaError
from roma_engine.errors import NotFound, first_cause
from roma_engine.owner import open_run, own
from roma_engine.storage.records import RunRecord
from roma_engine.storage.store import LEASE_SECONDS, Store
from roma_server.config import settings
from roma_server.wiring.services import Wiring

CONTEND_SECONDS = 1  # How often to look whether another owner's lease has lapsed.


class Runner(Protocol):
    @property
    def works_here(self) -> bool:
        """Whether the work on a run stops with this process."""

    @property
    def faults(self) -> Mapping[str, str]:
        """Why runs stopped, by id, where the database itself could not be told."""

    def is_attended(self, run: RunRecord) -> bool:
        """Whether someone works on the run, or is about to."""

    async def resume(self, run_id: str) -> None:
        """Have the run worked on in the background until it settles, whatever becomes of the caller."""


def is_attended_elsewhere(store: Store, run: RunRecord) -> bool:
    """What the database says. After an outage of it, owners need time to renew their leases."""
    just_back = anyio.current_time() - store.database.last_outage < LEASE_SECONDS
    return run.owned or run.queued or (just_back and not run.settled)


class LocalRunner:
    """Works on runs in this process."""

    works_here = True

    def __init__(self, wiring: Wiring, tasks: TaskGroup) -> None:
        self.faults: dict[str, str] = {}
        self._wiring = wiring
        self._store = wiring.store
        self._tasks = tasks
        self._attended: set[str] = set()
        self._asked_again: set[str] = set()
        """The runs that were resumed again since their state was last read."""

    def is_attended(self, run: RunRecord) -> bool:
        return run.id in self._attended or is_attended_elsewhere(self._store, run)

    async def resume(self, run_id: str) -> None:
        self.faults.pop(run_id, None)
        self._asked_again.add(run_id)
        if run_id not in self._attended:
            self._attended.add(run_id)
            self._tasks.start_soon(self._attend, run_id)

    async def _attend(self, run_id: str) -> None:
        try:
            await self._work_until_settled(run_id)
        except Exception as caught:  # One run's fault must not end the others.
            error = first_cause(caught)
            if not isinstance(error, NotFound):
                self.faults[run_id] = str(error) if isinstance(error, RomaError) else f"Internal error: {error!r}"
        finally:
            self._attended.remove(run_id)
            self._asked_again.discard(run_id)
            self._store.wake(run_id)

    async def _work_until_settled(self, run_id: str) -> None:
        while True:
            signal = self._store.signal(run_id)
            self._asked_again.discard(run_id)
            run = await self._store.run(run_id)
            if run.settled:
                if run_id in self._asked_again:
                    continue  # An answer came while the state was being read.
                return
            claimed = None if run.owned else await self._store.claim(run_id)
            if claimed:
                await self._work(claimed)
            else:
                await signal.wait(CONTEND_SECONDS)

    async def _work(self, claimed: RunRecord) -> None:
        spec = await self._store.spec(claimed.id)
        try:
            services = self._wiring.services(settings.load(), spec)
        except RomaError as error:
            await self._store.release(claimed, claimed.seconds, "interrupted", ("settings", str(error)))
            return
        async with open_run(services, claimed, spec, await self._store.steps(claimed.id)) as run:
            await own(run)
