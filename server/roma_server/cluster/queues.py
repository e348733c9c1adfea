"""What a cluster's servers and workers share, and the server's side: queueing runs."""

import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio
from anyio import to_thread
from pydantic import BaseModel

from roma_engine import Result
from roma_engine.errors import StoreError
from roma_engine.storage.database import Database, Disconnected
from roma_engine.storage.databases.postgres import Postgres
from roma_engine.storage.records import RunRecord
from roma_engine.storage.store import Store
from roma_server.cluster import tables
from roma_server.config.settings import Settings
from roma_server.runner import is_attended_elsewhere

RETRY_SECONDS = 1
Value = TypeVar("Value")
log = logging.getLogger(__name__)


class Report(BaseModel):
    """Why a worker put a leaf down. With no field set, the leaf is to be sent again."""

    result: Result | None = None
    failure: tuple[str, str] | None = None
    interruption: tuple[str, str] | None = None
    awaited: list[str] = []
    """The steps that wait for someone."""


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

    async def detach(self, run_id: str) -> None:
        """Nothing to do: the workers go on without this process."""

    async def resume(self, run_id: str) -> None:
        database = self._store.database
        if await tables.queue_run(database, run_id) and not await tables.has_live_worker(database):
            log.warning("Run %s is queued, but no worker is running. Start one with: roma-mcp worker", run_id)


def dbos_url(settings: Settings) -> str:
    assert settings.database_url
    return "postgresql://" + settings.database_url.get_secret_value().strip().partition("://")[2]


async def open_cluster_runner(settings: Settings, store: Store) -> ClusterRunner:
    """Create the cluster's tables and queues, if this is the first process to start."""
    database: Database = store.database
    assert isinstance(database, Postgres)
    if not await tables.exist(database):
        await to_thread.run_sync(_create_queues, settings)
        await database.prepare("claims", tables.TABLES)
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
