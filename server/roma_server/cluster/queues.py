"""What servers and workers share: two DBOS queues that carry ids, and the tables of the work in hand."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import anyio
from anyio import to_thread
from pydantic import BaseModel

from roma_engine import Result
from roma_engine.errors import StoreError
from roma_engine.storage.database import Database, Disconnected, Transaction
from roma_engine.storage.postgres import Postgres
from roma_engine.storage.records import RunRecord
from roma_engine.storage.store import Store
from roma_server.config.settings import Settings
from roma_server.runner import is_attended_elsewhere

RUNS, LEAVES = "roma_runs", "roma_leaves"  # Each names a queue, and the workflow that takes from it.
APPLICATION = "roma-mcp"
PROTOCOL = "1"  # DBOS's application version. Releases that share it take over each other's work.
RETRY_SECONDS = 1
TABLES = (
    "CREATE TABLE workers (id TEXT PRIMARY KEY, lease_until DOUBLE PRECISION NOT NULL)",
    # A leaf is queued until it has a worker, and over once it has a report. One that is `detached` has left the queue.
    """CREATE TABLE leaves (
        run_id TEXT NOT NULL, id TEXT NOT NULL, brief TEXT NOT NULL, worker TEXT, token BIGINT UNIQUE,
        detached BIGINT NOT NULL DEFAULT 0, awaited TEXT, report TEXT, PRIMARY KEY (run_id, id))""",
    """CREATE TABLE claims (
        id BIGINT PRIMARY KEY, run_id TEXT NOT NULL, worker TEXT NOT NULL, token BIGINT NOT NULL,
        tokens BIGINT NOT NULL, cost DOUBLE PRECISION NOT NULL)""",
    "CREATE INDEX claims_by_run ON claims (run_id)",
)
Value = TypeVar("Value")
log = logging.getLogger(__name__)


class Report(BaseModel):
    """Why a worker put a leaf down. With no field set, the leaf is to be sent again."""

    result: Result | None = None
    failure: tuple[str, str] | None = None
    interruption: tuple[str, str] | None = None
    awaited: list[str] = []
    """The steps that wait for someone."""


def reports_of(run_id: str) -> str:
    """The name under which news of a run's leaves is announced, so that it wakes the owner alone."""
    return f"{run_id}/leaves"


async def enqueue(transaction: Transaction, queue: str, jobs: Sequence[tuple[int, Sequence[str]]]) -> None:
    """Add jobs, each a priority and ids, in the same commit as the rows that they name."""
    sql = (
        "SELECT dbos.enqueue_workflow(?, ?, ARRAY(SELECT to_json(id) FROM unnest(?::text[]) id),"
        " priority => ?::int, app_version => ?, application_name => ?)"
    )
    if jobs:
        await transaction.execute_many(sql, [(queue, queue, [*ids], rank, PROTOCOL, APPLICATION) for rank, ids in jobs])
        await transaction.announce(queue)


async def persist(action: Callable[[], Awaitable[Value]]) -> Value:
    """Repeat an action until the database takes it. A worker has nothing else to do while the database is out."""
    while True:
        try:
            return await action()
        except StoreError as error:
            log.log(logging.INFO if isinstance(error, Disconnected) else logging.WARNING, "%s", error)
            await anyio.sleep(RETRY_SECONDS)


class ClusterRunner:
    """A cluster's server works on nothing itself: it queues each run for a worker."""

    works_here = False

    def __init__(self, store: Store) -> None:
        self.faults: dict[str, str] = {}  # Workers record theirs in the database.
        self._store = store

    def is_attended(self, run: RunRecord) -> bool:
        return is_attended_elsewhere(self._store, run)

    async def resume(self, run_id: str) -> None:
        database = self._store.database
        async with database.transaction() as transaction:
            # A job clears `queued` only while its run is settled, so a run that can advance has exactly one.
            sql = "UPDATE runs SET queued = 1 WHERE id = ? AND queued = 0 AND status = 'running' AND idle = 0"
            if not await transaction.execute(f"{sql} RETURNING id", (run_id,)):
                return
            await enqueue(transaction, RUNS, [(0, [run_id])])
        if not await database.read(f"SELECT 1 FROM workers WHERE lease_until > {database.now} LIMIT 1"):
            log.warning("Run %s is queued, but no worker is running. Start one with: roma-mcp worker", run_id)


def dbos_url(settings: Settings) -> str:
    assert settings.database_url
    return "postgresql://" + settings.database_url.get_secret_value().strip().partition("://")[2]


async def open_cluster_runner(settings: Settings, store: Store) -> ClusterRunner:
    """Create the cluster's tables and queues, if this is the first process to start."""
    database: Database = store.database
    assert isinstance(database, Postgres)
    if not await database.read("SELECT 1 FROM pg_tables WHERE schemaname = 'roma' AND tablename = 'claims'"):
        await to_thread.run_sync(_create_queues, settings)
        await database.prepare("claims", TABLES)
    return ClusterRunner(store)


def _create_queues(settings: Settings) -> None:
    from dbos import DBOS

    logging.getLogger("dbos").setLevel(logging.ERROR)
    try:
        DBOS.migrate(dbos_url(settings))
    except Exception as error:  # Its own words may quote the URL.
        raise StoreError(
            f"Cannot create the cluster's queues ({type(error).__name__}). Check that database_url names one host, "
            "a user and a database, and that the user may create schemas there."
        ) from None
