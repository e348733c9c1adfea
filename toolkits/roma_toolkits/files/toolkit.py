"""The `files` toolkit: writes stay in the workspace, and reads also reach the roots."""

import hashlib
import re
import shutil
import unicodedata
from contextlib import suppress
from fnmatch import fnmatch
from typing import Annotated

from anyio.to_thread import run_sync
from pydantic import Field

from roma_engine import Source, Strict, Tool, ToolContext, ToolError, Toolkit, ToolkitConfig, ToolResult
from roma_toolkits.formats import text as reading
from roma_toolkits.formats.pdfs import without_ligatures
from roma_toolkits.isolated import isolated
from roma_toolkits.paths import MAX_FILE_BYTES, RESULTS, Place, Places

IMAGES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
MAX_IMAGE_BYTES = 20_000_000


class Options(Strict):
    timeout_seconds: float = Field(60, gt=0, le=86_400)


def toolkit(config: ToolkitConfig) -> Toolkit:
    options = Options.model_validate(config.options)

    async def places(context: ToolContext) -> Places:
        return await run_sync(Places, context.folder, config.roots, config.home)

    async def read(path: str, context: ToolContext, page: int = 1) -> ToolResult:
        """Read one page of a text, PDF or HTML file, or look at an image."""
        place = await run_sync((await places(context)).find, path)
        if place.path.suffix.lower() in IMAGES:
            return await _show(place, context)
        return await isolated(read_page, place, page, seconds=options.timeout_seconds)

    async def write(path: str, content: str, context: ToolContext) -> str:
        """Create or replace a text file in the workspace."""
        place = await run_sync((await places(context)).writable, path)
        encoded = content.encode(errors="replace")
        if len(encoded) > MAX_FILE_BYTES:
            raise ToolError(f"A file can have at most {MAX_FILE_BYTES // 10**6} MB. Split it.")
        try:
            return f"Wrote {await context.write(place.name, encoded)} ({len(encoded):,} bytes)."
        except OSError as error:
            raise ToolError(f"{place.name} cannot be written: {error.strerror}. Choose another name.") from None

    async def list_(context: ToolContext, path: str = ".", page: int = 1) -> str:
        """List a folder, by default the workspace and the readable roots."""
        return reading.page(await run_sync(_list, await places(context), path), page)

    async def search(
        pattern: Annotated[str, Field(max_length=2000)], context: ToolContext, path: str = "", glob: str = "*"
    ) -> ToolResult:
        """Find the lines and file names that match a regular expression.

        Case is ignored. `path` narrows the search to a file or folder, and `glob` to names such as *.md.
        """
        return await isolated(_search, await places(context), pattern, path, glob, seconds=options.timeout_seconds)

    async def mkdir(path: str, context: ToolContext) -> str:
        """Make a folder in the workspace."""
        place = await run_sync((await places(context)).writable, path)
        try:
            await run_sync(lambda: place.path.mkdir(parents=True, exist_ok=True))
        except OSError as error:
            raise ToolError(f"{place.name} cannot be made: {error.strerror}. Choose another name.") from None
        return f"Made {place.name}/."

    async def delete(path: str, context: ToolContext) -> str:
        """Delete a workspace file, or a folder with all that it holds."""
        workspace = await run_sync(Places, context.folder)
        place = await run_sync(workspace.writable, path)
        await run_sync(workspace.find, place.name)
        for file in await run_sync(lambda: list(workspace.walk(place.path))):
            await context.delete(file.name)
        with suppress(FileNotFoundError):
            await run_sync(shutil.rmtree, place.path)
        return f"Deleted {place.name}."

    tools = [
        Tool.of(read),
        Tool.of(write, effects="workspace", kinds=("write", "code")),
        Tool.of(list_, name="list", kinds=("think", "code")),
        Tool.of(search, kinds=("think", "code")),
        Tool.of(mkdir, effects="workspace", kinds=("code",)),
        Tool.of(delete, effects="workspace", kinds=("code",)),
    ]
    return Toolkit("files", "Read, search and write the run's files.", tools)


def read_page(place: Place, number: int) -> ToolResult:
    if place.path.suffix.lower() in (".xlsx", ".xlsm", ".parquet"):
        raise ToolError(f"{place.name} is a table, not text. Query it with the data toolkit.")
    title, text = place.document()
    fragment = f"part={number}" if len(text) > reading.PAGE_CHARACTERS else ""
    shown = reading.page(text, number)
    return ToolResult(text=shown or f"({place.name} is empty.)", sources=[place.source(title, fragment)])


async def _show(place: Place, context: ToolContext) -> ToolResult:
    content, name = await run_sync(place.content), place.name
    if len(content) > MAX_IMAGE_BYTES:
        raise ToolError(f"{name} is over the limit of {MAX_IMAGE_BYTES // 10**6} MB for an image. Scale it down.")
    if not content.startswith((b"\x89PNG", b"\xff\xd8", b"GIF8", b"RIFF")):
        raise ToolError(f"{name} is not a PNG, JPEG, GIF or WebP image. Save it as one.")
    if not place.in_workspace:
        digest = (await run_sync(hashlib.sha256, content)).hexdigest()[:16]
        name = await context.write(f"{RESULTS}/image-{digest}{place.path.suffix.lower()}", content)
    return ToolResult(text=f"The image {place.name}.", images=[name], sources=[place.source()])


def _list(places: Places, name: str) -> str:
    place = places.find(name)
    lines = [
        f"{child.name}/" if child.path.is_dir() else f"{child.name} ({child.path.stat().st_size:,} bytes)"
        for child in (places.children(place.path) if place.path.is_dir() else [place])
    ] or ["(no files)"]
    if place.name == ".":
        lines += [f"{root}/ (a root, read-only)" for root in places.roots]
    return "\n".join(lines)


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", without_ligatures(text))


def _search(places: Places, pattern: str, name: str, glob: str) -> ToolResult:
    pattern = _plain(pattern)
    try:
        expression = re.compile(pattern, re.I)
    except re.error as error:
        raise ToolError(f"The pattern is not a regular expression: {error}. Put \\ before a literal sign.") from None
    hits, sources, size, unread = [], dict[str, Source](), 0, []
    for place in places.walk(*([places.find(name).path] if name else [])):
        if not any(fnmatch(place.name.lower(), start + glob.lower().removeprefix("**/")) for start in ("", "*/")):
            continue
        if expression.search(_plain(place.name.rpartition("/")[2])):
            hits.append(f"{place.name} (the name matches)")
            size += len(hits[-1]) + 1
        try:
            title, text = place.document()
        except ToolError:
            unread.append(place.name)
            title = text = ""
        number = 1
        for page_number, page in enumerate(reading.pages(text), 1):
            for offset, line in enumerate(_plain(page).split("\n")):
                if size > reading.PAGE_CHARACTERS - 400:
                    hits.append("There may be more matches. Narrow the pattern, path or glob.")
                    return ToolResult(text="\n".join(hits), sources=list(sources.values()))
                if pattern and line and (match := expression.search(line.replace("\xa0", " "))):
                    excerpt = line[max(0, match.start() - 100) :][:300].strip()
                    hits.append(f"{place.name}, page {page_number}, line {number + offset}: {excerpt}")
                    size += len(hits[-1]) + 1
                    sources[place.name] = place.source(title)
            number += page.count("\n")
    skipped = [f"Files whose content could not be searched: {len(unread)}, such as {unread[0]}."] if unread else []
    return ToolResult(text="\n".join([*(hits or ["No match."]), *skipped]), sources=list(sources.values()))
