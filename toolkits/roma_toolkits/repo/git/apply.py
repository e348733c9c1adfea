"""Putting changes into the user's working tree: all of them, merged with what the user has done since, or none."""

import json
import os
import stat
import subprocess
import sys
from base64 import b64encode
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

from roma_engine import ToolError
from roma_engine.values.patches import ABSENT, Change, Version
from roma_toolkits.repo.git import writer
from roma_toolkits.repo.git.names import parents
from roma_toolkits.repo.git.objects import EXECUTABLE, FILE, LINK, Objects, mode_of
from roma_toolkits.repo.git.snapshot import read_entry

MOST_PATHS_NAMED = 10


def apply_changes(objects: Objects, folder: Path, changes: Mapping[str, Change]) -> None:
    if not folder.is_dir():
        raise ToolError(f"Nothing was applied, because {folder} is gone.")
    removed = {path for path, change in changes.items() if not change.after}
    writes = []
    conflicts = []
    for path, change in changes.items():
        try:
            current, content = _on_disk(objects, folder, path, removed)
        except OSError:
            conflicts.append(path)
            continue
        merged = objects.merge_file(current, change.before, change.after)
        if merged is None:
            conflicts.append(path)
        elif merged != current:
            writes.append(_write(objects, path, content, merged))
    if conflicts:
        named = ", ".join(conflicts[:MOST_PATHS_NAMED])
        raise ToolError(f"Nothing was applied, because these have changed since the run began, and conflict: {named}.")

    done = subprocess.run(
        [sys.executable, "-I", "-S", writer.__file__],
        input=json.dumps({"folder": str(folder), "writes": writes}).encode(),
        capture_output=True,
        start_new_session=True,
        check=False,
    )
    if done.returncode:
        raise ToolError(done.stderr.decode(errors="replace").strip())


def _on_disk(objects: Objects, folder: Path, path: str, removed: set[str]) -> tuple[Version, bytes | None]:
    """What is there now. An OSError means that something is in the way."""
    for parent in parents(path):
        if (folder / parent).is_symlink() or (folder / parent).is_file():
            if parent in removed or (path in removed and not (folder / parent).is_symlink()):
                return ABSENT, None
            raise NotADirectoryError(parent)
    try:
        status = os.lstat(folder / path)
    except FileNotFoundError:
        return ABSENT, None
    if stat.S_ISLNK(status.st_mode):
        mode = LINK
    elif stat.S_ISREG(status.st_mode):
        mode = EXECUTABLE if status.st_mode & stat.S_IXUSR else FILE
    elif stat.S_ISDIR(status.st_mode) and (path in removed or _is_emptied(folder, path, removed)):
        return ABSENT, None
    else:
        raise IsADirectoryError(path)
    content = read_entry(str(folder / path), mode)
    return objects.write(content, mode), content


def _is_emptied(folder: Path, path: str, removed: set[str]) -> bool:
    inside = [file for file in (folder / path).rglob("*") if file.is_symlink() or not file.is_dir()]
    return bool(inside) and all(file.relative_to(folder).as_posix() in removed for file in inside)


def _write(objects: Objects, path: str, expected: bytes | None, version: Version) -> dict[str, Any]:
    return {
        "path": path,
        "expected": None if expected is None else sha256(expected).hexdigest(),
        "content": b64encode(objects.read(version)).decode() if version else None,
        "is_link": mode_of(version) == LINK,
        "is_executable": mode_of(version) == EXECUTABLE,
    }
