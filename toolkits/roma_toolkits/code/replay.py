"""The files and clock as a monty program sees them. A resumed program sees the same, so it makes the same calls."""

import os
import re
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from typing import Any

import anyio
from anyio.to_thread import run_sync

from roma_engine import ToolContext
from roma_toolkits.code.sync import FileState, Mirror
from roma_toolkits.paths import PathGuard

CLOCK_FUNCTIONS = ("time.time", "datetime.now", "date.today")

_CLOCK_TICK_SECONDS = 1e-5


class ReplayedEnvironment:
    """A program's files and clock, which take in the outside world only when `sync` is called.

    A program that calls tools may be resumed, and then runs again from its start. So each of its syncs is recorded as
    a step of the journal, and the second run is given what the first one saw.
    """

    def __init__(self, code: str, context: ToolContext, folder: Path, *, calls_tools: bool) -> None:
        uses_clock = bool(re.search(r"\b(time|datetime)\b", code))
        uses_files = bool(re.search(r"\b(open|pathlib|os)\b", code))
        self.changes: list[str] = []
        self.keeps_clock = calls_tools and uses_clock
        self._is_recorded = calls_tools and (uses_clock or uses_files)
        self._code = code
        self._context = context
        self._folder = _SandboxFolder(folder)
        self._mirror = Mirror(self._folder) if uses_files else None
        self._syncs = 0
        self._now = 0.0

    async def sync(self) -> None:
        """Carry changed files both ways, and set the clock."""
        is_replay = True

        async def sync_now() -> Any:
            nonlocal is_replay
            is_replay = False
            return await self._exchange_files()

        if self._is_recorded:
            self._syncs += 1
            record: Any = await self._context.once(f"sync{self._syncs}", sync_now)
        else:
            record = await sync_now()
        self._now = max(self._now, record["time"])
        self.changes += record["changes"]
        if is_replay:
            await self._restore_files(record["files"])
        for name in record["folders"]:
            await self._folder.make(name)

    async def _exchange_files(self) -> dict[str, Any]:
        """Do a sync, and return its record. The step's name and these keys are a stored format."""
        changes = []
        folders = []
        if self._mirror:
            changes += await self._mirror.pull(self._context)
            changes += await self._mirror.push(self._context, self._code)
            empty = await run_sync(_empty_folders, self._context.folder)
            folders = sorted(empty - self._folder.made)
        files = self._folder.received
        self._folder.received = {}
        return {"time": time.time(), "files": files, "folders": folders, "changes": changes}

    async def _restore_files(self, digests: dict[str, str | None]) -> None:
        """Give the sandbox the versions that a recorded sync gave it, without writing to the workspace again."""
        if self._mirror is None:
            return
        for name, digest in digests.items():
            content = await self._context.version(name, digest) if digest else None
            if content is None:
                await self._folder.remove(name)
            else:
                await self._folder.write(name, content)
        self._folder.received.clear()
        await self._mirror.skip()

    async def finish(self) -> None:
        """Carry back what the program changed after the last sync."""
        if self._mirror:
            self.changes += await self._mirror.pull(self._context)

    async def clear_times(self) -> None:
        """Set each file's time to zero, since the true one would differ after a resume."""
        await self._folder.listing()

    def slept(self, seconds: float) -> None:
        self._now += seconds

    def clock(self, function: str, arguments: tuple[Any, ...]) -> object:
        """The answer to one of CLOCK_FUNCTIONS. Like monty's own clock, this one is in UTC, and never stands still."""
        self._now += _CLOCK_TICK_SECONDS
        now = datetime.fromtimestamp(self._now, UTC)
        if function == "time.time":
            return self._now
        if function == "date.today":
            return now.date()
        if any(arguments):  # datetime.now with a time zone.
            return now.astimezone(arguments[0])
        return now.replace(tzinfo=None)


def _empty_folders(top: Path) -> set[str]:
    """The folders that must be made one by one. The others reach the sandbox with their files."""
    empty = set()
    for path, folders, files in os.walk(top):
        if not folders and not files:
            empty.add(Path(path).relative_to(top).as_posix())
    return empty - {"."}


class _SandboxFolder:
    """The local folder that monty mounts, as a `Disk`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writes: Counter[str] = Counter()
        self.received: dict[str, str | None] = {}
        """The digest of each file that was put here, or None for one that was taken away."""
        self.made: set[str] = set()
        """The empty folders that were put here."""

    async def listing(self) -> Mapping[str, FileState]:
        return await run_sync(self._list)

    def _list(self) -> dict[str, FileState]:
        """Two writes may share a time. So each listing sets the times to zero, and any other time means a write."""
        found = {}
        for file in PathGuard(self._path).walk():
            status = file.path.stat()
            if status.st_mtime_ns != 0:
                os.utime(file.path, ns=(0, 0))
                self._writes[file.name] += 1
            found[file.name] = FileState(status.st_size, version=(status.st_ino, self._writes[file.name]))
        return found

    async def read(self, name: str) -> bytes:
        return await anyio.Path(self._path, name).read_bytes()

    async def write(self, name: str, content: bytes) -> None:
        path = anyio.Path(self._path, name)
        await path.parent.mkdir(parents=True, exist_ok=True)
        await path.write_bytes(content)
        self.received[name] = sha256(content).hexdigest()

    async def make(self, name: str) -> None:
        self.made.add(name)
        with suppress(OSError):  # The program has a file of that name.
            await anyio.Path(self._path, name).mkdir(parents=True, exist_ok=True)

    async def remove(self, name: str) -> None:
        await anyio.Path(self._path, name).unlink(missing_ok=True)
        self.received[name] = None
