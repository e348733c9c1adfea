"""Which files a run may read, and what they are called. Everything here blocks."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit

from roma_engine import Source, ToolError
from roma_toolkits.formats.text import Document, extract

RESULTS = ".results"  # The workspace folder in which the engine keeps long tool results.
MAX_FILE_BYTES = 100_000_000
MAX_FILES = 200_000

_MAX_PATH_CHARACTERS = 500
_MAX_NAME_BYTES = 255  # The limit of the usual file systems.
_DRAFT = re.compile(r"\.[0-9a-f]{32}")  # A file that the engine is still writing.
_cached_extract = lru_cache(maxsize=2)(extract)  # A long PDF is read a page at a time, and should be parsed once.


def is_readable(path: Path, roots: Sequence[Path], home: Path) -> bool:
    """Whether the operator's roots allow reading `path`, which must be resolved already.

    `home` holds keys and other runs, so a root that contains it does not expose it. A root inside `home` is readable,
    because the operator named it.
    """
    return _is_in_roots(path, [root.resolve() for root in roots], home.resolve())


def _is_in_roots(path: Path, roots: Sequence[Path], home: Path) -> bool:
    """As `is_readable`, with everything resolved. A walk asks this for each file."""
    if path.is_relative_to(home):
        roots = [root for root in roots if root.is_relative_to(home)]
    return any(path.is_relative_to(root) for root in roots)


@dataclass(frozen=True)
class AllowedPath:
    """A file or folder that a run may read. `name` is relative inside the workspace, and absolute in a root."""

    path: Path
    name: str

    @property
    def in_workspace(self) -> bool:
        return not Path(self.name).is_absolute()

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    def source(self, title: str = "", fragment: str = "") -> Source:
        uri = f"workspace:{self.name}" if self.in_workspace else self.path.as_uri()
        if fragment:
            uri += f"#{fragment}"
        return Source(uri=uri, title=title or Path(self.name).name)

    def stamp(self) -> str:
        """A value that changes whenever the content does."""
        status = self.path.stat()
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"

    def content(self) -> bytes:
        if not self.path.is_file():
            raise ToolError(f"{self.name} is not a file. If it is a folder, list it.")
        try:
            if self.path.stat().st_size > MAX_FILE_BYTES:
                raise ToolError(f"{self.name} is over the limit of {MAX_FILE_BYTES // 10**6} MB. Split it.")
            return self.path.read_bytes()
        except OSError as error:
            raise ToolError(f"{self.name} cannot be read: {error.strerror}.") from None

    def document(self) -> Document:
        return _cached_extract(self.content(), self.name)


class PathGuard:
    """Finds files in a run's workspace and the operator's roots, and nowhere else. Roots need `home` to be given."""

    def __init__(self, workspace: Path, roots: Sequence[Path] = (), home: Path | None = None) -> None:
        self.workspace = workspace.resolve()
        self.roots = [root.resolve() for root in roots]
        self._home = home.resolve() if home else None

    def find(self, name: str) -> AllowedPath:
        """An existing file or folder. A relative name is tried in the workspace, and then in each root."""
        name = _without_scheme(name)
        candidates = []
        for folder in (self.workspace, *self.roots):
            candidates += [self._allow(folder / spelling) for spelling in _spellings(name)]
        for candidate in candidates:
            if candidate and os.path.exists(candidate.path):
                return candidate
        is_in_users_home = name.startswith("~/")
        if not any(candidates) or (is_in_users_home and not self._allow(Path(os.path.expanduser(name)))):
            raise ToolError(
                f"{name} is outside the workspace and the roots. To allow it, the operator adds its folder to "
                "`roots` in roma.toml."
            )
        raise ToolError(f"There is no file {name}. List or search the files to find its name.")

    def writable(self, name: str) -> AllowedPath:
        """A path inside the workspace, which need not exist."""
        target = self._allow(self.workspace / name.removeprefix("workspace:").replace("\\", "/"))
        if not target or not target.in_workspace or target.name == ".":
            raise ToolError(f"{name!r} is not inside the workspace. Use a relative path, such as report.md.")
        if target.name.partition("/")[0].lower() == RESULTS:
            raise ToolError(f"{RESULTS} is reserved. Choose another folder.")
        longest_part = max(len(os.fsencode(part)) for part in target.path.parts)
        if len(target.name) > _MAX_PATH_CHARACTERS or longest_part > _MAX_NAME_BYTES:
            raise ToolError("That name is too long for a file. Choose a shorter one.")
        return target

    def children(self, folder: Path) -> list[AllowedPath]:
        """What a folder shows, in order of name."""
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            return []
        is_hidden = _is_hidden_in_workspace if folder.is_relative_to(self.workspace) else _is_hidden_in_root
        children = []
        for entry in entries:
            if is_hidden(entry.name):
                continue
            child = self._allow(Path(entry.path), resolve=entry.is_symlink())
            if child and os.path.exists(child.path):
                children.append(child)
        return children

    def walk(self, start: Path | None = None) -> Iterator[AllowedPath]:
        """Each file below `start`, once. By default, those of the workspace and every root."""
        starts = [start] if start else [self.workspace, *self.roots]
        stack = [self._allow(path) for path in reversed(starts)]
        seen = set[Path]()
        while stack:
            entry = stack.pop()
            if entry is None or entry.path in seen:
                continue
            seen.add(entry.path)
            if len(seen) > MAX_FILES:
                raise ToolError(f"There are more than {MAX_FILES:,} files. Narrow the path, or `roots` in roma.toml.")
            if os.path.isdir(entry.path):
                stack.extend(reversed(self.children(entry.path)))
            elif os.path.isfile(entry.path):
                yield entry

    def _allow(self, path: Path, resolve: bool = True) -> AllowedPath | None:
        if resolve:
            try:
                path = Path(os.path.realpath(path))
            except ValueError:
                raise ToolError("That path has a character that no file name can have.") from None
        if path.is_relative_to(self.workspace):
            return AllowedPath(path, _printable(path.relative_to(self.workspace).as_posix()))
        if self._home and _is_in_roots(path, self.roots, self._home):
            return AllowedPath(path, _printable(str(path)))
        return None


def _without_scheme(name: str) -> str:
    if name.startswith("file:"):
        from urllib.request import url2pathname

        name = url2pathname(urlsplit(name).path)
    return name.removeprefix("workspace:")


def _spellings(name: str) -> list[str]:
    """Windows writes backslashes, and macOS may store an accent apart from its letter."""
    spellings = [name, name.replace("\\", "/"), unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]
    if name.startswith("~"):
        spellings.append(os.path.expanduser(name))
    return spellings


def _is_hidden_in_workspace(name: str) -> bool:
    return name == RESULTS or bool(_DRAFT.fullmatch(name))


def _is_hidden_in_root(name: str) -> bool:
    """Dot files, Office's lock files and dependencies."""
    return name.startswith((".", "~$")) or name == "node_modules"


def _printable(name: str) -> str:
    """A file name may hold bytes that are not UTF-8, which could be neither stored nor sent."""
    return os.fsencode(name).decode(errors="replace")
