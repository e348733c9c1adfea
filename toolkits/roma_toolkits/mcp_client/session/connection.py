"""The one connection that all leaves share to a server: opened on first need, and again when it has died or hung."""

import contextvars
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import anyio
from anyio.abc import TaskGroup
from mcp import Client, types
from mcp.client.oauth import OAuthError
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from roma_engine import OutcomeUnknown, ToolContext, ToolError
from roma_engine.errors import first_cause
from roma_toolkits.mcp_client.config import Entry
from roma_toolkits.mcp_client.session.link import CLOSE_SECONDS, Link, unreachable
from roma_toolkits.mcp_client.session.questions import Call, current_call

CHECK_SECONDS = 5  # For a server to show, by listing its tools, that it has not hung.
_REPLY_MEDIA_TYPES = ("application/json", "text/event-stream")

Reply = TypeVar("Reply")


class _NotDelivered(ToolError):
    """The server never received the request, so it is safe to send again on a new link."""


class Connection:
    def __init__(self, entry: Entry, tasks: TaskGroup) -> None:
        self.entry = entry
        self._subject = f"The MCP server {entry.name!r}"
        self._tasks = tasks
        self._link: Link | None = None
        self._lock = anyio.Lock()
        self._closed = False
        self.changes = 0
        """How often the server's tools may have changed."""

    async def open(self) -> Link:
        """A live link, or a ToolError that says why there is none."""
        async with self._lock:
            link = self._link
            if link and link.is_live and (link.suspect or link.tools_changed):
                await self._check(link)
            if link and link.ended.is_set():
                await link.closed.wait()
            if self._closed:
                raise ToolError(f"{self._subject} was closed, because roma-mcp is stopping.")
            if link is None or (link.ended.is_set() and anyio.current_time() >= link.retry_at):
                link = Link(self.entry, self._count_change)
                self._link = link
                # The link outlives this caller, so it must not inherit its context.
                contextvars.Context().run(self._tasks.start_soon, link.run)
        await link.ready.wait()
        if link.failure:
            raise ToolError(link.failure)
        return link

    async def request(
        self, send: Callable[[Client], Awaitable[Reply]], context: ToolContext | None, *, extra_seconds: float = 0
    ) -> Reply:
        """Raises OutcomeUnknown if the server may have acted without replying, and otherwise ToolError."""
        seconds = self.entry.policy.timeout_seconds + extra_seconds
        with suppress(_NotDelivered):
            return await self._send(await self.open(), send, Call(context, seconds), seconds)
        return await self._send(await self.open(), send, Call(context, seconds), seconds)

    def disconnect(self) -> None:
        """End the link, and a local server's process with it. The next request would open a new one."""
        if self._link and not self._link.ended.is_set():
            self._link.end()

    async def aclose(self) -> None:
        self._closed = True
        if self._link:
            self._link.end()
            with anyio.move_on_after(3 * CLOSE_SECONDS, shield=True):
                await self._link.closed.wait()

    def _count_change(self) -> None:
        self.changes += 1

    async def _check(self, link: Link) -> None:
        """List the tools again, and end a suspect link whose server does not answer."""
        with anyio.move_on_after(min(CHECK_SECONDS, self.entry.policy.timeout_seconds)):
            with suppress(MCPError, OAuthError, ValueError):
                await link.list_tools()
            link.suspect = False
        if link.suspect:
            link.end()

    async def _send(self, link: Link, send: Callable[[Client], Awaitable[Reply]], call: Call, seconds: float) -> Reply:
        if link.ended.is_set():
            raise _NotDelivered(f"{self._subject} stopped before it was called.{link.last_output}")
        link.calls.append(call)
        token = current_call.set(call)
        try:
            with call.clock:
                return await _send_with_replay(link.client, send, call)
        except Exception as error:  # The SDK passes on whatever its transports and validators raise.
            raise await self._translate(link, call, first_cause(error)) from None
        finally:
            current_call.reset(token)
            link.calls.remove(call)
            for scope in call.open_questions:
                scope.cancel()
        # Only a call whose clock ran out gets here.
        link.suspect = True
        raise OutcomeUnknown(
            f"{self._subject} did not answer within {seconds:g} s. If it needs longer, raise timeout_seconds under "
            f"[servers.{self.entry.name}] in roma.toml."
        )

    async def _translate(self, link: Link, call: Call, error: BaseException) -> ToolError:
        """The error to raise. Its type says whether the call may have taken effect."""
        fault = self.entry.redact(f"{self._subject} failed: {link.explain(error, call.status)}")
        if _is_lost_session(error, call.status) or (unreachable(error) and not call.status):
            link.end()
            return _NotDelivered(fault)
        if 400 <= call.status < 500 and (link.transport == "sse" or _has_no_reason(error)):
            return ToolError(fault)
        if isinstance(error, ConnectionClosedError):
            if link.transport == "sse":
                link.end()
            if self.entry.launch.command:
                with anyio.move_on_after(CLOSE_SECONDS):
                    await link.closed.wait()  # Its last output is known only then.
            return OutcomeUnknown(
                f"{self._subject} stopped or lost its connection before it answered.{link.last_output}"
            )
        if isinstance(error, OAuthError) or call.status in (401, 403):
            return ToolError(fault)
        if not isinstance(error, MCPError) or call.status >= 500 or _is_unreadable_reply(error, link, call):
            return OutcomeUnknown(fault)
        refusal = f"{self._subject} refused the call: {error.message}"
        if error.code == types.URL_ELICITATION_REQUIRED:
            refusal += f" {error.data}"
        return ToolError(self.entry.redact(refusal))


async def _send_with_replay(client: Client, send: Callable[[Client], Awaitable[Reply]], call: Call) -> Reply:
    """If the person took longer than the server keeps a question open, start over with the answers they gave."""
    try:
        return await send(client)
    except MCPError as error:
        question_expired = error.code == types.INVALID_PARAMS and "requestState" in error.message
        if not (question_expired and call.answers):
            raise
    call.replay = dict(call.answers)
    return await send(client)


def _is_lost_session(error: BaseException, status: int) -> bool:
    # Many servers answer 400, not 404, for a session that they lost in a restart.
    return isinstance(error, SessionNotFoundError) or (status == 400 and "session" in str(error).lower())


def _has_no_reason(error: BaseException) -> bool:
    """The SDK gives this code to an HTTP error whose body is no JSON-RPC error."""
    return isinstance(error, MCPError) and error.code == types.INTERNAL_ERROR


def _is_unreadable_reply(error: MCPError, link: Link, call: Call) -> bool:
    """Whether the SDK raised this because the server took the request, but its reply broke off or made no sense."""
    # The SDK has no type for a stream that it could not read, and servers use the same code for their own errors.
    if error.code == types.CONNECTION_CLOSED and error.message.startswith("SSE stream"):
        return True
    if link.transport == "http" and call.status == 200 and not call.media_type.startswith(_REPLY_MEDIA_TYPES):
        return True
    return error.code == types.PARSE_ERROR
