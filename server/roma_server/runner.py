"""Seeing that the runs which callers have asked for are worked on, here or by another process."""

from collections.abc import Mapping
from typing import Protocol

import anyio
from anyio.abc import TaskGroup

from roma_engine import RomaError
from roma_engine.errors import NotFound, first_cause
from roma_engine.owner import WAITING, Ending, Terms, open_run, own
from roma_engine.runtime.run import Run
from roma_engine.storage.leases import CONTEND_SECONDS, Contender
from roma_engine.storage.records import RunRecord
from roma_engine.storage.store import LEASE_SECONDS, Store
from roma_server.config import settings
from roma_server.wiring.services import Wiring

LINGER_SECONDS = 120  # How long a waiting run stays in memory. Beside so long a wait, a replay costs little.
MOST_LINGERING = 16  # Each holds its tree in memory, and whatever its tools have opened.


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

    async def detach(self, run_id: str) -> None:
        """See that the work on the run, from now on, does not stop with this process. It is yet to be resumed."""


def is_attended_elsewhere(store: Store, run: RunRecord) -> bool:
    """What the database says. After an outage of it, owners need time to renew their leases."""
    just_back = anyio.current_time() - store.database.last_outage < LEASE_SECONDS
    return run.owned or run.queued or (just_back and not run.settled)


async def work_on(wiring: Wiring, claimed: RunRecord, terms: Terms) -> Ending:
    """Own a claimed run, with the settings as they are now."""
    store = wiring.store
    spec = await store.spec(claimed.id)
    try:
        services = wiring.services(settings.load(), spec)
    except RomaError as error:
        ending = Ending("interrupted", ("settings", str(error)))
        await store.release(claimed, claimed.seconds, ending.status, ending.error)
        return ending
    async with open_run(services, claimed, spec, await store.steps(claimed.id)) as run:
        return await own(run, terms)


class LocalRunner:
    """Works on runs in this process. It lets go of one that has been detached."""

    def __init__(self, wiring: Wiring, tasks: TaskGroup) -> None:
        self.faults: dict[str, str] = {}
        self._wiring = wiring
        self._store = wiring.store
        self._tasks = tasks
        self._terms = Terms(linger=self._linger, hands_over_if_detached=True)
        self._attended: set[str] = set()
        self._asked_again: set[str] = set()
        """The runs that were resumed again since their state was last read."""
        self._lingering: dict[str, anyio.CancelScope] = {}
        """The runs that wait in memory, the longest first. Cancelling its scope puts one down."""

    def is_attended(self, run: RunRecord) -> bool:
        is_in_hand = run.id in self._attended and run.id not in self._lingering
        return is_in_hand or run.id in self._asked_again or is_attended_elsewhere(self._store, run)

    async def resume(self, run_id: str) -> None:
        self.faults.pop(run_id, None)
        self._asked_again.add(run_id)
        if run_id in self._lingering:
            self._store.wake(run_id)
        elif run_id not in self._attended:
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
        contender = Contender(self._store, run_id)
        while True:
            signal = self._store.signal(run_id)
            self._asked_again.discard(run_id)
            run = await self._store.run(run_id)
            if run.detached:
                return
            if run.settled:
                if run_id in self._asked_again:
                    continue  # An answer came while the state was being read.
                return
            claimed = await contender.claim()
            if not claimed:
                await signal.wait(CONTEND_SECONDS)
            elif await work_on(self._wiring, claimed, self._terms) is WAITING and run_id not in self._asked_again:
                return  # If it has been answered, that was through another process, which sees to it.

    async def _linger(self, run: Run) -> bool:
        """Wait for a caller of this process to give the run something to do. False if it is to be put down."""
        if len(self._lingering) >= MOST_LINGERING:
            self._lingering.pop(next(iter(self._lingering))).cancel()
        with anyio.move_on_after(LINGER_SECONDS) as scope:
            self._lingering[run.id] = scope
            try:
                return await self._wait_for_caller(run) and self._is_up_to_date(run)
            finally:
                self._lingering.pop(run.id, None)
        return False

    async def _wait_for_caller(self, run: Run) -> bool:
        while True:
            signal = self._store.signal(run.id)
            was_asked = run.id in self._asked_again
            current = await self._store.run(run.id)
            if current.token != run.record.token or not run.activity.idle:
                return False
            if was_asked and not current.settled:
                return True
            if not signal.event.is_set():  # Otherwise a caller may have asked while the state was being read.
                self._asked_again.discard(run.id)
            await signal.event.wait()

    def _is_up_to_date(self, run: Run) -> bool:
        """Whether the run has what opening it afresh would give it: today's models and tools, and its folder."""
        try:
            today = self._wiring.services(settings.load(), run.spec)
        except RomaError:
            return False
        had = run.services
        is_same = today.models == had.models and today.toolkits == had.toolkits and today.secrets == had.secrets
        return is_same and run.workspace.folder.is_dir()
