"""What a repository is to the engine, and the draft in which one leaf collects its edits."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import anyio
from pydantic import BaseModel

from roma_engine.values.patches import Change, CheckOutcome, Edit, Version, View


class Merge(BaseModel):
    """What changes do to a view. If there are conflicts, none of it is to be used."""

    files: View = {}
    conflicts: list[str] = []


class Diff(BaseModel):
    patch: bytes
    """As `git apply` takes it."""
    summary: str
    """The totals, and then a line a file."""


class WorkingCopy(Protocol):
    """A view as real files, in a git repository of its own."""

    @property
    def folder(self) -> Path: ...

    @property
    def environment(self) -> Mapping[str, str]:
        """For commands that are run in it: it has no keys, and makes imports find the copy's code."""

    async def changes(self) -> View:
        """The files that are no longer as the view had them, apart from ignored ones. `Draft.record` takes this."""


class Repository(Protocol):
    """One run's snapshot of the user's tree. Only `apply` touches the tree itself.

    A path or a content that cannot be used is a ToolError. A fault of git or the disk is an Interruption.
    """

    async def locate(self, view: View, name: str, *, to_write: bool = False) -> str:
        """The plain relative path for a name that a model gave. The file need not exist."""

    async def paths(self, view: View) -> list[str]: ...

    async def version(self, view: View, path: str) -> Version: ...

    async def read(self, view: View, path: str) -> bytes: ...

    async def read_text(self, view: View, path: str) -> str:
        """Decoded, with plain line ends, and with secrets masked."""

    async def store(self, content: bytes, *, like: Version) -> Version:
        """Keep a content, as a file with the mode of `like`."""

    async def search(self, view: View, pattern: str, path: str) -> list[tuple[str, int, str]]:
        """The path, number and text of each line that matches."""

    async def merge(self, view: View, changes: Mapping[str, Change]) -> Merge: ...

    async def diff(self, changes: Mapping[str, Change], *, from_top: bool = False) -> Diff:
        """`from_top` puts the snapshot's subfolder before each path. Without that, `git apply` would skip the file."""

    async def check(self, view: View, command: str) -> CheckOutcome: ...

    async def apply(self, changes: Mapping[str, Change]) -> None:
        """Merge all of the changes into the user's tree, or none of them. Repeating it changes nothing more."""

    def export(self, view: View, paths: list[str]) -> AbstractAsyncContextManager[Path]:
        """A folder with only these files, to be read."""

    def working_copy(self, view: View) -> AbstractAsyncContextManager[WorkingCopy]:
        """On leaving, or if this process is killed, it is removed and the processes that were run in it are ended."""

    async def aclose(self) -> None: ...


@dataclass
class Draft:
    """One leaf's view with its edits so far. What differs from `start` when the leaf ends is its patch."""

    repository: Repository
    start: View
    check: Callable[[View], Awaitable[CheckOutcome]]
    """Runs the run's check, if it has one that a person has approved."""
    edited: View = field(default_factory=dict)
    last_edit: int = 0
    lock: anyio.Lock = field(default_factory=anyio.Lock)
    """Held from reading a file to recording its edit, since a program's calls may overlap."""

    @property
    def view(self) -> View:
        return self.start | self.edited

    def record(self, files: View) -> Edit:
        """Take in an edit. A tool puts the return value into its result, from which a resume rebuilds the draft."""
        edit = Edit(number=self.last_edit + 1, files=files)
        self.replay(edit)
        return edit

    def replay(self, edit: Edit) -> None:
        self.edited |= edit.files
        self.last_edit = edit.number

    async def changes(self) -> dict[str, Change]:
        """The leaf's own."""
        return await changes_between(self.repository, self.start, self.edited)

    async def all_changes(self) -> dict[str, Change]:
        """From the snapshot, with those of the leaf's dependencies."""
        return await changes_between(self.repository, {}, self.view)


async def changes_between(repository: Repository, start: View, edited: View) -> dict[str, Change]:
    changes = {}
    for path, after in sorted(edited.items()):
        before = await repository.version(start, path)
        if before != after:
            changes[path] = Change(before=before, after=after)
    return changes
