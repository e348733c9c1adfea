"""DBOS does not notice a dead worker. So each holds a lease, and the living recover the work of those that lapse."""

import logging
import math
from functools import partial

import anyio
from anyio import to_thread
from dbos import DBOS

from roma_engine.storage.database import Database
from roma_server.cluster import tables
from roma_server.cluster.queues import persist

LEASE_SECONDS = 10
RENEW_SECONDS = 1
LONGEST_BREAK_SECONDS = LEASE_SECONDS // 2
TIDY_SECONDS = 60
JOBS_AT_ONCE = 2000
log = logging.getLogger(__name__)


class Lease:
    def __init__(self, database: Database, worker_id: str) -> None:
        self._database = database
        self._worker_id = worker_id
        self._renewed = anyio.current_time()
        self._renewing_since = self._renewed
        """Since when renewals have followed each other without a break."""

    async def renew(self, seconds: float = LEASE_SECONDS) -> None:
        """With no seconds, give the lease up: whatever this worker leaves behind is recovered at once."""
        await tables.renew_worker(self._database, self._worker_id, seconds)
        now = anyio.current_time()
        if now - self._renewed > LONGEST_BREAK_SECONDS:
            self._renewing_since = now
        self._renewed = now

    async def keep(self) -> None:
        while True:
            await anyio.sleep(RENEW_SECONDS)
            await persist(self.renew)
            # Recovery may be waiting for their locks.
            await persist(partial(tables.end_frozen_transactions, self._database, LONGEST_BREAK_SECONDS))

    async def watch_others(self) -> None:
        tidied = -math.inf
        while True:
            await anyio.sleep(RENEW_SECONDS)
            try:
                for worker_id in await persist(self._dead):
                    await self._recover(worker_id)
                if anyio.current_time() - tidied > TIDY_SECONDS:
                    tidied = anyio.current_time()
                    await self._tidy()
            except Exception as error:  # DBOS passes on its driver's errors. The next round tries again.
                log.warning("Looking after the queues failed with %s.", type(error).__name__)

    async def _dead(self) -> list[str]:
        lapsed = await tables.lapsed_workers(self._database, other_than=self._worker_id)
        # After an outage every lease has lapsed. Only a worker that has had time to see others renew may judge.
        is_connected = anyio.current_time() - self._renewed < LONGEST_BREAK_SECONDS
        may_judge = is_connected and self._renewed - self._renewing_since > LONGEST_BREAK_SECONDS
        return [worker_id for worker_id, gave_up in lapsed.items() if may_judge or gave_up]

    async def _recover(self, worker_id: str) -> None:
        """Each part may be repeated, by any worker, until the last has removed the lease."""
        await tables.take_back_from(self._database, worker_id)
        if jobs := await to_thread.run_sync(DBOS.recover_workflows, [worker_id], abandon_on_cancel=True):
            log.warning("Worker %s is gone. Its %d runs and leaves are queued again.", worker_id, len(jobs))
        if not await to_thread.run_sync(partial(_jobs, "PENDING", executor_id=worker_id), abandon_on_cancel=True):
            await tables.forget_worker(self._database, worker_id)

    async def _tidy(self) -> None:
        """The journal is the record, so nothing is kept of finished jobs, or of the leaves of runs that have ended."""
        await tables.forget_ended_runs(self._database)
        while finished := await to_thread.run_sync(_jobs, "SUCCESS", abandon_on_cancel=True):
            await to_thread.run_sync(DBOS.delete_workflows, finished, abandon_on_cancel=True)
            if len(finished) < JOBS_AT_ONCE:
                break


def _jobs(status: str, executor_id: str | None = None) -> list[str]:
    found = DBOS.list_workflows(
        status=status,
        name=[tables.RUNS, tables.LEAVES],
        executor_id=executor_id,
        limit=JOBS_AT_ONCE,
        load_input=False,
        load_output=False,
    )
    return [job.workflow_id for job in found]
