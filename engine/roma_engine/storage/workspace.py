"""A run's files. Each version is kept by its digest, so a folder can be rebuilt from the steps that wrote it."""

import os
import shutil
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path, PureWindowsPath
from typing import Protocol
from uuid import uuid4

from anyio import to_thread

from roma_engine.errors import StoreError, ToolError
from roma_engine.storage.records import Step

REFERENCES = ".results"  # Texts that were too long for a prompt.


class Blobs(Protocol):
    """Where the versions are kept. A fault is raised as a StoreError."""

    async def put(self, run_id: str, digest: str, content: bytes) -> None: ...

    async def get(self, run_id: str, digest: str) -> bytes: ...

    async def delete(self, run_id: str) -> None: ...


class LocalBlobs:
    def __init__(self, root: Path) -> None:
        self._root = root

    async def put(self, run_id: str, digest: str, content: bytes) -> None:
        if not (path := self._root / run_id / "versions" / digest).exists():
            await to_thread.run_sync(_write, path, content)

    async def get(self, run_id: str, digest: str) -> bytes:
        path = self._root / run_id / "versions" / digest
        try:
            return await to_thread.run_sync(path.read_bytes)
        except OSError as error:
            raise StoreError(f"Cannot read {path}: {error.strerror}. Restore the run's folder.") from error

    async def delete(self, run_id: str) -> None:
        await to_thread.run_sync(shutil.rmtree, self._root / run_id / "versions", True)

    def digests(self, run_id: str) -> list[str]:
        return [path.name for path in (self._root / run_id / "versions").glob("[0-9a-f]*")]


class Workspace:
    def __init__(self, root: Path, run_id: str, blobs: Blobs) -> None:
        self.folder = root.resolve() / run_id / "files"
        self.run_id = run_id
        self.blobs = blobs

    def path(self, name: str) -> Path:
        """Where a file is, provided that it is inside the workspace."""
        try:
            path = (self.folder / name).resolve()
            inside = self.folder in path.parents and (os.name == "nt" or not PureWindowsPath(name).drive)
            if inside and not path.is_dir() and not any(parent.is_file() for parent in path.parents):
                return path
        except (OSError, ValueError):
            pass
        raise ToolError(f"{name[:200]!r} cannot name a file in the workspace. Use a relative name such as report.md.")

    async def write(self, step: Step, name: str, content: bytes) -> str:
        """Write a file on behalf of a step, and return its normalised name."""
        path, digest = self.path(name), sha256(content).hexdigest()
        await self.blobs.put(self.run_id, digest, content)
        await to_thread.run_sync(_write, path, content)
        name = path.relative_to(self.folder).as_posix()
        step.files[name] = digest
        return name

    async def delete(self, step: Step, name: str) -> None:
        path = self.path(name)
        await to_thread.run_sync(path.unlink, True)
        step.files[path.relative_to(self.folder).as_posix()] = None

    async def restore(self, steps: Iterable[Step]) -> None:
        """Bring the folder up to date with the steps. A file that a person has changed is left alone."""
        for name, versions in history(steps).items():
            path = self.folder / name
            present = await to_thread.run_sync(_digest, path)
            if present != versions[-1] and present in (None, *versions):
                if versions[-1] is None:
                    path.unlink(missing_ok=True)
                else:
                    content = await self.blobs.get(self.run_id, versions[-1])
                    if await to_thread.run_sync(_digest, path) == present:  # A leaf may have written meanwhile.
                        await to_thread.run_sync(_write, path, content)

    async def adopt(self, other: "Workspace", steps: Iterable[Step]) -> None:
        """Copy the versions that these steps of another run wrote."""
        for digest in {digest for step in steps for digest in step.files.values() if digest}:
            await self.blobs.put(self.run_id, digest, await other.blobs.get(other.run_id, digest))

    async def remove(self) -> None:
        await self.blobs.delete(self.run_id)
        await to_thread.run_sync(shutil.rmtree, self.folder.parent, True)


def history(steps: Iterable[Step]) -> dict[str, list[str | None]]:
    """Each file's versions, oldest first."""
    versions: dict[str, list[str | None]] = {}
    for step in sorted((step for step in steps if step.files), key=lambda step: step.ended or step.started):
        for name, digest in step.files.items():
            versions.setdefault(name, []).append(digest)
    return versions


def make_private(folder: Path) -> None:
    """Create a folder, and those above it that are missing, for the user alone."""
    if not folder.is_dir():
        make_private(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


def _digest(path: Path) -> str | None:
    return sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def _write(path: Path, content: bytes) -> None:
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
