"""The MCP Tasks extension: a task is a tool call's wait for a run, and ends with the result that the call would give.

Nothing is stored for it. Its id says which run it waits for and since when, and the journal says the rest.
"""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from mcp import MCPError, Method
from mcp.server.context import ServerRequestContext
from mcp.server.extension import Extension, MethodBinding
from mcp.types import MISSING_REQUIRED_CLIENT_CAPABILITY, RequestParams, Result

from roma_engine.errors import NotFound
from roma_engine.storage.records import RunRecord
from roma_server.contract import arguments
from roma_server.contract.caller import Caller
from roma_server.mcp.confirm import MODERN
from roma_server.mcp.wire import caller_of, protocol_errors, tool_result
from roma_server.service import state as results
from roma_server.service.runs import Runs, State
from roma_server.service.traces import moment

IDENTIFIER = "io.modelcontextprotocol/tasks"
DIRECT_SECONDS = 2  # A result that comes this soon needs no task.
PENDING_SECONDS = 45  # How long busy branches may keep another branch's question from the caller.
POLL_MILLISECONDS = 1000
Request = ServerRequestContext[Any, Any]


class TaskParams(RequestParams):
    task_id: str


class Task(Result):
    result_type: Literal["complete"] = "complete"
    task_id: str
    status: Literal["working", "completed", "cancelled"]
    status_message: str
    created_at: str | None
    last_updated_at: str | None
    ttl_ms: None
    poll_interval_ms: int = POLL_MILLISECONDS
    result: dict[str, Any] | None = None


@dataclass(frozen=True)
class Wait:
    run: RunRecord
    answers: int
    """The run's count of answers when the wait began. A later answer ends it, so it cannot go back to working."""
    since: int
    """Milliseconds since 1970."""

    def task(self, status: Literal["working", "completed", "cancelled"], result: State | None = None) -> Task:
        run, created = self.run, self.since / 1000
        return Task(
            task_id=f"{run.id}.{self.answers}.{self.since}",
            status=status,
            status_message=f"{run.done} of {run.nodes} nodes done ({run.id})",
            created_at=moment(created),
            last_updated_at=moment(max(run.ended or time.time(), created)),
            ttl_ms=None,
            result=_sent(result) if result else None,
        )


def _sent(result: State) -> dict[str, Any]:
    return tool_result(result).model_dump(mode="json", by_alias=True, exclude_none=True)


def declared(request: Request) -> bool:
    capabilities = request.session.client_capabilities
    return request.protocol_version >= MODERN and IDENTIFIER in ((capabilities and capabilities.extensions) or {})


def require_declared(request: Request) -> None:
    if not declared(request):
        needed: dict[str, Any] = {"requiredCapabilities": {"extensions": {IDENTIFIER: {}}}}
        raise MCPError(MISSING_REQUIRED_CLIENT_CAPABILITY, f"Declare the extension {IDENTIFIER} to use tasks.", needed)


async def result_or_task(runs: Runs, caller: Caller, run_id: str, seconds: float) -> dict[str, Any]:
    """The answer to a tool call, in the form that it is sent."""
    state = await runs.wait(caller, run_id, min(seconds, DIRECT_SECONDS))
    if state["status"] != "running":
        return _sent(state)
    run = await runs.get(caller, run_id)
    task = Wait(run, run.answers, int(time.time() * 1000)).task("working")
    # As a dict, since the SDK would drop a model's null ttlMs, which is required.
    return task.model_dump(by_alias=True, exclude={"meta", "result"}) | {"resultType": "task"}


class Tasks(Extension):
    identifier = IDENTIFIER

    def __init__(self, runs: Runs) -> None:
        self._runs = runs

    def methods(self) -> Sequence[MethodBinding]:
        return [
            Method("tasks/get", TaskParams, Task, name_param="taskId").server_binding(self._get),
            Method("tasks/update", TaskParams, Result, name_param="taskId").server_binding(self._update),
            Method("tasks/cancel", TaskParams, Result, name_param="taskId").server_binding(self._cancel),
        ]

    async def _get(self, request: Request, params: TaskParams) -> Task:
        with protocol_errors():
            wait = await self._find(request, params.task_id)
            if await self._goes_on(wait):
                return wait.task("working")
            if wait.run.status == "cancelled" and wait.run.answers == wait.answers:
                return wait.task("cancelled")
            return wait.task("completed", results.fitted(await self._runs.state(wait.run)))

    async def _update(self, request: Request, params: TaskParams) -> Result:
        """A task asks nothing itself, and responses to what was not asked are ignored."""
        with protocol_errors():
            await self._find(request, params.task_id)
        return Result()

    async def _cancel(self, request: Request, params: TaskParams) -> Result:
        with protocol_errors():
            if await self._goes_on(wait := await self._find(request, params.task_id)):
                await self._runs.cancel(caller_of(request), arguments.Cancel(run_id=wait.run.id))
        return Result()

    async def _find(self, request: Request, task_id: str) -> Wait:
        require_declared(request)
        if not (match := re.fullmatch(r"([\w-]{1,100})\.(\d{1,9})\.(\d{1,13})", task_id)):
            raise NotFound(f"Task {task_id[:200]!r} was not found. Pass taskId as it came.")
        return Wait(await self._runs.get(caller_of(request), match[1]), int(match[2]), int(match[3]))

    async def _goes_on(self, wait: Wait) -> bool:
        run, runner = wait.run, self._runs.runner
        if run.settled or run.answers != wait.answers or run.id in runner.faults or not runner.is_attended(run):
            return False
        is_young = time.time() - wait.since / 1000 < PENDING_SECONDS
        return is_young or not any(await results.count_pending(self._runs.store, run))
