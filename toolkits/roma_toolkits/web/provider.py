"""Searching through the model's own provider, which answers with a summary and the pages behind it."""

from roma_engine import ToolContext, ToolError, ToolResult
from roma_toolkits.web.search import Found, Query

SUMMARY_CHARACTERS = 3_000
MOST_PAGES = 12  # With the summary, they fit what a prompt shows of one result.
_WANTED = {"search": "", "news": "News articles on: ", "scholar": "Scholarly papers on: "}


class ProviderSearch:
    async def find(self, query: Query, context: ToolContext) -> ToolResult:
        if query.page > 1:
            raise ToolError("This search has only one page. Search with other words for more.")
        summary, sources = await context.search_web(_in_words(query))
        rows = [{"title": source.title, "url": source.uri, "snippet": ""} for source in sources[:MOST_PAGES]]
        result = Found(rows).result(context.mask)
        if rows:  # Without pages, the summary may be from the model's memory.
            if len(summary) > SUMMARY_CHARACTERS:
                summary = f"{summary[:SUMMARY_CHARACTERS]}…"
            result.text = f"A model's summary of the pages below; fetch a page to quote it:\n{summary}\n\n{result.text}"
        return result


def _in_words(query: Query) -> str:
    """Providers have no common filters, so the model is asked to heed them."""
    lines = [_WANTED[query.kind] + query.words]
    if query.period != "any":
        lines.append(f"Use only pages from the last {query.period}.")
    if query.locale:
        lines.append(f"Prefer pages for the locale {query.locale}.")
    return "\n".join(lines)
