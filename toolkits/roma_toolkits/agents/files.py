"""A copy of a run's files, for an agent in a run that has no repository."""

import os
import shutil
import stat
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from hashlib import file_digest
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from roma_engine import Interruption
from roma_engine.tools.agent import FileChanges
from roma_toolkits.repo.copy import janitor
from roma_toolkits.repo.copy.environment import environment_for
from roma_toolkits.repo.copy.working_copy import Scratch

# Of what one agent makes. It passes through memory.
MOST_FILES = 2_000
MOST_BYTES = 200_000_000
_NO_ARTIFACTS = {".results", ".git", ".venv", "node_modules", "__pycache__", ".pytest_cache"}


class Copy:
    def __init__(self, scratch: Scratch) -> None:
        self.folder = scratch.folder / "tree" / "files"
        self.environment = environment_for(self.folder, self.folder, (), str) | {janitor.MARKER: str(scratch.folder)}
        self._digests: dict[str, bytes] = {}

    def fill(self, original: Path | None) -> None:
        self.folder.mkdir(parents=True)
        if original is None:
            return
        for name in _names(original):
            copy = self.folder / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # Another leaf has just renamed or deleted it.
                shutil.copyfile(original / name, copy)
                self._digests[name] = _digest(copy)

    async def changes(self) -> FileChanges:
        return await run_sync(self._changes)

    def _changes(self) -> FileChanges:
        names = sorted(_names(self.folder))
        changes = FileChanges(deleted=sorted(self._digests.keys() - set(names)))
        room = MOST_BYTES
        for name in names:
            path = self.folder / name
            try:
                status = path.lstat()
                if not stat.S_ISREG(status.st_mode):
                    changes.left_out.append(f"{name} (it is a link, or no plain file)")
                elif name in self._digests and self._digests[name] == _digest(path):
                    continue
                elif status.st_size > room or len(changes.written) == MOST_FILES:
                    changes.left_out.append(f"{name} (the limit is {MOST_FILES:,} files and {MOST_BYTES:,} bytes)")
                else:
                    changes.written[name] = path.read_bytes()
                    room -= status.st_size
            except OSError as error:
                changes.left_out.append(f"{name} ({error.strerror})")
        return changes


@asynccontextmanager
async def copy_of_files(original: Path | None) -> AsyncIterator[Copy]:
    """Without an original, it is empty."""
    scratch = await run_sync(Scratch)
    try:
        copy = Copy(scratch)
        try:
            await run_sync(copy.fill, original)
        except OSError as error:
            problem = f"Cannot copy the run's files for an agent: {error.strerror}."
            raise Interruption("storage", f"{problem} Check TMPDIR, and the disk's space.") from None
        yield copy
    finally:
        with anyio.CancelScope(shield=True):
            await run_sync(scratch.remove)


def _names(top: Path) -> Iterator[str]:
    """Of all but folders. A link to a folder is named, and not followed."""
    for parent, folders, files in os.walk(top):
        folders[:] = [name for name in folders if name not in _NO_ARTIFACTS]
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for name in (*files, *links):
            yield Path(parent, name).relative_to(top).as_posix()


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return file_digest(file, "sha256").digest()
