"""Sleeps and clocks that are set: neither changes who owns a run, or the order of anything."""

import time

import anyio
import pytest

from roma_engine.storage import leases
from roma_engine.storage.databases.sqlite import open_sqlite
from roma_engine.storage.leases import Contender
from roma_engine.storage.store import Store
from roma_engine.values.spec import Spec
from roma_server.contract.caller import Caller
from tests.harness import inside

HOUR = 3600


@pytest.fixture
def set_clock(monkeypatch):
    """Puts the wall clock this many seconds ahead of the true time."""
    true_time = time.time
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: true_time() + seconds)


@pytest.fixture
async def store(tmp_path):
    async with open_sqlite(tmp_path / "roma.db") as database, Store.open(database) as store:
        await store.create("r1", Spec(goal="goal"))
        yield store


@pytest.fixture
def look(store, monkeypatch):
    """A contender's attempt to claim, so many seconds after its last."""
    contender = Contender(store, "r1")
    elapsed = []

    class Later:
        current_time = staticmethod(lambda: 1000 + sum(elapsed))

    monkeypatch.setattr(leases, "anyio", Later)

    async def look(seconds):
        elapsed.append(seconds)
        return await contender.claim()

    return look


async def move_lease(store, seconds):
    async with store.database.transaction() as transaction:
        await transaction.execute("UPDATE runs SET lease_until = lease_until + ?", (seconds,))


async def test_an_owner_that_slept_with_its_contender_keeps_the_run(store, look):
    owner = await store.claim("r1")
    assert [await look(1), await look(1)] == [None, None]
    await move_lease(store, -HOUR)
    assert [await look(1), await look(HOUR), await look(1), await look(1)] == [None] * 4
    await store.renew(owner, 0)
    assert [await look(1) for _ in range(4)] == [None] * 4


async def test_a_sleep_that_only_the_wall_clock_shows_restarts_the_watch(store, look, set_clock):
    await store.claim("r1")
    assert [await look(1) for _ in range(3)] == [None] * 3
    set_clock(HOUR)
    store.database.now += f" + {HOUR}"
    assert await look(1) is None


@pytest.mark.parametrize(("moved", "looks"), [(-HOUR, 4), (HOUR, 8)], ids=["lapsed", "clock set back"])
async def test_a_lease_that_nobody_renews_is_taken_over_whatever_the_clock_says(store, look, moved, looks):
    await store.claim("r1")
    await move_lease(store, moved)
    claims = [await look(1) for _ in range(looks)]
    assert [claim is not None for claim in claims] == [False] * (looks - 1) + [True]


async def test_an_owner_that_was_replaced_in_its_sleep_starts_no_call(home, set_clock):
    (home / "roma.toml").write_text("[limits]\nmax_concurrency = 1")
    started = anyio.Event()
    woken = anyio.Event()

    async def script(call):
        started.set()
        await woken.wait()

    async with inside(script) as host:
        subtasks = [{"id": name, "goal": name, "atomic": True} for name in "abc"]
        run_id = (await host.solve(goal="root", subtasks=subtasks, wait_seconds=0))["run_id"]
        await started.wait()
        async with host.runs.store.database.transaction() as transaction:
            await transaction.execute("UPDATE runs SET token = token + 1, status = 'interrupted'")
        set_clock(HOUR)
        woken.set()
        while host.runs.runner.is_attended(await host.runs.store.run(run_id)):
            async with host.runs.store.database.transaction() as transaction:
                await transaction.execute("UPDATE runs SET lease_until = 0")
    assert len(host.calls) == 1


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_clock_that_is_set_back_reorders_no_step_and_no_file(home, set_clock, restarts):
    (home / "roma.toml").write_text('verify = "off"\ntoolkits = ["files"]')

    def write(name, *after):
        arguments = {"path": "report.md", "content": name}
        return {"id": name, "goal": name, "depends_on": after, "executors": ["files__write"], "arguments": arguments}

    question = {"id": "ask", "goal": "Go on?", "depends_on": ["draft"], "executors": ["human"]}
    subtasks = [write("draft"), question, write("final", "ask")]
    async with inside(lambda call: None) as first, inside(lambda call: None) as second:
        result = await first.solve(goal="root", subtasks=subtasks)
        set_clock(-HOUR)
        host = second if restarts else first
        result = await host.decide(result, result="yes")
        steps = await host.runs.store.steps(result["run_id"])
        run = await host.runs.store.run(result["run_id"])
        assert await host.runs.file(Caller(), run.id, "report.md") == b"final"
    by_end = sorted(steps, key=lambda step: step.ended)
    assert [step.node_id for step in by_end if step.role == "result"] == ["0.1", "0.2", "0.3", "0"]
    assert all(step.started <= step.ended for step in [run, *steps])


async def test_runs_are_listed_in_the_order_of_their_creation(store, set_clock):
    set_clock(-HOUR)
    await store.create("r0", Spec(goal="later"))
    assert [run.id for run in await store.recent_runs()] == ["r0", "r1"]
