"""Which files a run may read, and what they are called. Everything here blocks."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Protocol
from urllib.parse import urlsplit

from roma_engine import Source, ToolError
from roma_toolkits.formats.text import Document, read_document

RESULTS = ".results"  # The workspace folder in which the engine keeps long tool results.
MAX_FILE_BYTES = 100_000_000
MAX_FILES = 200_000

_MAX_PATH_CHARACTERS = 500
_MAX_NAME_BYTES = 255  # The limit of the usual file systems.
_DRAFT = re.compile(r"\.[0-9a-f]{32}")  # A file that the engine is still writing.
_cached_read = lru_cache(maxsize=2)(read_document)  # A long PDF is read a page at a time, and should be parsed once.

Mask = Callable[[str], str]


def is_readable(path: Path, roots: Sequence[Path], home: Path) -> bool:
    """Whether the operator's roots allow reading `path`, which must be resolved already.

    `home` holds keys and other runs, so a root that contains it does not expose it. A root inside `home` is readable,
    because the operator named it.
    """
    return _is_in_roots(path, [root.resolve() for root in roots], home.resolve())


def _is_in_roots(path: Path, roots: Sequence[Path], home: Path) -> bool:
    """As `is_readable`, with everything resolved. A walk asks this for each folder."""
    if path.is_relative_to(home):
        roots = [root for root in roots if root.is_relative_to(home)]
    return any(path.is_relative_to(root) for root in roots)


class OpenProject(Protocol):
    """Folders of which only some files may be read. `roma_toolkits.project` describes the methods."""

    folders: list[Path]

    def opens(self, path: Path) -> bool: ...

    def why_closed(self, path: Path) -> str: ...

    def ignored_in(self, folder: Path, names: Iterable[str]) -> set[str]: ...


@dataclass
class Skipped:
    """The names of what a walk passed over."""

    hidden: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)
    closed_folders: list[str] = field(default_factory=list)

    def extend(self, other: "Skipped") -> None:
        self.hidden += other.hidden
        self.ignored += other.ignored
        self.links += other.links
        self.closed_folders += other.closed_folders


@dataclass(frozen=True)
class AllowedPath:
    """A file or folder that a run may read. `name` is relative inside the workspace, and absolute in a root."""

    path: Path
    name: str
    mask: Mask = field(default=str, compare=False, repr=False)

    @property
    def in_workspace(self) -> bool:
        return not os.path.isabs(self.name)

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1].lower()

    @property
    def base_name(self) -> str:
        return os.path.basename(self.name)

    def size(self) -> int:
        """In bytes. A file that has gone has none, and reading it says why."""
        try:
            return self.path.stat().st_size
        except OSError:
            return 0

    def source(self, title: str = "", fragment: str = "", page_count: int = 0) -> Source:
        uri = f"workspace:{self.name}" if self.in_workspace else self.path.as_uri()
        if fragment:
            uri += f"#{fragment}"
        return Source(uri=uri, title=title or self.base_name, page_count=page_count)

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

    def document(self, as_written: bool = False) -> Document:
        """Secrets are masked here, while the text is whole. `as_written` keeps the markup of HTML and notebooks."""
        document = _cached_read(self.content(), self.name, "", as_written)
        return document._replace(title=self.mask(document.title), text=self.mask(document.text))


class PathGuard:
    """Finds files in a run's workspace, the operator's roots and the open project. Roots need `home` to be given."""

    def __init__(
        self,
        workspace: Path,
        roots: Sequence[Path] = (),
        home: Path | None = None,
        mask: Mask = str,
        project: OpenProject | None = None,
    ) -> None:
        self.workspace = workspace.resolve()
        self.project = project if project and project.folders else None
        self._operators_roots = [root.resolve() for root in roots]
        self.roots = [*(project.folders if project else ()), *self._operators_roots]
        self._home = home.resolve() if home else None
        self._mask = mask

    def find(self, name: str) -> AllowedPath:
        """An existing file or folder. A relative name is tried in the workspace, and then in each root."""
        return self.find_all(name)[0]

    def find_all(self, name: str) -> list[AllowedPath]:
        """All that `name` may mean. Nothing is a ToolError."""
        name = _without_scheme(name)
        candidates = []
        for folder in (self.workspace, *self.roots):
            candidates += [self._allow(folder / spelling) for spelling in _spellings(name)]
        found = [candidate for candidate in dict.fromkeys(candidates) if candidate and os.path.exists(candidate.path)]
        if found:
            return found
        if reason := self._why_closed(name):
            raise ToolError(f"{name} may not be read: {reason}")
        is_in_users_home = name.startswith("~/")
        if not any(candidates) or (is_in_users_home and not self._allow(Path(os.path.expanduser(name)))):
            raise ToolError(
                f"{name} is outside the workspace and the roots. To allow it, the operator adds its folder to "
                "`roots` in roma.toml."
            )
        raise ToolError(f"There is no file {name}. List or search the files to find its name.")

    def _why_closed(self, name: str) -> str:
        if not self.project:
            return ""
        paths = [folder / spelling for folder in self.project.folders for spelling in _spellings(name)]
        reasons = [self.project.why_closed(Path(os.path.realpath(path))) for path in paths]
        return next(filter(None, reasons), "")

    def exists(self, name: str) -> bool:
        try:
            self.find(name)
        except ToolError:
            return False
        return True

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

    def children(self, folder: Path, skipped: Skipped | None = None) -> list[AllowedPath]:
        """What a folder shows, in order of name."""
        skipped = skipped or Skipped()
        parent = self._allow(folder)
        if parent is None:
            return []
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
            ignored = self._ignored_in(parent, [entry.name for entry in entries])
        except (OSError, ToolError):
            skipped.closed_folders.append(parent.name)
            return []
        prefix = "" if parent.name == "." else parent.name.rstrip("/") + "/"
        children = []
        for entry in entries:
            name = prefix + _printable(entry.name)
            if parent.in_workspace and _is_hidden_in_workspace(entry.name):
                continue
            if not parent.in_workspace and _is_hidden_in_root(entry.name):
                skipped.hidden.append(name)
            elif entry.name in ignored:
                skipped.ignored.append(name)
            elif entry.is_file(follow_symlinks=False):  # It is as readable as its folder, which saves the checks.
                children.append(AllowedPath(parent.path / entry.name, name, self._mask))
            elif (child := self._allow(Path(entry.path))) and os.path.exists(child.path):
                children.append(child)
            elif entry.is_symlink():
                skipped.links.append(name)
        return children

    def _ignored_in(self, folder: AllowedPath, names: list[str]) -> set[str]:
        if not self.project or folder.in_workspace or self._is_in_operators_roots(folder.path):
            return set()
        return self.project.ignored_in(folder.path, names)

    def walk(
        self, start: Path | None = None, skipped: Skipped | None = None, depth: int | None = None
    ) -> Iterator[AllowedPath]:
        """Each file below `start`, once, and at most `depth` levels down. By default, the workspace and every root."""
        starts = [start] if start else [self.workspace, *self.roots]
        stack = [(self._allow(path), 0) for path in reversed(starts)]
        seen = set[str]()
        while stack:
            entry, level = stack.pop()
            if entry is None or str(entry.path) in seen:
                continue
            seen.add(str(entry.path))
            if len(seen) > MAX_FILES:
                raise ToolError(f"There are more than {MAX_FILES:,} files. Narrow the path, or `roots` in roma.toml.")
            if os.path.isfile(entry.path):
                yield entry
            elif level != depth and os.path.isdir(entry.path):
                stack += [(child, level + 1) for child in reversed(self.children(entry.path, skipped))]

    def _allow(self, path: Path) -> AllowedPath | None:
        try:
            path = Path(os.path.realpath(path))
        except ValueError:
            raise ToolError("That path has a character that no file name can have.") from None
        if path.is_relative_to(self.workspace):
            return AllowedPath(path, _printable(path.relative_to(self.workspace).as_posix()), self._mask)
        if self._is_in_operators_roots(path) or (self.project and self.project.opens(path)):
            return AllowedPath(path, _printable(path.as_posix()), self._mask)
        return None

    def _is_in_operators_roots(self, path: Path) -> bool:
        return self._home is not None and _is_in_roots(path, self._operators_roots, self._home)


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


def writable_as(workspace: Path, path: str, suffixes: Sequence[str]) -> AllowedPath:
    """Where a tool that makes only these kinds of file may write one."""
    file = PathGuard(workspace).writable(path)
    if file.suffix not in suffixes:
        raise ToolError(f"This tool cannot write {file.name}. End the name with {' or '.join(suffixes)}.")
    return file
