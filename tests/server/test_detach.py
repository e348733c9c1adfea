"""Runs that go on in a process of their own. Each such process loads LiteLLM, so few tests start one."""

import sys
import threading
from functools import partial

import anyio
import pytest

from roma_server import detach
from tests.harness import Refused, inside
from tests.provider import provider

LEAVES = [
    {"id": "a", "goal": "a", "atomic": True},
    {"id": "b", "goal": "b", "atomic": True, "depends_on": ["a"]},
]
WAIT = 150


@pytest.fixture
def model(home):
    with provider() as model:
        (home / "roma.toml").write_text(f'verify = "off"\ntoolkits = []\n{model.settings()}')
        yield model


@pytest.fixture
def processes(monkeypatch):
    """Every process that is started for a run."""
    started = []
    spawn = detach._spawn

    def noted(command):
        started.append(spawn(command))
        return started[-1]

    monkeypatch.setattr(detach, "_spawn", noted)
    yield started
    for process in started:
        process.kill()
        process.wait()


async def exit_status(process):
    return await anyio.to_thread.run_sync(partial(process.wait, WAIT))


def executed(calls):
    return [call.task for call in calls if call.role == "executor"]


async def test_a_detached_run_outlives_its_server_waits_for_a_person_and_reruns_detached(home, model, processes):
    async with inside() as host:
        started = await host.solve(goal="root", subtasks=LEAVES, review=["answer"], detach=True, wait_seconds=0)
    run_id = started["run_id"]

    async with inside(lambda call: "from the wrong process") as host:
        assert (await host.get_trace(run_id=run_id))["status"] == "running"
        pending = await host.solve(run_id=run_id, wait_seconds=WAIT)
        await host.steer(run_id=run_id, feedback="Use euros.")
        calls_before = len(model.calls)
        revised = await host.decide(pending, decision="revise", feedback="Again.", wait_seconds=WAIT)
        assert (revised["status"], len(processes)) == ("needs_approval", 1)
        assert {"Use euros." in call.text for call in model.calls[calls_before:]} == {True}

        processes[0].terminate()
        assert await exit_status(processes[0]) == 0
        assert (await host.get_trace(run_id=run_id))["status"] == "needs_approval"
        done = await host.decide(revised, wait_seconds=WAIT)
        assert (done["status"], await exit_status(processes[1])) == ("completed", 0)

        again = await host.rerun(run_id=run_id, node_id="0.2", wait_seconds=0)
        assert (await host.cancel(run_id=again["run_id"]))["status"] == "cancelled"
        assert await exit_status(processes[2]) == 0
    assert host.calls == []
    assert executed(model.calls)[:2] == ["a", "b"]
    assert list(home.rglob("*.log")) == []
    assert not any("sk-scripted-key" in " ".join(process.args) for process in processes)


async def test_detaching_a_live_run_buys_no_call_again(model, processes):
    called = anyio.Event()
    reply = anyio.Event()
    taken_over = threading.Event()
    model.script = lambda call: taken_over.set()

    async def slow(call):
        called.set()
        await reply.wait()

    async with inside(slow) as host:
        run_id = (await host.solve(goal="root", subtasks=LEAVES, wait_seconds=0))["run_id"]
        await called.wait()
        assert (await host.solve(run_id=run_id, detach=True, wait_seconds=0.2))["status"] == "running"
        reply.set()
        assert await anyio.to_thread.run_sync(taken_over.wait, WAIT)
    assert await exit_status(processes[0]) == 0
    async with inside() as reader:
        assert (await reader.get_trace(run_id=run_id))["status"] == "completed"
    assert (executed(host.calls), executed(model.calls), len(processes)) == (["a"], ["b"], 1)


async def test_a_process_that_keeps_dying_interrupts_the_run(model, processes, monkeypatch):
    monkeypatch.setattr(detach, "PROGRAM", [sys.executable, "-S", "-c", "raise SystemExit(7)"])
    async with inside() as host:
        result = await host.solve(goal="root", detach=True)
    assert (result["status"], len(processes)) == ("interrupted", detach.MOST_STARTS)
    assert "status 7" in result["error"]["message"]


async def test_it_is_refused_in_host_mode(home, processes):
    async with inside() as host:
        with pytest.raises(Refused, match="host mode"):
            await host.plan(goal="root", detach=True)
        assert (await host.get_trace())["runs"] == []
        waiting = await host.solve(goal="root")
        with pytest.raises(Refused, match="host mode"):
            await host.solve(run_id=waiting["run_id"], detach=True)
        assert (await host.play(waiting))["status"] == "completed"
    assert processes == []
