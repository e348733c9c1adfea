"""The `documents` toolkit: full-text search of the roots and the run's own files."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import anyio
from anyio.to_thread import run_sync
from pydantic import Field

from roma_engine import Strict, Tool, ToolContext, ToolError, Toolkit, ToolkitConfig, ToolResult
from roma_toolkits.files import index
from roma_toolkits.files.toolkit import read_page
from roma_toolkits.formats import text as reading
from roma_toolkits.isolated import isolated
from roma_toolkits.paths import Places

MAX_CHARACTERS = 7_600  # Longer results would be saved as a table instead of being read.


class Options(Strict):
    index_seconds: float = Field(120, gt=0, le=86_400)


def toolkit(config: ToolkitConfig) -> Toolkit:
    options = Options.model_validate(config.options)
    database = config.home / "documents-1.db"
    turn = anyio.Lock()  # Leaves that search at once would each index the same files.

    async def search(
        query: Annotated[str, Field(max_length=10_000)],
        context: ToolContext,
        limit: Annotated[int, Field(ge=1, le=20)] = 5,
    ) -> ToolResult:
        """Search the user's documents for the passages that best match some words.

        Each hit has a title, a passage and a place that `read` takes. Ask about one thing at a time.
        """
        if "documents" not in context.state:
            context.state["documents"] = True
            context.on_close(lambda: _forget(database, context.folder))
        places = await run_sync(Places, context.folder, config.roots, config.home)
        arguments = (database, places, query, limit, options.index_seconds)
        async with turn:
            hits, notes = await isolated(
                index.search, *arguments, seconds=options.index_seconds + 2 * index.FILE_SECONDS
            )
        return _present(hits, notes, query)

    async def read(place: str, context: ToolContext, page: int | None = None) -> ToolResult:
        """Read the document at a place that a search gave."""
        return await isolated(_read, await run_sync(Places, context.folder, config.roots, config.home), place, page)

    tools = [Tool.of(function, kinds=("search", "code")) for function in (search, read)]
    return Toolkit("documents", "Search and read the user's own documents.", tools)


async def _forget(database: Path, folder: Path) -> None:
    with suppress(ToolError):  # What stays behind is still visible only to its own run.
        if await anyio.Path(database).exists():
            await isolated(index.forget, database, folder, seconds=10)


def _fragment(line: int, page: int) -> str:
    return "&".join(f"{name}={number}" for name, number in (("line", line), ("part", page)) if number)


def _present(hits: list[index.Hit], notes: list[str], query: str) -> ToolResult:
    sources = [hit.place.source(hit.title, _fragment(hit.line, hit.page)) for hit in hits]
    footer = [f"Note: {note}." for note in notes]
    room = MAX_CHARACTERS - sum(map(len, footer)) - sum(len(s.title) + len(s.uri) + 15 for s in sources)
    blocks, rows = [], list[Any]()
    for hit, source in zip(hits, sources, strict=True):
        blocks.append(f"{hit.title}\nPlace: {source.uri}\n{_excerpt(hit.passage, query, max(80, room // len(hits)))}")
        rows.append({"title": hit.title, "passage": hit.passage, "place": source.uri})
    text = "\n\n".join([*(blocks or ["No passage matches. Try other words."]), *footer])
    return ToolResult(text=text, data=rows, sources=list({source.uri: source for source in sources}.values()))


def _excerpt(passage: str, query: str, size: int) -> str:
    """The stretch of a passage that has most of the query's words."""
    if len(passage) <= size:
        return passage
    words = set(re.findall(r"\w{3,}", query.lower())[:100])
    starts = [*range(0, len(passage) - size, size // 4), len(passage) - size]
    start = max(starts, key=lambda at: sum(len(word) for word in words if word in passage[at : at + size].lower()))
    return f"{'…' if start else ''}{passage[start : start + size]}{'…' if start + size < len(passage) else ''}"


def _read(places: Places, name: str, page: int | None) -> ToolResult:
    match = re.fullmatch(r"(.*?)(?:#(?:line=(\d{1,9}))?&?(?:part=(\d{1,9}))?)?", name, re.S)
    assert match
    place, line = places.find(match[1]), int(match[2] or 0)
    page = int(match[3] or 1) if page is None else page
    if not line:
        return read_page(place, page)
    lines = place.document().text.split("\n")
    if line > len(lines):
        raise ToolError(f"{place.name} has no line {line}. Search again for the place.")
    title, text = index.record(lines[line - 1])
    source = place.source(title, _fragment(line, page if len(text) > reading.PAGE_CHARACTERS else 0))
    return ToolResult(text=f"{title}\n\n{reading.page(text, page)}".strip(), sources=[source])
