"""Copying a SQLite history to PostgreSQL."""

import sqlite3
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import aiosqlite
from anyio import to_thread

from roma_engine.errors import RomaError, StoreError
from roma_engine.storage.database import Database, Row, Transaction
from roma_engine.storage.sqlite import APPLICATION_ID, Sqlite, refuse_newer
from roma_engine.storage.workspace import Blobs, LocalBlobs

ROWS_AT_ONCE = 500


async def copy_history(path: Path, target: Database, files: LocalBlobs, bucket: Blobs | None) -> Counter[str]:
    """Copy every table, a run at a time, and count what was copied. The source is opened read-only."""
    try:
        async with aiosqlite.connect(f"{path.as_uri()}?mode=ro", uri=True, isolation_level=None) as source:
            await source.execute("BEGIN")  # One snapshot, whatever other processes do meanwhile.
            return await _copy(path, source, target, files, bucket)
    except sqlite3.Error as error:
        raise StoreError(f"Cannot read the database {path}: {error}. Check ROMA_HOME.") from error


async def _copy(
    path: Path, source: aiosqlite.Connection, target: Database, files: LocalBlobs, bucket: Blobs | None
) -> Counter[str]:
    [(version, application)] = await source.execute_fetchall("SELECT * FROM pragma_user_version, pragma_application_id")
    refuse_newer(version, path)
    if application != APPLICATION_ID:
        raise StoreError(f"{path} is not a roma-mcp database. Check ROMA_HOME.")
    if busy := list(await source.execute_fetchall(f"SELECT id FROM runs WHERE lease_until > {Sqlite.now}")):
        raise RomaError(f"Run {busy[0][0]} is being worked on. Let it end or stop its server, then migrate.")
    tables: dict[str, list[str]] = {}
    for table, column in await source.execute_fetchall(
        "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c"
        " WHERE t.type = 'table' AND t.name NOT LIKE 'sqlite%'"
    ):
        tables.setdefault(table, []).append(column)
    keys = {"runs": "id"} | {table: "run_id" for table, columns in tables.items() if "run_id" in columns}

    async def copy_rows(transaction: Transaction, table: str, where: str = "TRUE", parameters: Row = ()) -> None:
        columns = tables[table]
        # A request id that the target knows stays with the run that has it there.
        values = ", ".join("NULL" if (table, name) == ("runs", "request_id") else name for name in columns)
        marks = ", ".join("?" * len(columns))
        insert = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks}) ON CONFLICT DO NOTHING"
        async with source.execute(f"SELECT {values} FROM {table} WHERE {where}", parameters) as cursor:
            while rows := await cursor.fetchmany(ROWS_AT_ONCE):
                await transaction.execute_many(insert, [tuple(row) for row in rows])

    copied: Counter[str] = Counter()
    for run_id, token, caller, request_id in await source.execute_fetchall(
        "SELECT id, token, caller, request_id FROM runs"
    ):
        for digest in await to_thread.run_sync(files.digests, run_id) if bucket else ():
            assert bucket
            await bucket.put(run_id, digest, await files.get(run_id, digest))
            copied["files"] += 1
        async with target.transaction() as transaction:
            there = await transaction.execute(
                f"SELECT token, ended IS NULL AND queued = 0 AND lease_until <= {target.now} FROM runs"
                " WHERE id = ? FOR UPDATE",
                (run_id,),
            )
            if not _is_behind(there, token):
                copied["present"] += 1
                continue
            for table, key in keys.items():
                await transaction.execute(f"DELETE FROM {table} WHERE {key} = ?", (run_id,))
                await copy_rows(transaction, table, f"{key} = ?", (run_id,))
            await transaction.execute(
                "UPDATE runs SET request_id = ? WHERE id = ?"
                " AND NOT EXISTS (SELECT 1 FROM runs WHERE caller = ? AND request_id = ?)",
                (request_id, run_id, caller, request_id),
            )
            copied["runs"] += 1
    async with target.transaction() as transaction:
        for table in tables.keys() - keys:
            await copy_rows(transaction, table)
    return copied


def _is_behind(there: Sequence[Row], token: int) -> bool:
    """Whether the target lacks the run, or has an unfinished copy at rest with which the source has gone on."""
    return all(at_rest and copied_token < token for copied_token, at_rest in there)
