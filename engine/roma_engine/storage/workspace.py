"""A run's files. Each version is kept by its digest, so a folder can be rebuilt from the steps that wrote it."""

import errno
import os
import shutil
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path, PureWindowsPath
from typing import Protocol
from uuid import uuid4

import anyio
from anyio import to_thread

from roma_engine.errors import DiskFull, StoreError, ToolError
from roma_engine.storage.records import Step

REFERENCES = ".results"  # The folder for texts that were too long for a prompt.
_REQUESTS_AT_ONCE = 16  # To a store of versions that is not on this disk.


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
        return await to_thread.run_sync(self.read, run_id, digest)

    def read(self, run_id: str, digest: str) -> bytes:
        path = self._folder(run_id) / digest
        try:
            return path.read_bytes()
        except OSError as error:
            raise StoreError(f"Cannot read {path}: {error.strerror}. Restore the run's folder.") from error

    async def delete(self, run_id: str) -> None:
        await to_thread.run_sync(_remove_folder, self._folder(run_id))

    def add_all(self, run_id: str, contents: Mapping[str, bytes]) -> None:
        """Store versions, by digest, for a run that nobody reads yet."""
        for digest, content in contents.items():
            with suppress(FileExistsError):
                _create(self._folder(run_id) / digest, content)

    def share(self, giver_id: str, run_id: str, digests: Iterable[str]) -> None:
        """Give a new run the versions of another. They never change, so a hard link will do, if the disk can."""
        source = self._folder(giver_id)
        target = self._folder(run_id)
        for digest in digests:
            try:
                os.link(source / digest, target / digest)
            except OSError:  # Also for the first, which makes the folder.
                _write(target / digest, self.read(giver_id, digest))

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

    async def write_inputs(self, step: Step, contents: Mapping[str, bytes]) -> None:
        """Write many new files for a run that is not stored yet. The names must be normalised and relative."""

        def write_all() -> dict[str, bytes]:
            versions = {}
            for name, content in contents.items():
                digest = sha256(content).hexdigest()
                try:
                    _create(self.folder / name, content)
                except FileExistsError:  # This disk ignores case, and two names differ only in that.
                    raise StoreError(f"Two input files would both be {name}. Rename one of them.") from None
                step.files[name] = digest
                versions[digest] = content
            return versions

        versions = await to_thread.run_sync(write_all)
        if isinstance(self.blobs, LocalBlobs):
            await to_thread.run_sync(self.blobs.add_all, self.run_id, versions)
        else:
            await _for_each(versions, lambda digest: self.blobs.put(self.run_id, digest, versions[digest]))

    async def delete(self, step: Step, name: str) -> None:
        path = self.path(name)
        await to_thread.run_sync(lambda: path.unlink(missing_ok=True))
        step.files[path.relative_to(self.folder).as_posix()] = None

    async def restore(self, steps: Iterable[Step]) -> None:
        """Bring the folder up to date with the steps. A file that a person has changed is left alone."""
        files = history(steps)
        if not files:
            return
        stale = await to_thread.run_sync(self._restore_from_disk, files)
        await _for_each(stale, lambda name: self._restore_file(self.folder / name, files[name]))

    def _restore_from_disk(self, files: Mapping[str, list[str | None]]) -> list[str]:
        """Put back the missing files whose versions are on this disk, and return the others that differ."""
        stale = []
        for name, versions in files.items():
            path = self.folder / name
            latest = versions[-1]
            on_disk = _digest(path)
            if latest and on_disk is None and isinstance(self.blobs, LocalBlobs):
                _write(path, self.blobs.read(self.run_id, latest), overwrite=False)
            elif on_disk != latest:
                stale.append(name)
        return stale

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

    async def adopt(self, giver_id: str, steps: Iterable[Step]) -> None:
        """Copy the versions that these steps of another run wrote."""
        digests: set[str] = set()
        for step in steps:
            digests.update(digest for digest in step.files.values() if digest)

        async def copy(digest: str) -> None:
            await self.blobs.put(self.run_id, digest, await self.blobs.get(giver_id, digest))

        if isinstance(self.blobs, LocalBlobs):
            await to_thread.run_sync(self.blobs.share, giver_id, self.run_id, digests)
        else:
            await _for_each(digests, copy)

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


async def _for_each(keys: Iterable[str], action: Callable[[str], Awaitable[None]]) -> None:
    """Do a few at a time. The first fault of the store ends them all."""
    remaining = iter(keys)

    async def work() -> None:
        for key in remaining:
            await action(key)

    try:
        async with anyio.create_task_group() as tasks:
            for _ in range(_REQUESTS_AT_ONCE):
                tasks.start_soon(work)
    except* StoreError as faults:
        raise faults.exceptions[0] from None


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


def _write(path: Path, content: bytes, *, overwrite: bool = True) -> None:
    """Write a private file under another name and rename it, so that no reader sees a part of it."""
    draft = path.with_name(f".{uuid4().hex}")
    try:
        _open_and_write(draft, content)
        if overwrite or not path.exists():
            draft.replace(path)
        else:
            draft.unlink()
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise _cannot_write(path, error) from error


def _create(path: Path, content: bytes) -> None:
    """Write a new private file in place, which is quicker. One that is there already raises FileExistsError."""
    try:
        _open_and_write(path, content)
    except FileExistsError:
        raise
    except OSError as error:
        raise _cannot_write(path, error) from error


def _open_and_write(path: Path, content: bytes) -> None:
    make_private(path.parent)
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)


def _cannot_write(path: Path, error: OSError) -> StoreError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return DiskFull(f"Cannot write {path}: {error.strerror}. Free some disk space, then try again.")
    return StoreError(f"Cannot write {path}: {error.strerror}. Check the disk's space and permissions, then try again.")
