"""Three ways to search the web, each giving the same rows."""

from dataclasses import dataclass, field
from typing import Any, Literal

from anyio import CapacityLimiter, fail_after, to_thread

from roma_engine import Source, ToolError, ToolResult
from roma_toolkits.http.client import TIMEOUT_SECONDS, Advice, RateLimit, Service
from roma_toolkits.http.rows import Row, pick
from roma_toolkits.paths import Mask

Period = Literal["any", "day", "week", "month", "year"]

MAX_CHARACTERS = 6_900  # Below what a prompt shows of one result, so that the list is never cut in the middle.
MAX_NOTES = 4
NOTE_CHARACTERS = 500
TITLE_CHARACTERS = 200
DETAIL_CHARACTERS = 300
KEYLESS_CONCURRENCY = 2  # The engines block a client that sends many searches at once.
_KEYLESS_REMEDY = "For steadier results the operator can set SERPER_API_KEY or SEARXNG_URL."
_PAPER_SITES = "site:arxiv.org OR site:pubmed.ncbi.nlm.nih.gov OR site:semanticscholar.org"


@dataclass(frozen=True)
class Query:
    kind: Literal["search", "news", "scholar"]
    words: str
    page: int
    period: Period = "any"
    locale: str = ""

    @property
    def language(self) -> str:
        return self.locale.partition("-")[0].lower()

    @property
    def country(self) -> str:
        return self.locale.partition("-")[2].lower()


@dataclass(frozen=True)
class Found:
    """The hits of a search. Each row has a title, a url and a snippet, and may have further details."""

    rows: list[Row]
    notes: list[str] = field(default_factory=list)

    def result(self, mask: Mask) -> ToolResult:
        """A numbered list that fits what a model is shown: snippets shrink first, then the last hits go."""
        rows: list[Any] = [_masked(row, mask) for row in self.rows if row["url"]]
        parts = [_short(mask(note), NOTE_CHARACTERS) for note in self.notes if note][:MAX_NOTES]
        if not rows:
            return ToolResult(text="\n\n".join(["No results. Try fewer or other words.", *parts]), data=rows)
        snippet_characters = MAX_CHARACTERS // 2 // len(rows)  # The snippets share half of the room.
        sources: list[Source] = []
        for number, row in enumerate(rows, 1):
            entry = _entry(number, row, snippet_characters)
            if len("\n\n".join([*parts, entry])) > MAX_CHARACTERS:
                parts.append(f"{len(rows) - len(sources)} more did not fit.")
                break
            parts.append(entry)
            sources.append(Source(title=row["title"] or "", uri=row["url"]))
        return ToolResult(text="\n\n".join(parts), data=rows, sources=sources)


def _masked(row: Row, mask: Mask) -> Row:
    return {name: mask(value) if isinstance(value, str) else value for name, value in row.items()}


def _entry(number: int, row: Row, snippet_characters: int) -> str:
    details = []
    for name, value in row.items():
        if name not in ("title", "url", "snippet") and value not in (None, ""):
            details.append(f"{name}: {value}")
    lines = [
        f"{number}. {_short(row['title'], TITLE_CHARACTERS)}",
        row["url"],
        _short("; ".join(details), DETAIL_CHARACTERS),
        _short(row["snippet"], snippet_characters),
    ]
    return "\n".join(line for line in lines if line)


def _short(text: str | None, limit: int) -> str:
    text = " ".join((text or "").split())
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


class Serper:
    def __init__(self, base_url: str, key: str) -> None:
        advice: Advice = {
            "Not enough credits": "The operator must add credits to the Serper account.",
            "not allowed for free accounts": "Search again without quotes or operators.",
            403: "The operator must check SERPER_API_KEY.",
        }
        self.service = Service(
            "Serper", base_url, RateLimit(5, seconds=1), headers={"X-API-KEY": key}, key=key, advice=advice
        )

    async def find(self, query: Query) -> Found:
        period = "" if query.period == "any" else f"qdr:{query.period[0]}"
        request = {"q": query.words, "page": query.page, "tbs": period, "hl": query.language, "gl": query.country}
        reply = await self.service.post(f"/{query.kind}", request)
        body = reply.body
        details = {
            "search": {"date": "date"},
            "news": {"date": "date", "publisher": "source"},
            "scholar": {"publication": "publicationInfo", "year": "year", "cited_by": "citedBy", "pdf_url": "pdfUrl"},
        }[query.kind]
        hits = body.get("news" if query.kind == "news" else "organic") or []
        boxes = pick(body, answer="answerBox.answer", excerpt="answerBox.snippet", about="knowledgeGraph.description")
        notes = [f"{name.capitalize()}: {text}" for name, text in boxes.items() if text]
        return Found([pick(hit, "title", url="link", snippet="snippet", **details) for hit in hits], notes)


class SearXNG:
    def __init__(self, base_url: str) -> None:
        advice: Advice = {
            403: "The operator must add json to search.formats in the instance's settings.yml.",
            429: "The instance's limiter allows few API requests; the operator can turn it off.",
            302: "The instance's limiter may be on; the operator can turn it off.",
        }
        headers = {"Accept": "application/json, text/html", "Accept-Language": "en"}
        self.service = Service("SearXNG", base_url, RateLimit(5, seconds=1), headers, advice=advice)

    async def find(self, query: Query) -> Found:
        request = {
            "q": " ".join(map(_as_plain_word, query.words.split())),
            "format": "json",
            "categories": {"search": "general", "news": "news", "scholar": "science"}[query.kind],
            "pageno": query.page,
            "time_range": "" if query.period == "any" else query.period,
            "language": query.locale,
        }
        reply = await self.service.get("/search", request)
        body = reply.body
        rows = [pick(hit, "title", "url", snippet="content", date="publishedDate") for hit in body["results"]]
        failed = ", ".join(f"{engine} ({reason})" for engine, reason in body.get("unresponsive_engines") or [])
        if failed and not rows:
            raise ToolError(f"SearXNG found nothing, and these engines failed: {failed[:500]}. Try again later.")
        notes = []
        for answer in body.get("answers") or []:
            text = answer.get("answer") if isinstance(answer, dict) else answer
            if text:
                notes.append(f"Answer: {text}")
        return Found(rows, notes)


def _as_plain_word(word: str) -> str:
    """Unquoted, a word that starts with !, : or < would choose SearXNG's engine, language or timeout."""
    return f'"{word}"' if word.startswith(("!", ":", "<")) else word


class Keyless:
    """Public search pages, read by ddgs."""

    def __init__(self) -> None:
        self._slots = CapacityLimiter(KEYLESS_CONCURRENCY)

    async def find(self, query: Query) -> Found:
        try:
            with fail_after(2 * TIMEOUT_SECONDS):
                return await to_thread.run_sync(self._find, query, abandon_on_cancel=True, limiter=self._slots)
        except TimeoutError:
            raise ToolError("The keyless search took too long. Try again later.") from None

    def _find(self, query: Query) -> Found:
        from ddgs import DDGS
        from ddgs.exceptions import DDGSException

        options = {
            "page": query.page,
            "timelimit": None if query.period == "any" else query.period[0],
            "region": f"{query.country or 'us'}-{query.language or 'en'}",
        }
        words = f"{query.words} {_PAPER_SITES}" if query.kind == "scholar" else query.words
        search = DDGS().news if query.kind == "news" else DDGS().text
        try:
            hits = search(words, **options)
        except DDGSException as error:
            # ddgs takes a refusal for a page with no hits, so finding nothing proves nothing.
            raise ToolError(
                f"The keyless search failed: {str(error)[:200].rstrip('.')}. The engines may have refused it, so this "
                f"does not show that nothing exists. {_KEYLESS_REMEDY}"
            ) from None
        if query.kind == "news":
            return Found([pick(hit, "title", "url", snippet="body", date="date", publisher="source") for hit in hits])
        rows = [pick(hit, "title", url="href", snippet="body") for hit in hits]
        if query.kind == "scholar":
            return Found(rows, ["This is a web search of sites that hold papers, without citation counts."])
        return Found(rows)
