from typing import Literal

import anyio
import pytest
from mcp import MCPError, Method, types
from mcp.client.extension import ClientExtension, ResultClaim
from pydantic import ConfigDict

from roma_server.mcp.features import tasks
from tests.harness import inside
from tests.provider import splitting


class Reply(types.Result):
    model_config = ConfigDict(extra="allow")


class Created(Reply):
    result_type: Literal["task"]


class Params(types.RequestParams):
    task_id: str


class Declaring(ClientExtension):
    """Hands a task to the test as though it were the tool's result."""

    identifier = "io.modelcontextprotocol/tasks"

    def claims(self):
        async def resolve(created, context):
            return types.CallToolResult(content=[], structured_content=created.model_extra)

        return [ResultClaim(result_type="task", model=Created, resolve=resolve)]


async def send(host, verb, task):
    method = Method(f"tasks/{verb}", Params, Reply, name_param="taskId")
    return (await host.client.request(method, Params(task_id=task["taskId"]))).model_extra


async def ended(host, task):
    with anyio.fail_after(60):
        while (task := await send(host, "get", task))["status"] == "working":  # noqa: ASYNC110
            await anyio.sleep(0.02)
    return task


def held(gate, role="executor"):
    async def script(call):
        if call.role == role:
            await gate.wait()

    return script


async def test_a_slow_call_becomes_a_task_that_ends_with_the_calls_result(home):
    async with inside(held(gate := anyio.Event()), extensions=[Declaring()]) as host:
        assert Declaring.identifier in host.client.server_capabilities.extensions
        task = await host.solve(goal="job")
        assert (task["status"], task["ttlMs"], task["pollIntervalMs"]) == ("working", None, 1000)
        working = await send(host, "get", task)
        assert (working["status"], working["createdAt"], working["ttlMs"]) == ("working", task["createdAt"], None)
        assert working["statusMessage"].startswith("0 of 1 nodes done")
        assert await send(host, "update", task) == {"resultType": "complete"}
        gate.set()
        done = await ended(host, task)
        result = done["result"]["structuredContent"]
        assert (done["status"], result["answer"]) == ("completed", "result of job")
        assert result == await host.solve(run_id=result["run_id"])


@pytest.mark.parametrize("options", [{}, {"mode": "legacy", "extensions": [Declaring()]}])
async def test_a_host_that_cannot_take_a_task_gets_none(home, options):
    async with inside(held(anyio.Event()), **options) as host:
        assert (await host.solve(goal="job", wait_seconds=0))["status"] == "running"
        for verb in ("get", "update", "cancel"):
            with pytest.raises(MCPError) as caught:
                await send(host, verb, {"taskId": "any"})
            assert caught.value.code == -32021


async def test_a_task_ends_at_an_approval_and_stays_ended(home):
    planning, working = anyio.Event(), anyio.Event()

    async def script(call):
        await (planning if call.role == "planner" else working).wait()
        return splitting("job", "a", "b")(call)

    async with inside(script, extensions=[Declaring()]) as host:
        first = await host.plan(goal="job", wait_seconds=0)
        planning.set()
        result = (await ended(host, first))["result"]["structuredContent"]
        assert result["status"] == "needs_approval"
        second = await host.approve(run_id=result["run_id"], wait_seconds=0)
        await send(host, "cancel", first)
        assert [(await send(host, "get", task))["status"] for task in (first, second)] == ["completed", "working"]
        working.set()
        assert (await ended(host, second))["result"]["structuredContent"]["status"] == "completed"


async def test_a_busy_branch_does_not_hide_a_question_for_long(home, monkeypatch):
    monkeypatch.setattr(tasks, "PENDING_SECONDS", 0)
    subtasks = [{"id": "a", "goal": "slow", "atomic": True}, {"id": "b", "goal": "Which?", "executors": ["human"]}]
    async with inside(held(anyio.Event()), extensions=[Declaring()]) as host:
        task = await ended(host, await host.solve(goal="job", subtasks=subtasks, wait_seconds=0))
        assert [approval["goal"] for approval in task["result"]["structuredContent"]["approvals"]] == ["Which?"]


async def test_cancelling_a_task_cancels_its_run(home):
    async with inside(held(anyio.Event()), extensions=[Declaring()]) as host:
        task = await host.solve(goal="job", wait_seconds=0)
        assert await send(host, "cancel", task) == {"resultType": "complete"}
        assert (await send(host, "get", task))["status"] == "cancelled"
        assert (await host.get_trace())["runs"][0]["status"] == "cancelled"


async def test_a_task_outlives_its_server_and_polling_spends_nothing(home):
    async with inside(held(anyio.Event()), extensions=[Declaring()]) as host:
        task = await host.solve(goal="job", wait_seconds=0)
    async with inside(lambda call: None, extensions=[Declaring()]) as host:
        result = (await ended(host, task))["result"]["structuredContent"]
        assert (result["status"], host.calls) == ("interrupted", [])
        await host.solve(run_id=result["run_id"])
        assert (await ended(host, task))["result"]["structuredContent"]["answer"] == "result of job"


async def test_a_made_up_task_is_not_found(home):
    async with inside(extensions=[Declaring()]) as host:
        for verb in ("get", "update", "cancel"):
            for task_id in ("none", "none.0.1"):
                with pytest.raises(MCPError, match="was not found") as caught:
                    await send(host, verb, {"taskId": task_id})
                assert caught.value.code == types.INVALID_PARAMS
