"""The `documents` toolkit: full-text search of the roots and the run's own files."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import anyio
from pydantic import Field

from roma_engine import Strict, Tool, ToolContext, ToolError, Toolkit, ToolkitConfig, ToolResult
from roma_toolkits import archives
from roma_toolkits.files.guard import guard_of
from roma_toolkits.files.library import index
from roma_toolkits.files.library.passages import Place, read_record
from roma_toolkits.files.reader import OcrLanguage, Reader
from roma_toolkits.files.reading import Reading, deliver, read_page
from roma_toolkits.formats import text
from roma_toolkits.formats.notes import note_line
from roma_toolkits.isolated import isolated
from roma_toolkits.paths import PathGuard

MAX_CHARACTERS = 7_600  # Longer results would be saved as a table instead of being read.

_MIN_EXCERPT_CHARACTERS = 80
_LABEL_CHARACTERS = 25  # What a hit takes beside its title, place and excerpt.
_FORGET_SECONDS = 10
_PLACE = re.compile(
    r"(?P<path>.*?)(?:#(?:line=(?P<line>\d{1,9})|page=(?P<own_page>\d{1,9}))?&?(?:part=(?P<part>\d{1,9}))?)?", re.S
)


class Options(Strict):
    index_seconds: float = Field(120, gt=0, le=86_400)
    ocr_language: OcrLanguage = "eng"


def toolkit(config: ToolkitConfig) -> Toolkit:
    options = Options.model_validate(config.options)
    database = config.home / "documents-2.db"
    reader = Reader(options.ocr_language, config.home, index.FILE_SECONDS)
    lock = anyio.Lock()  # Leaves that search at once would each index the same files.

    async def search(
        query: Annotated[str, Field(max_length=10_000)],
        context: ToolContext,
        limit: Annotated[int, Field(ge=1, le=20)] = 5,
        page: Annotated[int, Field(ge=1)] = 1,
    ) -> ToolResult:
        """Search the user's documents for the passages that best match some words.

        Each hit has a title, a passage and a place that `read` takes. Ask about one thing at a time.
        """
        if "documents" not in context.state:
            context.state["documents"] = True
            context.on_close(lambda: _forget(database, context.folder))
        guard = await guard_of(config, context)
        # Indexing stops only between files, so the worker gets time to finish its last one and to search.
        seconds = options.index_seconds + 2 * index.FILE_SECONDS
        async with lock:
            wanted = range((page - 1) * limit, page * limit)
            found = await isolated(
                index.search, database, guard, reader, query, wanted, options.index_seconds, seconds=seconds
            )
        return _present(found, query, page)

    async def read(place: str, context: ToolContext, page: int | None = None) -> ToolResult:
        """Read the document at a place that a search gave. In a PDF's place, `#page=` may name any page."""
        guard = await guard_of(config, context)
        return await deliver(await isolated(_read, guard, reader, place, page, seconds=index.FILE_SECONDS), context)

    tools = [Tool.of(function, kinds=("search", "code")) for function in (search, read)]
    return Toolkit("documents", "Search and read the user's own documents.", tools)


async def _forget(database: Path, folder: Path) -> None:
    with suppress(ToolError):  # What stays behind is still visible only to its own run.
        if await anyio.Path(database).exists():
            await isolated(index.forget, database, folder, seconds=_FORGET_SECONDS)


def _present(found: index.Found, query: str, page: int) -> ToolResult:
    hits = found.hits
    sources = [hit.file.source(hit.title, hit.place.fragment, hit.page_count) for hit in hits]
    footer = [note_line(note) for note in found.notes]
    if found.has_more:
        footer.append(f"[{len(hits)} of {found.total} passages with some of these words. page={page + 1} gives more.]")
    headings_size = sum(len(source.title) + len(source.uri) + _LABEL_CHARACTERS for source in sources)
    excerpts_size = MAX_CHARACTERS - headings_size - sum(map(len, footer))

    blocks = []
    rows: list[Any] = []
    for hit, source in zip(hits, sources, strict=True):
        excerpt = _excerpt(hit.passage, query, max(_MIN_EXCERPT_CHARACTERS, excerpts_size // len(hits)))
        heading = f"{hit.title}, page {hit.place.own_page}" if hit.place.own_page else hit.title
        blocks.append(f"{heading}\nPlace: {source.uri}\n{excerpt}")
        rows.append({"title": hit.title, "passage": hit.passage, "place": source.uri})
    if not hits:
        blocks.append("There are no more passages." if found.total else "No passage matches. Try other words.")
    distinct = {source.uri: source for source in sources}
    return ToolResult(text="\n\n".join(blocks + footer), data=rows, sources=list(distinct.values()))


def _excerpt(passage: str, query: str, size: int) -> str:
    """The stretch of a passage that has most of the query's words."""
    if len(passage) <= size:
        return passage
    words = set(re.findall(r"\w{3,}", query.lower())[: index.MAX_QUERY_WORDS])

    def score(start: int) -> int:
        stretch = passage[start : start + size].lower()
        return sum(len(word) for word in words if word in stretch)

    last_start = len(passage) - size
    best = max([*range(0, last_start, size // 4), last_start], key=score)
    excerpt = passage[best : best + size]
    if best > 0:
        excerpt = f"…{excerpt}"
    if best < last_start:
        excerpt = f"{excerpt}…"
    return excerpt


def _read(guard: PathGuard, reader: Reader, place: str, page: int | None) -> Reading:
    parts = _PLACE.fullmatch(place)
    assert parts  # The pattern fits any text.
    file = archives.find(guard, parts["path"])
    line = int(parts["line"] or 0)
    if page is None:
        page = int(parts["part"] or 1)
    if not line:
        return read_page(file, reader, page, int(parts["own_page"] or 0), index.FILE_SECONDS)

    lines = file.document().text.split("\n")
    if line > len(lines):
        raise ToolError(f"{file.name} has no line {line}. Search again for the place.")
    record = read_record(lines[line - 1])
    has_pages = len(record.text) > text.PAGE_CHARACTERS
    source = file.source(record.title, Place(line, part=page if has_pages else 0).fragment)
    return Reading(ToolResult(text=f"{record.title}\n\n{text.page(record.text, page)}".strip(), sources=[source]))
