"""The client that the HTTP toolkits share: pacing, retries, limits, plain errors, and keys kept out of sight."""

import json
import logging
import os
import re
import zlib
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from email.utils import parsedate_to_datetime
from time import time
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote, urlsplit

from anyio import Lock, current_time, fail_after, sleep, to_thread
from pydantic import AfterValidator, Field

from roma_engine import Source, Tool, ToolContext, ToolError, Toolkit, ToolResult

if TYPE_CHECKING:
    import httpx

TIMEOUT_SECONDS = 45.0  # for a whole exchange, so that a reply which trickles in ends too
MAX_WAIT_SECONDS = 65.0  # outlasts a limit by the minute; a longer wait is reported instead
MAX_BYTES = 64_000_000  # DefiLlama sends whole lists, unpaged
ATTEMPTS = 3
TRANSIENT = {408, 429, 500, 502, 503, 504}
USER_AGENT = "roma-mcp/0.1"


def _key(text: str) -> str:
    if not re.fullmatch(r"[!-~]*", text := text.strip()):
        raise ValueError("a key has no spaces or non-ASCII characters; copy it again")
    return text


def _address(text: str) -> str:
    parts = urlsplit(text := text.strip())
    if text and (parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.port == 0):
        raise ValueError("give an address such as https://example.org, with no query")
    return text.rstrip("/")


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
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32) if encoding in ("gzip", "x-gzip", "deflate") else None
    if encoding in ("br", "zstd") or "," in encoding:
        raise ToolError(f"{name} sent a compression that was not asked for ({encoding[:40]}).")
    too_large = ToolError(f"The reply from {name} is larger than {limit / 1e6:g} MB. Ask for something smaller.")
    if int(response.headers.get("content-length", 0)) > limit:
        raise too_large
    body, received = bytearray(), 0
    try:
        async for chunk in response.aiter_raw():
            received += len(chunk)
            body += inflater.decompress(chunk, limit + 1 - len(body)) if inflater else chunk
            if max(received, len(body)) > limit:
                raise too_large
    except zlib.error:
        raise ToolError(f"The reply from {name} is damaged. Try again.") from None
    if inflater and received and not inflater.eof:
        raise ToolError(f"The reply from {name} was cut short. Try again.")
    return bytes(body)


class Pace:
    """At most `units` of weight start in any `seconds`, in order of arrival."""

    def __init__(self, units: int, seconds: float) -> None:
        self._units, self._seconds = units, seconds
        self._starts: deque[float] = deque(maxlen=units)

    def earliest(self, weight: int) -> float:
        excess = len(self._starts) + weight - self._units
        return self._starts[excess - 1] + self._seconds if excess > 0 else 0.0

    def book(self, start: float, weight: int) -> None:
        self._starts.extend([start] * weight)


@dataclass(frozen=True)
class Reply:
    """A service's answer. `body` is its JSON, or None if `text` is not JSON."""

    status: int
    headers: Mapping[str, str]
    text: str
    body: Any
    source: Source


@dataclass(eq=False)
class Service:
    """One JSON API that is only read, so that any request may be repeated."""

    name: str
    base_url: str
    pace: Pace
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    key: str = field(default="", repr=False)
    advice: Mapping[int | str, str] = field(default_factory=dict)
    """The remedy for an error, by a text in its body or by its status. The first that matches is given."""
    status_of: Callable[[Reply], int] = lambda reply: reply.status
    """The status that a reply amounts to, for services whose own misleads."""

    def __post_init__(self) -> None:
        keys = (self.key, quote(self.key, safe=""), urlsplit(self.base_url).password)
        self.secrets = list(dict.fromkeys(filter(None, keys)))
        self._client: httpx.AsyncClient | None = None
        self._opening = Lock()
        self._paused_until = 0.0

    async def get(
        self, path: str, query: Mapping[str, Any] = {}, *, weight: int = 1, pace: Pace | None = None
    ) -> Reply:
        """Parameters that are None or empty are left out. `pace` is a further limit on this path."""
        params = {name: value for name, value in query.items() if value not in (None, "")}
        return await self._request("GET", path, weight, [self.pace, pace] if pace else [self.pace], params=params)

    async def post(self, path: str, body: Mapping[str, Any]) -> Reply:
        return await self._request("POST", path, 1, [self.pace], json={k: v for k, v in body.items() if v})

    async def aclose(self) -> None:
        if client := self._client:
            self._client = None
            await client.aclose()
            logging.getLogger("httpx").removeFilter(self._redact_record)

    async def _request(self, method: str, path: str, weight: int, paces: list[Pace], **content: Any) -> Reply:
        async with self._opening:
            client = self._client = self._client or await to_thread.run_sync(self._open)
        import httpx

        for attempt in range(ATTEMPTS):
            await self._wait_turn(paces, weight)
            delay = 2.0**attempt
            try:
                reply = await self._exchange(client, method, path, content)
            except (TimeoutError, httpx.ReadTimeout):
                raise ToolError(f"{self.name} did not answer in {TIMEOUT_SECONDS:g} s. Try again later.") from None
            except (httpx.InvalidURL, UnicodeError) as error:
                raise ToolError(f"These arguments do not make a URL: {self._redact(str(error))}") from None
            except httpx.HTTPError as error:
                host, cause = urlsplit(self.base_url).hostname, self._redact(str(error)) or type(error).__name__
                problem = f"Cannot reach {self.name} at {host}: {cause}. Check the network and the address."
            else:
                status = self.status_of(reply)
                if status == 200 and reply.body is not None:
                    return reply
                problem = self._explain(reply, status)
                if status in (418, 429, 503):
                    # Every caller holds back, since ignoring a limit can bring a ban.
                    delay = _retry_after(reply.headers.get("retry-after", "")) or delay
                    self._paused_until = max(self._paused_until, current_time() + delay)
                if delay > MAX_WAIT_SECONDS:
                    raise ToolError(f"{problem} Try again in {delay:.0f} s.")
                if status not in TRANSIENT:
                    break
            if attempt + 1 < ATTEMPTS:
                await sleep(delay)
        raise ToolError(problem)

    def _open(self) -> "httpx.AsyncClient":
        import httpx

        headers = {"User-Agent": USER_AGENT, "Accept-Encoding": "gzip", **self.headers}
        try:
            # Redirects stay unfollowed: they would carry the key to another host.
            client = httpx.AsyncClient(headers=headers, timeout=httpx.Timeout(TIMEOUT_SECONDS, connect=10))
        except (ImportError, OSError, ValueError) as error:
            raise ToolError(f"Check the proxy and certificate variables: {type(error).__name__}.") from None
        logging.getLogger("httpx").addFilter(self._redact_record)
        return client

    async def _wait_turn(self, paces: list[Pace], weight: int) -> None:
        while True:
            now = current_time()
            start = max(now, self._paused_until, *(pace.earliest(weight) for pace in paces))
            if start - now > MAX_WAIT_SECONDS:
                raise ToolError(f"The rate limit of {self.name} is used up. Try again in {start - now:.0f} s.")
            for pace in paces:
                pace.book(start, weight)
            await sleep(start - now)
            if self._paused_until <= start:
                return

    async def _exchange(self, client: "httpx.AsyncClient", method: str, path: str, content: dict[str, Any]) -> Reply:
        with fail_after(TIMEOUT_SECONDS):
            async with client.stream(method, self.base_url + path, **content) as response:
                text = (await download(response, self.name, MAX_BYTES)).decode("utf-8-sig", "replace")
        source = Source(title=self.name, uri=self._redact(str(response.url.copy_with(userinfo=b""))))
        return Reply(response.status_code, response.headers, text, await to_thread.run_sync(_parse, text), source)

    def _explain(self, reply: Reply, status: int) -> str:
        if status == 200:
            return f"{self.name} did not answer with JSON. Check its address, and any proxy on the way."
        said = _message(reply.body) or ("" if reply.text.lstrip().startswith("<") else reply.text)
        said = " ".join(self._redact(said).split())[:300].rstrip(".")
        remedies = (
            remedy
            for sign, remedy in self.advice.items()
            if sign == status or (isinstance(sign, str) and sign in reply.text)
        )
        remedy = next(remedies, "Try again later." if status in TRANSIENT else "")
        return f"{self.name} answered {reply.status}{': ' if said else ''}{said}. {remedy}".strip()

    def _redact(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "REDACTED")
        return text

    def _redact_record(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self._redact(record.getMessage()), ()
        return True


def _parse(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=lambda _: None)
    except (ValueError, RecursionError):
        return None


def _message(body: Any) -> str:
    """The words of an error, under any of the names and nestings that the services use."""
    if not isinstance(body, dict):
        return body if isinstance(body, str) else ""
    names = ("error_message", "message", "msg", "info", "error", "status")
    return next(filter(None, (_message(body.get(name)) for name in names)), "")


def _retry_after(header: str) -> float:
    if re.fullmatch(r"\d{1,9}(\.\d+)?", header):
        return float(header)
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time())
    return 0.0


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
        self._functions, self._services, self._kinds = functions, services, kinds

    async def tools(self) -> Sequence[Tool]:
        self._tools = self._tools or [self._checked(Tool.of(each, kinds=self._kinds)) for each in self._functions]
        return self._tools

    async def aclose(self) -> None:
        for service in self._services:
            await service.aclose()

    def _checked(self, tool: Tool) -> Tool:
        async def call(arguments: dict[str, Any], context: ToolContext) -> ToolResult:
            try:
                return await tool.call(arguments, context)
            except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
                raise ToolError(
                    f"The reply to {self.name} {tool.name} is not in the expected form ({type(error).__name__}). "
                    "The service may have changed; use another source."
                ) from error

        return replace(tool, call=call)
