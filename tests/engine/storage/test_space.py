"""A full disk, and what deleting leaves behind."""

import errno
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest
from typer.testing import CliRunner

from roma_engine import Call, Reply, Tool, ToolContext, Toolkit, Usage
from roma_engine.storage.databases import erase, sqlite
from roma_server.cli.commands import keep
from roma_server.contract.caller import Caller
from tests.harness import inside

LEAVES = [{"id": str(number), "goal": f"part {number}", "atomic": True} for number in range(12)]
PRIVATE = "Nobody may read this. "


@pytest.fixture(autouse=True)
def four_at_once(home):
    (home / "roma.toml").write_text('verify = "off"\ntoolkits = []\n[limits]\nmax_concurrency = 4')


async def long_replies(call):
    if call.role != "executor":
        return None
    await anyio.sleep(int(call.task.split()[1]) % 4 / 50)  # So that some are in flight when the first finds no room.
    return call.task + " and so on" * 10_000


async def leave_room(host, pages):
    database = host.runs.store.database
    [(used,)] = await database.execute("PRAGMA page_count")
    await database.execute(f"PRAGMA max_page_count = {used + pages}")


def executed(*hosts):
    return sorted(call.task for host in hosts for call in host.calls if call.role == "executor")


async def test_replies_that_found_no_room_wait_in_memory(home):
    stopped = None

    async def script(call):
        # On a busy machine, all the calls could otherwise start before the first reply finds no room.
        is_later = len(host.calls) > 4
        while is_later and not (stopped or host.runs.store.database.space.shortage):  # noqa: ASYNC110
            await anyio.sleep(0.01)
        return await long_replies(call)

    async with inside(script) as host:
        await leave_room(host, 20)
        stopped = await host.solve(goal="root", subtasks=LEAVES)
        assert (stopped["status"], stopped["error"]["code"]) == ("interrupted", "storage")
        assert len(host.calls) < len(LEAVES)
        assert (await host.solve(run_id=stopped["run_id"]))["status"] == "interrupted"
        await leave_room(host, 100_000)
        result = await host.solve(run_id=stopped["run_id"])
    assert (result["status"], result["usage"]["model_calls"]) == ("completed", len(host.calls))
    assert executed(host) == sorted(leaf["goal"] for leaf in LEAVES)


async def test_the_reserve_stores_them_for_another_process(home, monkeypatch):
    async with inside(long_replies) as first:
        await leave_room(first, 20)
        database = first.runs.store.database
        execute = database.execute

        async def with_the_released_room(sql, parameters=()):
            if database.space.shortage and sql.startswith("BEGIN"):
                await execute("PRAGMA max_page_count = 100000")
            return await execute(sql, parameters)

        monkeypatch.setattr(database, "execute", with_the_released_room)
        stopped = await first.solve(goal="root", subtasks=LEAVES)
        assert (stopped["status"], stopped["usage"]["model_calls"]) == ("interrupted", len(first.calls))
        async with inside(long_replies) as second:
            assert (await second.solve(run_id=stopped["run_id"]))["status"] == "completed"
    assert executed(first, second) == sorted(leaf["goal"] for leaf in LEAVES)


def leave_no_room_in(host, monkeypatch, table):
    database = host.runs.store.database

    def refusing(execute):
        async def refuse(sql, *parameters):
            if sql.startswith(f"INSERT INTO {table}"):
                raise OSError(errno.ENOSPC, "No space left on device")
            return await execute(sql, *parameters)

        return refuse

    for name in ("execute", "execute_many"):
        monkeypatch.setattr(database, name, refusing(getattr(database, name)))


def direct(name, tool):
    return {"id": name, "goal": name, "executors": [tool], "arguments": {"name": name}}


async def test_a_write_that_finds_no_room_cuts_off_no_other_call(home, monkeypatch):
    async def send() -> str:
        """Send a letter."""
        return "sent"

    async def script(call):
        if call.task == "part 0" and not call.tool_outputs:
            await in_flight.wait()
            return Reply(calls=[Call(name="kit__send")])
        if call.task == "part 1":
            in_flight.set()
            while not host.runs.store.database.space.shortage:  # noqa: ASYNC110
                await anyio.sleep(0.01)
            await anyio.wait_all_tasks_blocked()
        return None

    in_flight = anyio.Event()
    async with inside(script, toolkits=[Toolkit("kit", "Tools.", [Tool.of(send, effects="outside")])]) as host:
        with monkeypatch.context() as patches:
            leave_no_room_in(host, patches, "writes")
            stopped = await host.solve(goal="root", subtasks=LEAVES[:2])
        assert (stopped["error"]["code"], stopped["usage"]["model_calls"]) == ("storage", 2)
        assert (await host.solve(run_id=stopped["run_id"]))["status"] == "completed"
    assert executed(host) == ["part 0", "part 0", "part 1"]


async def test_a_nested_agent_whose_spending_finds_no_room_lets_the_run_stop(home, monkeypatch):
    (home / "roma.toml").write_text('verify = "off"\ntoolkits = []\n[limits]\nmax_concurrency = 1')

    async def delegate(name: str, context: ToolContext) -> str:
        """Have a job done elsewhere. The other call waits for this one's slot."""
        leave_no_room_in(host, monkeypatch, "steps")
        await context.spend(Usage(model_calls=1))
        return "done"

    async with inside(lambda call: None, toolkits=[Toolkit("kit", "Tools.", [Tool.of(delegate)])]) as host:
        stopped = await host.solve(goal="root", subtasks=[direct(name, "kit__delegate") for name in "ab"])
    assert (stopped["status"], stopped["error"]["code"]) == ("interrupted", "storage")


async def test_what_a_write_returned_is_kept_with_its_step(home, monkeypatch):
    async def send(name: str) -> str:
        """Send a letter."""
        leave_no_room_in(host, patches, "steps")
        return "receipt 17"

    kit = Toolkit("kit", "Tools.", [Tool.of(send, effects="outside")])
    async with inside(lambda call: None, toolkits=[kit]) as host:
        with monkeypatch.context() as patches:
            run_id = (await host.solve(goal="root", subtasks=[direct("a", "kit__send")]))["run_id"]
        assert (await host.solve(run_id=run_id))["status"] == "completed"
        [repeat] = (await host.rerun(run_id=run_id, node_id="0.1"))["approvals"]
    assert "receipt 17" in repeat["note"]


def as_the_first_release_made_it(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("PRAGMA auto_vacuum = NONE")
        database.execute("VACUUM")


@pytest.mark.parametrize("has_room", [True, False], ids=["room", "no room"])
@pytest.mark.parametrize("is_old", [False, True], ids=["new file", "old file"])
async def test_deleting_frees_the_room_and_leaves_no_text(home, monkeypatch, is_old, has_room):
    path = home / "roma.db"
    async with inside() as host:
        private = await host.play(await host.solve(goal="private", context=PRIVATE * 40_000))
        kept = await host.play(await host.solve(goal="kept"))
    if is_old:
        as_the_first_release_made_it(path)
        shutil.copy(path, home / "roma.db.format-1.bak")
    if not has_room:
        monkeypatch.setattr(erase, "shutil", SimpleNamespace(disk_usage=lambda folder: SimpleNamespace(free=0)))
    before = path.stat().st_size

    async with inside() as host, inside() as other:
        warnings = await host.runs.delete(Caller(), private["run_id"])
        assert [file.name for file in home.rglob("*") if file.is_file() and holds_private_text(file)] == []
        assert (path.stat().st_size < before / 2) == (has_room or not is_old)
        files = 2 if is_old else 1  # An old one has its backup beside it.
        assert len(warnings) == (0 if has_room else files)
        assert await other.solve(run_id=kept["run_id"]) == kept
        assert await other.runs.store.sqlite_damage() is None


def holds_private_text(file):
    return not file.name.endswith("-shm") and PRIVATE.encode() in file.read_bytes()


async def test_a_run_can_be_deleted_a_few_rows_at_a_time(home):
    async with inside(long_replies) as host:
        gone = await host.solve(goal="root", subtasks=LEAVES[:3])
        kept = await host.solve(goal="root", subtasks=LEAVES[:1])
        store = host.runs.store
        await store.database.space.delete_gradually(["steps", "texts"], gone["run_id"])
        assert await store.steps(gone["run_id"]) == []
        assert await store.steps(kept["run_id"], inputs=True)


def test_runs_are_deleted_from_the_first_format_where_there_is_no_room_to_upgrade_it(home, monkeypatch):
    async def no_room(source, path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(sqlite, "write_snapshot", no_room)
    shutil.copytree(Path(__file__).parents[2] / "fixtures" / "format-1", home, dirs_exist_ok=True)
    stored = sqlite.stored_runs(home / "roma.db")
    waiting = [run_id for run_id, ended in stored.items() if not ended]

    assert CliRunner().invoke(keep.commands, ["delete", waiting[0], "mistyped"]).exit_code == 1
    assert CliRunner().invoke(keep.commands, ["delete", waiting[0]]).exit_code == 0
    assert CliRunner().invoke(keep.commands, ["prune", "--older-than", "0s"]).exit_code == 0
    assert sorted(sqlite.stored_runs(home / "roma.db")) == sorted(waiting[1:])
    assert b"result of finished" not in (home / "roma.db").read_bytes()
    assert list((home / "runs").iterdir()) == []
