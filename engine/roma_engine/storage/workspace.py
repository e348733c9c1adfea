"""A run's files. Each version is kept by its digest, so a folder can be rebuilt from the steps that wrote it."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path, PureWindowsPath
from typing import Protocol
from uuid import uuid4

from anyio import to_thread

from roma_engine.errors import StoreError, ToolError
from roma_engine.storage.records import Step

REFERENCES = ".results"  # The folder for texts that were too long for a prompt.


class Blobs(Protocol):
    """Where the versions are kept. A fault is raised as a StoreError."""

    async def put(self, run_id: str, digest: str, content: bytes) -> None: ...

    async def get(self, run_id: str, digest: str) -> bytes: ...

    async def delete(self, run_id: str) -> None: ...


class LocalBlobs:
    """Versions on the local disk, as ROOT/RUN/versions/DIGEST."""

    def __init__(self, root: Path) -> None:
        self._root = root

    async def put(self, run_id: str, digest: str, content: bytes) -> None:
        path = self._folder(run_id) / digest
        if not path.exists():
            await to_thread.run_sync(_write, path, content)

    async def get(self, run_id: str, digest: str) -> bytes:
        path = self._folder(run_id) / digest
        try:
            return await to_thread.run_sync(path.read_bytes)
        except OSError as error:
            raise StoreError(f"Cannot read {path}: {error.strerror}. Restore the run's folder.") from error

    async def delete(self, run_id: str) -> None:
        await to_thread.run_sync(_remove_folder, self._folder(run_id))

    def digests(self, run_id: str) -> list[str]:
        return [path.name for path in self._folder(run_id).glob("[0-9a-f]*")]

    def _folder(self, run_id: str) -> Path:
        return self._root / run_id / "versions"


class Workspace:
    """The folder that a run's tools work in."""

    def __init__(self, root: Path, run_id: str, blobs: Blobs) -> None:
        self.folder = root.resolve() / run_id / "files"
        self.run_id = run_id
        self.blobs = blobs

    def path(self, name: str) -> Path:
        """Where a file is, provided that it is inside the workspace."""
        with suppress(OSError, ValueError):
            path = (self.folder / name).resolve()
            has_foreign_drive = os.name != "nt" and PureWindowsPath(name).drive  # Here C:\x would be a file's name.
            is_inside = self.folder in path.parents and not has_foreign_drive
            if is_inside and _can_be_file(path):
                return path
        raise ToolError(f"{name[:200]!r} cannot name a file in the workspace. Use a relative name such as report.md.")

    async def write(self, step: Step, name: str, content: bytes) -> str:
        """Write a file on behalf of a step, and return its normalised name."""
        path = self.path(name)
        digest = sha256(content).hexdigest()
        await self.blobs.put(self.run_id, digest, content)
        await to_thread.run_sync(_write, path, content)
        name = path.relative_to(self.folder).as_posix()
        step.files[name] = digest
        return name

    async def delete(self, step: Step, name: str) -> None:
        path = self.path(name)
        await to_thread.run_sync(lambda: path.unlink(missing_ok=True))
        step.files[path.relative_to(self.folder).as_posix()] = None

    async def restore(self, steps: Iterable[Step]) -> None:
        """Bring the folder up to date with the steps. A file that a person has changed is left alone."""
        for name, versions in history(steps).items():
            await self._restore_file(self.folder / name, versions)

    async def _restore_file(self, path: Path, versions: list[str | None]) -> None:
        latest = versions[-1]
        on_disk = await to_thread.run_sync(_digest, path)
        is_edited = on_disk is not None and on_disk not in versions
        if on_disk == latest or is_edited:
            return
        if latest is None:
            path.unlink(missing_ok=True)
            return
        content = await self.blobs.get(self.run_id, latest)
        if await to_thread.run_sync(_digest, path) == on_disk:  # A leaf may have written the file meanwhile.
            await to_thread.run_sync(_write, path, content)

    async def adopt(self, other: "Workspace", steps: Iterable[Step]) -> None:
        """Copy the versions that these steps of another run wrote."""
        digests: set[str] = set()
        for step in steps:
            digests.update(digest for digest in step.files.values() if digest)
        for digest in digests:
            content = await other.blobs.get(other.run_id, digest)
            await self.blobs.put(self.run_id, digest, content)

    async def remove(self) -> None:
        await self.blobs.delete(self.run_id)
        await to_thread.run_sync(_remove_folder, self.folder.parent)


def history(steps: Iterable[Step]) -> dict[str, list[str | None]]:
    """Each file's versions as digests, oldest first. None stands for a deletion."""
    versions: dict[str, list[str | None]] = {}
    steps_with_files = [step for step in steps if step.files]
    for step in sorted(steps_with_files, key=lambda step: step.ended or step.started):
        for name, digest in step.files.items():
            versions.setdefault(name, []).append(digest)
    return versions


def make_private(folder: Path) -> None:
    """Create a folder, and those above it that are missing, for the user alone."""
    if not folder.is_dir():
        make_private(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


def _can_be_file(path: Path) -> bool:
    return not path.is_dir() and not any(parent.is_file() for parent in path.parents)


def _remove_folder(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _digest(path: Path) -> str | None:
    return sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def _write(path: Path, content: bytes) -> None:
    """Write a private file under another name and rename it, so that no reader sees a part of it."""
    draft = path.with_name(f".{uuid4().hex}")
    try:
        make_private(path.parent)
        draft.touch(mode=0o600)
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise StoreError(
            f"Cannot write {path}: {error.strerror}. Check the disk's space and permissions, then try again."
        ) from error
