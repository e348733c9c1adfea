"""Watches the messages to and from a server, so that a malformed reply fails its request instead of being ignored.

The SDK drops a message that it cannot parse or whose id it does not know, and the request would wait for its timeout.
"""

import json
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Self

import anyio
from mcp import types
from mcp.shared.exceptions import MCPError
from mcp.shared.message import SessionMessage
from pydantic import ValidationError

from roma_engine.text.strings import shorten

GRACE_SECONDS = 0.5  # The message may have been a line of the server's log, with the real reply close behind.
QUOTE_CHARACTERS = 200
# Some servers answer the notification that ends the handshake, with no id. That answer comes while these wait.
_OPENING = ("server/discover", "initialize", "tools/list")

_REPLY = re.compile(r'"jsonrpc"\s*:|^\s*\{\s*"(result|id)"\s*:')
_METHOD = re.compile(r'"method"\s*:\s*"[\w/]+"')
_ID = re.compile(r'(?:"jsonrpc"\s*:\s*"2\.0"\s*,|^\s*\{)\s*"id"\s*:\s*"?(\d+)')


class MalformedReply(MCPError):
    def __init__(self, reason: str) -> None:
        super().__init__(types.PARSE_ERROR, reason)


class _Request:
    def __init__(self, method: str) -> None:
        self.method = method
        self.id = ""
        self.scope = anyio.CancelScope()
        self.fault = ""

    def fail(self, fault: str) -> None:
        if not self.fault:
            self.fault = fault
            self.scope.deadline = anyio.current_time() + GRACE_SECONDS


_sending: ContextVar[_Request | None] = ContextVar("sending", default=None)


class Frames:
    def __init__(self, redact: Callable[[str], str]) -> None:
        self._redact = redact
        self._waiting: dict[str, _Request] = {}
        self._highest_id = 0
        self._strays: list[tuple[set[_Request], str]] = []
        """Each reply that named no request: the requests that it may have been for, and its fault."""

    def watch(self, read: Any, write: Any, on_close: Callable[[], None]) -> tuple[Any, Any]:
        return _Reader(read, self._received, on_close), _Writer(write, self._sent)

    @contextmanager
    def request(self, method: str) -> Iterator[None]:
        """Around the sending of one request. Raises MalformedReply if that is all that it gets."""
        request = _Request(method)
        token = _sending.set(request)
        try:
            with request.scope:
                yield
        finally:
            _sending.reset(token)
            self._waiting.pop(request.id, None)
            # A request that was given up on may have been the one that a stray reply was for.
            self._strays = [stray for stray in self._strays if request not in stray[0]]
        if request.scope.cancelled_caught:
            raise MalformedReply(request.fault)

    def _sent(self, item: SessionMessage) -> None:
        request = _sending.get()
        if request and isinstance(item.message, types.JSONRPCRequest) and isinstance(item.message.id, int):
            request.id = str(item.message.id)
            self._waiting[request.id] = request
            self._highest_id = max(self._highest_id, item.message.id)

    def _received(self, item: SessionMessage | Exception) -> SessionMessage | Exception:
        if isinstance(item, ValidationError):
            text = _text_of(item)
            reply = _parse_leniently(text)
            if reply is None:
                self._on_unreadable(text)
                return item
            item = SessionMessage(reply)
        if isinstance(item, SessionMessage) and isinstance(item.message, types.JSONRPCResponse | types.JSONRPCError):
            self._on_reply(item.message)
        return item

    def _on_reply(self, reply: types.JSONRPCResponse | types.JSONRPCError) -> None:
        if request := self._waiting.pop(str(reply.id), None):
            for candidates, _ in self._strays:
                candidates.discard(request)
            self._assign_strays()
        elif self._was_sent(str(reply.id)):
            return  # It is late, or comes twice.
        elif isinstance(reply, types.JSONRPCResponse):
            self._add_stray(f"its reply has an id that no request had: {self._quote(str(reply.id))}")
        elif reply.error.code != types.METHOD_NOT_FOUND:  # That is how some servers answer a notification.
            self._add_stray(f"it sent an error without the request's id: {self._quote(reply.error.message)}")

    def _on_unreadable(self, text: str) -> None:
        if not _REPLY.search(text) or _METHOD.search(text[:QUOTE_CHARACTERS]):
            return  # Many servers write their log to the same stream.
        fault = f"its reply is not valid JSON-RPC: {self._quote(text)}"
        named = _ID.search(text)
        if named and named[1] in self._waiting:
            self._waiting.pop(named[1]).fail(fault)
        elif not (named and self._was_sent(named[1])):
            self._add_stray(fault)

    def _was_sent(self, request_id: str) -> bool:
        if re.fullmatch(r"\d{1,18}", request_id):
            return int(request_id) <= self._highest_id
        return request_id.startswith("listen-")

    def _add_stray(self, fault: str) -> None:
        candidates = set(self._waiting.values())
        if candidates and not any(request.method in _OPENING for request in candidates):
            self._strays.append((candidates, fault))
            self._assign_strays()

    def _assign_strays(self) -> None:
        """Fail the requests that are left once there are as many stray replies as requests that they can be for."""
        self._strays = [stray for stray in self._strays if stray[0]]
        for candidates, fault in self._strays:
            if sum(others <= candidates for others, _ in self._strays) >= len(candidates):
                for request in candidates:
                    request.fail(fault)

    def _quote(self, text: str) -> str:
        return shorten(self._redact(text).strip(), QUOTE_CHARACTERS)


def _text_of(error: ValidationError) -> str:
    """The message that the SDK refused, if it may be a reply. Its id comes first, if it was JSON and had one."""
    for detail in error.errors():
        value = detail["input"]
        if detail["type"] == "json_invalid":
            return str(value)
        if isinstance(value, list) and len(detail["loc"]) == 1 and len(value) == 1:
            value = value[0]  # A batch of one.
        elif detail["type"] != "missing" or detail["loc"][-1] != "method":
            continue
        if not isinstance(value, dict):
            return ""
        is_reply = "jsonrpc" in value or ("id" in value and ("result" in value or "error" in value))
        answers_notification = value.get("id") is None and not value.get("result") and not value.get("error")
        if is_reply and not answers_notification:
            return json.dumps({"id": value.get("id"), **value}, ensure_ascii=False)
    return ""


def _parse_leniently(text: str) -> types.JSONRPCResponse | None:
    """A reply whose meaning is plain: it nests deeper than the SDK reads, or has a raw tab, or lacks `jsonrpc`."""
    with suppress(ValueError, RecursionError, TypeError, KeyError):
        message = json.loads(text, strict=False)
        return types.JSONRPCResponse(jsonrpc="2.0", id=message["id"], result=message["result"])
    return None


class _Stream:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stream.aclose()


class _Writer(_Stream):
    def __init__(self, stream: Any, on_item: Callable[[SessionMessage], None]) -> None:
        super().__init__(stream)
        self._on_item = on_item

    async def send(self, item: SessionMessage) -> None:
        self._on_item(item)
        await self._stream.send(item)


class _Reader(_Stream):
    """It also reports when it closes.

    The SDK reports that only to the next caller, who then cannot know whether its request was delivered.
    """

    def __init__(self, stream: Any, on_item: Callable[[Any], Any], on_close: Callable[[], None]) -> None:
        super().__init__(stream)
        self._on_item = on_item
        self._on_close = on_close

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        return self._on_item(await anext(self._stream))

    async def __aexit__(self, *_: object) -> None:
        self._on_close()
        await self._stream.aclose()
