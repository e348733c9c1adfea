"""The project that is open in the user's host. Nobody chose its files one by one, so only the plain ones are read.

A file is open only if git lists it under that very name. So a spelling that a file system takes for an ignored file's
name opens nothing. Listing names runs none of a repository's programs. Everything here blocks.
"""

import os
import subprocess
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from roma_engine import ToolError
from roma_toolkits.repo.git.command import GitError, list_users_files
from roma_toolkits.repo.git.snapshot import is_hidden, overview

GIT_SECONDS = 60
OVERVIEW_SECONDS = 5  # A run waits for the overview before it starts, and can do without it.

_REMEDY = "To allow it, add the project's folder to `roots` in roma.toml, which opens all of its files."
_HIDDEN = f"it is hidden, and the open project's hidden files are not read. {_REMEDY}"
_IGNORED = f"git ignores it, and the open project's ignored files are not read. {_REMEDY}"
_OWN = "it is in ROMA_HOME, which holds keys and other runs. To build on a run's files, use from_run."


class Project:
    """It remembers what git has said, so make a new one for each call. `folders` are real paths."""

    def __init__(self, folders: Sequence[Path], home: Path) -> None:
        self.folders = list(folders)
        self._home = home.resolve()
        self._asked: set[tuple[Path, Path]] = set()
        """Each work tree with a file or folder in it that has been listed."""
        self._listed: set[str] = set()
        self._tops: dict[Path, Path] = {}

    def opens(self, path: Path) -> bool:
        """Whether a real path may be read."""
        return self._folder_of(path) is not None and not self.why_closed(path)

    def why_closed(self, path: Path) -> str:
        """Why a real path in the project may not be read. It is empty for any other."""
        folder = self._folder_of(path)
        if folder is None:
            return ""
        if path.is_relative_to(self._home):
            return _OWN
        if is_hidden(path.relative_to(folder).as_posix()) and path != folder:
            return _HIDDEN
        while path != folder and not os.path.exists(path):  # A glob is judged by the folder in which it starts.
            path = path.parent
        return "" if self._is_listed(path, folder) or _is_empty_folder(path) else _IGNORED

    def ignored_in(self, folder: Path, names: Iterable[str]) -> set[str]:
        """Those of an open folder's entries that git ignores."""
        self._ask(self._top_of(folder), folder)
        prefix = f"{folder.as_posix()}/"
        unlisted = [name for name in names if _spelling(prefix + name) not in self._listed]
        return {name for name in unlisted if not _is_empty_folder(folder / name)}

    def check(self, folder: Path) -> None:
        """Raise a ToolError if git cannot say what is ignored in one of the folders."""
        _list(self._top_of(folder), folder / ".gitignore", GIT_SECONDS)

    def summary(self, folder: Path) -> str:
        """What one of the folders holds, in a few lines."""
        top = self._top_of(folder)
        try:
            listed = _list(top, folder, OVERVIEW_SECONDS)
        except ToolError:
            return "Its files were not counted."
        prefix = "".join(f"{part}/" for part in folder.relative_to(top).parts)
        names = [name.removeprefix(prefix) for name in listed]
        if self._home.is_relative_to(folder):
            own = f"{self._home.relative_to(folder).as_posix()}/"
            names = [name for name in names if not name.startswith(own)]
        return overview([name for name in names if not is_hidden(name)])

    def _folder_of(self, path: Path) -> Path | None:
        """The innermost, since a host may name a folder inside another."""
        holders = [folder for folder in self.folders if path.is_relative_to(folder)]
        return max(holders, key=lambda folder: len(folder.parts), default=None)

    def _top_of(self, folder: Path) -> Path:
        """The top of the work tree whose rules hold in a folder. Outside any repository, that is the project's."""
        if folder not in self._tops:
            if _is_repository(folder):
                self._tops[folder] = folder
            elif folder in self.folders:
                self._tops[folder] = repository_of(folder) or folder
            else:
                self._tops[folder] = self._top_of(folder.parent)
        return self._tops[folder]

    def _is_listed(self, path: Path, folder: Path) -> bool:
        if path == folder:
            return True
        top = self._top_of(path.parent)
        is_nested = top.is_relative_to(folder)
        if is_nested and not self._is_listed(top, folder):  # A repository in an ignored folder is ignored with it.
            return False
        self._ask(top, path)
        return _spelling(path.as_posix()) in self._listed

    def _ask(self, top: Path, path: Path) -> None:
        """See that `_listed` has every file at or below `path` that is not ignored, and the folders above each."""
        if any((top, place) in self._asked for place in (path, *path.parents)):
            return
        prefix = _spelling(f"{top.as_posix()}/")
        for listed in _list(top, path, GIT_SECONDS):
            name = _spelling(listed.rstrip("/"))
            while name and prefix + name not in self._listed:
                self._listed.add(prefix + name)
                name = name.rpartition("/")[0]
        self._asked.add((top, path))


def is_too_wide(folder: Path) -> bool:
    """Whether this is the user's home, a folder above it, or the top of a drive."""
    user = Path(os.path.expanduser("~")).resolve()
    return folder == folder.parent or any(is_same(folder, wide) for wide in (user, *user.parents))


def is_same(one: Path, other: Path) -> bool:
    """Whether two paths lead to one folder, however they are spelt."""
    try:
        return one.samefile(other)
    except OSError:
        return False


def repository_of(folder: Path) -> Path | None:
    """The top of the git project that a folder is in. A repository of the whole home folder is not a project."""
    for place in (folder, *folder.parents):
        if is_too_wide(place):
            break
        if _is_repository(place):
            return place
    return None


def _is_repository(folder: Path) -> bool:
    """In a submodule or a linked work tree, .git is a file."""
    return os.path.isfile(folder / ".git") or os.path.lexists(folder / ".git" / "HEAD")


def _is_empty_folder(path: Path) -> bool:
    """Git lists no such folder, ignored or not."""
    try:
        with os.scandir(path) as entries:
            return not any(entries)
    except OSError:
        return False


def _spelling(name: str) -> str:
    """On macOS git joins an accent to its letter, whichever way the disk has it."""
    return unicodedata.normalize("NFC", name) if sys.platform == "darwin" else name


def _list(top: Path, path: Path, seconds: float) -> list[str]:
    """The names, from `top`, of what git does not ignore at or below `path`. A nested repository is one name."""
    options = ["--cached", "--others"]
    if path != top:
        options += ["--", f":(literal){path.relative_to(top).as_posix()}"]
    try:
        if _is_repository(top):
            return list_users_files(top, *options, seconds=seconds)
        with TemporaryDirectory(prefix="roma-git-") as empty:  # Git obeys a .gitignore only if it has a repository.
            Path(empty, "objects").mkdir()
            Path(empty, "refs").mkdir()
            Path(empty, "HEAD").write_text("ref: refs/heads/main\n")
            return list_users_files(top, *options, seconds=seconds, store=Path(empty))
    except subprocess.TimeoutExpired:
        problem = f"It took over {seconds} seconds."
    except (GitError, OSError) as error:
        problem = str(error)
    raise ToolError(f"Git could not say which files in {top} are ignored, so none is read. {problem}")
