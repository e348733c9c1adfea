"""The `files` toolkit: writes stay in the workspace, and reads also reach the roots."""

import hashlib
import shutil
from contextlib import suppress
from typing import Annotated

from anyio.to_thread import run_sync
from pydantic import Field

from roma_engine import Strict, Tool, ToolContext, ToolError, Toolkit, ToolkitConfig, ToolResult
from roma_toolkits.files.grep import grep
from roma_toolkits.formats import text
from roma_toolkits.isolated import isolated
from roma_toolkits.paths import MAX_FILE_BYTES, RESULTS, AllowedPath, PathGuard

IMAGES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
MAX_IMAGE_BYTES = 20_000_000

_IMAGE_SIGNATURES = (b"\x89PNG", b"\xff\xd8", b"GIF8", b"RIFF")
_TABLES = (".xlsx", ".xlsm", ".parquet")


class Options(Strict):
    timeout_seconds: float = Field(60, gt=0, le=86_400)


def toolkit(config: ToolkitConfig) -> Toolkit:
    options = Options.model_validate(config.options)

    async def guard_for(context: ToolContext) -> PathGuard:
        return await run_sync(PathGuard, context.folder, config.roots, config.home)

    async def read(path: str, context: ToolContext, page: int = 1) -> ToolResult:
        """Read one page of a text, PDF or HTML file, or look at an image."""
        guard = await guard_for(context)
        file = await run_sync(guard.find, path)
        if file.suffix in IMAGES:
            return await _show_image(file, context)
        return await isolated(read_page, file, page, seconds=options.timeout_seconds)

    async def write(path: str, content: str, context: ToolContext) -> str:
        """Create or replace a text file in the workspace."""
        guard = await guard_for(context)
        file = await run_sync(guard.writable, path)
        encoded = content.encode(errors="replace")
        if len(encoded) > MAX_FILE_BYTES:
            raise ToolError(f"A file can have at most {MAX_FILE_BYTES // 10**6} MB. Split it.")
        try:
            name = await context.write(file.name, encoded)
        except OSError as error:
            raise ToolError(f"{file.name} cannot be written: {error.strerror}. Choose another name.") from None
        return f"Wrote {name} ({len(encoded):,} bytes)."

    async def list_(context: ToolContext, path: str = ".", page: int = 1) -> str:
        """List a folder, by default the workspace and the readable roots."""
        guard = await guard_for(context)
        return text.page(await run_sync(_list, guard, path), page)

    async def search(
        pattern: Annotated[str, Field(max_length=2000)], context: ToolContext, path: str = "", glob: str = "*"
    ) -> ToolResult:
        """Find the lines and file names that match a regular expression.

        Case is ignored. `path` narrows the search to a file or folder, and `glob` to names such as *.md.
        """
        guard = await guard_for(context)
        return await isolated(grep, guard, pattern, path, glob, seconds=options.timeout_seconds)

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
        Tool.of(list_, name="list", kinds=("think", "code")),
        Tool.of(search, kinds=("think", "code")),
        Tool.of(mkdir, effects="workspace", kinds=("code",)),
        Tool.of(delete, effects="workspace", kinds=("code",)),
    ]
    return Toolkit("files", "Read, search and write the run's files.", tools)


def read_page(file: AllowedPath, number: int) -> ToolResult:
    if file.suffix in _TABLES:
        raise ToolError(f"{file.name} is a table, not text. Query it with the data toolkit.")
    document = file.document()
    fragment = f"part={number}" if len(document.text) > text.PAGE_CHARACTERS else ""
    shown = text.page(document.text, number) or f"({file.name} is empty.)"
    return ToolResult(text=shown, sources=[file.source(document.title, fragment)])


async def _show_image(file: AllowedPath, context: ToolContext) -> ToolResult:
    content = await run_sync(file.content)
    name = file.name
    if len(content) > MAX_IMAGE_BYTES:
        raise ToolError(f"{name} is over the limit of {MAX_IMAGE_BYTES // 10**6} MB for an image. Scale it down.")
    if not content.startswith(_IMAGE_SIGNATURES):
        raise ToolError(f"{name} is not a PNG, JPEG, GIF or WebP image. Save it as one.")
    if not file.in_workspace:  # A result can only show images that are in the workspace.
        digest = await run_sync(hashlib.sha256, content)
        name = await context.write(f"{RESULTS}/image-{digest.hexdigest()[:16]}{file.suffix}", content)
    return ToolResult(text=f"The image {file.name}.", images=[name], sources=[file.source()])


def _list(guard: PathGuard, name: str) -> str:
    target = guard.find(name)
    entries = guard.children(target.path) if target.path.is_dir() else [target]
    lines = [_entry_line(entry) for entry in entries] or ["(no files)"]
    if target.name == ".":
        lines += [f"{root}/ (a root, read-only)" for root in guard.roots]
    return "\n".join(lines)


def _entry_line(entry: AllowedPath) -> str:
    if entry.path.is_dir():
        return f"{entry.name}/"
    return f"{entry.name} ({entry.path.stat().st_size:,} bytes)"
