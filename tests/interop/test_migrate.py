"""From a laptop's SQLite and disk to a team's PostgreSQL and S3, and the settings that choose between them."""

import shutil
import socket
import sqlite3
import sys
from contextlib import closing

import anyio
import pytest

from roma_engine import RomaError
from roma_engine.storage.tables.claims import Waiting
from roma_engine.storage.tables.writes import Write
from roma_server.app import open_runs
from roma_server.contract.caller import Caller
from roma_server.identity import tokens
from tests.harness import cli, inside
from tests.provider import splitting
from tests.team import ENCODED_PASSWORD, postgres_server, query, s3_server

SCRIPT = splitting("root", "a", "b")


@pytest.fixture(scope="module")
def postgres():
    with postgres_server() as server:
        yield server


def tables(home):
    with closing(sqlite3.connect(home / "roma.db")) as source:
        sql = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'search_index%'"
        names = [name for (name,) in source.execute(sql)]
        return {name: set(source.execute(f"SELECT * FROM {name}")) for name in names}


async def refusal():
    with pytest.raises(RomaError) as raised:
        async with open_runs():
            pass
    return str(raised.value)


async def test_a_history_is_copied_whole_and_goes_on_in_its_new_place(home, postgres, monkeypatch):
    async with inside(SCRIPT) as host:
        finished = await host.solve(goal="root", context="long " * 100, request_id="once")
        waiting = await host.plan(goal="root")
        trace = await host.get_trace(run_id=finished["run_id"], node_id="0.1")
        claims = host.runs.store.claims
        worker = await claims.add_worker(finished["run_id"], "w1")
        await claims.check_in(worker.run_id, worker.id, [Waiting("0.1", "round1/execute/turn1", "executor")])
        write = Write(finished["run_id"], "0.1", "round1/execute/call", "bank__pay {}")
        await host.runs.store.writes.announce(finished["run_id"], "key", write)
    token = cli(home, "token", "add", "ci").stdout.split()[0]
    before = tables(home)
    url = postgres.new_database()
    source = (home / "roma.db").read_bytes()
    with s3_server() as s3:
        monkeypatch.setenv("ROMA_STORAGE_URL", bucket := s3.new_prefix())
        for said in ("Runs copied: 2. Already there: 0.", "Runs copied: 0. Already there: 2."):
            assert said in cli(home, "migrate", "--to", url, ROMA_STORAGE_URL=bucket).stdout
            assert {name: set(query(url, f"SELECT * FROM roma.{name}")) for name in before} == before
        assert all(before.values())
        assert (home / "roma.db").read_bytes() == source

        shutil.rmtree(home)
        monkeypatch.setenv("ROMA_DATABASE_URL", url)
        async with inside(SCRIPT) as host:
            assert await host.solve(goal="root", request_id="once") == finished
            assert await host.get_trace(run_id=finished["run_id"], node_id="0.1") == trace
            assert await host.runs.file(Caller(), finished["run_id"], "answer.md") == b"result of root"
            assert [run["run_id"] for run in (await host.get_trace(query="result"))["runs"]] == [finished["run_id"]]
            assert (await tokens.holder(host.runs.store, token)).name == "ci"
            assert (await host.approve(run_id=waiting["run_id"]))["status"] == "completed"
            assert "planner" not in [call.role for call in host.calls]
            await host.runs.delete(Caller(), finished["run_id"])
        assert [key.partition("/")[0] for key in s3.keys(bucket)] == [waiting["run_id"]]
        assert not (home / "roma.db").exists()


async def test_a_repeat_brings_what_went_on_in_the_source_and_undoes_nothing_in_the_target(home, postgres):
    url = postgres.new_database()
    async with inside(SCRIPT) as host:
        ids = [(await host.plan(goal="root"))["run_id"] for _ in range(2)]
        assert cli(home, "migrate", "--to", url).returncode == 0
        query(url, "UPDATE roma.runs SET status = 'cancelled', ended = 1 WHERE id = %s", ids[1])
        for run_id in ids:
            await host.approve(run_id=run_id)
    assert "Runs copied: 1. Already there: 1." in cli(home, "migrate", "--to", url).stdout
    assert dict(query(url, "SELECT id, status FROM roma.runs")) == {ids[0]: "completed", ids[1]: "cancelled"}


async def test_migrate_refuses_an_absent_history_and_a_run_in_progress(home, postgres):
    url = postgres.new_database()
    called = anyio.Event()
    assert "There is no history" in cli(home, "migrate", "--to", url).stderr

    async def hang(call):
        called.set()
        await anyio.sleep_forever()

    async with inside(hang) as host:
        await host.solve(goal="root", wait_seconds=0)
        await called.wait()
        refused = await anyio.to_thread.run_sync(cli, home, "migrate", "--to", url)
    assert (refused.returncode, query(url, "SELECT id FROM roma.runs")) == (1, [])
    assert "is being worked on" in refused.stderr


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://team:hidden-word@127.0.0.1:{port}/postgres", "password authentication failed"),
        ("postgresql://team:" + ENCODED_PASSWORD + "@127.0.0.1:{port}/absent", '"absent" does not exist'),
        ("postgresql://team:hidden-word@127.0.0.1:{closed}/roma", "Check that the server is running"),
        ("postgresql://team:a@hidden-word@127.0.0.1:{port}/roma", "percent-encode"),
        ("postgresql://team:a/hidden-word@127.0.0.1:{port}/roma", "percent-encode"),
        ("postgresql://team:%hidden-word@127.0.0.1:{port}/roma", "percent-encode"),
        ("mysql://team:hidden-word@127.0.0.1:{port}/roma", "not a PostgreSQL one"),
    ],
)
async def test_a_wrong_database_url_is_explained_without_its_password(home, postgres, monkeypatch, url, cause):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ROMA_DATABASE_URL", url.format(port=postgres.port, closed=closed.getsockname()[1]))
        said = await refusal()
    assert cause in said
    assert "hidden" not in said
    assert "word-of-the-team" not in said


async def test_a_newer_database_or_another_encoding_is_refused(home, postgres, monkeypatch):
    monkeypatch.setenv("ROMA_DATABASE_URL", postgres.new_database("ENCODING LATIN1 TEMPLATE template0"))
    assert "encoding UTF8" in await refusal()
    monkeypatch.setenv("ROMA_DATABASE_URL", url := postgres.new_database())
    query(url, "CREATE TABLE runs (of_another_program TEXT)")
    async with inside(SCRIPT) as host:
        assert (await host.solve(goal="root"))["status"] == "completed"
    query(url, "UPDATE roma.format SET version = 99")
    assert "Upgrade roma-mcp" in await refusal()


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ("cluster = true", "Set database_url"),
        ('database_url = "unused"', "roma-mcp[postgres]"),
        ('database_url = "unused"\ncluster = true', "roma-mcp[cluster]"),
        ('storage_url = "unused"', "roma-mcp[s3]"),
    ],
)
async def test_a_setting_names_what_it_lacks(home, monkeypatch, settings, remedy):
    for package in ("psycopg", "psycopg_pool", "obstore", "dbos"):
        monkeypatch.setitem(sys.modules, package, None)  # Python then takes it for not installed.
    (home / "roma.toml").write_text(settings)
    assert remedy in await refusal()


def test_a_worker_needs_a_cluster(home):
    refused = cli(home, "worker")
    assert refused.returncode == 1
    assert "cluster = true" in refused.stderr
