"""DBOS does not notice a dead worker. So each holds a lease, and the living recover the work of those that lapse."""

import logging
import math
from functools import partial

import anyio
from anyio import to_thread
from dbos import DBOS

from roma_engine.storage.database import Database
from roma_server.cluster.queues import LEAVES, RUNS, enqueue, persist, reports_of

LEASE_SECONDS = 10
RENEW_SECONDS = 1
TIDY_SECONDS = 60
JOBS_AT_ONCE = 2000
# A worker that froze in mid-statement holds its locks, and PostgreSQL's own timeouts see only idle transactions.
_END_FROZEN_TRANSACTIONS = (
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database()"
    " AND usename = current_user AND (application_name = 'roma-mcp' OR starts_with(application_name, 'dbos_transact'))"
    " AND wait_event = 'ClientRead' AND xact_start IS NOT NULL"
    f" AND state_change < now() - interval '{LEASE_SECONDS // 2} s'"
    " AND EXISTS (SELECT FROM workers WHERE lease_until < date_part('epoch', now()))"
)
log = logging.getLogger(__name__)


class Lease:
    def __init__(self, database: Database, worker_id: str) -> None:
        self._database, self._worker_id = database, worker_id
        self._renewed = self._steady_since = anyio.current_time()

    async def renew(self, seconds: float = LEASE_SECONDS) -> None:
        """With no seconds, give the lease up: whatever this worker leaves behind is recovered at once."""
        async with self._database.transaction() as transaction:
            await transaction.execute(
                f"INSERT INTO workers VALUES (?, {f'{self._database.now} + {seconds}' if seconds else 0})"
                " ON CONFLICT (id) DO UPDATE SET lease_until = excluded.lease_until",
                (self._worker_id,),
            )
        if anyio.current_time() - self._renewed > LEASE_SECONDS / 2:
            self._steady_since = anyio.current_time()
        self._renewed = anyio.current_time()

    async def keep(self) -> None:
        while True:
            await anyio.sleep(RENEW_SECONDS)
            await persist(self.renew)
            await persist(partial(self._database.read, _END_FROZEN_TRANSACTIONS))  # Recovery may be waiting on them.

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
        sql = f"SELECT id, lease_until FROM workers WHERE lease_until < {self._database.now} AND id <> ?"
        lapsed = await self._database.read(sql, (self._worker_id,))
        # After an outage every lease has lapsed. Only a worker that has had time to see others renew may judge.
        steady = anyio.current_time() - self._renewed < LEASE_SECONDS / 2 < self._renewed - self._steady_since
        return [worker_id for worker_id, lease_until in lapsed if steady or not lease_until]

    async def _recover(self, worker_id: str) -> None:
        """Each part may be repeated, by any worker, until the last has removed the lease."""
        async with self._database.transaction() as transaction:
            leaves = await transaction.execute(
                "UPDATE leaves SET worker = NULL, token = NULL, awaited = '[]' WHERE worker = ? AND report IS NULL"
                " RETURNING run_id, id, detached",
                (worker_id,),
            )
            await enqueue(transaction, LEAVES, [(0, ids) for *ids, detached in leaves if detached])
            await transaction.execute("DELETE FROM claims WHERE worker = ?", (worker_id,))
            for run_id in {leaf[0] for leaf in leaves}:
                await transaction.announce(reports_of(run_id))
        if jobs := await to_thread.run_sync(DBOS.recover_workflows, [worker_id], abandon_on_cancel=True):
            log.warning("Worker %s is gone. Its %d runs and leaves are queued again.", worker_id, len(jobs))
        if not await to_thread.run_sync(partial(_jobs, "PENDING", executor_id=worker_id), abandon_on_cancel=True):
            async with self._database.transaction() as transaction:
                sql = f"DELETE FROM workers WHERE id = ? AND lease_until < {self._database.now}"
                await transaction.execute(sql, (worker_id,))

    async def _tidy(self) -> None:
        """The journal is the record, so nothing is kept of finished jobs, or of the leaves of runs that have ended."""
        async with self._database.transaction() as transaction:
            for table in ("leaves", "claims"):
                sql = f"DELETE FROM {table} WHERE NOT EXISTS (SELECT 1 FROM runs WHERE id = run_id AND ended IS NULL)"
                await transaction.execute(sql)
        while finished := await to_thread.run_sync(_jobs, "SUCCESS", abandon_on_cancel=True):
            await to_thread.run_sync(DBOS.delete_workflows, finished, abandon_on_cancel=True)
            if len(finished) < JOBS_AT_ONCE:
                break


def _jobs(status: str, executor_id: str | None = None) -> list[str]:
    found = DBOS.list_workflows(
        status=status,
        name=[RUNS, LEAVES],
        executor_id=executor_id,
        limit=JOBS_AT_ONCE,
        load_input=False,
        load_output=False,
    )
    return [job.workflow_id for job in found]
