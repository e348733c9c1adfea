"""Another roma-mcp as a leaf: start a run there, and see it to its end with no model."""

import base64
import hashlib
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
from mcp import Client, types
from pydantic import BaseModel, Field, JsonValue, ValidationError

from roma_engine import Approval, Gap, Source, ToolContext, ToolError, ToolResult, Usage
from roma_engine.errors import first_cause
from roma_toolkits.mcp_client.content import folder_of
from roma_toolkits.mcp_client.session.connection import Connection
from roma_toolkits.mcp_client.session.listing import ListedTool
from roma_toolkits.mcp_client.session.results import structured_content

STARTERS = ("solve", "plan", "rerun")
_STEERING = ("approve", "respond", "cancel")  # Every release has these.
RESERVED = (*_STEERING, "work")
"""Never offered to a model, which could otherwise give the consent that is a person's to give."""

POLL_SECONDS = 2  # The longest that a working inner run's spending, or its question, goes unseen.
GRACE_SECONDS = 5  # For an answer to reach the inner run although the outer one is suspending.
RETRY_SECONDS = (0, 1, 4)  # The pauses between tries of one request.
MAX_ARTIFACTS = 50
BUDGETS = ("max_tokens", "max_cost_usd")
_MAY_STILL_SPEND = ("storage", "stopped")
"""An inner run with such an error may hold uncounted replies, or go on by itself. So its share stays held."""
LEAST_GAIN = (
    0.25  # Going on means a new aggregation. That is worth it for this much more, as a part of the first share.
)


class _Pending(BaseModel, extra="allow"):
    """An approval, or a request for the host, that the inner run waits for."""

    id: str

    @property
    def details(self) -> dict[str, Any]:
        return self.model_extra or {}


class _State(BaseModel):
    """The part of a run's result that the outer run uses."""

    run_id: str
    status: str
    answer: str | None = None
    data: JsonValue = None
    verified: bool | None = None
    error: dict[str, Any] | None = None
    gaps: list[Gap] = Field(default_factory=list)
    sources: list[Source] = Field(default_factory=list)
    artifacts: list[dict[str, Any]] = Field(default_factory=list)
    approvals: list[_Pending] = Field(default_factory=list)
    requests: list[_Pending] = Field(default_factory=list)
    usage: dict[str, Any] = Field(default_factory=dict)


class _Refused(ToolError):
    """The inner server answered with a tool error."""


def is_roma(tools: Iterable[ListedTool]) -> bool:
    """Whether these are the tools of a roma-mcp."""
    arguments = {tool.name: tool.parameters["properties"] for tool in tools}
    return all("run_id" in arguments.get(name, ()) for name in ("solve", *_STEERING))


def meta(context: ToolContext) -> Any:
    """The `_meta` of every request: its trace, and what an inner roma-mcp needs to know of the chain."""
    chain = {"depth": context.depth + 1, "limits": dict(context.remaining)}
    return {"traceparent": context.traceparent, "roma/chain": chain}


async def cancel(connection: Connection, handle: JsonValue) -> None:
    if isinstance(handle, dict):
        await connection.request(lambda client: client.call_tool("cancel", {"run_id": handle["run_id"]}), None)


class InnerRun:
    """Follows a run on the other server. Cancelling the task only suspends the wait; `cancel` stops the run.

    The call's saved handle holds the inner `run_id`, the outer `call` that started it, the usage already `paid`,
    and the `share` of the budget that the run was given, unless it was given the rest.
    """

    def __init__(self, connection: Connection, context: ToolContext) -> None:
        self._connection = connection
        self._context = context
        self._server = connection.entry.name
        self._passed_up: set[str] = set()
        """The ids of the inner run's questions that the outer run has asked in turn."""
        self._refusals: dict[str, list[str]] = {}
        self._sending = 0
        """How many answers are on their way down."""
        self._answered = anyio.Event()
        self._limit: Gap | None = None
        """The outer run's limit, if that is why the inner run was stopped."""
        self._caps: dict[str, float] = {}
        """What is left of the limits in the call's own arguments, for the rerun that goes on with it."""

    async def complete(self, tool: str, arguments: dict[str, Any]) -> ToolResult:
        await self._context.reserve()
        try:
            state = await self._follow(await self._join_or_start(tool, arguments))
            if await self._reserve_more(state, arguments):
                state = await self._follow(await self._start("rerun", {"run_id": state.run_id}, has_rest=True))
        except ExceptionGroup as group:
            raise first_cause(group) from None
        if (state.error or {}).get("code") not in _MAY_STILL_SPEND:
            await self._context.release()
        return await self._result(state)

    async def _join_or_start(self, tool: str, arguments: dict[str, Any]) -> _State:
        handle = self._context.handle
        try:
            if not isinstance(handle, dict):
                return await self._start(tool, arguments)
            state = await self._call("solve", run_id=handle["run_id"], wait_seconds=0)
            if handle["call"] != self._context.id and state.status in ("partial", "failed", "cancelled"):
                return await self._start("rerun", {"run_id": state.run_id})  # The outer run is a rerun itself.
            return state
        except ToolError as error:
            # A run that is out of reach may still be spending, so its share stays held.
            if handle is None or isinstance(error, _Refused):
                await self._context.release()
            raise

    async def _reserve_more(self, state: _State, arguments: dict[str, Any]) -> bool:
        """If only its share stopped the inner run, take what the others leave. True if that is worth a rerun."""
        handle: Any = self._context.handle
        share = handle.get("share")
        if not share or state.status not in ("partial", "failed") or self._limit:
            return False
        state = await self._uncut(state)
        reasons = [gap.reason for gap in state.gaps] + [(state.error or {}).get("message", "")]
        # The reason gives the limit's value, which tells the share from a lower limit of the inner server's own.
        met = [name for name in BUDGETS if any(f"{name} = {share[name]:,}." in reason for reason in reasons)]
        if not met:
            return False
        await self._context.reserve(rest=True)
        usage = Usage(**{name: amount or 0 for name, amount in state.usage.items()})
        spent = {"max_tokens": usage.tokens, "max_cost_usd": usage.cost_usd}
        for name in BUDGETS:
            if isinstance(arguments.get(name), int | float):
                self._caps[name] = max(arguments[name] - spent[name], 0)
        limits = self._meta()["roma/chain"]["limits"]
        return all(spent[name] + limits[name] > share[name] * (1 + LEAST_GAIN) for name in met)

    def _meta(self) -> Any:
        request_meta = meta(self._context)
        limits = request_meta["roma/chain"]["limits"]
        for name, cap in self._caps.items():
            limits[name] = min(limits[name], cap)
        return request_meta

    async def _start(self, tool: str, arguments: dict[str, Any], *, has_rest: bool = False) -> _State:
        """The call returns at once, so that the run's id is saved before there is anything to lose."""
        arguments = arguments | {"wait_seconds": 0}
        arguments.pop("delegate", None)  # The inner run's requests come up to this one, which hands them out.
        is_new = tool == "rerun" or not arguments.get("run_id")
        if is_new:
            name = f"{self._context.id}/rest" if has_rest else self._context.id
            arguments["request_id"] = hashlib.sha256(name.encode()).hexdigest()[:32]
        state = await self._call(tool, **arguments)
        paid = {} if is_new else state.usage  # Whoever started that run has counted this much.
        handle: dict[str, Any] = {"run_id": state.run_id, "call": self._context.id, "paid": paid}
        if is_new and not has_rest:
            handle["share"] = {budget: self._context.remaining[budget] for budget in BUDGETS}
        await self._context.save_handle(handle)
        return state

    async def _spend(self, state: _State) -> Gap | None:
        """Count the inner run's usage against the outer budget. Returns a gap once that is used up."""
        handle: Any = self._context.handle
        spent = {}
        for name, total in state.usage.items():
            paid = handle["paid"].get(name) or 0
            spent[name] = (total or 0) - paid
        usage = Usage(**spent)
        if state.usage.get("cost_usd") is None:
            usage.unpriced_calls = usage.model_calls
        return await self._context.spend(usage)

    async def _follow(self, state: _State) -> _State:
        """Poll the inner run until it ends, passing its questions up and their answers down."""
        self._passed_up.clear()  # A rerun's questions have the same ids as those of the run before it.
        self._refusals.clear()
        async with anyio.create_task_group() as tasks:
            while state.status in ("running", "needs_approval", "needs_input"):
                # A run that was started elsewhere, and only joined here, is not bound by this call's share.
                self._limit = await self._spend(state)
                if self._limit:
                    state = await self._call("cancel", run_id=state.run_id)
                    break
                new_approvals = [item for item in state.approvals if item.id not in self._passed_up]
                if any("cut" in item.details for item in new_approvals):
                    state = await self._uncut(state)
                for item in [*state.approvals, *state.requests]:
                    if item.id not in self._passed_up:
                        self._passed_up.add(item.id)
                        tasks.start_soon(self._pass_up, state.run_id, item, item in state.approvals)
                # Answers that came together all go down first, so that what follows from them comes up together.
                with anyio.move_on_after(POLL_SECONDS):
                    if state.status != "running" or self._sending:
                        await self._answered.wait()
                self._answered = anyio.Event()
                state = await self._call("solve", run_id=state.run_id, wait_seconds=POLL_SECONDS)
            tasks.cancel_scope.cancel()
        await self._spend(state)
        return state

    async def _pass_up(self, run_id: str, item: _Pending, is_approval: bool) -> None:
        refusals = self._refusals.setdefault(item.id, [])
        name = f"{run_id}/{item.id}-{len(refusals)}"  # Stored as part of a step's path.
        last_refusal = refusals[-1] if refusals else ""
        if is_approval:
            tool = "approve"
            reply = await self._ask_person(name, run_id, item, last_refusal)
        else:
            tool = "respond"
            reply = await self._ask_host(name, item, last_refusal)
        self._sending += 1
        try:
            # The outer run may suspend now, for its other questions. This answer should still arrive.
            with anyio.move_on_after(GRACE_SECONDS, shield=True) as grace:
                await self._call(tool, run_id=run_id, wait_seconds=0, **reply)
            if grace.cancelled_caught:
                await self._call(tool, run_id=run_id, wait_seconds=0, **reply)
        except _Refused as error:
            refusals.append(f"The last reply was refused. {error}")
            self._passed_up.discard(item.id)
        finally:
            self._sending -= 1
            if not self._sending:
                self._answered.set()

    async def _ask_person(self, name: str, run_id: str, approval: _Pending, refusal: str) -> dict[str, Any]:
        """Returns the arguments for the inner `approve`."""
        origin = f"From run {run_id} on the chained server {self._server!r}."
        sentences = [refusal, origin, approval.details.get("note")]
        note = " ".join(sentence for sentence in sentences if sentence)
        decision = await self._context.ask(name, Approval.model_validate(approval.details | {"note": note}))
        return {"approval_ids": [approval.id], **decision.model_dump(exclude_defaults=True)}

    async def _ask_host(self, name: str, request: _Pending, refusal: str) -> dict[str, Any]:
        """Returns the arguments for the inner `respond`."""
        prompt = request.details["prompt"]
        if refusal:
            prompt += f"\n\n{refusal}"
        text, sources = await self._context.ask_host(name, request.details["role"], prompt)
        cited = [source.model_dump(include={"uri", "title"}) for source in sources]
        return {"answers": [{"id": request.id, "text": text, "sources": cited}]}

    async def _call(self, tool: str, /, **arguments: Any) -> _State:
        reply = await self._request_with_retries(
            lambda client: client.call_tool(tool, arguments, meta=self._meta()), arguments.get("wait_seconds", 0)
        )
        if reply.is_error:
            text = "\n".join(block.text for block in reply.content if isinstance(block, types.TextContent))
            raise _Refused(f"{self._server!r} said: {text}")
        try:
            return _State.model_validate(await structured_content(reply))
        except ValidationError:
            raise ToolError(f"{self._server!r} has the tools of roma-mcp, but {tool} gave no run's result.") from None

    async def _request_with_retries(self, send: Callable[[Client], Awaitable[Any]], wait_seconds: float = 0) -> Any:
        """Every request here is harmless to repeat, so the wait survives a restart of the inner server."""
        request = partial(self._connection.request, send, self._context, extra_seconds=wait_seconds)
        for pause in RETRY_SECONDS:
            with suppress(ToolError):
                return await request()
            await anyio.sleep(pause)
        return await request()

    async def _result(self, state: _State) -> ToolResult:
        if self._limit and state.status == "cancelled":
            stopped = f"Run {state.run_id} on {self._server!r} was stopped. {self._limit.reason}"
            return ToolResult(text=stopped, is_error=True, gaps=[self._limit])
        state = await self._uncut(state)
        gaps = [gap.model_copy(update={"reason": f"On {self._server}: {gap.reason}"}) for gap in state.gaps]
        outcome = self._outcome(state)
        if state.status != "completed" and not gaps:
            gaps = [Gap(node_id="0", goal=f"Run {state.run_id}", code=state.status, reason=outcome)]
        if state.status not in ("completed", "partial"):
            return ToolResult(text=outcome, is_error=True, gaps=gaps)
        text = (state.answer or "") + await self._copy_files(state)
        return ToolResult(text=text, data=state.data, gaps=gaps, sources=state.sources, cites=True)

    def _outcome(self, state: _State) -> str:
        outcome = f"Run {state.run_id} on {self._server!r} is {state.status}."
        if state.error and state.error.get("message"):
            outcome += f" {state.error['message']}".rstrip()
        elif state.verified is False:
            outcome += " Its verifier rejected it."
        if state.status == "interrupted":
            outcome += " Once that is mended there, a rerun goes on with it."
        return outcome

    async def _copy_files(self, state: _State) -> str:
        """Returns the lines that tell of the files, to follow the answer."""
        files = state.artifacts[1:] if state.answer else state.artifacts  # The first is the answer again.
        if not files:
            return ""
        names = [await self._fetch(state.run_id, artifact) for artifact in files[:MAX_ARTIFACTS]]
        text = f"\n\nFiles: {', '.join(names)}"
        left = files[MAX_ARTIFACTS:]
        if left:
            text += f"\n{len(left)} more files were not copied, and are on that server, such as {left[0]['path']}."
        return text

    async def _uncut(self, state: _State) -> _State:
        """A tool's result is cut to a size that suits hosts. The run's resource is not."""
        uri = f"roma://runs/{state.run_id}"
        reply = await self._request_with_retries(lambda client: client.read_resource(uri))
        return _State.model_validate_json(reply.contents[0].text)

    async def _fetch(self, run_id: str, artifact: dict[str, Any]) -> str:
        """Copy an artifact into this run's workspace, since the inner one may be on another machine."""
        try:
            reply = await self._connection.request(lambda client: client.read_resource(artifact["uri"]), None)
            content = b"".join(_as_bytes(part) for part in reply.contents)
            return await self._context.write(f"{folder_of(self._server)}/{run_id}/{artifact['name']}", content)
        except ToolError as error:
            return f"{artifact['path']} (on that server, and not copied: {error})"


def _as_bytes(part: types.TextResourceContents | types.BlobResourceContents) -> bytes:
    if isinstance(part, types.TextResourceContents):
        return part.text.encode()
    return base64.b64decode(part.blob)
