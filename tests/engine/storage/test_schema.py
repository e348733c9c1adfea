"""Upgrades from one format to the next, in SQLite and in PostgreSQL."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import anyio
import pytest

from roma_engine.errors import StoreError
from roma_engine.storage.databases.migrate import copy_history
from roma_engine.storage.databases.schema import MIGRATIONS, Migration
from roma_engine.storage.records import USAGE
from roma_engine.storage.workspace import LocalBlobs
from tests.engine.storage.upgrading import LATER, SECOND, THIRD, TODAY, open_database
from tests.team import postgres_server, query

ROOT = Path(__file__).parents[3]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs file modes and resource limits")


@pytest.fixture(scope="module")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture
def path(tmp_path):
    return tmp_path / "roma.db"


@pytest.fixture(params=["sqlite", "postgres"])
def place(request, path):
    if request.param == "sqlite":
        return path
    return request.getfixturevalue("postgres").new_database()


async def write(database, sql, *parameters):
    async with database.transaction() as transaction:
        await transaction.execute(sql, parameters)


async def add_run(database, run_id="r1", goal="a goal"):
    await write(database, "INSERT INTO runs (id, caller, goal, started) VALUES (?, '', ?, 1)", run_id, goal)


async def create_with_a_run(place, goal="a goal"):
    async with open_database(place) as database:
        await add_run(database, goal=goal)


async def upgrade(place, migrations=LATER):
    async with open_database(place, migrations):
        pass


def rows(place, sql):
    """Read with the database's own client, which upgrades nothing."""
    if isinstance(place, Path):
        with closing(sqlite3.connect(place)) as connection:
            return connection.execute(sql).fetchall()
    return query(f"{place}?options=-csearch_path%3Droma", sql)


def stored_format(place):
    sql = "PRAGMA user_version" if isinstance(place, Path) else "SELECT version FROM format"
    [(number,)] = rows(place, sql)
    return number


def backup_of(path):
    return path.with_name(f"roma.db.format-{TODAY}.bak")


def copies(path):
    return sorted(path.parent.glob("roma.db.*"))


@contextmanager
def upgrader(place, *options):
    """Another process, which starts to upgrade when its input is closed."""
    command = [sys.executable, "-m", "tests.engine.storage.upgrading", str(place), *options]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n", process.stderr.read()
            yield process
        finally:
            process.kill()


async def test_a_new_database_runs_every_migration_and_needs_no_copy(place, path):
    async with open_database(place, LATER) as database:
        await add_run(database)
    assert rows(place, f"SELECT note, {', '.join(USAGE)} FROM runs") == [("none", *[0] * len(USAGE))]
    assert rows(place, "SELECT * FROM labels") == []
    assert stored_format(place) == THIRD.format
    assert copies(path) == []


async def test_processes_that_start_together_apply_each_migration_once(place):
    await create_with_a_run(place)
    with upgrader(place) as one, upgrader(place) as two:
        one.stdin.close()
        two.stdin.close()
        assert one.wait() == 0, one.stderr.read()
        assert two.wait() == 0, two.stderr.read()
    assert rows(place, "SELECT * FROM labels") == [("r1", "A GOAL")]
    assert stored_format(place) == THIRD.format


async def test_a_process_killed_in_a_migration_leaves_the_format_before_it(place):
    await create_with_a_run(place)
    with upgrader(place, "--pause") as process:
        process.stdin.close()
        assert process.stdout.readline() == "paused\n"
        process.kill()
    assert stored_format(place) == SECOND.format
    await upgrade(place)
    assert rows(place, "SELECT * FROM labels") == [("r1", "A GOAL")]


async def test_a_migration_that_fails_is_undone(place):
    await create_with_a_run(place)
    failing = Migration(SECOND.format, ["DELETE FROM runs", "SELECT * FROM absent"])
    with pytest.raises(StoreError, match="absent"):
        await upgrade(place, (*MIGRATIONS, failing))
    assert stored_format(place) == TODAY
    assert rows(place, "SELECT id FROM runs") == [("r1",)]


async def test_a_newer_database_is_refused(place):
    await upgrade(place)
    with pytest.raises(StoreError, match=f"has format {THIRD.format}, from a newer roma-mcp"):
        await upgrade(place, MIGRATIONS)
    assert stored_format(place) == THIRD.format


async def test_an_older_process_cannot_write_after_an_upgrade(place):
    async with open_database(place) as older:
        await add_run(older, "before")
        await upgrade(place)
        with pytest.raises(StoreError, match="restart this process"):
            await add_run(older, "after")
    assert rows(place, "SELECT id FROM runs") == [("before",)]


async def test_an_upgrade_waits_for_a_write_that_is_under_way(postgres):
    url = postgres.new_database()
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted"
    async with open_database(url) as older, anyio.create_task_group() as tasks, older.transaction() as transaction:
        tasks.start_soon(upgrade, url)
        while not await older.read(waiting):
            await anyio.lowlevel.checkpoint()
        await transaction.execute("INSERT INTO runs (id, caller, goal, started) VALUES ('r1', '', 'late', 1)")
    assert rows(url, "SELECT * FROM labels") == [("r1", "LATE")]


async def test_an_upgrade_is_refused_while_an_older_process_works_on_a_run(place, path):
    async def renew_lease(database):
        await write(database, f"UPDATE runs SET lease_until = {database.now} + 60")

    async def keep_renewing(database):
        while True:
            await anyio.sleep(0.05)
            await renew_lease(database)

    async with open_database(place) as older, anyio.create_task_group() as tasks:
        await add_run(older)
        await renew_lease(older)
        tasks.start_soon(keep_renewing, older)
        with pytest.raises(StoreError, match="an older roma-mcp is working on run r1"):
            await upgrade(place)
        tasks.cancel_scope.cancel()
    assert stored_format(place) == TODAY
    assert copies(path) == []


async def test_the_lease_of_a_crashed_process_only_delays_an_upgrade(place):
    async with open_database(place) as older:
        await add_run(older)
        await write(older, f"UPDATE runs SET lease_until = {older.now} + 0.5")
    await upgrade(place)
    assert stored_format(place) == THIRD.format


async def test_migrations_must_be_numbered_without_a_gap(path):
    with pytest.raises(ValueError, match="no gap"):
        await upgrade(path, (*MIGRATIONS, THIRD))


@posix_only
async def test_the_copy_is_private_and_holds_commits_that_are_only_in_the_log(path, caplog):
    backup = backup_of(path)
    backup.with_name(f"{backup.name}.partial").write_text("left by a process that was killed")
    async with open_database(path) as older:  # While it is open, its commits stay in the write-ahead log.
        await add_run(older, goal="only in the log")
        assert b"only in the log" not in path.read_bytes()
        await upgrade(path)
    assert copies(path) == [backup]
    assert backup.stat().st_mode & 0o777 == 0o600
    assert str(backup) in caplog.text
    backup.replace(path)
    async with open_database(path) as restored:
        assert await restored.read("SELECT goal FROM runs") == [("only in the log",)]


@posix_only
async def test_a_full_disk_changes_neither_the_database_nor_an_earlier_copy(path):
    await create_with_a_run(path, goal="long " * 100_000)
    backup_of(path).write_text("an earlier copy")
    before = path.read_bytes()
    with upgrader(path, "--file-limit", "100000") as process:
        _, complaint = process.communicate()
    assert "Cannot copy the database" in complaint
    assert "space" in complaint
    assert path.read_bytes() == before
    assert copies(path) == [backup_of(path)]
    assert backup_of(path).read_text() == "an earlier copy"


async def test_an_older_history_moves_to_postgres_upgraded_and_stays_as_it_is(path, postgres):
    await create_with_a_run(path)
    before = path.read_bytes()
    url = postgres.new_database()
    async with open_database(url, LATER) as target:
        copied = await copy_history(path, target, LocalBlobs(path.parent), None, LATER)
    assert copied["runs"] == 1
    assert rows(url, "SELECT id, note, label FROM runs JOIN labels ON id = run_id") == [("r1", "none", "A GOAL")]
    assert path.read_bytes() == before
    assert copies(path) == []
