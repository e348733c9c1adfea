"""Ownership, crashes, reruns and follow-ups."""

import sqlite3
from contextlib import closing

import anyio
import pytest

from roma_engine import RomaError
from roma_engine.errors import Failure, Interruption
from roma_engine.storage.records import Step
from tests.harness import Refused, inside
from tests.provider import plan, splitting

CHAIN = splitting("root", "a", {"id": "b", "depends_on": ["a"]}, "c")


def executed(host):
    return sorted(call.task for call in host.calls if call.role == "executor")


def stalling(goal, started, release=None):
    async def script(call):
        if call.task == goal:
            started.set()
            await (release.wait() if release else anyio.sleep_forever())
        return CHAIN(call)

    return script


async def test_nothing_resumes_until_a_caller_asks(home):
    started = anyio.Event()
    async with inside(stalling("b", started)) as host:
        run_id = (await host.solve(goal="root", wait_seconds=0))["run_id"]
        await started.wait()
    async with inside(CHAIN) as host:
        assert (await host.get_trace())["runs"][0]["status"] == "interrupted"
        assert (await host.nodes({"run_id": run_id}))["0.2"]["status"] == "stopped"
        assert host.calls == []
        assert (await host.solve(run_id=run_id))["status"] == "completed"
    assert executed(host) == ["b"]


async def test_cancel_from_another_server_stops_the_calls_and_keeps_what_is_finished(home):
    started, stopped = anyio.Event(), anyio.Event()

    async def script(call):
        try:
            return await stalling("b", started)(call)
        finally:
            if call.task == "b":
                stopped.set()

    async with inside(script) as owner:
        run_id = (await owner.solve(goal="root", wait_seconds=0))["run_id"]
        await started.wait()
        async with inside(CHAIN) as other:
            assert (await other.cancel(run_id=run_id))["status"] == "cancelled"
            await stopped.wait()
            assert (await owner.solve(run_id=run_id))["status"] == "cancelled"
            assert (await other.get_trace(run_id=run_id, node_id="0.1"))["result"] == "result of a"
            assert (await other.rerun(run_id=run_id))["status"] == "completed"
    assert executed(other) == ["b"]


async def test_an_owner_that_slept_through_a_takeover_can_write_nothing(home):
    started, release = anyio.Event(), anyio.Event()
    async with inside(stalling("b", started, release)) as sleeper:
        run_id = (await sleeper.solve(goal="root", wait_seconds=0))["run_id"]
        await started.wait()
        async with inside(lambda call: "the heir's" if call.task == "b" else CHAIN(call)) as heir:
            state = {"status": "running"}
            while state["status"] == "running":
                async with heir.runs.store.database.transaction() as transaction:
                    await transaction.execute("UPDATE runs SET lease_until = 0 WHERE token = 1")
                state = await heir.solve(run_id=run_id, wait_seconds=0.1)
            release.set()
        assert (await sleeper.get_trace(run_id=run_id, node_id="0.2"))["result"] == "the heir's"


async def test_an_interruption_lets_calls_in_flight_finish(home):
    broken = anyio.Event()

    async def script(call):
        if call.task == "c":
            broken.set()
            raise Interruption("no_credit", "Add credit.")
        if call.task == "a":
            await broken.wait()
        return CHAIN(call)

    async with inside(script) as host:
        stopped = await host.solve(goal="root")
    async with inside(CHAIN) as host:
        await host.solve(run_id=stopped["run_id"])
    assert (stopped["status"], executed(host)) == ("interrupted", ["b", "c"])


async def test_the_same_request_at_once_is_one_run(home):
    ids = set()

    async def ask():
        ids.add((await host.solve(goal="root", request_id="once"))["run_id"])

    async with inside(CHAIN) as host, anyio.create_task_group() as tasks:
        for _ in range(5):
            tasks.start_soon(ask)
    assert (len(ids), executed(host)) == (1, ["a", "b", "c"])


async def test_a_run_keeps_the_settings_that_shape_its_tree(home):
    async with inside(CHAIN) as host:
        run_id = (await host.plan(goal="root"))["run_id"]
        (home / "roma.toml").write_text('verify = "off"\n[limits]\nmax_nodes = 1')
        assert (await host.approve(run_id=run_id))["verified"] is True


async def test_a_full_disk_interrupts_the_run_and_destroys_nothing(home):
    async with inside(lambda call: "x" * 500_000 if call.task == "b" else CHAIN(call)) as host:
        database = host.runs.store.database
        [(pages,)] = await database.execute("PRAGMA page_count")
        await database.execute(f"PRAGMA max_page_count = {pages + 60}")
        stopped = await host.solve(goal="root")
        assert (stopped["status"], stopped["error"]["code"]) == ("interrupted", "storage")
        assert "Free some disk space" in stopped["error"]["message"]
        await database.execute("PRAGMA max_page_count = 1000000")
        assert (await host.solve(run_id=stopped["run_id"]))["status"] == "completed"
    assert executed(host).count("a") == 1


@pytest.mark.parametrize(
    ("statement", "message"),
    [("PRAGMA user_version = 99", "newer roma-mcp"), ("CREATE TABLE mine (x)", "another program's"), (None, "damaged")],
)
async def test_a_database_that_is_not_ours_to_read_is_refused_untouched(home, statement, message):
    path = home / "roma.db"
    if statement:
        with closing(sqlite3.connect(path)) as database:
            database.execute(statement)
    else:
        path.write_bytes(b"not a database " * 500)
    before = path.read_bytes()
    with pytest.raises(RomaError, match=message):
        async with inside():
            pass
    assert path.read_bytes() == before


async def test_a_corrected_result_flows_on_and_survives_the_next_rerun(home):
    async with inside(CHAIN) as host:
        first = await host.solve(goal="root")
        host.calls.clear()
        second = await host.rerun(run_id=first["run_id"], node_id="0.1", result="corrected", request_id="fix")
        assert (executed(host), "corrected" in host.calls[0].text) == (["b"], True)
        assert (await host.rerun(run_id=first["run_id"], node_id="0.1", request_id="fix"))["run_id"] == second["run_id"]
        host.calls.clear()
        third = await host.rerun(run_id=second["run_id"], node_id="0.2", goal="new b")
        assert (executed(host), "corrected" in host.calls[0].text) == (["new b"], True)
        assert (await host.nodes(third))["0.2"]["goal"] == "new b"
        assert await host.solve(run_id=first["run_id"]) == first
        with pytest.raises(Refused, match="no gaps"):
            await host.rerun(run_id=first["run_id"])
        with pytest.raises(Refused, match="not found"):
            await host.rerun(run_id=first["run_id"], node_id="0.9")


@pytest.mark.parametrize(("broken", "redone"), [(("executor", "a"), ["a", "b"]), (("aggregator", "root"), [])])
async def test_rerun_without_a_node_redoes_only_the_gaps(home, broken, redone):
    def script(call):
        if (call.role, call.task) == broken:
            raise Failure("provider_error", "It broke.")
        return CHAIN(call)

    async with inside(script) as host:
        first = await host.solve(goal="root")
    async with inside(CHAIN) as host:
        second = await host.rerun(run_id=first["run_id"])
    assert (first["status"], second["status"], executed(host)) == ("partial", "completed", redone)


@pytest.mark.parametrize(("node", "redone"), [("0.4", ["d"]), ("0.3", ["c", "d"])])
async def test_a_rerun_keeps_repair_rounds_only_up_to_its_node(home, node, redone):
    def script(call):
        if call.role == "verifier":
            return {"ok": "result of d" in call.text}
        return CHAIN(call) or (plan("d") if call.role == "planner" else None)

    async with inside(script) as host:
        first = await host.solve(goal="root")
        host.calls.clear()
        second = await host.rerun(run_id=first["run_id"], node_id=node)
    assert (second["status"], second["progress"], executed(host)) == ("completed", {"done": 5, "total": 5}, redone)


async def test_a_follow_up_sees_the_earlier_results(home):
    async with inside(CHAIN) as host:
        first = await host.solve(goal="root")
        await host.solve(goal="and then?", from_run=first["run_id"])
    follow_up = next(call for call in host.calls if (call.role, call.task) == ("executor", "and then?"))
    assert all(f"result of {goal}" in follow_up.text for goal in ("root", "a", "b", "c"))


async def test_wrong_settings_at_a_resume_interrupt_the_run_until_they_are_mended(home):
    async with inside(lambda call: None) as host:
        run_id = (await host.solve(goal="root", review=["plan"]))["run_id"]
    async with inside(lambda call: None) as host:
        await host.runs.store.answer(run_id, [Step("0", "round1/plan/review", "approval", output="{}")])
        (home / "roma.toml").write_text("verfy = 1")
        stopped = await host.solve(run_id=run_id)
        assert (stopped["status"], stopped["error"]["code"]) == ("interrupted", "settings")
        assert (await host.get_trace(run_id=run_id))["status"] == "interrupted"
        (home / "roma.toml").unlink()
        assert (await host.solve(run_id=run_id))["status"] == "completed"
