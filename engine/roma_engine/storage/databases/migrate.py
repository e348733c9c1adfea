"""Copying a SQLite history to PostgreSQL. For changes of format, see schema.py."""

import sqlite3
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import aiosqlite
from anyio import to_thread

from roma_engine.errors import RomaError, StoreError
from roma_engine.storage.database import Database, Row, Transaction
from roma_engine.storage.databases.schema import APPLICATION_ID, MIGRATIONS, Migration, latest_format, refuse_newer
from roma_engine.storage.databases.sqlite import Sqlite, open_sqlite, write_snapshot
from roma_engine.storage.tables import search
from roma_engine.storage.workspace import Blobs, LocalBlobs

ROWS_AT_ONCE = 500


async def copy_history(
    path: Path,
    target: Database,
    files: LocalBlobs,
    bucket: Blobs | None,
    migrations: Sequence[Migration] = MIGRATIONS,
) -> Counter[str]:
    """Copy every table, a run at a time, and count what was copied. The source is opened read-only.

    `migrations` are those that the target was opened with.
    """
    try:
        async with _open_source(path, migrations) as source:
            copier = _Copier(source, await _read_columns(source), target)
            return await copier.copy(files, bucket)
    except sqlite3.Error as error:
        raise StoreError(f"Cannot read the database {path}: {error}. Check ROMA_HOME.") from error


@asynccontextmanager
async def _open_source(path: Path, migrations: Sequence[Migration]) -> AsyncIterator[aiosqlite.Connection]:
    """One snapshot of the history, in the latest format. An older history is upgraded in a temporary copy."""
    latest = latest_format(migrations)
    async with _connect_read_only(path) as source:
        await source.execute("BEGIN")  # From here on, other processes' commits are not seen.
        if await _check_source(source, path, latest) == latest:
            yield source
            return
        await source.execute("ROLLBACK")  # A snapshot cannot be written from inside a transaction.
        with TemporaryDirectory(prefix="roma-") as folder:
            copy = Path(folder, path.name)
            try:
                await write_snapshot(source, copy)
            except (sqlite3.Error, OSError) as error:
                raise StoreError(
                    f"Cannot make a temporary copy of {path} in {folder}: {error}. Free some disk space, or set TMPDIR."
                ) from error
            async with open_sqlite(copy, migrations, back_up=False), _connect_read_only(copy) as upgraded:
                yield upgraded


def _connect_read_only(path: Path) -> aiosqlite.Connection:
    return aiosqlite.connect(f"{path.as_uri()}?mode=ro", uri=True, isolation_level=None)


async def _check_source(source: aiosqlite.Connection, path: Path, latest: int) -> int:
    """Refuse a history that cannot be copied now. Otherwise return its format."""
    [(found, application)] = await source.execute_fetchall("SELECT * FROM pragma_user_version, pragma_application_id")
    refuse_newer(found, latest, path)
    if application != APPLICATION_ID:
        raise StoreError(f"{path} is not a roma-mcp database. Check ROMA_HOME.")
    leased = list(await source.execute_fetchall(f"SELECT id FROM runs WHERE lease_until > {Sqlite.now}"))
    if leased:
        raise RomaError(f"Run {leased[0][0]} is being worked on. Let it end or stop its server, then migrate.")
    return int(found)


async def _read_columns(source: aiosqlite.Connection) -> dict[str, list[str]]:
    """The names of each table's columns."""
    rows = await source.execute_fetchall(
        "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c"
        " WHERE t.type = 'table' AND t.name NOT LIKE 'sqlite%' AND t.name NOT LIKE ?",
        (f"{search.SQLITE_INDEX}%",),  # The target builds an index of its own.
    )
    columns: dict[str, list[str]] = {}
    for table, column in rows:
        columns.setdefault(table, []).append(column)
    return columns


class _Copier:
    def __init__(self, source: aiosqlite.Connection, columns: dict[str, list[str]], target: Database) -> None:
        self._source = source
        self._columns = columns
        self._target = target
        # The tables whose rows belong to a run, each with the column that names the run.
        self._run_keys = {"runs": "id"} | {table: "run_id" for table in columns if "run_id" in columns[table]}

    async def copy(self, files: LocalBlobs, bucket: Blobs | None) -> Counter[str]:
        copied: Counter[str] = Counter()
        runs = await self._source.execute_fetchall("SELECT id, token, caller, request_id FROM runs")
        for run_id, token, caller, request_id in runs:
            if bucket:
                for digest in await to_thread.run_sync(files.digests, run_id):
                    await bucket.put(run_id, digest, await files.get(run_id, digest))
                    copied["files"] += 1
            async with self._target.transaction() as transaction:
                if await self._target_needs(transaction, run_id, token):
                    await self._replace_run(transaction, run_id, caller, request_id)
                    copied["runs"] += 1
                else:
                    copied["present"] += 1
        async with self._target.transaction() as transaction:
            for table in self._columns.keys() - self._run_keys.keys():
                await self._copy_rows(transaction, table)
        return copied

    async def _target_needs(self, transaction: Transaction, run_id: str, token: int) -> bool:
        """Whether the target lacks the run, or has an unfinished, unowned copy that the source has overtaken."""
        rows = await transaction.execute(
            f"SELECT token, ended IS NULL AND queued = 0 AND lease_until <= {self._target.now} FROM runs"
            " WHERE id = ? FOR UPDATE",
            (run_id,),
        )
        if not rows:
            return True
        [(target_token, is_paused)] = rows
        return bool(is_paused and target_token < token)  # The token rises whenever a process claims the run.

    async def _replace_run(self, transaction: Transaction, run_id: str, caller: str, request_id: str | None) -> None:
        for table, key in self._run_keys.items():
            await transaction.execute(f"DELETE FROM {table} WHERE {key} = ?", (run_id,))
            await self._copy_rows(transaction, table, f"{key} = ?", (run_id,))
        # If another run in the target has this request id, that run keeps it.
        await transaction.execute(
            "UPDATE runs SET request_id = ? WHERE id = ?"
            " AND NOT EXISTS (SELECT 1 FROM runs WHERE caller = ? AND request_id = ?)",
            (request_id, run_id, caller, request_id),
        )

    async def _copy_rows(self, transaction: Transaction, table: str, where: str = "TRUE", parameters: Row = ()) -> None:
        columns = self._columns[table]
        if table == "runs":  # A request id may be taken in the target, so _replace_run sets it afterwards.
            columns = [name for name in columns if name != "request_id"]
        names = ", ".join(columns)
        placeholders = ", ".join("?" for _ in columns)
        insert = f"INSERT INTO {table} ({names}) VALUES ({placeholders}) ON CONFLICT DO NOTHING"
        async with self._source.execute(f"SELECT {names} FROM {table} WHERE {where}", parameters) as cursor:
            while rows := await cursor.fetchmany(ROWS_AT_ONCE):
                await transaction.execute_many(insert, [tuple(row) for row in rows])
