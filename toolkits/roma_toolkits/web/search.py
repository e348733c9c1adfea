"""Three ways to search the web, each giving the same rows."""

from dataclasses import dataclass, field
from typing import Any, Literal

from anyio import CapacityLimiter, fail_after, to_thread

from roma_engine import Source, ToolError, ToolResult
from roma_toolkits.http.client import TIMEOUT_SECONDS, Pace, Service
from roma_toolkits.http.rows import Row, pick

Period = Literal["any", "day", "week", "month", "year"]

MAX_CHARACTERS = 6_900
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
    """Rows begin with title, url and snippet."""

    rows: list[Row]
    notes: list[str] = field(default_factory=list)

    def result(self) -> ToolResult:
        """A numbered list that fits what a model is shown: snippets shrink first, then the last hits go."""
        rows: list[Any] = [row for row in self.rows if row["url"]]
        room = MAX_CHARACTERS // 2 // max(len(rows), 1)
        parts = [_short(note, 500) for note in self.notes if note][:4]
        shown = 0
        for row in rows:
            details = "; ".join(f"{name}: {value}" for name, value in list(row.items())[3:] if value not in (None, ""))
            lines = (row["url"], _short(details, 300), _short(row["snippet"], room))
            entry = "\n".join([f"{shown + 1}. {_short(row['title'], 200)}", *filter(None, lines)])
            if len("\n\n".join([*parts, entry])) > MAX_CHARACTERS:
                parts.append(f"{len(rows) - shown} more did not fit.")
                break
            parts.append(entry)
            shown += 1
        return ToolResult(
            text="\n\n".join(parts if rows else ["No results. Try fewer or other words.", *parts]),
            data=rows,
            sources=[Source(title=row["title"] or "", uri=row["url"]) for row in rows[:shown]],
        )


def _short(text: str | None, limit: int) -> str:
    text = " ".join((text or "").split())
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


class Serper:
    def __init__(self, base_url: str, key: str) -> None:
        advice: dict[int | str, str] = {
            "Not enough credits": "The operator must add credits to the Serper account.",
            "not allowed for free accounts": "Search again without quotes or operators.",
            403: "The operator must check SERPER_API_KEY.",
        }
        self.service = Service("Serper", base_url, Pace(5, 1), {"X-API-KEY": key}, key, advice)

    async def find(self, query: Query) -> Found:
        period = "" if query.period == "any" else f"qdr:{query.period[0]}"
        request = {"q": query.words, "page": query.page, "tbs": period, "hl": query.language, "gl": query.country}
        body = (await self.service.post(f"/{query.kind}", request)).body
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
        advice: dict[int | str, str] = {
            403: "The operator must add json to search.formats in the instance's settings.yml.",
            429: "The instance's limiter allows few API requests; the operator can turn it off.",
            302: "The instance's limiter may be on; the operator can turn it off.",
        }
        headers = {"Accept": "application/json, text/html", "Accept-Language": "en"}
        self.service = Service("SearXNG", base_url, Pace(5, 1), headers, advice=advice)

    async def find(self, query: Query) -> Found:
        request = {
            # Unquoted, such words would choose an engine, a language or a timeout.
            "q": " ".join(f'"{word}"' if word[0] in "!:<" else word for word in query.words.split()),
            "format": "json",
            "categories": {"search": "general", "news": "news", "scholar": "science"}[query.kind],
            "pageno": query.page,
            "time_range": "" if query.period == "any" else query.period,
            "language": query.locale,
        }
        body = (await self.service.get("/search", request)).body
        rows = [pick(hit, "title", "url", snippet="content", date="publishedDate") for hit in body["results"]]
        failed = ", ".join(f"{engine} ({reason})" for engine, reason in body.get("unresponsive_engines") or [])
        if failed and not rows:
            raise ToolError(f"SearXNG found nothing, and these engines failed: {failed[:500]}. Try again later.")
        answers = [each.get("answer") if isinstance(each, dict) else each for each in body.get("answers") or []]
        return Found(rows, [f"Answer: {answer}" for answer in answers if answer])


class Keyless:
    """Public search pages, read by ddgs."""

    def __init__(self) -> None:
        self._slots = CapacityLimiter(2)  # the engines block a client that sends many searches at once

    async def find(self, query: Query) -> Found:
        try:
            with fail_after(2 * TIMEOUT_SECONDS):
                return await to_thread.run_sync(self._find, query, abandon_on_cancel=True, limiter=self._slots)
        except TimeoutError:
            raise ToolError("The keyless search took too long. Try again later.") from None

    def _find(self, query: Query) -> Found:
        from ddgs import DDGS
        from ddgs.exceptions import DDGSException

        remedy = "For steadier results the operator can set SERPER_API_KEY or SEARXNG_URL."
        options = {
            "page": query.page,
            "timelimit": None if query.period == "any" else query.period[0],
            "region": f"{query.country or 'us'}-{query.language or 'en'}",
        }
        words = f"{query.words} {_PAPER_SITES}" if query.kind == "scholar" else query.words
        try:
            hits = (DDGS().news if query.kind == "news" else DDGS().text)(words, **options)
        except DDGSException as error:
            if str(error) == "No results found.":
                return Found([], [f"A keyless search also looks like this when the engines refuse it. {remedy}"])
            raise ToolError(f"The keyless search failed: {str(error)[:200]}. {remedy}") from None
        if query.kind == "news":
            return Found([pick(hit, "title", "url", snippet="body", date="date", publisher="source") for hit in hits])
        notes = ["This is a web search of sites that hold papers, without citation counts."] * (query.kind == "scholar")
        return Found([pick(hit, "title", url="href", snippet="body") for hit in hits], notes)
