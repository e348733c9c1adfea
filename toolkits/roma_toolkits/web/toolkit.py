"""The `web` toolkit: search, news, papers, Wikipedia, and any page as text."""

from typing import Annotated

from pydantic import Field, StringConstraints

from roma_engine import Strict, ToolContext, ToolError, Toolkit, ToolkitConfig, ToolResult
from roma_toolkits.http.client import Address, Key, ServiceToolkit, environment
from roma_toolkits.http.rows import Page
from roma_toolkits.web.fetch import fetch, paged
from roma_toolkits.web.provider import ProviderSearch
from roma_toolkits.web.search import Keyless, Period, Query, SearXNG, Serper
from roma_toolkits.web.wikipedia import Wikipedia

Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2_000)]
Locale = Annotated[str, Field(pattern=r"^([a-z]{2,3}-[A-Za-z]{2})?$", description="Language and country, as de-DE.")]


class Options(Strict):
    api_key: Key = environment("SERPER_API_KEY")
    base_url: Address = ""
    searxng_url: Address = environment("SEARXNG_URL")
    provider_search: bool = False
    wikipedia_url: Address = ""
    contact: str = Field("", pattern=r"^[ -~]*$")
    allow_private: bool = False


def _search_engine(options: Options) -> ProviderSearch | Serper | SearXNG | Keyless:
    if options.provider_search:
        return ProviderSearch()
    if options.api_key:
        return Serper(options.base_url or "https://google.serper.dev", options.api_key)
    if options.searxng_url:
        return SearXNG(options.searxng_url)
    return Keyless()


class Web(ServiceToolkit):
    def __init__(self, options: Options) -> None:
        self._engine = _search_engine(options)
        self._wikipedia = Wikipedia(options.wikipedia_url or "https://{language}.wikipedia.org", options.contact)
        self._allow_private = options.allow_private
        super().__init__(
            "web",
            "Search the web, news, papers and Wikipedia, and read pages and PDFs.",
            [self.search, self.news, self.scholar, self.wikipedia, self.fetch],
            [self._engine.service] if isinstance(self._engine, Serper | SearXNG) else [],
            kinds=("search",),
        )

    async def aclose(self) -> None:
        await super().aclose()
        await self._wikipedia.aclose()

    async def search(
        self, context: ToolContext, query: Words, period: Period = "any", locale: Locale = "", page: Page = 1
    ) -> ToolResult:
        """Search the web.

        Gives titles, URLs and snippets; read a result with fetch. `period` keeps only recent pages.
        """
        return await self._find(Query("search", query, page, period, locale), context)

    async def news(
        self, context: ToolContext, query: Words, period: Period = "any", locale: Locale = "", page: Page = 1
    ) -> ToolResult:
        """Search news articles."""
        return await self._find(Query("news", query, page, period, locale), context)

    async def scholar(self, context: ToolContext, query: Words, page: Page = 1) -> ToolResult:
        """Search scholarly papers."""
        return await self._find(Query("scholar", query, page), context)

    async def _find(self, query: Query, context: ToolContext) -> ToolResult:
        if isinstance(self._engine, ProviderSearch):
            return await self._engine.find(query, context)
        found = await self._engine.find(query)
        return found.result(context.mask)

    async def wikipedia(
        self,
        context: ToolContext,
        query: Annotated[str, Field(max_length=300)] = "",
        title: Annotated[str, Field(max_length=300)] = "",
        language: Annotated[str, Field(pattern=r"^[a-z]{2,12}(-[a-z]{1,12}){0,2}$")] = "en",
        page: Page = 1,
    ) -> ToolResult:
        """Search Wikipedia by query, or read one article by title."""
        if bool(query.strip()) == bool(title.strip()):
            raise ToolError("Give either query, to search, or title, to read an article.")
        if query.strip():
            found = await self._wikipedia.find(query, language, page)
            return found.result(context.mask)
        name = f"wikipedia {language} {title}"
        return await paged(context, name, page, lambda: self._wikipedia.article(title, language))

    async def fetch(
        self, context: ToolContext, url: Annotated[str, Field(min_length=1, max_length=8_000)], page: Page = 1
    ) -> ToolResult:
        """Read a web page, PDF or Office file as text.

        A long document comes in pages; ask for the next with `page`.
        """
        url = url.partition("#")[0]
        return await paged(context, f"fetch {url}", page, lambda: fetch(url, self._allow_private))


def toolkit(config: ToolkitConfig) -> Toolkit:
    return Web(Options.model_validate(dict(config.options)))
