"""A run that waits stays in memory, while the journal remains the only truth."""

import anyio
import pytest

from roma_engine.owner import WAITING, Terms
from roma_engine.values.spec import Spec
from roma_server import runner
from roma_server.contract.caller import Caller
from tests.harness import inside

LEAVES = [{"id": name, "goal": name, "atomic": True} for name in "abcd"]


@pytest.fixture(autouse=True)
def unverified(home):
    (home / "roma.toml").write_text('verify = "off"\ntoolkits = []')


def watch_replays(host, monkeypatch):
    """The ids of the runs whose whole journal this server reads from now on."""
    replays = []
    read = host.runs.store.steps

    async def steps(run_id, **options):
        replays.append(run_id)
        return await read(run_id, **options)

    monkeypatch.setattr(host.runs.store, "steps", steps)
    return replays


async def answer_one(host, result):
    request = result["requests"][0]
    answers = [{"id": request["id"], "text": f"said by {request['node_id']}"}]
    return await host.respond(run_id=result["run_id"], answers=answers)


async def test_answers_do_not_replay_the_run(monkeypatch):
    async with inside() as host:
        result = await host.solve(goal="root", subtasks=LEAVES)
        replays = watch_replays(host, monkeypatch)
        while result["status"] == "needs_input":
            result = await answer_one(host, result)
    assert (result["status"], replays) == ("completed", [])


async def test_two_servers_take_turns_and_each_sees_what_the_other_did():
    async with inside() as one, inside() as two:
        result = await one.solve(goal="root", subtasks=LEAVES)
        for host in (two, one, one, two):
            assert not (await one.runs.store.run(result["run_id"])).owned
            result = await answer_one(host, result)
        assert [request["role"] for request in result["requests"]] == ["aggregator"]
        trace = await one.get_trace(run_id=result["run_id"], node_id="0.4")
        result = await answer_one(one, result)
    assert trace["result"] == "said by 0.4"
    assert (result["status"], result["usage"]["model_calls"]) == ("completed", 5)


async def test_a_server_that_ends_leaves_the_run_waiting():
    async with inside() as host:
        result = await answer_one(host, await host.solve(goal="root", subtasks=LEAVES))
    async with inside() as host:
        assert (await host.get_trace(run_id=result["run_id"]))["status"] == "needs_input"
        assert (await host.play(result))["status"] == "completed"


async def test_only_a_few_runs_stay_in_memory(monkeypatch):
    monkeypatch.setattr(runner, "MOST_LINGERING", 2)
    async with inside() as host:
        oldest, _, newest = [await host.solve(goal="root", subtasks=LEAVES) for _ in range(3)]
        replays = watch_replays(host, monkeypatch)
        await answer_one(host, newest)
        await answer_one(host, oldest)
    assert replays == [oldest["run_id"]]


async def test_an_edit_of_the_settings_reaches_a_run_that_waits_in_memory(home):
    async with inside() as host:
        result = await host.solve(goal="root", subtasks=LEAVES)
        (home / "roma.toml").write_text("verfy = 1")
        await host.runs.store.reopen(result["run_id"])
        stopped = await host.solve(run_id=result["run_id"])
    assert (stopped["status"], stopped["error"]["code"]) == ("interrupted", "settings")


async def test_a_patient_owner_keeps_the_lease_for_a_while_and_leaves_the_run_waiting():
    async with inside() as host, anyio.create_task_group() as tasks:
        store = host.runs.store
        run_id = await store.create("r1", Spec(goal="root"))
        ended = anyio.Event()

        async def work(claimed):
            assert await runner.work_on(host.runs.wiring, claimed, Terms(patience_seconds=1)) is WAITING
            ended.set()

        tasks.start_soon(work, await store.claim(run_id))
        await host.runs.wait(Caller(), run_id, 60)
        assert (await store.run(run_id)).owned
        await ended.wait()
        assert not (await store.run(run_id)).owned
        assert (await host.play(await host.solve(run_id=run_id)))["status"] == "completed"
