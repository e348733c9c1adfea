"""Opening the database and the file store that the settings name."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from roma_engine.storage.sqlite import open_sqlite
from roma_engine.storage.store import Store
from roma_engine.storage.workspace import Blobs, LocalBlobs
from roma_server.settings import Settings, home


@asynccontextmanager
async def open_storage(settings: Settings) -> AsyncIterator[tuple[Store, Blobs]]:
    async with open_sqlite(home() / "roma.db") as database, Store.open(database) as store:
        yield store, LocalBlobs(home() / "runs")
