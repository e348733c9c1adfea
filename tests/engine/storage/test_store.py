"""One contract, for SQLite and for PostgreSQL."""

import json
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import anyio
import pytest

from roma_engine import Usage
from roma_engine.errors import NotFound, StoreError, first_cause
from roma_engine.history.tree import read_tree
from roma_engine.storage.database import Disconnected
from roma_engine.storage.databases.sqlite import open_sqlite
from roma_engine.storage.records import Step
from roma_engine.storage.store import Store
from roma_engine.storage.writer import Fenced
from roma_engine.values.spec import Spec
from roma_server.runner import is_attended_elsewhere
from roma_server.wiring.storage import open_server
from tests.team import postgres_server

SPEC = Spec(goal="a goal")


@pytest.fixture(scope="module")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def connect(request, tmp_path):
    """Opens one more store on the same new database, as another process would."""
    if request.param == "sqlite":
        return partial(opened, partial(open_sqlite, tmp_path / "roma.db"))
    return partial(opened, partial(open_server, request.getfixturevalue("postgres").new_database()))


@asynccontextmanager
async def opened(open_database):
    try:
        async with open_database() as database, Store.open(database) as store:
            yield store
    except BaseExceptionGroup as group:
        raise first_cause(group) from None


async def owned(store, run_id="r1"):
    await store.create(run_id, SPEC)
    return await store.claim(run_id)


def done(path, role="executor", **fields):
    return Step("0", path, role, "done", **{"started": 1.5, "ended": 2.5, "output": "{}"} | fields)


def waiting(path):
    return Step("0", path, "approval", "waiting", inputs="{}")


async def lapse(store):
    async with store.database.transaction() as transaction:
        await transaction.execute("UPDATE runs SET lease_until = 1")


async def together(*actions):
    results = []

    async def act(action):
        results.append(await action())

    async with anyio.create_task_group() as tasks:
        for action in actions:
            tasks.start_soon(act, action)
    return results


async def test_a_step_comes_back_as_it_was_stored(connect):
    text = "it's 100% ? $1 \\ \0 \x1e 日本語 🙂 " * 40
    usage = Usage(model_calls=1, input_tokens=2**40, output_tokens=3, cost_usd=0.1 + 0.2)
    step = done("turn1", model="m", usage=usage, files={"a": "d", "b": None}, started=1_800_000_000.123456)
    step.inputs = step.output = json.dumps({"text": text}, ensure_ascii=False)
    async with connect() as store:
        await store.writer.record(await owned(store), step)
    async with connect() as store:
        assert await store.step("r1", "0", "turn1", inputs=True) == step
        assert (await store.run("r1")).usage == usage
        assert await store.spec("r1") == SPEC


async def test_totals_follow_the_steps_and_sums_are_plain_numbers(connect):
    async with connect() as store:
        run = await owned(store)
        steps = [done(f"turn{n}", usage=Usage(model_calls=1, cost_usd=0.5)) for n in range(200)]
        await together(
            *(partial(store.writer.record, run, step) for step in [*steps, done("result", "result", nodes=2)])
        )
        run = await store.run("r1")
        assert (run.usage.model_calls, run.usage.cost_usd, run.nodes, run.done) == (200, 100, 3, 1)
        assert (await read_tree(store, run))["0"].usage[0] == 200
        assert json.dumps([*(await store.database.read("SELECT sum(model_calls) FROM steps"))[0]]) == "[200]"


async def test_a_long_text_is_stored_once_a_run(connect):
    async with connect() as store:
        run = await owned(store)
        for n in range(5):
            await store.writer.record(run, done(f"turn{n}", inputs=json.dumps("shared " * 100 + f"\n\n<task>{n}")))
        assert [tuple(row) for row in await store.database.read("SELECT count(*) FROM texts")] == [(1,)]
        assert json.loads((await store.steps("r1", inputs=True))[4].inputs).endswith("shared \n\n<task>4")


async def test_a_finished_step_is_never_overwritten(connect):
    async with connect() as store:
        run = await owned(store)
        for step in (Step("0", "turn1", "executor"), done("turn1", output="1"), done("turn1", output="2")):
            await store.writer.record(run, step)
        assert [step.output for step in await store.steps("r1")] == ["1"]


async def test_processes_that_start_together_share_one_run_for_a_request_id(connect):
    async def start(run_id):
        async with connect() as store:
            return await store.create(run_id, SPEC, caller="a", request_id="same")

    assert len(set(await together(*(partial(start, f"r{n}") for n in range(4))))) == 1
    async with connect() as store:
        assert await store.create("other", SPEC, caller="b", request_id="same") == "other"
        assert len(await store.recent_runs()) == 2


async def test_a_refused_run_leaves_nothing(connect):
    async def refuse(transaction):
        raise ValueError

    async with connect() as store:
        with pytest.raises(ValueError):
            await store.create("r1", SPEC, admit=refuse)
        assert await store.recent_runs() == []


@pytest.mark.parametrize("run_id", ["absent", "a\0b", "'; DROP TABLE runs; --", "%s ? $1"])
async def test_an_unknown_run_is_not_found(connect, run_id):
    async with connect() as store:
        await store.create("r1", SPEC)
        with pytest.raises(NotFound):
            await store.run(run_id)
        assert not await store.cancel(run_id)


async def test_one_contender_wins_and_a_lapsed_owner_is_fenced(connect):
    async with connect() as one, connect() as two:
        await one.create("r1", SPEC)
        [first] = filter(None, await together(*(partial(store.claim, "r1") for store in (one, two) * 3)))
        await lapse(one)
        await one.renew(first, 1)  # Nobody took it meanwhile.
        assert await two.claim("r1") is None
        await lapse(one)
        second = await two.claim("r1")
        for write in (one.writer.record(first, done("late")), one.renew(first, 2), one.release(first, 2, "completed")):
            with pytest.raises(Fenced):
                await write
        await two.writer.record(second, done("turn1"))
        assert [step.path for step in await one.steps("r1")] == ["turn1"]


async def test_a_fenced_run_does_not_spoil_the_commit_that_it_shares(connect):
    async with connect() as store:
        cancelled, healthy = await owned(store, "r1"), await owned(store, "r2")
        await store.writer.record(cancelled, waiting("ask"))
        assert await store.cancel("r1")
        store.writer.queue(cancelled, done("late"))
        await store.writer.record(healthy, done("turn1"))
        assert [step.state for step in await store.steps("r1")] == ["void"]
        assert len(await store.steps("r2")) == 1


async def test_the_first_answer_wins_and_keeps_the_owner_from_resting(connect):
    async with connect() as one, connect() as two:
        run = await owned(one)
        await one.writer.record(run, waiting("ask"))
        replies = [[done("ask", output=str(n), usage=Usage(model_calls=1))] for n in range(2)]
        await together(partial(one.answer, "r1", replies[0]), partial(two.answer, "r1", replies[1]))
        assert (await one.step("r1", "0", "ask")).answer == (await one.run("r1")).usage.model_calls == 1
        assert not await one.mark_idle(run, 0, awaited=["0/ask"], keep_lease=False)


async def test_a_run_at_rest_is_claimed_only_after_an_answer(connect):
    async with connect() as store:
        run = await owned(store)
        await together(*(partial(store.writer.record, run, waiting(path)) for path in ("ask", "stale")))
        assert await store.mark_idle(run, 3, awaited=["0/ask"], keep_lease=False)
        assert [step.state for step in await store.steps("r1")] == ["waiting", "void"]
        assert await store.claim("r1") is None
        await store.answer("r1", [done("ask")])
        assert (await store.claim("r1")).seconds == 3


async def test_an_interrupted_run_reopens_and_an_ended_one_does_not(connect):
    async with connect() as store:
        await store.release(await owned(store), 1, "interrupted", ("bad_key", "Mend it."))
        assert ((await store.run("r1")).error_code, await store.claim("r1")) == ("bad_key", None)
        await store.reopen("r1")
        await store.release(await store.claim("r1"), 2, "completed")
        await store.reopen("r1")
        assert (await store.run("r1")).final
        assert not await store.cancel("r1")


async def test_another_process_hears_of_a_change(connect):
    async with connect() as one, connect() as two:
        await one.create("r1", SPEC)
        with anyio.fail_after(30):
            for change in (one.claim, one.cancel):  # The first wake may be the listener's own start.
                signal = two.signal("r1")
                await change("r1")
                await signal.event.wait()


async def test_a_cancelled_task_commits_whole(connect):
    async with connect() as store:
        await store.create("r1", SPEC)
        with anyio.CancelScope() as scope:
            async with store.database.transaction() as transaction:
                await transaction.execute("UPDATE runs SET nodes = 7")
                scope.cancel()
                await transaction.execute("UPDATE runs SET done = 7")
        assert ((run := await store.run("r1")).nodes, run.done) == (7, 7)


async def test_deleting_a_run_leaves_no_row_of_it(connect):
    async with connect() as store:
        for run_id in ("r1", "r2"):
            await store.writer.record(await owned(store, run_id), done("turn1", inputs=json.dumps("long " * 100)))
        await store.delete("r1")
        for table in ("specs", "steps", "texts"):
            assert [row[0] for row in await store.database.read(f"SELECT run_id FROM {table}")] == ["r2"]


async def test_a_fault_is_a_store_error_and_the_store_goes_on(connect):
    async with connect() as store:
        with pytest.raises(StoreError, match="Cannot use the database"):
            await store.database.read("SELECT * FROM absent")
        assert await store.create("r1", SPEC) == "r1"


@pytest.mark.parametrize("took_effect", [False, True])
async def test_a_commit_with_no_reply_is_counted_once(connect, took_effect):
    async with connect() as store:
        run, real = await owned(store), store.database.transaction

        @asynccontextmanager
        async def cut_off():
            store.database.transaction = real
            async with real() as transaction:
                yield transaction
                if not took_effect:
                    raise Disconnected
            raise Disconnected

        store.database.transaction = cut_off
        await store.writer.record(run, done("turn1", usage=Usage(model_calls=1)))
        assert ((await store.run("r1")).usage.model_calls, len(await store.steps("r1"))) == (1, 1)


async def test_postgres_is_waited_for_and_heard_again_after_a_restart(postgres):
    connect = partial(opened, partial(open_server, postgres.new_database()))
    async with connect() as one, connect() as two:
        run = await owned(one)
        await anyio.to_thread.run_sync(postgres.stop)
        signal = two.signal("unrelated")
        await together(
            partial(one.writer.record, run, done("turn1")), partial(anyio.to_thread.run_sync, postgres.start)
        )
        assert len(await two.steps("r1")) == 1
        lapsed = replace(await two.run("r1"), owned=False)
        assert is_attended_elsewhere(two, lapsed), "its owner has had no time to renew"
        with anyio.fail_after(30):
            await signal.event.wait()
            signal = two.signal("r1")
            await one.cancel("r1")
            await signal.event.wait()
