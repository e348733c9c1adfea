"""The default database: one SQLite file, which several processes may share."""

import errno
import logging
import math
import os
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path

import aiosqlite
import anyio

from roma_engine.errors import DiskFull, StoreError
from roma_engine.storage.database import Dialect, Row, Space, Transaction
from roma_engine.storage.databases import erase
from roma_engine.storage.databases.reserve import LOG_BYTES, OPENING_BYTES, Reserve
from roma_engine.storage.databases.schema import (
    APPLICATION_ID,
    MIGRATIONS,
    Migration,
    latest_format,
    refuse_newer,
    upgrade,
)

BUSY_SECONDS = 30  # How long another process may hold the write lock before we give up.
UPGRADE_BUSY_SECONDS = 300  # The same during an upgrade, when the other process may be copying a large file.
POLL_SECONDS = 0.1  # SQLite cannot notify, so this is how late another process's change may be seen.
WAL_RETRY_SECONDS = 0.02
PAGE_BYTES = 4096
_NO_ROOM = ("SQLITE_FULL", "SQLITE_IOERR")  # SQLite reports a quota, and some full disks, as the second.

_REMEDIES = {
    "SQLITE_FULL": "Free some disk space, then try again; finished work is kept.",
    "SQLITE_IOERR": "Check that the disk has space and works, then try again; finished work is kept.",
    "SQLITE_BUSY": "Another program keeps it locked. Close that program, then try again.",
    "SQLITE_CORRUPT": "It is damaged and was left as it is. Restore a backup, or move it aside to start afresh.",
    "SQLITE_NOTADB": "It is damaged and was left as it is. Restore a backup, or move it aside to start afresh.",
}
log = logging.getLogger(__name__)


class SqliteSpace(Space):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._reserve = Reserve(path.parent)
        self._is_reserved = False

    async def reserve(self) -> None:
        if not self._is_reserved:
            self._is_reserved = True
            self.shortage = None
            self._reserve.hold()  # On the event loop, so that it cannot overlap a release.

    def run_short(self, error: DiskFull) -> None:
        self.shortage = str(error)
        self._is_reserved = False
        self._reserve.release_for_replies()

    def close(self) -> None:
        self._reserve.release_for_replies()

    def make_room_to_open(self) -> None:
        if self._reserve.free_bytes < OPENING_BYTES / 2:
            self._reserve.release_for_deleting()

    async def make_room_to_delete(self) -> None:
        if self._reserve.free_bytes < OPENING_BYTES + LOG_BYTES:
            self._reserve.release_for_deleting()

    async def delete_gradually(self, tables: Sequence[str], run_id: str) -> None:
        with _translate_errors(self._path):
            await anyio.to_thread.run_sync(erase.delete_gradually, self._path, tables, run_id)

    async def erase(self, run_ids: Sequence[str], *, is_in_use: bool) -> list[str]:
        shortfalls = await anyio.to_thread.run_sync(erase.erase_from_backups, self._path, run_ids)
        try:
            shortfalls += await anyio.to_thread.run_sync(partial(erase.erase, self._path, is_in_use=is_in_use))
        except sqlite3.Error as error:
            shortfalls.append(f"{self._path} may still hold the deleted text ({error}). A later prune tries again.")
        return shortfalls


class Sqlite:
    """One connection writes and another reads, so a reader never waits for a lock."""

    dialect: Dialect = "sqlite"
    now = "((julianday('now') - 2440587.5) * 86400.0)"  # Julian days as seconds since 1970.
    last_outage = -math.inf

    def __init__(self, path: Path, writer: aiosqlite.Connection, reader: aiosqlite.Connection, latest: int) -> None:
        self.place = str(path)
        self.space = SqliteSpace(path)
        self._path = path
        self._writer = writer
        self._reader = reader
        self._latest_format = latest
        self._format_to_back_up: int | None = None
        self._write_lock = anyio.Lock()

    async def read(self, sql: str, parameters: Row = ()) -> Sequence[Row]:
        with _translate_errors(self._path):
            return list(await self._reader.execute_fetchall(sql, parameters))

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator["Sqlite"]:
        try:
            async with self.schema_transaction():
                # A newer release may have upgraded the file since this process opened it.
                [(found,)] = await self.execute("PRAGMA user_version")
                refuse_newer(found, self._latest_format, self._path)
                yield self
        except DiskFull as error:
            self.space.run_short(error)
            raise

    async def execute(self, sql: str, parameters: Row = ()) -> Sequence[Row]:
        return list(await self._writer.execute_fetchall(sql, parameters))

    async def execute_many(self, sql: str, rows: Sequence[Row]) -> None:
        await self._writer.executemany(sql, rows)

    async def announce(self, run_id: str) -> None:
        """Nothing to send: other processes notice the commit itself."""

    async def listen(self, changed: Callable[[str | None], None]) -> None:
        last_version = None
        while True:
            await anyio.sleep(POLL_SECONDS)
            with suppress(sqlite3.Error):  # The next read or write reports the error.
                version = await self.execute("PRAGMA data_version")  # Only other connections' commits change it.
                if version != last_version:
                    last_version = version
                    changed(None)

    # What schema.upgrade needs

    @asynccontextmanager
    async def schema_transaction(self) -> AsyncIterator["Sqlite"]:
        async with self._write_lock:
            with anyio.CancelScope(shield=True), _translate_errors(self._path):
                await self.execute("BEGIN IMMEDIATE")
                try:
                    yield self
                    await self.execute("COMMIT")
                finally:
                    if self._writer.in_transaction:
                        await self.execute("ROLLBACK")

    async def read_format(self, transaction: Transaction) -> int:
        [(found, application, tables)] = await transaction.execute(
            "SELECT user_version, application_id, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_user_version, pragma_application_id"
        )
        refuse_newer(found, self._latest_format, self._path)
        if not tables:
            return 0
        if application != APPLICATION_ID:
            raise StoreError(f"{self._path} is another program's database. Move it aside, or choose another ROMA_HOME.")
        return int(found)

    async def write_format(self, transaction: Transaction, number: int) -> None:
        await transaction.execute(f"PRAGMA user_version = {number}")
        await transaction.execute(f"PRAGMA application_id = {APPLICATION_ID}")

    async def block_writers(self, transaction: Transaction) -> None:
        """Nothing to do: SQLite allows one writer at a time."""

    async def back_up(self, number: int) -> None:
        """Copy the file as this process found it. The write lock is held, so the copy lacks no commit."""
        if number != self._format_to_back_up:
            return
        backup = self._path.with_name(f"{self._path.name}.format-{number}.bak")
        try:
            await write_snapshot(self._reader, backup)
        except (sqlite3.Error, OSError) as error:
            raise _kind_of(error)(
                f"Cannot copy the database to {backup} before upgrading it: {error}. {_remedy(error)} "
                "The database was left as it is."
            ) from error
        log.warning("Upgrading the database to format %d. A copy of it is kept at %s.", self._latest_format, backup)

    def in_dialect(self, statement: str) -> str:
        return statement

    # Opening

    async def _prepare(self, migrations: Sequence[Migration], *, back_up: bool) -> None:
        found = await self.read_format(self)  # First, so that a file that we refuse is not changed.
        if not found:
            await self.execute(f"PRAGMA auto_vacuum = {erase.INCREMENTAL}")
        await self._use_wal()
        await self.execute(f"PRAGMA wal_autocheckpoint = {LOG_BYTES // PAGE_BYTES}")
        await self.execute("PRAGMA synchronous = FULL")  # A step marked as started must outlive a power cut.
        await self.execute("PRAGMA secure_delete = FAST")
        if found == self._latest_format:
            return
        if back_up:
            self._format_to_back_up = found
        await self.execute(f"PRAGMA busy_timeout = {UPGRADE_BUSY_SECONDS * 1000}")
        await upgrade(self, migrations)
        await self.execute(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000}")

    async def _use_wal(self) -> None:
        # This pragma ignores the busy timeout, and hosts start several processes on a new file at once.
        deadline = anyio.current_time() + BUSY_SECONDS
        while True:
            try:
                await self.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if _error_name(error) != "SQLITE_BUSY" or anyio.current_time() > deadline:
                    raise
                await anyio.sleep(WAL_RETRY_SECONDS)


def stored_runs(path: Path) -> dict[str, float | None]:
    """When each run ended, by id, in a database of any format."""
    with _translate_errors(path):
        return erase.stored_runs(path)


def delete_without_upgrading(path: Path, run_ids: Sequence[str]) -> list[str]:
    """For a disk that has no room for an upgrade. Returns what fell short."""
    with _translate_errors(path):
        erase.delete_runs(path, run_ids)
        return erase.erase_from_backups(path, run_ids) + erase.erase(path, is_in_use=False)


async def write_snapshot(source: aiosqlite.Connection, path: Path) -> None:
    """Write a consistent copy of a database, private to the user. It gets its name only when it is whole on disk."""
    draft = path.with_name(f"{path.name}.partial")
    try:
        draft.unlink(missing_ok=True)  # Left by a process that was killed.
        draft.touch(mode=0o600, exist_ok=False)
        await source.execute("VACUUM INTO ?", (str(draft),))
        await anyio.to_thread.run_sync(_rename_durably, draft, path)
    finally:
        draft.unlink(missing_ok=True)
        draft.with_name(f"{draft.name}-journal").unlink(missing_ok=True)


def _rename_durably(draft: Path, path: Path) -> None:
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    draft.replace(path)
    if os.name == "posix":  # Windows cannot open a folder to sync it.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _error_name(error: Exception) -> str:
    """SQLite's primary name for an error: SQLITE_IOERR for SQLITE_IOERR_WRITE."""
    extended_name: str = getattr(error, "sqlite_errorname", "")
    return "_".join(extended_name.split("_")[:2])


def _kind_of(error: Exception) -> type[StoreError]:
    has_no_room = _error_name(error) in _NO_ROOM or getattr(error, "errno", None) == errno.ENOSPC
    return DiskFull if has_no_room else StoreError


def _remedy(error: Exception) -> str:
    return _REMEDIES.get(_error_name(error), "Check that its folder has space and that you may write to it.")


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise _kind_of(error)(f"Cannot use the database {path}: {error}. {_remedy(error)}") from error


def _connect(path: Path) -> aiosqlite.Connection:
    return aiosqlite.connect(path, timeout=BUSY_SECONDS, isolation_level=None)


@asynccontextmanager
async def open_sqlite(
    path: Path, migrations: Sequence[Migration] = MIGRATIONS, *, back_up: bool = True
) -> AsyncIterator[Sqlite]:
    """Open the database, creating it private to the user if there is none. An older one is copied, then upgraded."""
    stack = AsyncExitStack()
    try:
        with _translate_errors(path), anyio.CancelScope(shield=True):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            SqliteSpace(path).make_room_to_open()
            if not path.exists():
                path.touch(mode=0o600)
            writer = await stack.enter_async_context(_connect(path))
            reader = await stack.enter_async_context(_connect(path))
            database = Sqlite(path, writer, reader, latest_format(migrations))
            stack.callback(database.space.close)
            await database._prepare(migrations, back_up=back_up)
        yield database
    finally:
        with anyio.CancelScope(shield=True):
            await stack.aclose()
