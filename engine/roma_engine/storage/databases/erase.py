"""Getting deleted runs out of a SQLite file. By itself, SQLite only marks their pages as free, text and all.

Each function blocks, and has a connection of its own. Where the disk may be full, they change a few pages at a time
and empty the write-ahead log in between, so that they need next to no room.
"""

import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from roma_engine.storage.tables import search

BUSY_SECONDS = 30
PAGES_AT_ONCE = 16
ROWS_AT_ONCE = 4
REWRITE_ROOM = 2.2  # Times the live data: a temporary copy, the same again in the log, and a margin.
LARGEST_REWRITE_BYTES = 200 * 2**20  # While runs are worked on. A larger one would keep their owners waiting too long.
INCREMENTAL = 2  # The value of auto_vacuum with which a file can shrink in place.

_NOT_REWRITTEN = (
    "{path} could not be rewritten, because {reason}. Its free pages were overwritten or given back, but fragments of "
    "the deleted text may remain. Any later delete or prune tries again."
)
_STILL_READ = "Another program is reading {path}, so the deleted text stays in its log until that program has ended."


def delete_gradually(path: Path, tables: Sequence[str], run_id: str) -> None:
    """Delete a run's rows from these tables."""
    with _connect(path) as connection:
        for table in tables:
            sql = f"DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE run_id = ? LIMIT ?)"
            _empty_log(connection)
            while connection.execute(sql, (run_id, ROWS_AT_ONCE)).rowcount:
                _empty_log(connection)


def stored_runs(path: Path) -> dict[str, float | None]:
    with _connect(path) as connection:
        return dict(connection.execute("SELECT id, ended FROM runs"))


def delete_runs(path: Path, run_ids: Sequence[str]) -> None:
    """Delete runs from a file of any format, without upgrading it."""
    with _connect(path) as connection:
        found = connection.execute(
            "SELECT t.name FROM sqlite_master t, pragma_table_info(t.name) c"
            " WHERE t.type = 'table' AND c.name = 'run_id'"
        )
        tables = [table for (table,) in found]
        for run_id in run_ids:
            delete_gradually(path, tables, run_id)
            connection.execute("DELETE FROM runs WHERE id = ?", (run_id,))


def erase(path: Path, *, is_in_use: bool) -> list[str]:
    """Give the free pages back to the disk, and leave nothing of what was deleted. Returns what fell short."""
    with _connect(path) as connection:
        _empty_log(connection)
        _merge_search_index(connection, path)
        if _obstacle(connection, path, is_in_use):
            _clear_free_pages(connection)
        shortfalls = []
        if reason := _obstacle(connection, path, is_in_use):
            shortfalls.append(_NOT_REWRITTEN.format(path=path, reason=reason))
        else:
            _merge_search_index(connection, path)  # There may be room for it only now.
            connection.execute(f"PRAGMA auto_vacuum = {INCREMENTAL}")  # The first release's files lack it.
            connection.execute("VACUUM")
        if not _empty_log(connection):
            shortfalls.append(_STILL_READ.format(path=path))
        return shortfalls


def erase_from_backups(path: Path, run_ids: Sequence[str]) -> list[str]:
    """Take runs out of the copies that upgrades have left beside the database. Returns what fell short."""
    shortfalls = []
    for backup in path.parent.glob(f"{path.name}.format-*.bak"):
        try:
            if held := [run_id for run_id in stored_runs(backup) if run_id in run_ids]:
                delete_runs(backup, held)
                shortfalls += erase(backup, is_in_use=False)
        except sqlite3.Error as error:
            shortfalls.append(f"The backup {backup} may still hold the deleted text ({error}). Remove it if need be.")
    return shortfalls


def _merge_search_index(connection: sqlite3.Connection, path: Path) -> None:
    """Without the room for it, the file cannot be rewritten either, and the user is told that fragments may remain."""
    has_index = connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (search.SQLITE_INDEX,)).fetchall()
    if has_index and not _obstacle(connection, path, is_in_use=False):
        connection.execute(search.MERGE_SQLITE_INDEX)


def _obstacle(connection: sqlite3.Connection, path: Path, is_in_use: bool) -> str | None:
    """Why the whole file cannot be written anew just now."""
    live_pages = _pragma(connection, "page_count") - _pragma(connection, "freelist_count")
    live_bytes = live_pages * _pragma(connection, "page_size")
    if shutil.disk_usage(path.parent).free < live_bytes * REWRITE_ROOM:
        return "the disk has too little room"
    if is_in_use and live_bytes > LARGEST_REWRITE_BYTES:
        return "it is large and runs are being worked on"
    return None


def _clear_free_pages(connection: sqlite3.Connection) -> None:
    """Cut them off the file. If it cannot shrink in place, fill them with rows of zeros, and free them again."""
    can_shrink = _pragma(connection, "auto_vacuum") == INCREMENTAL
    page_bytes = _pragma(connection, "page_size")
    connection.execute("PRAGMA secure_delete = ON")  # Freeing the rows then wipes the ends of their pages too.
    while free_pages := min(_pragma(connection, "freelist_count"), PAGES_AT_ONCE):
        if can_shrink:
            connection.executescript(f"PRAGMA incremental_vacuum({free_pages})")  # `execute` would free only one.
        else:
            sql = "INSERT INTO texts VALUES ('', hex(randomblob(16)), zeroblob(?))"
            connection.execute(sql, (free_pages * page_bytes,))
        _empty_log(connection)
    while connection.execute(
        "DELETE FROM texts WHERE rowid IN (SELECT rowid FROM texts WHERE run_id = '' LIMIT 1)"
    ).rowcount:
        _empty_log(connection)


def _empty_log(connection: sqlite3.Connection) -> bool:
    """False if a reader still needs it."""
    is_blocked, _, _ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    return not is_blocked


def _pragma(connection: sqlite3.Connection, name: str) -> int:
    return int(connection.execute(f"PRAGMA {name}").fetchone()[0])


@contextmanager
def _connect(path: Path) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None)) as connection:
        connection.execute("PRAGMA secure_delete = FAST")
        yield connection
