"""Download a page or PDF and turn it into text."""

import re
from collections.abc import Awaitable, Callable
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from anyio import fail_after, to_thread

from roma_engine import Source, ToolContext, ToolError, ToolResult
from roma_toolkits.formats import text as reading
from roma_toolkits.http.client import USER_AGENT, download
from roma_toolkits.isolated import isolated

if TYPE_CHECKING:
    import ssl

    import httpx

TIMEOUT_SECONDS = 45.0  # for the download with all its redirects
READ_SECONDS = 45.0
MAX_BYTES = 30_000_000
MAX_REDIRECTS = 10
KEPT_DOCUMENTS = 32  # by one run, so that paging does not fetch again

_HEADERS = {
    "User-Agent": f"Mozilla/5.0 (compatible; {USER_AGENT})",
    "Accept": "text/html,application/pdf,text/*;q=0.9,*/*;q=0.8",
    "Accept-Encoding": "gzip",
}


async def paged(
    context: ToolContext, name: str, number: int, load: Callable[[], Awaitable[tuple[Source, str]]]
) -> ToolResult:
    """One page of a document that the run loads only once."""
    kept: dict[str, tuple[Source, str]] = context.state.setdefault("web", {})
    source, text = kept[name] = kept.pop(name) if name in kept else await load()
    if len(kept) > KEPT_DOCUMENTS:
        del kept[next(iter(kept))]
    body = await to_thread.run_sync(reading.page, text, number)
    return ToolResult(text=f"{source.title}\n{source.uri[:400]}\n\n{body}".strip(), sources=[source.model_copy()])


async def fetch(url: str, allow_private: bool) -> tuple[Source, str]:
    """Where the URL led, and the text found there."""
    tls = await to_thread.run_sync(_prepare)
    import httpx

    from roma_toolkits.http.public_only import Guard

    # Connections are pooled by address, so one kept alive could serve a name that its certificate does not bear.
    limits = httpx.Limits(max_keepalive_connections=0)
    # With a transport given, httpx ignores proxy variables. A proxy would resolve the name again, unchecked.
    guard = None if allow_private else Guard(httpx.AsyncHTTPTransport(verify=tls, limits=limits))
    timeout = httpx.Timeout(TIMEOUT_SECONDS, connect=10)
    if not re.match(r"[a-zA-Z][a-zA-Z0-9+-]*:(?!\d+(/|$))", url := url.strip()):
        url = f"https://{url.removeprefix('//')}"
    try:
        with fail_after(TIMEOUT_SECONDS):
            async with httpx.AsyncClient(transport=guard, verify=tls, headers=_HEADERS, timeout=timeout) as client:
                response, content = await _follow(client, url)
    except (TimeoutError, httpx.TimeoutException):
        raise ToolError("The page took too long to load. Try again, or use another source.") from None
    except (httpx.InvalidURL, UnicodeError) as error:
        raise ToolError(f"That is not a valid URL ({str(error)[:200]}).") from None
    except httpx.HTTPError as error:
        cause = str(error)[:200].rstrip(".") or type(error).__name__
        raise ToolError(f"Cannot load the page: {cause}. Check the URL, or use another source.") from None
    name, media_type = response.url.path.rpartition("/")[2], response.headers.get("content-type", "")
    document = await isolated(reading.extract, content, name, media_type, seconds=READ_SECONDS)
    if not document.text.strip():
        raise ToolError("The page has no text. It may need JavaScript; use another source.")
    return Source(title=document.title[:200], uri=str(response.url)), document.text


@cache
def _prepare() -> "ssl.SSLContext":
    """Do the slow imports and load the certificates, once."""
    import httpx

    import_module("httpcore")
    import_module("roma_toolkits.http.public_only")
    return httpx.create_ssl_context()


async def _follow(client: "httpx.AsyncClient", url: str) -> tuple["httpx.Response", bytes]:
    """Redirects are followed here, because httpx would read each one's body without bound."""
    request = client.build_request("GET", url)
    for _ in range(MAX_REDIRECTS + 1):
        if request.url.scheme not in ("http", "https") or not request.url.host or (request.url.port or 0) >> 16:
            raise ToolError("fetch reads only http and https URLs, such as https://example.org/page.")
        if request.url.userinfo:
            raise ToolError("fetch sends no user name or password. Remove them from the URL.")
        response = await client.send(request, stream=True)
        try:
            if response.next_request:
                request = response.next_request
            elif response.is_success:
                return response, await download(response, request.url.host, MAX_BYTES)
            else:
                remedy = "Try again later" if response.status_code in (429, 502, 503, 504) else "Check the URL"
                raise ToolError(f"{request.url.host} answered {response.status_code}. {remedy}, or use another source.")
        finally:
            await response.aclose()
    raise ToolError(f"The page redirects more than {MAX_REDIRECTS} times. Use another source.")
