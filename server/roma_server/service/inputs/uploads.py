"""Files that a caller sends over HTTP, to name them in `files` as `upload:UPLOAD/NAME`.

They lie in ROMA_HOME/uploads/IDENTITY/UPLOAD, so an address means something only to whoever sent it. A run makes its
own copies, and an upload is deleted a day after its last file came.
"""

import os
import re
import shutil
import time
from collections.abc import AsyncIterable
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path, PureWindowsPath
from uuid import uuid4

import anyio
from anyio import to_thread

from roma_engine import RomaError
from roma_engine.errors import NotFound, StoreError
from roma_engine.storage.workspace import make_private
from roma_server.config.settings import home
from roma_server.contract.caller import Caller

SCHEME = "upload:"
LARGEST_FILE = 200_000_000  # Bytes. A run takes no larger one.
MOST_BYTES = 2_000_000_000  # In all of one identity's uploads, as is MOST_FILES.
MOST_FILES = 20_000
KEPT_HOURS = 24
LONGEST_NAME = 400  # With the scheme and the upload's id, it still fits an entry of `files`.

_LONGEST_PART_BYTES = 255  # As on most file systems.
_SWEEP_SECONDS = 3600
_RECOUNT_SECONDS = 60  # Another server on the same home may have added files.
_ARRIVING = ".arriving"  # The folder for files that are not yet whole. No upload's id has a dot.
_UPLOAD_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_NOT_IN_A_NAME = re.compile(r"[\\\x00-\x1f\x7f\ud800-\udfff]")


class TooLarge(RomaError):
    status = 413


@dataclass
class _Holdings:
    """What one identity has uploaded."""

    files: int
    size: int
    counted_at: float

    def has_room_for(self, size: int) -> bool:
        return self.files < MOST_FILES and self.size + size <= MOST_BYTES


def folder_of(caller: Caller) -> Path:
    return _root() / sha256(caller.name.encode()).hexdigest()[:32]


def path_of(caller: Caller, address: str) -> Path:
    """Where an upload is, or a file, folder or glob in it. It may not exist."""
    upload_id, _, name = address.removeprefix(SCHEME).partition("/")
    if not _UPLOAD_ID.fullmatch(upload_id):
        raise RomaError("Name an upload with up to 64 letters, digits, _ and -.")
    if not name:
        return folder_of(caller) / upload_id
    if len(name) > LONGEST_NAME or not all(map(_is_plain, name.split("/"))):
        raise RomaError(
            f"{name[:LONGEST_NAME]!r} cannot name an uploaded file. Give a relative name such as contracts/acme.pdf, "
            f"of up to {LONGEST_NAME} characters, without .., a drive, a backslash or a control character."
        )
    return folder_of(caller) / upload_id / name


def _is_plain(part: str) -> bool:
    if not part.strip(". ") or _NOT_IN_A_NAME.search(part) or PureWindowsPath(part).drive:
        return False
    return len(part.encode()) <= _LONGEST_PART_BYTES


class Uploads:
    """Receives files within each identity's limits. It keeps running totals, so a folder is not counted for each."""

    def __init__(self) -> None:
        self._holdings: dict[str, _Holdings] = {}
        self._admitting = anyio.Lock()

    async def put(self, caller: Caller, upload_id: str, name: str, size: int, chunks: AsyncIterable[bytes]) -> str:
        """Store a file whole or not at all, in place of any of that name. Returns its address."""
        address = f"{SCHEME}{upload_id}/{name}"
        path = path_of(caller, address)
        if not name:
            raise RomaError("Give the file's name after the upload's, as in UPLOAD/report.pdf.")
        if size > LARGEST_FILE:
            raise TooLarge(f"{name} is over {LARGEST_FILE // 10**6} MB. Give a smaller file, or a part of it.")
        arriving = folder_of(caller) / _ARRIVING / uuid4().hex
        try:
            async with self._admitting:
                await to_thread.run_sync(self._reserve, caller, arriving, size)
            async with await anyio.open_file(arriving, "r+b") as file:
                async for chunk in chunks:
                    await file.write(chunk)
            await to_thread.run_sync(_move_in, arriving, path, folder_of(caller) / upload_id)
        except (FileExistsError, IsADirectoryError, NotADirectoryError):
            raise RomaError(f"{name} would be both a file and a folder in this upload. Rename one of them.") from None
        except OSError as error:
            raise StoreError(f"The server cannot store {name}: {error.strerror}. Tell its operator.") from error
        finally:
            with suppress(OSError):
                arriving.unlink()
        return address

    async def delete(self, caller: Caller, upload_id: str, name: str) -> None:
        """Delete a file or a folder, or without a name the whole upload."""
        path = path_of(caller, f"{SCHEME}{upload_id}/{name}")
        if not await to_thread.run_sync(os.path.exists, path):
            raise NotFound(f"You have no such upload. One is deleted {KEPT_HOURS} hours after its last file came.")
        await to_thread.run_sync(_remove, path)

    def _reserve(self, caller: Caller, arriving: Path, size: int) -> None:
        """The new file has its full size from the start, so a recount includes what is still on its way."""
        held = self._holdings.get(caller.name)
        if held is None or not held.has_room_for(size) or time.monotonic() - held.counted_at > _RECOUNT_SECONDS:
            held = _count(folder_of(caller))
            self._holdings[caller.name] = held
        if not held.has_room_for(size):
            raise TooLarge(
                f"Your uploads may hold {MOST_FILES:,} files and {MOST_BYTES / 10**9:g} GB in all, and this file would "
                f"pass that. Delete some, or wait: each upload is deleted after {KEPT_HOURS} hours."
            )
        make_private(_root())
        arriving.parent.mkdir(parents=True, exist_ok=True)
        with arriving.open("xb") as file:
            file.truncate(size)
        held.files += 1
        held.size += size


async def sweep_for_ever() -> None:
    while True:
        await to_thread.run_sync(sweep)
        await anyio.sleep(_SWEEP_SECONDS)


def sweep() -> None:
    """Delete the uploads that nothing has been added to for KEPT_HOURS, and what a killed server left half sent."""
    oldest_kept = time.time() - KEPT_HOURS * 3600
    for path in [*_root().glob("*/[!.]*"), *_root().glob(f"*/{_ARRIVING}/*")]:
        with suppress(FileNotFoundError):  # Its owner has just deleted it.
            if path.stat().st_mtime < oldest_kept:
                _remove(path)


def _root() -> Path:
    return home().resolve() / "uploads"


def _count(folder: Path) -> _Holdings:
    held = _Holdings(files=0, size=0, counted_at=time.monotonic())
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                held.size += Path(parent, name).stat().st_size
                held.files += 1
    return held


def _move_in(arriving: Path, path: Path, upload: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    arriving.replace(path)
    os.utime(upload)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
