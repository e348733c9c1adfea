"""The `files` toolkit: writes stay in the workspace, and reads also reach the roots."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

import anyio
from anyio.to_thread import run_sync
from pydantic import Field

from roma_engine import Strict, Tool, ToolContext, ToolError, Toolkit, ToolkitConfig, ToolResult
from roma_toolkits import archives
from roma_toolkits.files.grep import grep
from roma_toolkits.files.guard import guard_of
from roma_toolkits.files.items import CHUNK_CHARACTERS, Request, Unit, list_in_worker
from roma_toolkits.files.reader import OcrLanguage, Reader
from roma_toolkits.files.reading import deliver, read_lines, read_page, save_image
from roma_toolkits.files.repository import repository_items
from roma_toolkits.formats import editing, text
from roma_toolkits.formats.images import check_image
from roma_toolkits.formats.kinds.containers import CONTAINERS
from roma_toolkits.isolated import isolated
from roma_toolkits.paths import MAX_FILE_BYTES, AllowedPath, PathGuard

LineNumber = Annotated[int, Field(ge=0)]


class Options(Strict):
    timeout_seconds: float = Field(60, gt=0, le=86_400)
    items_seconds: float = Field(1_800, gt=0, le=86_400)
    ocr_language: OcrLanguage = "eng"


def toolkit(config: ToolkitConfig) -> Toolkit:
    options = Options.model_validate(config.options)
    reader = Reader(options.ocr_language, config.home)

    async def guard_for(context: ToolContext) -> PathGuard:
        return await guard_of(config, context)

    async def read(
        path: str,
        context: ToolContext,
        page: int = 1,
        start_line: LineNumber = 0,
        end_line: LineNumber = 0,
        pdf_page: LineNumber = 0,
    ) -> ToolResult:
        """Read one page of a text, PDF, Office, HTML, e-mail or zip file, or look at an image.

        `start_line` and `end_line` give those lines, numbered. `pdf_page` gives that page of a PDF, or that slide.
        """
        guard = await guard_for(context)
        seconds = options.timeout_seconds
        if archives.may_be_member(path):
            file = await isolated(archives.find, guard, path, seconds=seconds)
        else:
            file = await run_sync(guard.find, path)
        if file.suffix in text.IMAGES:
            return await _show_image(file, context)
        if start_line or end_line:
            if pdf_page:
                raise ToolError("Give either pdf_page, or start_line and end_line.")
            first = start_line or 1
            return await isolated(read_lines, file, reader, first, end_line or None, page, seconds, seconds=seconds)
        return await deliver(await isolated(read_page, file, reader, page, pdf_page, seconds, seconds=seconds), context)

    async def write(path: str, content: str, context: ToolContext) -> str:
        """Create or replace a text file in the workspace."""
        guard = await guard_for(context)
        file = await run_sync(guard.writable, path)
        return await save(file, content.encode(errors="replace"), context)

    async def edit(path: str, old: str, new: str, context: ToolContext) -> str:
        """Replace `old` with `new` in a text file of the workspace. `old` must occur exactly once."""
        workspace = await run_sync(PathGuard, context.folder)
        file = await run_sync(workspace.writable, path)
        async with context.state.setdefault("files", anyio.Lock()):  # Or one of two edits at once would be lost.
            if not await run_sync(file.path.exists):
                hint = "repo__edit changes the repository." if context.draft else "List the files to find its name."
                raise ToolError(f"The workspace has no file {file.name}. {hint}")
            content = await run_sync(file.content)
            edited = await run_sync(editing.replace_once, content, file.name, old, new, context.mask)
            return await save(file, edited, context)

    async def save(file: AllowedPath, encoded: bytes, context: ToolContext) -> str:
        if len(encoded) > MAX_FILE_BYTES:
            raise ToolError(f"A file can have at most {MAX_FILE_BYTES // 10**6} MB. Split it.")
        try:
            name = await context.write(file.name, encoded)
        except OSError as error:
            raise ToolError(f"{file.name} cannot be written: {error.strerror}. Choose another name.") from None
        if name != file.name:
            return f"Wrote {name} ({len(encoded):,} bytes), as {file.name} is another task's file. Use the new name."
        return f"Wrote {name} ({len(encoded):,} bytes)."

    async def list_(context: ToolContext, path: str = ".", page: int = 1) -> ToolResult:
        """List a folder or a zip, by default the workspace and the readable roots."""
        guard = await guard_for(context)
        if path.rstrip("/").lower().endswith(CONTAINERS):
            return await isolated(_list, guard, path.rstrip("/"), page, seconds=options.timeout_seconds)
        return await run_sync(_list, guard, path, page)

    async def search(
        pattern: Annotated[str, Field(max_length=2000)],
        context: ToolContext,
        path: str = "",
        glob: str = "*",
        page: int = 1,
    ) -> ToolResult:
        """Find the lines and file names that match a regular expression.

        Case is ignored. `path` narrows the search to a file or folder, and `glob` to names such as *.md.
        """
        guard = await guard_for(context)
        seconds = options.timeout_seconds
        return await isolated(grep, guard, reader, pattern, path, glob, page, seconds, seconds=seconds)

    async def items(
        path: str,
        context: ToolContext,
        by: Unit = "file",
        size: Annotated[int, Field(ge=1)] = CHUNK_CHARACTERS,
        line_numbers: bool = False,
    ) -> ToolResult:
        """List a folder, glob or file whole, with its content, for a for_each: by file, page, row or chunk.

        `size` is a chunk's most characters. `line_numbers` numbers the content's lines as in the file.
        """
        if size != CHUNK_CHARACTERS and by != "chunk":
            raise ToolError('`size` is that of a chunk. Leave it out, or use by="chunk".')
        if line_numbers and by == "row":
            raise ToolError("A row has no line numbers. Leave `line_numbers` out: its number is the field `row`.")
        guard = await guard_for(context)
        request = Request(path, by, size, line_numbers, options.items_seconds)
        each_file = reader._replace(file_seconds=options.timeout_seconds)
        found = await repository_items(each_file, request, context)
        return found or await list_in_worker(guard, each_file, request)

    async def mkdir(path: str, context: ToolContext) -> str:
        """Make a folder in the workspace."""
        guard = await guard_for(context)
        folder = await run_sync(guard.writable, path)
        try:
            await run_sync(lambda: folder.path.mkdir(parents=True, exist_ok=True))
        except OSError as error:
            raise ToolError(f"{folder.name} cannot be made: {error.strerror}. Choose another name.") from None
        return f"Made {folder.name}/."

    async def delete(path: str, context: ToolContext) -> str:
        """Delete a workspace file, or a folder with all that it holds."""
        workspace = await run_sync(PathGuard, context.folder)
        target = await run_sync(workspace.writable, path)
        await run_sync(workspace.find, target.name)  # Raises if there is nothing to delete.
        # Files go through the context, which records each deletion. Only empty folders are left after that.
        for file in await run_sync(lambda: list(workspace.walk(target.path))):
            await context.delete(file.name)
        with suppress(FileNotFoundError):
            await run_sync(shutil.rmtree, target.path)
        return f"Deleted {target.name}."

    tools = [
        Tool.of(read),
        Tool.of(write, effects="workspace", kinds=("write", "code")),
        Tool.of(edit, effects="workspace", kinds=("write", "code")),
        Tool.of(list_, name="list", kinds=("think", "code")),
        Tool.of(search, kinds=("think", "code")),
        Tool.of(items, kinds=()),
        Tool.of(mkdir, effects="workspace", kinds=("code",)),
        Tool.of(delete, effects="workspace", kinds=("code",)),
    ]
    return Toolkit("files", "Read, search and write the run's files.", tools)


async def _show_image(file: AllowedPath, context: ToolContext) -> ToolResult:
    is_member = isinstance(file, archives.Member)
    content = await isolated(file.content) if is_member else await run_sync(file.content)
    name = file.name
    check_image(name, content)
    if is_member or not file.in_workspace:
        name = await save_image(content, file.suffix, context)
    return ToolResult(text=f"The image {file.name}.", images=[name], sources=[file.source()])


def _list(guard: PathGuard, name: str, page: int) -> ToolResult:
    """The data has the names of all pages."""
    target = archives.find(guard, name) if name.lower().endswith(CONTAINERS) else guard.find(name)
    entries: Sequence[AllowedPath] = [target]
    if target.path.is_dir():
        entries = guard.children(target.path)
    elif target.suffix in CONTAINERS:
        entries = archives.members(target)
    if target.name == "." and guard.project:
        entries = [*entries, *(entry for folder in guard.project.folders for entry in guard.children(folder))]
    lines = [_entry_line(entry) for entry in entries]
    if target.name == ".":
        lines += [f"{root}/ (a root, read-only)" for root in guard.roots]
    shown = text.page("\n".join(lines), page)
    return ToolResult(text=f"{shown}\n(entries: {len(entries)})".lstrip(), data=[entry.name for entry in entries])


def _entry_line(entry: AllowedPath) -> str:
    if entry.path.is_dir():
        return f"{entry.name}/"
    return f"{entry.name} ({entry.size():,} bytes)"
