"""Search Wikipedia and read its articles."""

from typing import Any
from urllib.parse import quote

from anyio import Semaphore

from roma_engine import Source, ToolError
from roma_toolkits.formats.document import Document
from roma_toolkits.formats.kinds.html import read_html
from roma_toolkits.http.client import USER_AGENT, Advice, RateLimit, Reply, Service
from roma_toolkits.isolated import isolated
from roma_toolkits.web.fetch import READ_SECONDS
from roma_toolkits.web.search import Found

PAGE_SIZE = 8
SNIPPET_CHARACTERS = 600
MAX_CONCURRENCY = 3
_BUSY = ("maxlag", "ratelimited", "cirrussearch-too-busy-error")
_NO_ARTICLE = ("missingtitle", "invalidtitle")
# The classes of footnote marks, which would pass for citations, and of what a reader of the page does not see or need.
_NOT_ARTICLE = ("reference", "mw-cite-backlink", "mw-editsection", "navbox", "navbar", "sortkey")
_HIDDEN = "self::span[contains(translate(@style, ' ', ''), 'display:none')]"


def _status(reply: Reply) -> int:
    """MediaWiki reports errors with status 200."""
    if reply.status != 200 or not isinstance(reply.body, dict):
        return reply.status
    error = reply.body.get("error")
    if not isinstance(error, dict) or error.get("code") in _NO_ARTICLE:
        return reply.status
    return 429 if error.get("code") in _BUSY else 400


def _read_article(markup: str, title: str) -> Document:
    """This runs in a worker process."""
    tests = [f"contains(concat(' ', @class, ' '), ' {name} ')" for name in _NOT_ARTICLE]
    return read_html(markup, title, leave_out=f"//*[{' or '.join([*tests, _HIDDEN])}]")


class Wikipedia:
    def __init__(self, base_url: str, contact: str) -> None:
        self._base_url = base_url
        agent = f"{USER_AGENT} ({contact})" if contact else USER_AGENT
        self._headers = {"User-Agent": f"{agent} httpx"}
        # Wikimedia's limits span all languages, and are far lower for a client that gives no contact.
        self._rate_limit = RateLimit(200 if contact else 10, seconds=60)
        self._slots = Semaphore(MAX_CONCURRENCY)
        self._services: dict[str, Service] = {}

    async def find(self, words: str, language: str, page: int) -> Found:
        search = {"generator": "search", "gsrsearch": words, "gsrlimit": PAGE_SIZE, "gsroffset": (page - 1) * PAGE_SIZE}
        openings = {"prop": "extracts", "explaintext": 1, "exintro": 1, "exchars": SNIPPET_CHARACTERS}
        body = await self._request(language, {"action": "query", **search, **openings})
        hits = sorted(body.get("query", {}).get("pages", []), key=lambda hit: hit["index"])
        rows = [
            {"title": hit["title"], "url": self._link(language, hit["title"]), "snippet": hit.get("extract")}
            for hit in hits
        ]
        if not rows:
            return Found([])
        note = "Give a title to read the whole article."
        if "gsroffset" in body.get("continue", {}):
            note += f" Page {page + 1} has more results."
        return Found(rows, [note])

    async def article(self, title: str, language: str) -> tuple[Source, Document]:
        if "|" in title:
            raise ToolError("Give one title, without '|'.")
        request = {"action": "parse", "page": title, "prop": "text", "redirects": 1}
        body = await self._request(language, request | {"disableeditsection": 1, "disabletoc": 1})
        if not body.get("parse", {}).get("text"):
            raise ToolError(f"Wikipedia ({language}) has no article {title!r}. Search with query to find its title.")
        name = body["parse"]["title"]
        document = await isolated(_read_article, body["parse"]["text"], name, seconds=READ_SECONDS)
        return Source(title=name, uri=self._link(language, name)), document

    async def aclose(self) -> None:
        for service in self._services.values():
            await service.aclose()

    async def _request(self, language: str, request: dict[str, Any]) -> Any:
        async with self._slots:
            reply = await self._service(language).get("/w/api.php", {"format": "json", "formatversion": 2} | request)
        return reply.body

    def _service(self, language: str) -> Service:
        if language not in self._services:
            remedy = "The operator can set contact under [tools.web] in roma.toml, which Wikipedia asks of clients."
            advice: Advice = {403: remedy, 429: f"Try again later. {remedy}"}
            self._services[language] = Service(
                "Wikipedia", self._site(language), self._rate_limit, self._headers, advice=advice, status_of=_status
            )
        return self._services[language]

    def _site(self, language: str) -> str:
        return self._base_url.replace("{language}", language)

    def _link(self, language: str, title: str) -> str:
        return f"{self._site(language)}/wiki/{quote(title.replace(' ', '_'), safe='/:(),')}"
