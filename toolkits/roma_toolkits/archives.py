"""The files inside zip archives, mailboxes and e-mail, named as if those were folders. This runs in a worker process.

Nothing is unpacked to disk.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from roma_engine import ToolError
from roma_toolkits.formats.kinds import containers
from roma_toolkits.formats.kinds.containers import ARCHIVES, CONTAINERS
from roma_toolkits.formats.parsing import MAX_MEMBERS, MAX_UNPACKED_BYTES, parsing
from roma_toolkits.paths import MAX_FILE_BYTES, AllowedPath, PathGuard

MAX_NESTING = 4  # Enough for a zip in a forwarded message in a mailbox.

_CONTAINER_IN_PATH = re.compile(rf"(?i)({'|'.join(map(re.escape, CONTAINERS))})(?=[/\\].)")


@dataclass(frozen=True, kw_only=True)
class Member(AllowedPath):
    """Its `path` only names it: no such file is on the disk."""

    container: AllowedPath
    length: int
    depth: int

    def size(self) -> int:
        return self.length

    def stamp(self) -> str:
        return self.container.stamp()

    def content(self) -> bytes:
        if self.length > MAX_FILE_BYTES:
            raise ToolError(f"{self.name} is over the limit of {MAX_FILE_BYTES // 10**6} MB. Split it.")
        if self.depth >= MAX_NESTING and self.suffix in CONTAINERS:
            raise ToolError(f"{self.name} is nested over the limit of {MAX_NESTING} archives deep. Unpack it first.")
        with parsing(self.name):
            return _opened(self.container, self.stamp())[self.name.removeprefix(f"{self.container.name}/")].read()


def members(container: AllowedPath) -> list[Member]:
    """What it holds itself, without looking into any of that."""
    depth = container.depth + 1 if isinstance(container, Member) else 1
    try:
        found = _opened(container, container.stamp())
    except OSError as error:
        raise ToolError(f"{container.name} cannot be read: {error.strerror}.") from None
    return [
        Member(
            container.path / name,
            f"{container.name}/{name}",
            container.mask,
            container=container,
            length=member.size,
            depth=depth,
        )
        for name, member in found.items()
    ]


def all_inside(container: AllowedPath, suffixes: tuple[str, ...] = CONTAINERS) -> list[AllowedPath]:
    """Its members, and those of members with these suffixes, at any depth. The limits hold for all of them together.

    An archive gives way to its members. One that cannot be opened stays, so that reading it says why.
    """
    found: list[AllowedPath] = []
    waiting = members(container)[::-1]
    count = 0
    size = 0
    while waiting:
        member = waiting.pop()
        count += 1
        size += member.size()
        if count > MAX_MEMBERS or size > MAX_UNPACKED_BYTES:
            raise ToolError(
                f"{container.name} unpacks to over the limit of {MAX_MEMBERS:,} files "
                f"or {MAX_UNPACKED_BYTES // 10**6} MB. Split it."
            )
        inner = _members_or_none(member) if member.suffix in suffixes else []
        waiting += reversed(inner)
        if not inner or member.suffix not in ARCHIVES:
            found.append(member)
    return found


def unpacked(files: Iterable[AllowedPath], attachments: bool = False) -> Iterator[AllowedPath]:
    """The files, with each archive's members in its place. With `attachments`, those follow each message."""
    suffixes = CONTAINERS if attachments else ARCHIVES
    for file in files:
        inside = []
        if file.suffix in suffixes:
            try:
                inside = all_inside(file, suffixes)
            except ToolError as error:
                yield _Refused(file.path, file.name, reason=str(error))
                continue
        if not inside or file.suffix not in ARCHIVES:
            yield file
        yield from inside


def may_be_member(name: str) -> bool:
    return bool(_CONTAINER_IN_PATH.search(name))


def split_at_container(guard: PathGuard, name: str) -> tuple[AllowedPath, str] | None:
    """The file on the disk that a name leads into, and the rest of the name."""
    for ending in _CONTAINER_IN_PATH.finditer(name):
        outer = name[: ending.end()]
        if guard.exists(outer) and (container := guard.find(outer)).path.is_file():
            return container, unicodedata.normalize("NFC", name[ending.end() + 1 :].replace("\\", "/"))
    return None


def find(guard: PathGuard, name: str) -> AllowedPath:
    """As `guard.find`, but the name may lead into containers."""
    split = split_at_container(guard, name)
    if split is None:
        return guard.find(name)
    container, rest = split
    if name.startswith("file:"):
        from urllib.parse import unquote

        rest = unquote(rest)
    return find_inside(container, f"{container.name}/{rest}")


def find_inside(container: AllowedPath, name: str) -> AllowedPath:
    for member in members(container):
        if member.name == name:
            return member
        if member.suffix in CONTAINERS and name.startswith(f"{member.name}/"):
            return find_inside(member, name)
    raise ToolError(f"There is no file {name}. Read {container.name} for the names of its files.")


@dataclass(frozen=True, kw_only=True)
class _Refused(AllowedPath):
    reason: str

    def content(self) -> bytes:
        raise ToolError(self.reason)


def _members_or_none(container: AllowedPath) -> list[Member]:
    try:
        return members(container)
    except ToolError:
        return []


@lru_cache(maxsize=MAX_NESTING)
def _opened(container: AllowedPath, _stamp: str) -> dict[str, containers.Member]:
    with parsing(container.name):
        return containers.members(container.content(), container.name)
