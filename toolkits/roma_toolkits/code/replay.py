"""The files and clock as a monty program sees them. A resumed program sees the same, so it makes the same calls."""

import os
import re
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Any

import anyio
from anyio.to_thread import run_sync

from roma_engine import ToolContext
from roma_toolkits.code.sync import Mirror
from roma_toolkits.paths import Places

CLOCK_FUNCTIONS = ("time.time", "datetime.now", "date.today")


class Surroundings:
    """They change only at a `sync`, which is a step of the journal if the program calls tools and so may be resumed."""

    def __init__(self, code: str, context: ToolContext, folder: Path, *, calls_tools: bool) -> None:
        self.changes: list[str] = []
        self.keeps_clock = calls_tools and bool(re.search(r"\b(time|datetime)\b", code))
        self._context, self._folder = context, _Folder(folder)
        self._mirror = Mirror(self._folder) if re.search(r"\b(open|pathlib|os)\b", code) else None
        self._is_recorded = self.keeps_clock or (calls_tools and self._mirror is not None)
        self._syncs = count(1)
        self._now = 0.0

    async def sync(self) -> None:
        """Carry changed files both ways, and set the clock."""
        replayed = True

        async def look() -> Any:
            nonlocal replayed
            replayed, mirror = False, self._mirror
            lines = [*await mirror.pull(self._context), *await mirror.push(self._context)] if mirror else []
            received, self._folder.received = self._folder.received, {}
            folders = sorted(await run_sync(_empty_folders, self._context.folder) - self._folder.made) if mirror else []
            return {"time": time.time(), "files": received, "folders": folders, "changes": lines}

        seen: Any = await (self._context.once(f"sync{next(self._syncs)}", look) if self._is_recorded else look())
        self._now = max(self._now, seen["time"])
        self.changes += seen["changes"]
        if replayed and self._mirror:
            for name, digest in seen["files"].items():
                content = await self._context.version(name, digest) if digest else None
                await (self._folder.remove(name) if content is None else self._folder.write(name, content))
            self._folder.received.clear()
            await self._mirror.skip()
        for name in seen["folders"]:
            await self._folder.make(name)

    async def finish(self) -> None:
        self.changes += await self._mirror.pull(self._context) if self._mirror else []

    async def clear_times(self) -> None:
        """Set each file's time to zero, since the true one would differ after a resume."""
        await self._folder.listing()

    def slept(self, seconds: float) -> None:
        self._now += seconds

    def clock(self, function: str, arguments: tuple[Any, ...]) -> object:
        """The answer to one of CLOCK_FUNCTIONS. Like monty's own clock, this one is in UTC, and never stands still."""
        self._now += 1e-5
        now = datetime.fromtimestamp(self._now, UTC)
        if function == "datetime.now":
            return now.astimezone(arguments[0]) if any(arguments) else now.replace(tzinfo=None)
        return now.date() if function == "date.today" else self._now


def _empty_folders(top: Path) -> set[str]:
    """Other folders reach the sandbox with their files."""
    return {Path(path).relative_to(top).as_posix() for path, *entries in os.walk(top) if not any(entries)} - {"."}


class _Folder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._writes: Counter[str] = Counter()
        self.received: dict[str, str | None] = {}
        """The digest of each file that was put here, or None for one that was taken away."""
        self.made: set[str] = set()
        """The empty folders that were put here."""

    async def listing(self) -> Mapping[str, tuple[int, object]]:
        return await run_sync(self._list)

    def _list(self) -> dict[str, tuple[int, object]]:
        found: dict[str, tuple[int, object]] = {}
        for place in Places(self._path).walk():
            if (status := place.path.stat()).st_mtime_ns:  # Two writes may share a time, so the time is a mere flag.
                os.utime(place.path, ns=(0, 0))
                self._writes[place.name] += 1
            found[place.name] = status.st_size, (status.st_ino, self._writes[place.name])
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
