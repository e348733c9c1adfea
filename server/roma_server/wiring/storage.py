"""Opening the database and the file store that the settings name."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from importlib.util import find_spec

from roma_engine import RomaError
from roma_engine.storage.database import Database
from roma_engine.storage.databases.sqlite import open_sqlite
from roma_engine.storage.store import Store
from roma_engine.storage.workspace import Blobs, LocalBlobs
from roma_server.config.settings import Settings, home

_EXTRAS = {"postgres": "psycopg_pool", "s3": "obstore", "cluster": "dbos"}
"""For each extra of this package, a module that it installs."""


@asynccontextmanager
async def open_storage(settings: Settings) -> AsyncIterator[tuple[Store, Blobs]]:
    url = settings.database_url.get_secret_value() if settings.database_url else None
    if settings.cluster:
        if not url:
            raise RomaError("cluster = true needs PostgreSQL. Set database_url, or set cluster = false.")
        _require("cluster", "cluster = true")
    blobs: Blobs = LocalBlobs(home() / "runs")
    if settings.storage_url:
        blobs = await open_bucket(settings.storage_url)
    opening = open_server(url) if url else open_sqlite(home() / "roma.db")
    async with opening as database, Store.open(database) as store:
        yield store, blobs


def open_server(url: str) -> AbstractAsyncContextManager[Database]:
    _require("postgres", "PostgreSQL")
    from roma_engine.storage.databases.postgres import open_postgres

    return open_postgres(url.strip())


async def open_bucket(url: str) -> Blobs:
    _require("s3", "storage_url")
    from roma_engine.storage.s3 import open_s3

    return await open_s3(url.strip(), LocalBlobs(home() / "runs"))


def _require(extra: str, feature: str) -> None:
    if not find_spec(_EXTRAS[extra]):
        raise RomaError(f"{feature} needs the extra {extra}. Install it with: pip install 'roma-mcp[{extra}]'")
