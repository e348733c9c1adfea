"""The paths of a snapshot, and which new ones may join them."""

import os
import re
import unicodedata
from collections.abc import Iterator
from functools import cached_property
from pathlib import PureWindowsPath

from roma_engine import ToolError
from roma_engine.values.patches import ABSENT, Version, View
from roma_toolkits.repo.git.objects import LINK, mode_of

MAX_PATH_CHARACTERS = 1_000
MAX_NAME_BYTES = 255  # The limit of the usual file systems.

# Windows also opens .git as git~1, with dots or spaces at the end, or with the name of a stream.
_GIT_FOLDER = re.compile(r"(\.git|git~\d+)[. ]*(:.*)?")
_UNUSABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
_NOT_TEXT = re.compile(r"[\ud800-\udfff]")  # Bytes that are not UTF-8.


def plain_path(name: str, folder: str) -> str:
    """The path from the top of the repository, which is in `folder`. The top itself is the empty path."""
    if _UNUSABLE.search(name):
        raise ToolError("That path has a character that a file's name should not have.")
    path = f"{name}/".replace("\\", "/").removeprefix(folder.replace("\\", "/") + "/")
    parts = [part for part in path.split("/") if part not in ("", ".")]
    is_absolute = path.startswith(("/", "~/")) or bool(PureWindowsPath(path).drive)
    if name and (is_absolute or ".." in parts):
        raise ToolError(f"{name[:200]!r} is outside the repository. Give a path from its top, without `..`.")
    if any(_GIT_FOLDER.fullmatch(_folded(part)) for part in parts):
        raise ToolError(f"{name[:200]!r} is in git's own folder, which is closed to you.")
    if len(path) > MAX_PATH_CHARACTERS or any(len(os.fsencode(part)) > MAX_NAME_BYTES for part in parts):
        raise ToolError("That name is too long for a file. Choose a shorter one.")
    return "/".join(parts)


def parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _folded(path: str) -> str:
    """The same for all spellings that some file system takes for one name."""
    if path.isascii():
        return path.lower()
    visible = "".join(character for character in path if unicodedata.category(character) != "Cf")
    return unicodedata.normalize("NFKC", visible).casefold()


class Names:
    def __init__(self, files: dict[str, Version], left_out: list[str]) -> None:
        self.files = files
        self.left_out = left_out

    def version(self, view: View, path: str) -> Version:
        return view[path] if path in view else self.files.get(path, ABSENT)

    def paths(self, view: View) -> list[str]:
        """Those that a model can name."""
        return sorted(path for path, version in (self.files | view).items() if version and not _NOT_TEXT.search(path))

    def closed(self, view: View, path: str) -> str | None:
        """Why the path can be neither read nor written, if it cannot."""
        for name in (path, *parents(path)):
            if name != path and mode_of(self.version(view, name)) == LINK:
                return f"{name} is a symbolic link, and links are not followed. Use the real path."
            if _folded(name) in self._folded_left_out and not self.version(view, path):
                return f"{name} is ignored by git, hidden, a submodule or very large, so it is no part of this job."
        return None

    def obstacle(self, view: View, path: str) -> str | None:
        """Why no new file can have this path, if none can."""
        for parent in parents(path):
            if self.version(view, parent):
                return f"{parent} is a file, so it cannot be a folder too."
        if self._exists(view, path):
            return f"{path} is a folder."
        added = [name for file, version in view.items() if version for name in (file, *parents(file))]
        for name in (path, *parents(path)):
            folded = _folded(name)
            twins = [*self._spellings.get(folded, ()), *(other for other in added if _folded(other) == folded)]
            for twin in twins:
                if name not in twins and self._exists(view, twin):
                    return f"{twin} exists, and some file systems take {name} for the same name. Use that spelling."
        return None

    def _exists(self, view: View, name: str) -> bool:
        """As a file, or as a folder with a file in it."""
        prefix = f"{name}/"
        if self.version(view, name) or any(version and path.startswith(prefix) for path, version in view.items()):
            return True
        was_there = name in self._spellings.get(_folded(name), ())
        return was_there and any(path.startswith(prefix) and path not in view for path in self.files)

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        """The snapshot's files and folders, by their folded names."""
        folders = {path.rpartition("/")[0] for path in self.files}
        folders |= {parent for folder in folders for parent in parents(folder)}
        spellings: dict[str, list[str]] = {}
        for name in (*self.files, *folders):
            spellings.setdefault(_folded(name), []).append(name)
        return spellings

    @cached_property
    def _folded_left_out(self) -> set[str]:
        return set(map(_folded, self.left_out))
