"""The client that the HTTP toolkits share: pacing, retries, limits, plain errors, and keys kept out of sight."""

import json
import logging
import os
import re
import zlib
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote, urlsplit

from anyio import Lock, current_time, fail_after, sleep, to_thread
from pydantic import AfterValidator, Field

from roma_engine import Source, Tool, ToolContext, ToolError, Toolkit, ToolResult
from roma_engine.support.retry_after import seconds_to_wait

if TYPE_CHECKING:
    import httpx

TIMEOUT_SECONDS = 45.0  # For a whole exchange, so that a reply which trickles in ends too.
CONNECT_SECONDS = 10
MAX_WAIT_SECONDS = 65.0  # Enough to wait out a per-minute rate limit. A longer wait is reported instead.
MAX_BYTES = 64_000_000  # DefiLlama sends whole lists, unpaged.
QUOTED_CHARACTERS = 300  # Of a service's own error message.
ATTEMPTS = 3
TRANSIENT = {408, 429, 500, 502, 503, 504}
SLOW_DOWN = {418, 429, 503}  # 418 is Binance's ban for too many requests.
USER_AGENT = "roma-mcp/0.1"
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32  # Has zlib tell the two apart by their header.

Advice = Mapping[int | str, str]
"""The remedy for an error, by its status or by a text in its body. The first that matches is given."""


def _key(text: str) -> str:
    key = text.strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise ValueError("a key has no spaces or non-ASCII characters; copy it again")
    return key


def _address(text: str) -> str:
    address = text.strip()
    if not address:
        return ""
    parts = urlsplit(address)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.port == 0:
        raise ValueError("give an address such as https://example.org, with no query")
    return address.rstrip("/")


Key = Annotated[str, AfterValidator(_key)]
Address = Annotated[str, AfterValidator(_address)]


def environment(variable: str) -> Any:
    """A setting that defaults to an environment variable."""
    return Field(default_factory=lambda: os.environ.get(variable, ""), validate_default=True, repr=False)


def segment(text: str) -> str:
    """Text as exactly one part of a URL's path."""
    if not text.strip(". "):
        raise ToolError(f"{text!r} is not a name. Give an id, a slug or an address.")
    return quote(text.strip(), safe=":,")


async def download(response: "httpx.Response", name: str, limit: int) -> bytes:
    """The body, inflated here because httpx would inflate a small download without bound."""
    encoding = response.headers.get("content-encoding", "").strip().lower()
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB) if encoding in ("gzip", "x-gzip", "deflate") else None
    if encoding in ("br", "zstd") or "," in encoding:
        raise ToolError(f"{name} sent a compression that was not asked for ({encoding[:40]}).")
    too_large = ToolError(f"The reply from {name} is larger than {limit / 1e6:g} MB. Ask for something smaller.")
    if int(response.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    received = 0
    try:
        async for chunk in response.aiter_raw():
            received += len(chunk)
            if inflater:
                body += inflater.decompress(chunk, max_length=limit + 1 - len(body))
            else:
                body += chunk
            if max(received, len(body)) > limit:
                raise too_large
    except zlib.error:
        raise ToolError(f"The reply from {name} is damaged. Try again.") from None
    if inflater and received and not inflater.eof:
        raise ToolError(f"The reply from {name} was cut short. Try again.")
    return bytes(body)


class RateLimit:
    """A sliding window: requests with a total weight of at most `units` start in any `seconds`, in order of arrival."""

    def __init__(self, units: int, seconds: float) -> None:
        self._units = units
        self._seconds = seconds
        self._starts: deque[float] = deque(maxlen=units)
        """The start time of each of the latest units."""

    def earliest(self, weight: int) -> float:
        """When a request of this weight may start."""
        excess = len(self._starts) + weight - self._units
        if excess <= 0:
            return 0.0
        return self._starts[excess - 1] + self._seconds

    def reserve(self, start: float, weight: int) -> None:
        self._starts.extend([start] * weight)


@dataclass(frozen=True)
class Reply:
    """A service's answer. `body` is its JSON, or None if `text` is not JSON."""

    status: int
    headers: Mapping[str, str]
    text: str
    body: Any
    source: Source


class _Unreachable(Exception):
    """The connection failed, and another try may succeed."""


@dataclass(eq=False)
class Service:
    """One JSON API that is only read, so that any request may be repeated."""

    name: str
    base_url: str
    rate_limit: RateLimit
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    key: str = field(default="", repr=False)
    advice: Advice = field(default_factory=dict)
    status_of: Callable[[Reply], int] = lambda reply: reply.status
    """Corrects the status, for a service that reports some errors under a misleading one."""

    def __post_init__(self) -> None:
        keys = (self.key, quote(self.key, safe=""), urlsplit(self.base_url).password)
        self.secrets = list(dict.fromkeys(filter(None, keys)))
        self._client: httpx.AsyncClient | None = None
        self._opening = Lock()
        self._paused_until = 0.0

    async def get(
        self, path: str, query: Mapping[str, Any] = {}, *, weight: int = 1, extra_limit: RateLimit | None = None
    ) -> Reply:
        """Parameters that are None or empty are left out. `extra_limit` applies beside the service's own."""
        params = {name: value for name, value in query.items() if value not in (None, "")}
        limits = [self.rate_limit]
        if extra_limit:
            limits.append(extra_limit)
        return await self._request("GET", path, weight, limits, params=params)

    async def post(self, path: str, body: Mapping[str, Any]) -> Reply:
        """Fields that are empty are left out."""
        fields = {name: value for name, value in body.items() if value}
        return await self._request("POST", path, 1, [self.rate_limit], json=fields)

    async def aclose(self) -> None:
        client = self._client
        if client:
            self._client = None
            await client.aclose()
            logging.getLogger("httpx").removeFilter(self._redact_record)

    async def _request(self, method: str, path: str, weight: int, limits: list[RateLimit], **content: Any) -> Reply:
        client = await self._shared_client()
        for attempt in range(ATTEMPTS):
            await self._wait_turn(limits, weight)
            delay = 2.0**attempt
            try:
                reply = await self._exchange(client, method, path, content)
            except _Unreachable as error:
                problem = str(error)
            else:
                status = self.status_of(reply)
                if status == 200 and reply.body is not None:
                    return reply
                problem = self._explain(reply, status)
                if status in SLOW_DOWN:
                    delay = self._pause(reply, delay)
                if delay > MAX_WAIT_SECONDS:
                    raise ToolError(f"{problem} Try again in {delay:.0f} s.")
                if status not in TRANSIENT:
                    break
            if attempt + 1 < ATTEMPTS:
                await sleep(delay)
        raise ToolError(problem)

    def _pause(self, reply: Reply, default_seconds: float) -> float:
        """Hold back every caller, since ignoring a rate limit can bring a ban. Returns for how long."""
        seconds = seconds_to_wait(reply.headers.get("retry-after", "")) or default_seconds
        self._paused_until = max(self._paused_until, current_time() + seconds)
        return seconds

    async def _shared_client(self) -> "httpx.AsyncClient":
        async with self._opening:
            if self._client is None:
                self._client = await to_thread.run_sync(self._open)  # Importing httpx and loading certificates block.
            return self._client

    def _open(self) -> "httpx.AsyncClient":
        import httpx

        headers = {"User-Agent": USER_AGENT, "Accept-Encoding": "gzip", **self.headers}
        try:
            # Redirects stay unfollowed: they would carry the key to another host.
            client = httpx.AsyncClient(headers=headers, timeout=httpx.Timeout(TIMEOUT_SECONDS, connect=CONNECT_SECONDS))
        except (ImportError, OSError, ValueError) as error:
            raise ToolError(f"Check the proxy and certificate variables: {type(error).__name__}.") from None
        logging.getLogger("httpx").addFilter(self._redact_record)
        return client

    async def _wait_turn(self, limits: list[RateLimit], weight: int) -> None:
        while True:
            now = current_time()
            start = max(now, self._paused_until, *(limit.earliest(weight) for limit in limits))
            if start - now > MAX_WAIT_SECONDS:
                raise ToolError(f"The rate limit of {self.name} is used up. Try again in {start - now:.0f} s.")
            for limit in limits:
                limit.reserve(start, weight)
            await sleep(start - now)
            if self._paused_until <= start:  # Otherwise the service asked for a pause meanwhile.
                return

    async def _exchange(self, client: "httpx.AsyncClient", method: str, path: str, content: dict[str, Any]) -> Reply:
        import httpx

        try:
            with fail_after(TIMEOUT_SECONDS):
                async with client.stream(method, self.base_url + path, **content) as response:
                    body = await download(response, self.name, MAX_BYTES)
        except (TimeoutError, httpx.ReadTimeout):
            raise ToolError(f"{self.name} did not answer in {TIMEOUT_SECONDS:g} s. Try again later.") from None
        except (httpx.InvalidURL, UnicodeError) as error:
            raise ToolError(f"These arguments do not make a URL: {self._redact(str(error))}") from None
        except httpx.HTTPError as error:
            host = urlsplit(self.base_url).hostname
            cause = self._redact(str(error)) or type(error).__name__
            problem = f"Cannot reach {self.name} at {host}: {cause}. Check the network and the address."
            raise _Unreachable(problem) from None
        text = body.decode("utf-8-sig", "replace")
        parsed = await to_thread.run_sync(_parse, text)
        address = self._redact(str(response.url.copy_with(userinfo=b"")))
        return Reply(response.status_code, response.headers, text, parsed, Source(title=self.name, uri=address))

    def _explain(self, reply: Reply, status: int) -> str:
        if status == 200:
            return f"{self.name} did not answer with JSON. Check its address, and any proxy on the way."
        message = _message(reply.body)
        is_html = reply.text.lstrip().startswith("<")
        if not message and not is_html:
            message = reply.text
        message = " ".join(self._redact(message).split())[:QUOTED_CHARACTERS].rstrip(".")
        answered = f"{self.name} answered {reply.status}"
        if message:
            answered += f": {message}"
        return f"{answered}. {self._remedy(reply, status)}".strip()

    def _remedy(self, reply: Reply, status: int) -> str:
        for sign, remedy in self.advice.items():
            if sign == status or (isinstance(sign, str) and sign in reply.text):
                return remedy
        return "Try again later." if status in TRANSIENT else ""

    def _redact(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "REDACTED")
        return text

    def _redact_record(self, record: logging.LogRecord) -> bool:
        """A logging filter. httpx logs each request's address, which may hold the key."""
        record.msg = self._redact(record.getMessage())
        record.args = ()
        return True


def _parse(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=lambda _: None)
    except (ValueError, RecursionError):
        return None


def _message(body: Any) -> str:
    """The words of an error, under any of the names and nestings that the services use."""
    if isinstance(body, str):
        return body
    if isinstance(body, dict):
        for name in ("error_message", "message", "msg", "info", "error", "status"):
            message = _message(body.get(name))
            if message:
                return message
    return ""


class ServiceToolkit(Toolkit):
    """Tools that read from services. Their schemas are built on first use, to keep start-up short."""

    def __init__(
        self,
        name: str,
        description: str,
        functions: Iterable[Callable[..., Awaitable[ToolResult]]],
        services: Sequence[Service],
        kinds: tuple[str, ...] = ("search", "code"),
    ) -> None:
        super().__init__(name, description, secrets={secret for each in services for secret in each.secrets})
        self._functions = functions
        self._services = services
        self._kinds = kinds

    async def tools(self) -> Sequence[Tool]:
        if not self._tools:
            self._tools = [self._checked(Tool.of(function, kinds=self._kinds)) for function in self._functions]
        return self._tools

    async def aclose(self) -> None:
        for service in self._services:
            await service.aclose()

    def _checked(self, tool: Tool) -> Tool:
        """The tool, with the errors that an unexpected reply causes in its code turned into a ToolError."""

        async def call(arguments: dict[str, Any], context: ToolContext) -> ToolResult:
            try:
                return await tool.call(arguments, context)
            except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
                raise ToolError(
                    f"The reply to {self.name} {tool.name} is not in the expected form ({type(error).__name__}). "
                    "The service may have changed; use another source."
                ) from error

        return replace(tool, call=call)
