"""Download a page or PDF and turn it into text."""

import re
from collections.abc import Awaitable, Callable
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from anyio import fail_after, to_thread

from roma_engine import Gap, Source, ToolContext, ToolError, ToolResult
from roma_toolkits.formats.text import Document, document_page, extract
from roma_toolkits.http.client import CONNECT_SECONDS, USER_AGENT, download
from roma_toolkits.isolated import isolated

if TYPE_CHECKING:
    import ssl

    import httpx

TIMEOUT_SECONDS = 45.0  # For the download with all its redirects.
READ_SECONDS = 45.0  # For turning it into text.
MAX_BYTES = 30_000_000
MAX_REDIRECTS = 10
CACHED_DOCUMENTS = 32  # For each run, so that reading the next page does not download again.
MAX_PORT = 65_535
TITLE_CHARACTERS = 200

_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+-]*:(?!\d+(/|$))")  # The "host:" of host:8080 is none.
_HEADERS = {
    "User-Agent": f"Mozilla/5.0 (compatible; {USER_AGENT})",
    "Accept": "text/html,application/pdf,text/*;q=0.9,*/*;q=0.8",
    "Accept-Encoding": "gzip",
}


async def paged(
    context: ToolContext, name: str, number: int, load: Callable[[], Awaitable[tuple[Source, Document]]]
) -> ToolResult:
    """One page of a document that the run loads only once."""
    documents: dict[str, tuple[Source, Document]] = context.state.setdefault("web", {})
    if name in documents:
        source, document = documents.pop(name)
    else:
        source, document = await load()
        document = document._replace(text=await to_thread.run_sync(context.mask, document.text))
        source.title = context.mask(source.title)[:TITLE_CHARACTERS]
        source.uri = context.mask(source.uri)
    documents[name] = (source, document)  # The least recently read comes first.
    if len(documents) > CACHED_DOCUMENTS:
        del documents[next(iter(documents))]
    body, own_pages = await to_thread.run_sync(document_page, document, number)
    unread = [gap.reason for gap in document.unread if gap.page in own_pages or not gap.page]
    return ToolResult(
        text=f"{source.title}\n{source.uri[:400]}\n\n{body}".strip(),
        sources=[source.model_copy()],
        gaps=[Gap(node_id="", goal=source.uri[:400], code="unread", reason=reason) for reason in unread],
    )


async def fetch(url: str, allow_private: bool) -> tuple[Source, Document]:
    """Where the URL led, and the text found there."""
    url = url.strip()
    if not _SCHEME.match(url):
        url = f"https://{url.removeprefix('//')}"
    response, content = await _get(url, allow_private)
    name = response.url.path.rpartition("/")[2]
    media_type = response.headers.get("content-type", "")
    document = await isolated(extract, content, name, media_type, seconds=READ_SECONDS)
    if not document.text.strip():
        raise ToolError("The page has no text. It may need JavaScript; use another source.")
    source = Source(title=document.title, uri=str(response.url), page_count=len(document.page_lines))
    return source, document


async def _get(url: str, allow_private: bool) -> tuple["httpx.Response", bytes]:
    tls = await to_thread.run_sync(_prepare)
    import httpx

    from roma_toolkits.http.public_only import Guard

    # Connections are pooled by address, so one kept alive could serve a name that its certificate does not bear.
    limits = httpx.Limits(max_keepalive_connections=0)
    # With a transport given, httpx ignores proxy variables. A proxy would resolve the name again, unchecked.
    guard = None if allow_private else Guard(httpx.AsyncHTTPTransport(verify=tls, limits=limits))
    timeout = httpx.Timeout(TIMEOUT_SECONDS, connect=CONNECT_SECONDS)
    try:
        with fail_after(TIMEOUT_SECONDS):
            async with httpx.AsyncClient(transport=guard, verify=tls, headers=_HEADERS, timeout=timeout) as client:
                return await _follow(client, url)
    except (TimeoutError, httpx.TimeoutException):
        raise ToolError("The page took too long to load. Try again, or use another source.") from None
    except (httpx.InvalidURL, UnicodeError) as error:
        raise ToolError(f"That is not a valid URL ({str(error)[:200]}).") from None
    except httpx.HTTPError as error:
        cause = str(error)[:200].rstrip(".") or type(error).__name__
        raise ToolError(f"Cannot load the page: {cause}. Check the URL, or use another source.") from None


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
        _check_url(request.url)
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


def _check_url(url: "httpx.URL") -> None:
    port_is_valid = 0 <= (url.port or 0) <= MAX_PORT
    if url.scheme not in ("http", "https") or not url.host or not port_is_valid:
        raise ToolError("fetch reads only http and https URLs, such as https://example.org/page.")
    if url.userinfo:
        raise ToolError("fetch sends no user name or password. Remove them from the URL.")
