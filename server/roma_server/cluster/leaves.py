"""The worker's side of a leaf: rebuild the little of its run that it needs, perform it, and report."""

import json
import logging
import secrets
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import anyio

from roma_engine.errors import Failure, Interruption, NotFound, RomaError, StoreError, first_cause
from roma_engine.loop.execute import perform
from roma_engine.owner import open_run
from roma_engine.runtime.activity import Gate
from roma_engine.runtime.run import Place, Run
from roma_engine.storage.database import Disconnected, Row
from roma_engine.storage.records import Step
from roma_engine.storage.store import LEASE_SECONDS
from roma_engine.storage.writer import Fenced
from roma_engine.tools.protocol import ToolResult
from roma_engine.values.spec import Spec
from roma_engine.values.tasks import Brief
from roma_server.cluster.budget import SharedBudget
from roma_server.cluster.queues import Report, persist, reports_of
from roma_server.config import settings
from roma_server.wiring.services import Wiring

LOOK_SECONDS = 5  # In case a notification is lost.
DRAINING = Interruption("draining", "The worker is stopping.")
# A leaf has a token of its own, so a change of its run's owner costs it nothing, and a worker that was taken for
# dead can record no step, and so start no call with effects.
FENCE = "ended IS NULL AND EXISTS (SELECT 1 FROM leaves WHERE leaves.token = ? FOR SHARE)"
log = logging.getLogger(__name__)


@dataclass
class _Shared:
    """What the leaves of one run have in common on one worker, such as a sandbox. The last to end closes it."""

    leaves: int = 0
    spec: Spec | None = None
    fetching: anyio.Lock = field(default_factory=anyio.Lock)
    fetched: set[Row] = field(default_factory=set)
    state: dict[str, Any] = field(default_factory=dict)
    reusable: dict[str, Gate | ToolResult] = field(default_factory=dict)
    cleanups: list[Callable[[], Awaitable[None]]] = field(default_factory=list)


class Leaves:
    def __init__(self, wiring: Wiring, worker_id: str) -> None:
        self._wiring, self._store, self._worker_id = wiring, wiring.store, worker_id
        self._shared: dict[str, _Shared] = {}
        self.draining = False

    async def work(self, run_id: str, leaf_id: str, free_slot: Callable[[], None]) -> None:
        """Take a queued leaf as far as it goes. `free_slot` is called early if a tool call waits for someone."""
        token = secrets.randbits(62) | 1 << 62  # No owner's token is as large.
        for brief, seconds in await persist(partial(self._claim, run_id, leaf_id, token)):
            try:
                async with self._open(run_id, leaf_id, token, seconds) as run:
                    report = await self._perform(run, leaf_id, Brief.model_validate_json(brief), free_slot)
            except Exception as caught:  # One leaf's fault must not end the others.
                error = first_cause(caught)
                passing = isinstance(error, Fenced | NotFound | Disconnected)
                report = Report(interruption=None if passing else describe(error))
            await persist(partial(self._report, run_id, token, report))

    async def _claim(self, run_id: str, leaf_id: str, token: int) -> list[Row]:
        """The leaf's brief and the seconds that its run has worked, unless another worker has the leaf."""
        # The owner stores its clock when it renews its lease, which tells how long ago that was.
        since = f"least({self._store.database.now} - lease_until + {LEASE_SECONDS}, {LEASE_SECONDS})"
        async with self._store.database.transaction() as transaction:
            rows = await transaction.execute(
                "UPDATE leaves SET worker = ?, token = ? FROM runs WHERE runs.id = run_id AND run_id = ?"
                " AND leaves.id = ? AND report IS NULL AND (worker IS NULL OR leaves.token = ?)"
                f" RETURNING brief, seconds + CASE WHEN lease_until > 0 AND idle = 0 THEN {since} ELSE 0 END",
                (self._worker_id, token, run_id, leaf_id, token),
            )
        return list(rows)

    async def _report(self, run_id: str, token: int, report: Report) -> None:
        async with self._store.database.transaction() as transaction:
            sql = "UPDATE leaves SET report = ?, brief = '' WHERE token = ?"
            await transaction.execute(sql, (report.model_dump_json(exclude_defaults=True), token))
            if not report.result:
                await transaction.execute("DELETE FROM claims WHERE run_id = ? AND token = ?", (run_id, token))
            await transaction.announce(reports_of(run_id))

    @asynccontextmanager
    async def _open(self, run_id: str, leaf_id: str, token: int, seconds: float) -> AsyncIterator[Run]:
        record = replace(await self._store.run(run_id), token=token, fence=FENCE, seconds=seconds)
        if record.status != "running" or self.draining:
            raise Fenced
        steps = await self._store.node_steps(run_id, leaf_id.partition("/")[0])
        shared, run = self._shared.setdefault(run_id, _Shared()), None
        shared.leaves += 1
        try:
            spec = shared.spec = shared.spec or await self._store.spec(run_id)
            async with open_run(self._wiring.services(settings.load(), spec), record, spec, steps) as run:
                run.budget = SharedBudget(run, self._worker_id)
                run.state, run.reusable, run.cleanups = shared.state, shared.reusable, shared.cleanups
                try:
                    await self._fetch_files(run, shared)
                    yield run
                finally:
                    if not self._leave(run_id):
                        run.cleanups = []
        finally:
            if run is None:
                self._leave(run_id)

    async def _fetch_files(self, run: Run, shared: _Shared) -> None:
        """Bring in what other leaves have written since this worker last looked."""
        sql = "SELECT node_id, path, ended, files FROM steps WHERE run_id = ? AND files <> '' AND state = 'done'"
        rows = await self._store.database.read(sql, (run.id,))
        async with shared.fetching:
            fresh = {name for row in rows if tuple(row) not in shared.fetched for name in json.loads(row[-1])}
            await run.workspace.restore(
                Step(node_id, path, "", ended=ended, files={n: v for n, v in json.loads(files).items() if n in fresh})
                for node_id, path, ended, files in (rows if fresh else ())
            )
            shared.fetched.update(map(tuple, rows))

    def _leave(self, run_id: str) -> bool:
        """Whether this was the run's last leaf here."""
        self._shared[run_id].leaves -= 1
        return not self._shared[run_id].leaves and bool(self._shared.pop(run_id))

    async def _perform(self, run: Run, leaf_id: str, brief: Brief, free_slot: Callable[[], None]) -> Report:
        report = Report()

        async def watch() -> None:
            nonlocal report
            report = await self._attend(run, brief.task.id, free_slot)
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            try:
                report = Report(result=await perform(Place(run, brief.task, leaf_id.partition("/")[2]), brief))
            except Failure as failure:
                report = Report(failure=(failure.code, str(failure)))
            tasks.cancel_scope.cancel()
        return report

    async def _attend(self, run: Run, node_id: str, free_slot: Callable[[], None]) -> Report:
        """Heed the run's state and take in answers, until the leaf cannot advance."""
        store, journal, record = self._store, run.journal, run.journal.run
        shown: list[str] = []
        while True:
            signal = store.signal(run.id)
            current = await persist(partial(store.run, run.id))
            if current.final:
                raise Fenced
            if self.draining or current.status != "running":
                journal.halt(DRAINING)
            if current.answers != record.answers:
                for step in await store.answered_steps(run.id, node_id=node_id):
                    journal.deliver(step)
                record.answers = current.answers
            awaited = list(journal.waits) if run.activity.idle else []
            if run.activity.idle and (halt := journal.halted):
                return Report(interruption=None if halt is DRAINING else (halt.code, str(halt)))
            if awaited and not any(wait.keeps_run for wait in journal.waits.values()):
                return Report(awaited=awaited)
            if awaited != shown:
                await persist(partial(self._show, run, shown := awaited))
                free_slot()
            await signal.wait(LOOK_SECONDS)

    async def _show(self, run: Run, awaited: list[str]) -> None:
        async with self._store.database.transaction() as transaction:
            sql = "UPDATE leaves SET awaited = ?, detached = 1 WHERE token = ?"
            await transaction.execute(sql, (json.dumps(awaited), run.journal.run.token))
            await transaction.announce(reports_of(run.id))


def describe(error: BaseException) -> tuple[str, str]:
    """The code and message with which a worker's fault interrupts a run."""
    if isinstance(error, RomaError):
        return "storage" if isinstance(error, StoreError) else "settings", str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]  # Its own words could hold a secret.
    message = f"{type(error).__name__} in {place.name}, line {place.lineno}"
    log.error("A worker met an internal error: %s", message)
    return "internal", f"An internal error stopped the run; please report it. {message}"
