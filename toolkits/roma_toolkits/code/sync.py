"""A sandbox works on a copy of the workspace, so that what it changes comes back through recorded writes."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Protocol

from anyio.to_thread import run_sync

from roma_engine import ToolContext, ToolError
from roma_toolkits.paths import MAX_FILE_BYTES, Place, Places

MAX_CHANGED_FILES = 1_000


class Disk(Protocol):
    """A sandbox's folder. Names are relative."""

    async def listing(self) -> Mapping[str, tuple[int, object]]:
        """Each file's size, and a value that changes when the file does."""

    async def read(self, name: str) -> bytes: ...

    async def write(self, name: str, content: bytes) -> None: ...

    async def remove(self, name: str) -> None: ...


class Mirror:
    """Copies only what changed since the last `push` or `pull`."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._here: dict[str, str] = {}
        self._there: Mapping[str, tuple[int, object]] = {}

    async def push(self, context: ToolContext) -> list[str]:
        """Bring the sandbox up to date, and return a line for each file that was left out."""
        files, lines = await run_sync(_stamps, context), []
        for name in (self._here.keys() & self._there.keys()) - files.keys():
            await self._disk.remove(name)
        self._here = {name: stamp for name, stamp in self._here.items() if name in files}
        for name, (place, stamp) in files.items():
            if self._here.get(name) != stamp:
                try:
                    await self._disk.write(name, await run_sync(place.content))
                    self._here[name] = stamp
                except ToolError as error:
                    lines.append(f"Not in the sandbox: {error}")
        self._there = await self._disk.listing()
        return lines

    async def skip(self) -> None:
        """Take the sandbox's changes as already carried back, and all its files as out of date."""
        self._there = await self._disk.listing()
        self._here = dict.fromkeys(self._there, "")

    async def pull(self, context: ToolContext) -> list[str]:
        """Bring the workspace up to date, and return a line for each change."""
        before, self._there = self._there, await self._disk.listing()
        workspace, lines = await run_sync(Places, context.folder), []
        for name in sorted((before.keys() & self._here.keys()) - self._there.keys()):
            with suppress(FileNotFoundError, ToolError):  # Another leaf has deleted it.
                await context.delete(name)
            del self._here[name]
            lines.append(f"Deleted {name}.")
        changed = sorted(name for name, status in self._there.items() if before.get(name) != status)
        room = MAX_FILE_BYTES
        for name in changed[:MAX_CHANGED_FILES]:
            try:
                if self._there[name][0] > room:
                    raise ToolError(f"A program can save {MAX_FILE_BYTES // 10**6} MB at most.")
                room -= self._there[name][0]
                place = await run_sync(workspace.writable, name)
                await context.write(place.name, await self._disk.read(name))
                self._here[name] = await run_sync(place.stamp)
                lines.append(f"Saved {name}.")
            except (ToolError, OSError) as error:
                lines.append(f"{name} was not saved. {error}")
        if len(changed) > MAX_CHANGED_FILES:
            lines.append(f"Only the first {MAX_CHANGED_FILES:,} of {len(changed):,} files were saved.")
        return lines


def _stamps(context: ToolContext) -> dict[str, tuple[Place, str]]:
    stamps = {}
    for place in Places(context.folder).walk():
        with suppress(FileNotFoundError):
            stamps[place.name] = (place, place.stamp())
    return stamps
