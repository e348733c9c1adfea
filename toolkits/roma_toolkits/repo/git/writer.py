"""Writes files into the user's tree. This is run as a script in a session of its own, with its orders on stdin.

So it finishes even if the server is killed, and the tree is never left half changed, or with a temporary file in it.
Every file is first written under another name, and none is put in place unless all could be written.
"""

import json
import os
import shutil
import stat
import sys
import tempfile
from base64 import b64decode
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

Write = dict[str, Any]
_READ_BITS = 0o444
_EXECUTE_BITS = 0o111


def _stage(write: Write, staged: Path, target: Path) -> None:
    content = b64decode(write["content"])
    if write["is_link"]:
        staged.symlink_to(os.fsdecode(content))
        return
    staged.write_bytes(content)
    is_replacement = write["expected"] and not target.is_symlink()
    permissions = stat.S_IMODE((target if is_replacement else staged).stat().st_mode)
    if not write["is_executable"] and permissions & stat.S_IXUSR:
        permissions &= ~_EXECUTE_BITS
    elif write["is_executable"] and not permissions & stat.S_IXUSR:
        permissions |= (permissions & _READ_BITS) >> 2  # Whoever may read it may run it.
    staged.chmod(permissions)


def _refuse_if_changed(write: Write, target: Path) -> None:
    found = None
    if target.is_symlink():
        found = sha256(os.fsencode(os.readlink(target))).hexdigest()
    elif target.is_file():
        found = sha256(target.read_bytes()).hexdigest()
    if found != write["expected"]:
        raise OSError(f"{write['path']} was changed at this very moment")
    nearest_folder = next(parent for parent in target.parents if parent.is_dir())
    if not os.access(nearest_folder, os.W_OK):
        raise OSError(f"{nearest_folder} is read-only")


def _remove(folder: Path, target: Path) -> None:
    """As git does, remove the folders that are then empty."""
    target.unlink()
    with suppress(OSError):
        for parent in target.relative_to(folder).parents[:-1]:
            (folder / parent).rmdir()


def _write_all(folder: Path, writes: list[Write], staging: Path) -> None:
    removals = [write for write in writes if write["content"] is None]
    others = [write for write in writes if write["content"] is not None]
    removed = {folder / write["path"] for write in removals}
    try:
        for number, write in enumerate(others):
            _stage(write, staging / str(number), folder / write["path"])
        for write in writes:
            target = folder / write["path"]
            if not any(parent in removed for parent in target.parents):
                _refuse_if_changed(write, target)
    except OSError as error:
        sys.exit(f"Nothing was applied: {error}.")
    try:
        for write in removals:
            _remove(folder, folder / write["path"])
        for number, write in enumerate(others):
            target = folder / write["path"]
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(staging / str(number), target)
    except OSError as error:
        sys.exit(f"Only some of the changes were applied: {error}. `git status` shows which.")


def _main() -> None:
    orders = json.load(sys.stdin)
    folder = Path(orders["folder"])
    try:
        staging = tempfile.TemporaryDirectory(prefix=".roma-", dir=folder)
    except OSError as error:
        sys.exit(f"Nothing was applied: {error}.")
    with staging:
        _write_all(folder, orders["writes"], Path(staging.name))


if __name__ == "__main__":
    _main()
