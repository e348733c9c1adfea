"""Disk space that is held back, to be given up when the disk is full."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

MEGABYTE = 2**20
LOG_BYTES = MEGABYTE  # How much SQLite's write-ahead log gathers before it is copied into the database.
REPLY_BYTES = 4 * MEGABYTE  # For that copy, and for the replies that are still in flight.
OPENING_BYTES = MEGABYTE // 4  # Enough to open the database and delete a few rows at a time.
TIGHT_BYTES = 1024 * MEGABYTE  # With less free than this, deleting may first have to copy the log too.
FREE_SHARE = 4  # No reserve takes more than one part in this many of the free space.


class Reserve:
    """Two reserves, so that saving replies cannot use up the room that deleting needs.

    The one for replies is a file without a name, which goes with this process. The one for deleting stays on disk,
    since a later process needs it.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._for_deleting = folder / ".reserve"
        self._for_replies: BinaryIO | None = None

    @property
    def free_bytes(self) -> int:
        return shutil.disk_usage(self._folder).free

    def hold(self) -> None:
        """Hold both, as far as there is room."""
        with suppress(OSError):
            self._hold_for_deleting()
            if self._for_replies is None:
                self._for_replies = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            _extend(self._for_replies, min(REPLY_BYTES, self.free_bytes // FREE_SHARE))

    def release_for_replies(self) -> None:
        if self._for_replies:
            self._for_replies.close()
            self._for_replies = None

    def release_for_deleting(self) -> None:
        with suppress(OSError):
            self._for_deleting.unlink()

    def _hold_for_deleting(self) -> None:
        free = self.free_bytes
        wanted = OPENING_BYTES + LOG_BYTES if free < TIGHT_BYTES else OPENING_BYTES
        with open(self._for_deleting, "ab", buffering=0, opener=_open_private) as file:
            _extend(file, min(wanted, free // FREE_SHARE))


def _open_private(name: str, flags: int) -> int:
    return os.open(name, flags, 0o600)


def _extend(file: BinaryIO, size: int) -> None:
    missing = size - file.seek(0, os.SEEK_END)
    if missing > 0:
        file.write(os.urandom(missing))  # A disk that compresses would keep no room for zeros.
