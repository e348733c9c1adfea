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
from roma_toolkits.mcp_client.config import Entry
from roma_toolkits.mcp_client.session.link import CLOSE_SECONDS, Link, root_cause, unreachable
from roma_toolkits.mcp_client.session.questions import Call, current_call

CHECK_SECONDS = 5

Reply = TypeVar("Reply")


class _NotHeard(ToolError):
    """The request was not taken up, and the link is of no more use."""


class Connection:
    def __init__(self, entry: Entry, tasks: TaskGroup) -> None:
        self.entry = entry
        self._tasks = tasks
        self._link: Link | None = None
        self._lock = anyio.Lock()
        self._closed = False

    async def open(self) -> Link:
        """A live link, or a ToolError that says why there is none."""
        async with self._lock:
            link = self._link
            if link and link.ready.is_set() and not link.ended.is_set() and (link.suspect or link.tools_changed):
                await self._check(link)
            if link and link.ended.is_set():
                await link.closed.wait()
            if self._closed:
                raise ToolError(f"The MCP server {self.entry.name!r} was closed, because roma-mcp is stopping.")
            if link is None or (link.ended.is_set() and anyio.current_time() >= link.retry_at):
                link = self._link = Link(self.entry)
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
        with suppress(_NotHeard):
            return await self._send(await self.open(), send, Call(context, seconds), seconds)
        return await self._send(await self.open(), send, Call(context, seconds), seconds)

    async def aclose(self) -> None:
        self._closed = True
        if link := self._link:
            link.end()
            with anyio.move_on_after(3 * CLOSE_SECONDS, shield=True):
                await link.closed.wait()

    async def _check(self, link: Link) -> None:
        with anyio.move_on_after(min(CHECK_SECONDS, self.entry.policy.timeout_seconds)):
            with suppress(MCPError, OAuthError, ValueError):
                await link.list_tools()
            link.suspect = False
        if link.suspect:
            link.end()

    async def _send(self, link: Link, send: Callable[[Client], Awaitable[Reply]], call: Call, seconds: float) -> Reply:
        server = f"The MCP server {self.entry.name!r}"
        if link.ended.is_set():
            raise _NotHeard(f"{server} stopped before it was called.{link.last_words}")
        link.calls.append(call)
        token = current_call.set(call)
        try:
            with call.clock:
                try:
                    return await send(link.client)
                except MCPError as error:
                    if not (call.answers and error.code == types.INVALID_PARAMS and "requestState" in error.message):
                        raise
                # The person took longer than the server keeps a question open, so the call starts over.
                call.replay = dict(call.answers)
                return await send(link.client)
        except Exception as error:  # The SDK passes on whatever its transports and validators raise.
            raise await self._translate(link, call, root_cause(error)) from None
        finally:
            current_call.reset(token)
            link.calls.remove(call)
            for scope in call.asks:
                scope.cancel()
        link.suspect = True
        raise OutcomeUnknown(
            f"{server} did not answer within {seconds:g} s. If it needs longer, raise timeout_seconds under "
            f"[servers.{self.entry.name}] in roma.toml."
        )

    async def _translate(self, link: Link, call: Call, error: BaseException) -> ToolError:
        server = f"The MCP server {self.entry.name!r}"
        fault = self.entry.redact(f"{server} failed: {link.explain(error, call.status)}")
        # Many servers answer 400, not 404, for a session that they lost in a restart.
        forgotten = isinstance(error, SessionNotFoundError) or (call.status == 400 and "session" in str(error).lower())
        if forgotten or (unreachable(error) and not call.status):
            link.end()
            return _NotHeard(fault)
        if 400 <= call.status < 500 and (link.transport == "sse" or "returned an error response" in str(error)):
            return ToolError(fault)
        if isinstance(error, ConnectionClosedError):
            if link.transport == "sse":
                link.end()
            if self.entry.launch.command:
                with anyio.move_on_after(CLOSE_SECONDS):
                    await link.closed.wait()
            return OutcomeUnknown(f"{server} stopped or lost its connection before it answered.{link.last_words}")
        if isinstance(error, OAuthError) or call.status in (401, 403):
            return ToolError(fault)
        if not isinstance(error, MCPError) or call.status >= 500 or error.code == types.PARSE_ERROR:
            return OutcomeUnknown(fault)
        if error.code == types.CONNECTION_CLOSED and error.message.startswith("SSE stream"):
            return OutcomeUnknown(fault)
        if error.message.startswith("Unexpected content type"):  # The server took the request, whatever it replied.
            return OutcomeUnknown(fault)
        details = f" {error.data}" if error.code == types.URL_ELICITATION_REQUIRED else ""
        return ToolError(self.entry.redact(f"{server} refused the call: {error.message}{details}"))
