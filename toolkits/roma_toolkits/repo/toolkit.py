"""The `repo` toolkit: a leaf reads and changes its own view of the run's repository, and never the user's tree."""

from collections import Counter
from typing import Annotated, Any

from anyio.to_thread import run_sync
from pydantic import Field

from roma_engine import Item, Source, Tool, ToolContext, ToolError, Toolkit, ToolkitConfig, ToolResult
from roma_engine.tools.repository import Draft
from roma_engine.values.patches import ABSENT, View
from roma_toolkits.formats import editing, text
from roma_toolkits.globs import matching
from roma_toolkits.paths import MAX_FILE_BYTES
from roma_toolkits.repo.options import Options

MAX_MATCHES = 50_000
EXCERPT_CHARACTERS = 300

LineNumber = Annotated[int, Field(ge=0)]


def toolkit(config: ToolkitConfig) -> Toolkit:
    Options.model_validate(config.options)
    readers = [Tool.of(read), Tool.of(search), Tool.of(list_, name="list"), Tool.of(diff)]
    writers = [Tool.of(function, effects="workspace") for function in (edit, write, move, delete, check)]
    return Toolkit("repo", "Read and change the run's git repository.", [*readers, *writers])


def _draft(context: ToolContext) -> Draft:
    if context.draft is None:
        raise ToolError("This run has no repository. The caller gives one as `repository`.")
    return context.draft


async def read(
    path: str, context: ToolContext, page: int = 1, start_line: LineNumber = 0, end_line: LineNumber = 0
) -> ToolResult:
    """Read one page of a file in the repository. `start_line` and `end_line` give those lines, numbered."""
    draft = _draft(context)
    path = await draft.repository.locate(draft.view, path)
    content = await draft.repository.read_text(draft.view, path)
    if start_line or end_line:
        lines = content.removesuffix("\n").split("\n")
        first = start_line or 1
        last = min(end_line or len(lines), len(lines))
        if first > last:
            raise ToolError(f"There are no such lines. {path} has lines 1 to {len(lines):,}.")
        content = "\n".join(f"{number}: {lines[number - 1]}" for number in range(first, last + 1))
        content += f"\n[lines {first} to {last} of {len(lines)}]"
    shown = text.page(content, page) or f"({path} is empty.)"
    return ToolResult(text=shown, sources=[Source(uri=f"repo:{path}", title=path)])


async def search(
    pattern: Annotated[str, Field(min_length=1, max_length=2000)],
    context: ToolContext,
    path: str = "",
    files_only: bool = False,
    page: int = 1,
) -> ToolResult:
    """Find the lines in the repository that match a regular expression. Case counts, unless it starts with (?i).

    `path` narrows it to a file, folder or glob. `files_only` lists each file once, with its content for a for_each.
    """
    draft = _draft(context)
    view = draft.view
    path = await draft.repository.locate(view, path)
    matches = await draft.repository.search(view, pattern, path)
    if path and not matches:  # A wrong path must not pass for a search that found nothing.
        paths = await draft.repository.paths(view)
        if not (await run_sync(matching, paths, path) or await run_sync(matching, paths, f"**/{path}")):
            raise ToolError(f"Nothing in the repository matches {path}. List the folder above it.")
    if len(matches) > MAX_MATCHES:
        raise ToolError(f"More than {MAX_MATCHES:,} lines match. Narrow the pattern or the path.")
    if not files_only:
        rows: list[Any] = [
            {"path": file, "line": number, "text": line[:EXCERPT_CHARACTERS]} for file, number, line in matches
        ]
        lines = [f"{row['path']}:{row['line']}: {row['text']}" for row in rows]
        return ToolResult(text=_page(lines, page, "matches"), data=rows)

    counts = Counter(file for file, _, _ in matches)
    lines = [f"{file} ({count})" for file, count in counts.items()]
    items = [Item(name=file, value=file, fields={"path": file, "file": file.rpartition("/")[2]}) for file in counts]
    for item in items:
        try:
            item.content = await draft.repository.read_text(view, item.name)
        except ToolError as error:
            item.error = str(error)
    names: list[Any] = list(counts)
    return ToolResult(text=_page(lines, page, "files"), data=names, items=items)


async def list_(context: ToolContext, path: str = "", page: int = 1) -> ToolResult:
    """List a folder of the repository, or all files that match a glob such as src/**/*.py."""
    draft = _draft(context)
    path = await draft.repository.locate(draft.view, path)
    paths = await draft.repository.paths(draft.view)
    prefix = f"{path}/" if path else ""
    inside = [name.removeprefix(prefix).partition("/") for name in paths if name.startswith(prefix)]
    entries = list(dict.fromkeys(f"{prefix}{name}{slash}" for name, slash, _ in inside))
    if not entries:
        entries = await run_sync(matching, paths, path)
    if path and not entries:
        raise ToolError(f"Nothing in the repository matches {path}. List the folder above it.")
    return ToolResult(text=_page(entries, page, "entries"), data=[*entries])


def _page(lines: list[str], page: int, unit: str) -> str:
    shown = text.page("\n".join(lines), page)
    return f"{shown}\n({unit}: {len(lines):,})".lstrip()


async def edit(path: str, old: str, new: str, context: ToolContext) -> ToolResult:
    """Replace `old` with `new` in a file of the repository. `old` must occur exactly once, spaces included."""
    draft = _draft(context)
    async with draft.lock:
        path = await draft.repository.locate(draft.view, path, to_write=True)
        content = await draft.repository.read(draft.view, path)
        edited = await run_sync(editing.replace_once, content, path, old, new, context.mask)
        return await _save(draft, path, edited, f"Edited {path}.")


async def write(path: str, content: str, context: ToolContext) -> ToolResult:
    """Create a text file in the repository, or replace one whole."""
    draft = _draft(context)
    async with draft.lock:
        path = await draft.repository.locate(draft.view, path, to_write=True)
        if not await draft.repository.version(draft.view, path):
            return await _save(draft, path, content.encode(errors="replace"), f"Created {path}.")
        earlier = await draft.repository.read(draft.view, path)
        readable = earlier.decode(errors="replace")
        if context.mask(readable) != readable:
            raise ToolError(f"{path} holds a secret that you were not shown, and would lose it. Use edit.")
        return await _save(draft, path, await run_sync(editing.rewrite, earlier, path, content), f"Replaced {path}.")


async def _save(draft: Draft, path: str, content: bytes, message: str) -> ToolResult:
    if len(content) > MAX_FILE_BYTES:
        raise ToolError(f"A file can have at most {MAX_FILE_BYTES // 10**6} MB. Split it.")
    version = await draft.repository.store(content, like=await draft.repository.version(draft.view, path))
    return ToolResult(text=message, edit=draft.record({path: version}))


async def move(path: str, to: str, context: ToolContext) -> ToolResult:
    """Move or rename a file or a folder of the repository. `to` is its whole new path."""
    draft = _draft(context)
    repository = draft.repository
    async with draft.lock:
        view = draft.view
        path = await repository.locate(view, path)
        names = await _files_at(draft, path)
        files: View = dict.fromkeys(names, ABSENT)
        emptied = view | files
        to = await repository.locate(emptied, to)
        for name in names:
            target = await repository.locate(emptied, to + name.removeprefix(path), to_write=True)
            if await repository.version(view, target):
                raise ToolError(f"{target} exists already. Delete it first, or choose another path.")
            files[target] = await repository.version(view, name)
        return ToolResult(text=f"Moved {path} to {to}.", edit=draft.record(files))


async def delete(path: str, context: ToolContext) -> ToolResult:
    """Delete a file of the repository, or a folder with all that it holds."""
    draft = _draft(context)
    async with draft.lock:
        path = await draft.repository.locate(draft.view, path)
        names = await _files_at(draft, path)
        return ToolResult(
            text=f"Deleted {path} (files: {len(names)}).", edit=draft.record(dict.fromkeys(names, ABSENT))
        )


async def _files_at(draft: Draft, path: str) -> list[str]:
    if await draft.repository.version(draft.view, path):
        return [path]
    names = [name for name in await draft.repository.paths(draft.view) if name.startswith(f"{path}/")]
    if not names:
        raise ToolError(f"The repository has no file or folder {path!r}. List or search it to find the name.")
    return names


async def diff(context: ToolContext, page: int = 1) -> str:
    """Show how your view differs from the user's tree: your own edits, and those of the tasks that you build on."""
    draft = _draft(context)
    found = await draft.repository.diff(await draft.all_changes())
    return text.page(context.mask(f"{found.summary}\n\n{found.patch.decode(errors='replace')}".strip()), page)


async def check(context: ToolContext) -> ToolResult:
    """Run the project's check on your view. It is slow, and it is run on everyone's merged edits anyway."""
    draft = _draft(context)
    outcome = await draft.check(draft.view)
    verdict = "passes" if outcome.passed else f"fails: it {outcome.ending}"
    return ToolResult(text=f"The check {verdict}.\n{outcome.output}".strip(), is_error=not outcome.passed)
