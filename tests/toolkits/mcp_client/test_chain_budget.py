"""The outer run's budget holds over its inner runs. What counts is the provider's own list of calls."""

import threading
from collections import Counter

import pytest

from tests.harness import http_server, inside
from tests.provider import Raw, plan, provider
from tests.toolkits.scripted.support import direct, set_up, until

pytestmark = pytest.mark.timeout(400)
TRUSTED = '[servers.inner]\napproval = "never"\n'
TOKENS_A_CALL = 10_000
COST_A_CALL = 0.01
PRICES = f"max_tokens = {TOKENS_A_CALL}\ninput_usd_per_million = 0\noutput_usd_per_million = 1"
gate = threading.Event()
"""Holds back the calls of tasks named "slow"."""


def dearest(call):
    if call.task.startswith("slow"):
        gate.wait(60)
    return Raw({"content": "done"}, usage={"prompt_tokens": 1, "completion_tokens": call.body["max_tokens"]})


@pytest.fixture(scope="module")
def inner(tmp_path_factory):
    """A copy on HTTP, which can also call itself."""
    inner_home = tmp_path_factory.mktemp("inner")
    with provider(dearest) as model, http_server(inner_home) as server:
        entry = {"url": f"{server.url}/mcp"}
        set_up(inner_home, f"{TRUSTED}{model.settings(PRICES)}", inner=entry)
        yield model, entry


@pytest.fixture
def model(inner, home):
    model, entry = inner
    set_up(home, f"{TRUSTED}{model.settings(PRICES)}", inner=entry)
    model.calls.clear()
    return model


def leaves(name, count):
    return plan(*(f"{name} {number}" for number in range(count)))["subtasks"]


def chained(name, subtasks, **arguments):
    return direct(name, "inner__solve", goal=name, subtasks=subtasks, **arguments)


async def finish(host, result):
    while result["status"] == "running":
        result = await host.solve(run_id=result["run_id"])
    return result


def billed_tokens(model):
    return sum(call.body["max_tokens"] for call in model.calls)


def times_called(model):
    return Counter(call.task for call in model.calls if call.role == "executor")


@pytest.mark.parametrize(("limit", "value"), [("max_cost_usd", 30 * COST_A_CALL), ("max_tokens", 30 * TOKENS_A_CALL)])
async def test_runs_side_by_side_and_nested_stay_within_it(model, home, limit, value):
    with (home / "roma.toml").open("a") as settings:
        settings.write(f"\n[limits]\n{limit} = {value}")
    nested = chained("c", [chained(name, leaves(name, 12)) for name in "de"])
    subtasks = [chained("a", leaves("a", 12)), chained("b", leaves("b", 12)), nested, *leaves("own", 3)]
    async with inside() as host:
        result = await finish(host, await host.solve(goal="outer", subtasks=subtasks))
    assert (result["status"], result["error"]["code"]) == ("partial", limit)
    assert 15 * TOKENS_A_CALL < billed_tokens(model) <= 30 * TOKENS_A_CALL
    assert result["usage"]["output_tokens"] == billed_tokens(model)


async def test_a_run_that_needs_more_than_its_share_goes_on_with_what_the_others_leave(model):
    subtasks = [chained("large", leaves("large", 12)), *(chained(name, leaves(name, 1)) for name in "abc")]
    async with inside() as host:
        result = await finish(host, await host.solve(goal="outer", subtasks=subtasks, max_cost_usd=30 * COST_A_CALL))
    assert result["status"] == "completed"
    assert list(times_called(model).values()) == [1] * 15
    assert result["usage"]["output_tokens"] == billed_tokens(model)


async def test_a_run_that_goes_on_may_ask_the_same_question_again(model):
    subtasks = [chained("large", leaves("large", 8), review=["answer"]), chained("small", leaves("small", 1))]
    async with inside() as host:
        result = await finish(host, await host.solve(goal="outer", subtasks=subtasks, max_cost_usd=18 * COST_A_CALL))
        for _ in range(2):
            assert result["status"] == "needs_approval"
            result = await host.decide(result, wait_seconds=120)
    assert result["status"] == "completed"


async def test_a_limit_in_the_calls_own_arguments_is_not_lifted(model):
    subtasks = [chained("capped", leaves("capped", 12), max_cost_usd=4 * COST_A_CALL), chained("a", leaves("a", 1))]
    async with inside() as host:
        result = await finish(host, await host.solve(goal="outer", subtasks=subtasks))
    assert result["status"] == "partial"
    assert sum(call.body["max_tokens"] for call in model.calls if call.task.startswith("capped")) <= 4 * TOKENS_A_CALL


async def test_a_share_stays_reserved_after_a_restart_and_a_rerun_pays_only_for_the_rest(model):
    question = {"id": "ask", "goal": "Go?", "executors": ["human"]}
    later = [leaf | {"depends_on": ["ask"]} for leaf in leaves("own", 16)]
    subtasks = [chained("chain", leaves("slow", 16)), question, *later]
    async with inside() as host:
        result = await host.solve(goal="outer", subtasks=subtasks, max_cost_usd=20 * COST_A_CALL, wait_seconds=0)
        await until(lambda: model.calls)
    async with inside() as host:
        result = await host.solve(run_id=result["run_id"], wait_seconds=1)
        result = await host.approve(run_id=result["run_id"], result="yes", wait_seconds=0)
        await until(lambda: sum(task.startswith("own") for task in times_called(model)) >= 5)
        gate.set()
        first = await finish(host, await host.solve(run_id=result["run_id"]))
        assert first["status"] == "partial"
        assert billed_tokens(model) <= 20 * TOKENS_A_CALL
        second = await finish(host, await host.rerun(run_id=first["run_id"]))
    assert second["status"] == "completed"
    assert list(times_called(model).values()) == [1] * 32
