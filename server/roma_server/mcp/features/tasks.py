"""The MCP Tasks extension: a task is a tool call's wait for a run, and ends with the result that the call would give.

Nothing is stored for it. Its id says which run it waits for and since when, and the journal says the rest.
"""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from mcp import MCPError, Method
from mcp.server.extension import Extension, MethodBinding
from mcp.types import MISSING_REQUIRED_CLIENT_CAPABILITY, RequestParams, Result

from roma_engine.errors import NotFound
from roma_engine.storage.records import RunRecord
from roma_server.contract import arguments
from roma_server.contract.caller import Caller
from roma_server.mcp.wire import (
    PROTOCOL_2026,
    RequestContext,
    caller_of,
    progress_message,
    protocol_errors,
    tool_result,
)
from roma_server.service.replies.traces import moment
from roma_server.service.runs import Runs, State

IDENTIFIER = "io.modelcontextprotocol/tasks"
DIRECT_SECONDS = 2  # A result that comes this soon needs no task.
PENDING_SECONDS = 45  # How long busy branches may keep another branch's question from the caller.
POLL_MILLISECONDS = 1000
_TASK_ID = re.compile(r"(?P<run_id>[\w-]{1,100})\.(?P<answers>\d{1,9})\.(?P<since>\d{1,13})")
TaskStatus = Literal["working", "completed", "cancelled"]


class TaskParams(RequestParams):
    task_id: str


class Task(Result):
    result_type: Literal["complete"] = "complete"
    task_id: str
    status: TaskStatus
    status_message: str
    created_at: str | None
    last_updated_at: str | None
    ttl_ms: None
    poll_interval_ms: int = POLL_MILLISECONDS
    result: dict[str, Any] | None = None


@dataclass(frozen=True)
class Wait:
    """One call's wait for a run. It is what a task id stands for."""

    run: RunRecord
    answers: int
    """The run's count of answers when the wait began. A later answer ends it, so it cannot go back to working."""
    since: int
    """Milliseconds since 1970."""

    @property
    def was_answered(self) -> bool:
        return self.run.answers != self.answers

    def task(self, status: TaskStatus, result: State | None = None) -> Task:
        created = self.since / 1000
        updated = max(self.run.ended or time.time(), created)
        return Task(
            task_id=f"{self.run.id}.{self.answers}.{self.since}",
            status=status,
            status_message=progress_message(self.run),
            created_at=moment(created),
            last_updated_at=moment(updated),
            ttl_ms=None,
            result=_serialized(result) if result else None,
        )


def _serialized(result: State) -> dict[str, Any]:
    return tool_result(result).model_dump(mode="json", by_alias=True, exclude_none=True)


def is_declared(request: RequestContext) -> bool:
    """Whether the host has said that it can take a task."""
    capabilities = request.session.client_capabilities
    if request.protocol_version < PROTOCOL_2026 or capabilities is None:
        return False
    return IDENTIFIER in (capabilities.extensions or {})


def require_declared(request: RequestContext) -> None:
    if not is_declared(request):
        needed: dict[str, Any] = {"requiredCapabilities": {"extensions": {IDENTIFIER: {}}}}
        raise MCPError(MISSING_REQUIRED_CLIENT_CAPABILITY, f"Declare the extension {IDENTIFIER} to use tasks.", needed)


async def result_or_task(runs: Runs, caller: Caller, run_id: str, seconds: float) -> dict[str, Any]:
    """The answer to a tool call, in the form that it is sent."""
    state = await runs.wait(caller, run_id, min(seconds, DIRECT_SECONDS))
    if state["status"] != "running":
        return _serialized(state)
    run = await runs.get(caller, run_id)
    task = Wait(run, answers=run.answers, since=int(time.time() * 1000)).task("working")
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

    async def _get(self, request: RequestContext, params: TaskParams) -> Task:
        with protocol_errors():
            wait = await self._find(request, params.task_id)
            if await self._is_still_waiting(wait):
                return wait.task("working")
            if wait.run.status == "cancelled" and not wait.was_answered:
                return wait.task("cancelled")
            return wait.task("completed", await self._runs.result(wait.run, caller_of(request)))

    async def _update(self, request: RequestContext, params: TaskParams) -> Result:
        """A task asks nothing itself, and responses to what was not asked are ignored."""
        with protocol_errors():
            await self._find(request, params.task_id)
        return Result()

    async def _cancel(self, request: RequestContext, params: TaskParams) -> Result:
        with protocol_errors():
            wait = await self._find(request, params.task_id)
            if await self._is_still_waiting(wait):
                await self._runs.cancel(caller_of(request), arguments.Cancel(run_id=wait.run.id))
        return Result()

    async def _find(self, request: RequestContext, task_id: str) -> Wait:
        require_declared(request)
        match = _TASK_ID.fullmatch(task_id)
        if not match:
            raise NotFound(f"Task {task_id[:200]!r} was not found. Pass taskId as it came.")
        run = await self._runs.get(caller_of(request), match["run_id"])
        return Wait(run, answers=int(match["answers"]), since=int(match["since"]))

    async def _is_still_waiting(self, wait: Wait) -> bool:
        if wait.was_answered or not self._runs.is_working(wait.run):
            return False
        seconds_waited = time.time() - wait.since / 1000
        return seconds_waited < PENDING_SECONDS or not await self._runs.has_pending(wait.run)
