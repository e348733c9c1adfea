"""A delegated run, answered by several workers."""

import json
from collections import Counter

import anyio
import pytest

from roma_engine.roles import news
from roma_server.service import runs
from roma_server.service.delegation import work
from tests.harness import Refused, cli, inside
from tests.items import each, items_of, listing, reading, table_of, write_contracts
from tests.workers import Worker, characters

CONTEXT = "Every figure needs its year. " * 100 + "THE-CONTEXT"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(work, "LOOK_SECONDS", 0.05)


def leaves(count, **fields):
    return [{"id": f"s{number}", "goal": f"part {number}", "atomic": True, **fields} for number in range(count)]


async def delegate(host, count=2, script=lambda call: None, workers=2, **arguments):
    arguments.setdefault("subtasks", leaves(count))
    started = await host.solve(goal="root", context=CONTEXT, delegate=True, **arguments)
    return started, [Worker(host, started["run_id"], script) for _ in range(workers)]


async def together(workers, **arguments):
    async with anyio.create_task_group() as tasks:
        for worker in workers:
            tasks.start_soon(lambda worker=worker: worker.until_told_to_stop(**arguments))


def handed_out(workers):
    return [request for worker in workers for result in worker.results for request in result["requests"]]


async def make_absent(host, worker):
    """As if it had last called an hour ago."""
    async with host.runs.store.database.transaction() as transaction:
        await transaction.execute("UPDATE host_workers SET seen = seen - 3600 WHERE id = ?", (worker.name,))


async def test_workers_share_a_run_and_the_host_sees_none_of_it(home):
    async with inside() as host:
        started, workers = await delegate(host, 12, workers=3)
        assert (started["status"], started["requests"], started["omitted"]) == ("needs_input", [], 0)
        assert f"tool work with run_id {started['run_id']}" in started["next"]
        await together(workers)
        ended = await host.solve(run_id=started["run_id"])
    assert (ended["status"], ended["verified"], ended["usage"]["model_calls"]) == ("completed", True, 14)
    assert characters(started) + characters(ended) < 3000
    assert set(Counter(request["id"] for request in handed_out(workers)).values()) == {1}
    assert all(request["prompt"].count("<task>") == 1 for request in handed_out(workers))
    for worker in workers:
        assert worker.all_it_was_sent.count("THE-CONTEXT") == 1
        assert worker.all_it_was_sent.count("Do the task, and only that") == 1


async def test_two_servers_never_give_one_request_to_two_workers(home):
    async with inside() as first, inside() as second:
        started = await first.solve(goal="root", subtasks=leaves(20), delegate=True)
        workers = [Worker(host, started["run_id"]) for host in (first, second) * 3]
        async with anyio.create_task_group() as tasks:
            for worker in workers:
                tasks.start_soon(lambda worker=worker: worker.call(limit=3))
        assert len({request["id"] for request in handed_out(workers)}) == len(handed_out(workers)) == 18


async def test_a_dead_workers_request_goes_whole_to_another_and_the_first_answer_stands(home):
    async with inside() as host:
        started, (dead, other) = await delegate(host, 1, combine="last")
        [request] = await dead.call()
        assert await other.call() == []
        assert "Call work again" in other.next
        assert "Workers at this run: 2" in (await host.solve(run_id=started["run_id"]))["next"]

        await make_absent(host, dead)
        [again] = await other.call()
        assert (again["id"], other.read(again).text) == (request["id"], dead.read(request).text)
        await other.call(answers=[{"id": again["id"], "text": "in time"}])
        await dead.call(answers=[{"id": request["id"], "text": "too late"}], limit=0)
        await other.until_told_to_stop()
        assert (await host.solve(run_id=started["run_id"]))["answer"] == "in time"


async def test_a_claim_lapses_by_the_clock(home):
    (home / "roma.toml").write_text("claim_seconds = 0.2")
    async with inside() as host:
        _, (dead, other) = await delegate(host, 1)
        [request] = await dead.call()
        while not await other.call():
            pass
    assert other.requests[0]["id"] == request["id"]


@pytest.mark.parametrize("retry_has_answers", [True, False])
async def test_a_lost_reply_comes_again_with_its_shared_parts(home, retry_has_answers):
    async with inside() as host:
        _, [worker] = await delegate(host, 1, workers=1)
        await worker.call()
        answers = worker.answers()
        lost = await host.work(run_id=worker.run_id, worker=worker.name, answers=answers)
        [request] = await worker.call(answers=answers if retry_has_answers else [])
    assert request["id"] == lost["requests"][0]["id"]
    assert "Answer the task from the subtasks" in worker.read(request).text
    assert worker.all_it_was_sent.count("THE-CONTEXT") == 1


async def test_a_worker_that_has_forgotten_is_sent_everything_again(home):
    async with inside() as host:
        _, [worker] = await delegate(host, workers=1)
        await worker.call()
        [request] = await worker.call()
        worker.shared.clear()
        [again] = await worker.call(answers=[{"id": request["id"], "text": "SEND WHOLE"}])
    assert again["id"] == request["id"]
    assert "THE-CONTEXT" in worker.read(again).text


async def test_a_worker_that_answers_some_keeps_the_others(home):
    async with inside() as host:
        _, (worker, other) = await delegate(host, 3)
        await worker.call(limit=2)
        first, second = worker.answers()
        assert await worker.call(answers=[first]) == []
        assert second["id"] in worker.next
        assert [request["node_id"] for request in await other.call(limit=5)] == ["0.3"]
        await worker.call(answers=[], limit=0)
        assert worker.was_told_to_stop
        assert [request["id"] for request in await other.call()] == [second["id"]]


async def test_a_worker_is_stopped_before_it_fills_up_and_another_goes_on(home):
    (home / "roma.toml").write_text("worker_bytes = 7000")
    async with inside() as host:
        started, [full] = await delegate(host, 12, workers=1)
        await full.until_told_to_stop()
        assert "filling up" in full.next
        state = await host.solve(run_id=started["run_id"])
        assert state["next"].startswith("Start 4 subagents")
        while state["status"] == "needs_input":
            await Worker(host, started["run_id"]).until_told_to_stop()
            state = await host.solve(run_id=started["run_id"])
    assert (state["status"], state["usage"]["model_calls"]) == ("completed", 14)


async def test_a_later_turn_goes_to_its_own_worker_with_only_what_is_new(home):
    call = json.dumps({"tool": "calculator__evaluate", "arguments": {"expression": "1234 * 2"}})
    async with inside() as host:
        _, (worker, other) = await delegate(host, subtasks=leaves(70, executors=["calculator"]))
        [first] = await worker.call()
        [second] = await worker.call(answers=[{"id": first["id"], "text": call}])
        assert (second["id"], worker.results[-1]["shared"]) == (first["id"].replace("turn1", "turn2"), "")
        assert "2468" in second["prompt"] and "1234" not in second["prompt"]
        assert other.read(second).task == worker.read(first).task

        await worker.call(answers=[{"id": second["id"], "text": call}], limit=0)
        while not any(request["node_id"] == first["node_id"] for request in await other.call(limit=50)):
            pass
    [third] = [request for request in other.requests if request["node_id"] == first["node_id"]]
    whole = other.read(third).text
    assert (whole.count("1234 * 2"), whole.count("2468"), whole.count("THE-CONTEXT")) == (2, 2, 1)


async def test_the_verdict_goes_to_a_worker_that_did_not_write_the_answer(home):
    async with inside() as host:
        started, (author, other) = await delegate(host, 1)
        await author.call()
        await other.call()
        assert [request["role"] for request in await author.call()] == ["aggregator"]
        assert await author.call() == []
        assert [request["role"] for request in await other.call()] == ["verifier"]
        await other.call()
        assert "verified the answer" not in str((await host.solve(run_id=started["run_id"]))["warnings"])


async def test_a_lone_worker_verifies_its_own_answer_and_the_result_says_so(home):
    async with inside() as host:
        started, [worker] = await delegate(host, workers=1)
        await worker.until_told_to_stop()
        ended = await host.solve(run_id=started["run_id"])
    assert ended["verified"]
    assert "verified the answer had written it" in str(ended["warnings"])


async def test_batches_are_answered_and_an_items_votes_go_to_different_workers(home):
    folder = write_contracts(home, 6)
    async with inside() as host:
        subtasks = [listing(folder), each(batch=3, votes=3)]
        started, workers = await delegate(host, script=reading(), workers=3, subtasks=subtasks)
        for worker in workers:
            await worker.call()
        await together(workers)
        ended = await host.solve(run_id=started["run_id"])
    assert [row["vendor"] for row in table_of(ended)] == [f"V{number}" for number in range(1, 7)]
    for worker in workers:
        calls = [worker.read(request) for request in handed_out([worker]) if request["role"] == "executor"]
        assert len({content for call in calls for content in items_of(call).values()}) == 3 * len(calls) == 6
    assert "votes were cast" not in str(ended["warnings"])


async def test_long_japanese_results_are_read_as_notes_with_nothing_cut(home):
    def script(call):
        return f"{call.task} " + "調査の結果です。" * 200 if call.role == "executor" else None

    async with inside() as host:
        started, workers = await delegate(host, 8, script)
        await together(workers)
        assert (await host.solve(run_id=started["run_id"]))["status"] == "completed"
    notes = [request["prompt"] for request in handed_out(workers) if "/notes" in request["id"]]
    assert all(any(f"part {number} 調査" in prompt for prompt in notes) for number in range(8))
    assert not any("[Cut" in prompt for prompt in notes)


async def test_a_context_that_is_cut_anew_for_each_request_comes_once(home):
    subtasks = [{"id": str(length), "goal": "x" * length, "atomic": True} for length in (90, 50, 70, 10)]
    async with inside() as host:
        started = await host.solve(goal="root", context="START " + "long " * 9000, subtasks=subtasks, delegate=True)
        worker = Worker(host, started["run_id"])
        for _ in subtasks:
            await worker.call()
    assert worker.all_it_was_sent.count("START") == 1


async def test_workers_stop_for_an_approval_and_a_rerun_stays_delegated(home):
    async with inside() as host:
        started, [worker] = await delegate(host, workers=1, review=["answer"])
        await worker.until_told_to_stop()
        assert worker.results[-1]["status"] == "needs_approval"
        assert (await host.approve(run_id=started["run_id"]))["status"] == "completed"
        again = await host.rerun(run_id=started["run_id"], node_id="0.1")
    assert (again["status"], again["requests"]) == ("needs_input", [])


async def test_an_undelegated_run_suggests_it_and_can_be_taken_up(home):
    async with inside() as host:
        started = await host.solve(goal="root", subtasks=leaves(10))
        assert "delegate true" in started["next"]
        worker = Worker(host, started["run_id"])
        [held] = await worker.call()
        shown = (await host.solve(run_id=started["run_id"]))["requests"]
        assert len(shown) == 9 and held["id"] not in [request["id"] for request in shown]
        assert (await host.solve(run_id=started["run_id"], delegate=True))["requests"] == []


async def test_a_wrong_call_uses_nothing_up(home):
    async with inside() as host:
        started, [worker] = await delegate(host, workers=1)
        [request] = await worker.call()
        with pytest.raises(Refused, match="Leave worker out"):
            await host.work(run_id=started["run_id"], worker="nobody", answers=worker.answers())
        with pytest.raises(Refused, match="is empty"):
            await worker.call(answers=[{"id": request["id"], "text": " "}])
        assert (await host.solve(run_id=started["run_id"]))["usage"]["model_calls"] == 0


def test_a_worker_at_the_command_line(home):
    run_id = json.loads(cli(home, "solve", "root", "--max-depth", 0, "--delegate", "--json").stdout)["run_id"]
    first = json.loads(cli(home, "work", run_id, "--json").stdout)
    second = cli(home, "work", run_id, "--worker", first["worker"], first["requests"][0]["id"], "my answer")
    assert second.returncode == 4
    assert "(verifier)" in second.stdout and "my answer" in second.stdout
    assert f"roma-mcp work {run_id} --worker {first['worker']} 0/round1/verify/turn1" in second.stderr


async def test_guidance_that_comes_while_a_request_is_held_counts_as_missed(home):
    euros = "Give amounts in euros."
    async with inside() as host:
        started, [worker] = await delegate(host, workers=1)
        [held] = await worker.call()
        steered = await host.steer(run_id=started["run_id"], feedback=euros)
        assert "while 1 were under way" in str(steered["warnings"])
        await worker.until_told_to_stop()
        assert [euros in request["prompt"] for request in handed_out([worker])] == [False, True, True, True]

        again = await host.rerun(run_id=started["run_id"], unsteered=True)
        [redone] = await Worker(host, again["run_id"]).call(limit=5)
    assert redone["node_id"] == held["node_id"]
    assert euros in redone["prompt"]


async def test_a_later_turn_brings_the_guidance_that_its_worker_missed(home):
    call = json.dumps({"tool": "calculator__evaluate", "arguments": {"expression": "1234 * 2"}})
    async with inside() as host:
        started, [worker] = await delegate(host, workers=1, subtasks=leaves(1, executors=["calculator"]))
        [first] = await worker.call()
        await host.steer(run_id=started["run_id"], feedback="Round it.")
        [second] = await worker.call(answers=[{"id": first["id"], "text": call}])
    assert second["prompt"].startswith("[Goes on from")
    assert second["prompt"].count("Round it.") == 1


async def test_guidance_reaches_a_first_request_that_was_being_written_as_it_came(home, monkeypatch):
    has_looked = anyio.Event()
    read_guidance = news.guidance

    async def read_too_early(at):
        sections = await read_guidance(at)
        has_looked.set()
        while not await at.run.store.steers(at.run.id):
            await at.run.store.signal(at.run.id).wait(0.01)
        await anyio.sleep(0.05)  # Writing the rest of the request takes a moment.
        return sections

    monkeypatch.setattr(news, "guidance", read_too_early)
    monkeypatch.setattr(runs, "REQUESTS_WRITTEN_SECONDS", 30)
    async with inside() as host:
        started, [worker] = await delegate(host, 1, workers=1, wait_seconds=0)
        await has_looked.wait()
        await host.steer(run_id=started["run_id"], feedback="Round it.")
        [request] = await worker.call()
    assert "Round it." in request["prompt"]
