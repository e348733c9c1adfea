"""One connection to a server, from its start to its end. A task of its own holds it open."""

import os
import re
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from importlib.metadata import version
from itertools import chain, repeat
from typing import Any, TextIO

import anyio
import httpx2
from mcp import Client, types
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from pydantic import ValidationError

from roma_engine import ToolError
from roma_engine.errors import explain, first_cause
from roma_toolkits.mcp_client.config import Entry
from roma_toolkits.mcp_client.session import listing, results
from roma_toolkits.mcp_client.session.frames import Frames, MalformedReply
from roma_toolkits.mcp_client.session.questions import Call, answer, current_call
from roma_toolkits.mcp_client.session.transports import Route, open_streams, routes

CLOSE_SECONDS = 5
LOG_BYTES = 1_000_000  # A server's error output is emptied when it has grown past this.
LOG_CHECK_SECONDS = 10
TAIL_CHARACTERS = 600  # How much of that output an error quotes.
ERROR_CHARACTERS = 500
BACKOFF_FACTOR = 4  # After a failed start, the next is put off this many times as long as that one took.
DRAIN_SECONDS = 1
DRAIN_POLL_SECONDS = 0.02
SUBSCRIBE_SECONDS = 2  # How long the first listing waits for the subscription to changes.
RESUBSCRIBE_SECONDS = (0.1, 1, 5, 30)  # The pauses after a subscription ends. The last one repeats.
WRONG_TRANSPORT = (400, 404, 405, 406)  # What a server answers when it speaks the other HTTP transport.

_TERMINAL_CODES = re.compile(r"\x1b\[[\d;]*\w|[\x00-\x1f\x7f]")


def unreachable(error: BaseException) -> str:
    """Why no connection could be made, if that is the error."""
    for each in (error, error.__cause__):
        if isinstance(each, httpx2.ConnectError | httpx2.ConnectTimeout):
            return str(each) or "timed out"
    return ""


class Link:
    """Once `ready` is set, there is either a `failure` or a `client`."""

    client: Client

    def __init__(self, entry: Entry, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the server's tools may have changed."""
        self.entry = entry
        self._on_change = on_change
        self._frames = Frames(entry.redact)
        self.ready = anyio.Event()
        self.ended = anyio.Event()
        """It takes no more requests."""
        self.closed = anyio.Event()
        """Its streams are closed, and a local server's process is gone."""
        self.failure = ""
        self.retry_at = 0.0
        self.last_output = ""
        self.listing = listing.Listing()
        self.offers_resources = False
        self.tools_changed = False
        self.suspect = False
        """A call timed out, so the server may have hung."""
        self.calls: list[Call] = []
        self._scope = anyio.CancelScope()
        self.transport = ""
        self._status = 0
        """The HTTP status of the latest response that belongs to no call."""

    @property
    def is_live(self) -> bool:
        return self.ready.is_set() and not self.ended.is_set()

    def end(self) -> None:
        self.ended.set()
        grace = CLOSE_SECONDS if self.ready.is_set() else 0
        self._scope.deadline = anyio.current_time() + grace

    async def run(self) -> None:
        """Hold the connection until it ends. A server's fault never escapes into the task group."""
        started = anyio.current_time()
        seconds = self.entry.policy.start_seconds
        self._scope.deadline = min(self._scope.deadline, started + seconds)
        fault = ""
        try:
            with tempfile.TemporaryFile("a+", encoding="utf-8", errors="replace") as log:
                with self._scope:
                    fault = await self._try_routes(log)
                self.last_output = self._tail(log)
        except OSError as error:
            fault = f"no temporary file can be made for its messages ({error.strerror})."
        finally:
            if not self.ready.is_set():
                fault = fault or f"it did not answer within {seconds:g} s. If it is only slow, raise start_seconds."
                self.failure = self.entry.redact(f"The MCP server {self.entry.name!r} is unusable: {fault}")
                self.failure += self.last_output
                self.retry_at = anyio.current_time() + BACKOFF_FACTOR * (anyio.current_time() - started)
            for event in (self.ended, self.ready, self.closed):
                event.set()

    async def list_tools(self) -> None:
        self.tools_changed = False
        self.offers_resources = self.client.server_capabilities.resources is not None
        self.listing = await listing.list_tools(self.client, self.entry.redact)

    def explain(self, error: BaseException, status: int) -> str:
        """What went wrong and how to mend it, as the end of a sentence about the server."""
        if isinstance(error, ToolError | MalformedReply):
            return str(error)
        if isinstance(error, AuthorizationRequiredError) or status == 401:
            if self.entry.has_credentials:
                return "it refused the credentials in mcp.json (HTTP 401). Renew them."
            return f"it needs a login. Run `roma-mcp login {self.entry.name}`, or give it a token in mcp.json."
        if reason := unreachable(error):
            return f"it cannot be reached ({reason}). Check that it is running, and its url in mcp.json."
        if status >= 400:
            detail = f" ({self._quote(error)})" if isinstance(error, MCPError) else ""
            remedy = "Try again later" if status == 429 or status >= 500 else "Check its url and headers in mcp.json"
            return f"it answered HTTP {status}{detail}. {remedy}."
        if isinstance(error, ConnectionClosedError) and self.entry.launch.command:
            return "it exited. Run its command in a terminal to see why."
        return f"{type(error).__name__}: {self._quote(error)}"

    def _quote(self, error: BaseException) -> str:
        if isinstance(error, ValidationError):  # Its own text cuts the values short, which could split a secret.
            return explain(error)
        return self.entry.redact(str(error))[:ERROR_CHARACTERS]

    async def _try_routes(self, log: TextIO) -> str:
        """Serve on the first route that works. Returns what went wrong, if anything did."""
        faults = []
        for route in routes(self.entry):
            self._status = 0
            log.truncate(0)
            try:
                await self._serve(route, log)
            except Exception as group:  # The SDK passes on whatever its transports raise.
                error = first_cause(group)
                faults.append(self.explain(error, self._status))
                exited = route.transport == "stdio" and isinstance(error, ConnectionClosedError)
                if not self.ready.is_set() and (exited or self._status in WRONG_TRANSPORT):
                    continue
                return faults[-1]
            break
        return faults[0] if faults else ""

    async def _serve(self, route: Route, log: TextIO) -> None:
        self.transport = route.transport
        lost = anyio.Event()

        def on_close() -> None:
            lost.set()
            if self.ready.is_set():
                self.end()

        @asynccontextmanager
        async def streams() -> AsyncIterator[tuple[Any, Any]]:
            async with open_streams(self.entry, self.transport, log, self._on_response) as (read, write):
                yield self._frames.watch(read, write, on_close)

        async with (
            Client(
                streams(),
                mode=route.handshake,
                client_info=types.Implementation(name="roma-mcp", version=version("roma-mcp")),
                elicitation_callback=self._on_question,
                message_handler=self._on_message,
                middleware=[self._exchange],
                # A result that breaks its own schema is still the only record of what the call did.
                validate_tool_results=False,
                cache=None,
            ) as self.client,
            anyio.create_task_group() as tasks,
        ):
            subscribed = anyio.Event()
            tasks.start_soon(self._listen, subscribed)
            with anyio.move_on_after(SUBSCRIBE_SECONDS):
                await subscribed.wait()
            await self.list_tools()
            if lost.is_set() or self.ended.is_set():
                raise ConnectionClosedError(types.CONNECTION_CLOSED, "Connection closed")
            self._scope.deadline = float("inf")
            self.ready.set()
            self._on_change()  # A server that was started again may have other tools.
            await self._wait_until_ended(log)
            await self._drain(lost)
            tasks.cancel_scope.cancel()

    async def _exchange(self, message: Any, send: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
        """Every request passes here, and its result before the SDK judges it."""
        is_call = message.method == "tools/call"
        tool = self.listing.tools.get(message.params["name"]) if is_call else None
        needs_task = tool is not None and tool.needs_task
        if needs_task:
            message = replace(message, params={**message.params, "task": {}})
        with self._frames.request(message.method):
            result = await send(message)
        if needs_task:
            result = await results.await_task(self.client, result)
        if message.method == "tools/list":
            return listing.set_entries_aside(result)
        return results.mend(result) if is_call else result

    async def _listen(self, subscribed: anyio.Event) -> None:
        """A modern server tells of changes to its tools only while it is asked to. Older ones tell unasked."""
        tools = self.client.server_capabilities.tools
        if not (listing.is_modern(self.client) and tools and tools.list_changed):
            subscribed.set()
            return
        for pause in chain(RESUBSCRIBE_SECONDS, repeat(RESUBSCRIBE_SECONDS[-1])):
            with suppress(MCPError, SubscriptionLost, OAuthError):
                async with self.client.listen(tools_list_changed=True) as changes:
                    if not changes.honored.tools_list_changed:
                        subscribed.set()
                        return
                    self._note_change()  # There may have been one while nobody listened.
                    subscribed.set()
                    async for _ in changes:
                        self._note_change()
            subscribed.set()
            await anyio.sleep(pause)

    def _note_change(self) -> None:
        self.tools_changed = True
        self._on_change()

    async def _wait_until_ended(self, log: TextIO) -> None:
        while not self.ended.is_set():
            with anyio.move_on_after(LOG_CHECK_SECONDS):
                await self.ended.wait()
            if not self.ended.is_set() and _size(log) > LOG_BYTES:
                log.truncate(0)

    async def _drain(self, lost: anyio.Event) -> None:
        """Give calls in flight a moment to learn that they were not delivered, which makes them safe to repeat."""
        with anyio.move_on_after(DRAIN_SECONDS):
            while self.calls and not lost.is_set():  # noqa: ASYNC110
                await anyio.sleep(DRAIN_POLL_SECONDS)

    def _tail(self, log: TextIO) -> str:
        """A sentence that quotes the end of the server's error output, if there is any."""
        log.buffer.seek(max(0, _size(log) - LOG_BYTES))
        text = self.entry.redact(log.buffer.read(LOG_BYTES).decode(errors="replace"))
        text = text[-10 * TAIL_CHARACTERS :]  # Enough to fill the quote once colours and spacing are gone.
        text = " ".join(_TERMINAL_CODES.sub(" ", text).split())
        return f" Its last output: {text[-TAIL_CHARACTERS:]}" if text else ""

    async def _on_response(self, response: httpx2.Response) -> None:
        may_log_in = response.status_code in (401, 403) and not self.entry.has_credentials
        if self.transport == "sse" and self.ready.is_set() and response.is_error and not may_log_in:
            self.end()  # The SDK sends nothing more after such a reply, yet keeps the stream open.
        if call := current_call.get():
            call.status = response.status_code
            call.media_type = response.headers.get("content-type", "").lower()
        elif response.request.method == "POST" or "mcp-session-id" not in response.request.headers:
            self._status = response.status_code

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._note_change()

    async def _on_question(self, context: object, params: types.ElicitRequestParams) -> Any:
        reply = await answer(self.entry.name, self.calls, params)
        if isinstance(reply, str):
            return types.ErrorData(code=types.INVALID_REQUEST, message=reply)
        return reply


def _size(file: TextIO) -> int:
    return os.fstat(file.fileno()).st_size
