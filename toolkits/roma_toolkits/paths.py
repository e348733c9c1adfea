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

RESULTS = ".results"
MAX_FILE_BYTES = 100_000_000
MAX_FILES = 200_000

_DRAFT = re.compile(r"\.[0-9a-f]{32}")  # A file that the engine is still writing.
_extract = lru_cache(maxsize=2)(extract)  # A long PDF is read a page at a time, and should be parsed once.


def is_readable(path: Path, roots: Sequence[Path], home: Path) -> bool:
    """Whether the operator's roots allow reading `path`, which must be resolved already.

    `home` holds keys and other runs, so a root that contains it does not expose it. A root inside `home` is readable,
    because the operator named it.
    """
    home = home.resolve()
    for root in roots:
        root = root.resolve()
        if not path.is_relative_to(root):
            continue
        if root.is_relative_to(home) or not path.is_relative_to(home):
            return True
    return False


@dataclass(frozen=True)
class Place:
    """A file or folder. `name` is relative inside the workspace, and absolute in a root."""

    path: Path
    name: str

    @property
    def in_workspace(self) -> bool:
        return not Path(self.name).is_absolute()

    def source(self, title: str = "", fragment: str = "") -> Source:
        uri = f"workspace:{self.name}" if self.in_workspace else self.path.as_uri()
        return Source(uri=f"{uri}#{fragment}" if fragment else uri, title=title or Path(self.name).name)

    def stamp(self) -> str:
        """Changes whenever the content does."""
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
        return _extract(self.content(), self.name)


class Places:
    """A run's workspace and the operator's roots. A root that contains `home` does not expose its keys and runs."""

    def __init__(self, folder: Path, roots: tuple[Path, ...] = (), home: Path | None = None) -> None:
        self.folder = folder.resolve()
        self.roots = [root.resolve() for root in roots]
        self.home = home.resolve() if home else None

    def find(self, name: str) -> Place:
        """An existing file or folder. A relative name is tried in the workspace, and then in each root."""
        if name.startswith("file:"):
            from urllib.request import url2pathname

            name = url2pathname(urlsplit(name).path)
        name = name.removeprefix("workspace:")
        spellings = [name, name.replace("\\", "/"), *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
        if name.startswith("~"):
            spellings.append(os.path.expanduser(name))
        candidates = [self._place(base / spelling) for base in (self.folder, *self.roots) for spelling in spellings]
        for place in candidates:
            if place and os.path.exists(place.path):
                return place
        if not any(candidates) or (name.startswith("~/") and not candidates[-1]):
            raise ToolError(
                f"{name} is outside the workspace and the roots. To allow it, the operator adds its folder to "
                "`roots` in roma.toml."
            )
        raise ToolError(f"There is no file {name}. List or search the files to find its name.")

    def writable(self, name: str) -> Place:
        """A place inside the workspace, which need not exist."""
        place = self._place(self.folder / name.removeprefix("workspace:").replace("\\", "/"))
        if not place or not place.in_workspace or place.name == ".":
            raise ToolError(f"{name!r} is not inside the workspace. Use a relative path, such as report.md.")
        if place.name.partition("/")[0].lower() == RESULTS:
            raise ToolError(f"{RESULTS} is reserved. Choose another folder.")
        if len(place.name) > 500 or any(len(os.fsencode(part)) > 255 for part in place.path.parts):
            raise ToolError("That name is too long for a file. Choose a shorter one.")
        return place

    def children(self, folder: Path) -> list[Place]:
        """What a folder shows. In a root, that leaves out hidden files, dependencies and Office's lock files."""
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            return []
        if folder.is_relative_to(self.folder):
            entries = [entry for entry in entries if entry.name != RESULTS and not _DRAFT.fullmatch(entry.name)]
        else:
            entries = [e for e in entries if not e.name.startswith((".", "~$")) and e.name != "node_modules"]
        places = (self._place(Path(entry.path), resolve=entry.is_symlink()) for entry in entries)
        return [place for place in places if place and os.path.exists(place.path)]

    def walk(self, *starts: Path) -> Iterator[Place]:
        """Each file below `starts`, once. By default, those of the workspace and every root."""
        pending = [place for start in starts or (self.folder, *self.roots) if (place := self._place(start))][::-1]
        seen = set[Path]()
        while pending:
            place = pending.pop()
            if place.path in seen:
                continue
            seen.add(place.path)
            if len(seen) > MAX_FILES:
                raise ToolError(f"There are more than {MAX_FILES:,} files. Narrow the path, or `roots` in roma.toml.")
            if os.path.isdir(place.path):
                pending += self.children(place.path)[::-1]
            elif os.path.isfile(place.path):
                yield place

    def _place(self, path: Path, resolve: bool = True) -> Place | None:
        try:
            path = Path(os.path.realpath(path)) if resolve else path
        except ValueError:
            raise ToolError("That path has a character that no file name can have.") from None
        if path.is_relative_to(self.folder):
            return Place(path, _printable(path.relative_to(self.folder).as_posix()))
        if self.home and is_readable(path, self.roots, self.home):
            return Place(path, _printable(str(path)))
        return None


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")
