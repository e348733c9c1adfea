"""The default database: one SQLite file, which several processes may share."""

import math
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

import aiosqlite
import anyio

from roma_engine.errors import StoreError
from roma_engine.storage.database import Row
from roma_engine.storage.records import SCHEMA, VERSION

BUSY_SECONDS = 30  # How long another process may hold the write lock before we give up.
POLL_SECONDS = 0.1  # SQLite cannot notify, so this is how late another process's change may be seen.
APPLICATION_ID = 0x524F4D41  # "ROMA"

_REMEDIES = {
    "SQLITE_FULL": "Free some disk space, then try again; finished work is kept.",
    "SQLITE_IOERR": "Check that the disk has space and works, then try again; finished work is kept.",
    "SQLITE_BUSY": "Another program keeps it locked. Close that program, then try again.",
    "SQLITE_CORRUPT": "It is damaged and was left as it is. Restore a backup, or move it aside to start afresh.",
    "SQLITE_NOTADB": "It is damaged and was left as it is. Restore a backup, or move it aside to start afresh.",
}


def refuse_newer(version: int, place: object) -> None:
    if version > VERSION:
        raise StoreError(
            f"The database {place} has format {version}, from a newer roma-mcp; this one reads up to format "
            f"{VERSION}. Upgrade roma-mcp. The database was left as it is."
        )


class Sqlite:
    """One connection writes and another reads, so a reader never waits for a lock."""

    now = "((julianday('now') - 2440587.5) * 86400.0)"
    last_outage = -math.inf

    def __init__(self, path: Path, writer: aiosqlite.Connection, reader: aiosqlite.Connection) -> None:
        self._path, self._writer, self._reader = path, writer, reader
        self._writing = anyio.Lock()

    async def read(self, sql: str, parameters: Row = ()) -> Sequence[Row]:
        with _explained(self._path):
            return list(await self._reader.execute_fetchall(sql, parameters))

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator["Sqlite"]:
        async with self._writing:
            with anyio.CancelScope(shield=True), _explained(self._path):
                await self.execute("BEGIN IMMEDIATE")
                try:
                    yield self
                    await self.execute("COMMIT")
                finally:
                    if self._writer.in_transaction:
                        await self.execute("ROLLBACK")

    async def execute(self, sql: str, parameters: Row = ()) -> Sequence[Row]:
        return list(await self._writer.execute_fetchall(sql, parameters))

    async def execute_many(self, sql: str, rows: Sequence[Row]) -> None:
        await self._writer.executemany(sql, rows)

    async def announce(self, run_id: str) -> None:
        """The commit itself is what other processes notice."""

    async def listen(self, changed: Callable[[str | None], None]) -> None:
        seen = None
        while True:
            await anyio.sleep(POLL_SECONDS)
            # The version moves only with other connections' commits. Whoever next reads or writes reports a fault.
            with suppress(sqlite3.Error):
                if seen != (seen := await self.execute("PRAGMA data_version")):
                    changed(None)

    async def _prepare(self) -> None:
        is_new = await self._is_new()
        await self._use_wal()
        await self.execute("PRAGMA synchronous = FULL")  # A step marked as started must outlive a power cut.
        await self.execute("PRAGMA secure_delete = FAST")
        if is_new:
            async with self.transaction():
                if await self._is_new():
                    marks = f"PRAGMA user_version = {VERSION}", f"PRAGMA application_id = {APPLICATION_ID}"
                    for statement in (*SCHEMA, *marks):
                        await self.execute(statement)

    async def _is_new(self) -> bool:
        [(version, application, tables)] = await self.execute(
            "SELECT user_version, application_id, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_user_version, pragma_application_id"
        )
        refuse_newer(version, self._path)
        if tables and application != APPLICATION_ID:
            raise StoreError(f"{self._path} is another program's database. Move it aside, or choose another ROMA_HOME.")
        return not tables

    async def _use_wal(self) -> None:
        # This pragma ignores the busy timeout, and hosts start several processes on a new file at once.
        deadline = anyio.current_time() + BUSY_SECONDS
        while True:
            try:
                await self.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if not error.sqlite_errorname.startswith("SQLITE_BUSY") or anyio.current_time() > deadline:
                    raise
                await anyio.sleep(0.02)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        name = "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])
        remedy = _REMEDIES.get(name, "Check that its folder has space and that you may write to it.")
        raise StoreError(f"Cannot use the database {path}: {error}. {remedy}") from error


@asynccontextmanager
async def open_sqlite(path: Path) -> AsyncIterator[Sqlite]:
    """Open the database, creating it, private to the user, if there is none."""
    stack = AsyncExitStack()
    try:
        with _explained(path), anyio.CancelScope(shield=True):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not path.exists():
                path.touch(mode=0o600)
            writer, reader = [
                await stack.enter_async_context(aiosqlite.connect(path, timeout=BUSY_SECONDS, isolation_level=None))
                for _ in range(2)
            ]
            database = Sqlite(path, writer, reader)
            await database._prepare()
        yield database
    finally:
        with anyio.CancelScope(shield=True):
            await stack.aclose()
