"""A sandbox works on a copy of the workspace, so that what it changes comes back through recorded writes."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple, Protocol

from anyio.to_thread import run_sync

from roma_engine import ToolContext, ToolError
from roma_toolkits.paths import MAX_FILE_BYTES, RESULTS, AllowedPath, PathGuard

MAX_CHANGED_FILES = 1_000


class FileState(NamedTuple):
    size: int
    version: object
    """A value that changes when the file does."""


class Disk(Protocol):
    """A sandbox's folder. Names are relative."""

    async def listing(self) -> Mapping[str, FileState]: ...

    async def read(self, name: str) -> bytes: ...

    async def write(self, name: str, content: bytes) -> None: ...

    async def remove(self, name: str) -> None: ...


class Mirror:
    """Copies only what changed since the last `push` or `pull`."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        # Both sides as they were at the last copy: the workspace's stamps, and the sandbox's listing.
        self._workspace: dict[str, str] = {}
        self._sandbox: Mapping[str, FileState] = {}

    async def push(self, context: ToolContext, code: str) -> list[str]:
        """Bring the sandbox up to date for this program, and return a line for each file that was left out."""
        files = await run_sync(_stamps, context, code)
        for name in self._workspace.keys() - files.keys():
            if name in self._sandbox:
                await self._disk.remove(name)
            del self._workspace[name]
        lines = []
        for name, (file, stamp) in files.items():
            if self._workspace.get(name) == stamp:
                continue
            try:
                await self._disk.write(name, await run_sync(file.content))
                self._workspace[name] = stamp
            except ToolError as error:
                lines.append(f"Not in the sandbox: {error}")
        self._sandbox = await self._listing()
        return lines

    async def skip(self) -> None:
        """Take the sandbox's changes as already carried back, and all its files as out of date."""
        self._sandbox = await self._listing()
        self._workspace = dict.fromkeys(self._sandbox, "")

    async def pull(self, context: ToolContext) -> list[str]:
        """Bring the workspace up to date, and return a line for each change."""
        before = self._sandbox
        self._sandbox = await self._listing()
        deleted = [name for name in before if name in self._workspace and name not in self._sandbox]
        changed = [name for name, state in self._sandbox.items() if before.get(name) != state]
        lines = await self._delete(sorted(deleted), context)
        lines += await self._save(sorted(changed), context)
        return lines

    async def _listing(self) -> Mapping[str, FileState]:
        """Without the cut results, which only go in."""
        listing = await self._disk.listing()
        return {name: state for name, state in listing.items() if not name.startswith(f"{RESULTS}/")}

    async def _delete(self, names: list[str], context: ToolContext) -> list[str]:
        for name in names:
            with suppress(FileNotFoundError, ToolError):  # Another leaf has deleted it.
                await context.delete(name)
            del self._workspace[name]
        return [f"Deleted {name}." for name in names]

    async def _save(self, names: list[str], context: ToolContext) -> list[str]:
        guard = await run_sync(PathGuard, context.folder)
        lines = []
        bytes_left = MAX_FILE_BYTES
        for name in names[:MAX_CHANGED_FILES]:
            size = self._sandbox[name].size
            if size > bytes_left:
                lines.append(f"{name} was not saved. A program can save {MAX_FILE_BYTES // 10**6} MB at most.")
                continue
            bytes_left -= size
            try:
                file = await run_sync(guard.writable, name)
                await context.write(file.name, await self._disk.read(name))
                self._workspace[name] = await run_sync(file.stamp)
                lines.append(f"Saved {name}.")
            except (ToolError, OSError) as error:
                lines.append(f"{name} was not saved. {error}")
        if len(names) > MAX_CHANGED_FILES:
            lines.append(f"Only the first {MAX_CHANGED_FILES:,} of {len(names):,} files were saved.")
        return lines


def _stamps(context: ToolContext, code: str) -> dict[str, tuple[AllowedPath, str]]:
    """The workspace's files. Cut results can be many and large, so only those that the program names are among them."""
    guard = PathGuard(context.folder)
    named = [path for path in (guard.workspace / RESULTS).glob("*.txt") if path.stem in code]
    results = [AllowedPath(path, f"{RESULTS}/{path.name}") for path in named]
    stamps = {}
    for file in [*guard.walk(), *results]:
        with suppress(FileNotFoundError):
            stamps[file.name] = (file, file.stamp())
    return stamps
