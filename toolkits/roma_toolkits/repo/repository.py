"""The engine's Repository protocol, on git. Its methods are described there."""

import json
import subprocess
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import cached_property, partial
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from roma_engine import ToolError
from roma_engine.tools.repository import Diff, Merge
from roma_engine.values.patches import Change, CheckOutcome, Snapshot, Version, View
from roma_toolkits.formats.editing import TextFile
from roma_toolkits.globs import choices
from roma_toolkits.repo.copy.check import run_check
from roma_toolkits.repo.copy.working_copy import Copy, Origin
from roma_toolkits.repo.git.apply import apply_changes
from roma_toolkits.repo.git.command import GitError
from roma_toolkits.repo.git.names import Names, plain_path
from roma_toolkits.repo.git.objects import EMPTY, FILE, LINK, Objects, id_of, mode_of
from roma_toolkits.repo.git.snapshot import LEFT_OUT
from roma_toolkits.repo.options import Options

SEARCH_SECONDS = 60
MOST_FILES_IN_SUMMARY = 60
_ANY_LINE_END = "(*ANYCRLF)"  # So that $ matches in a file with CRLF too.
_GREP_STATUSES = (0, 1, 128)  # Matches, none, and a pattern that cannot be used.


class GitRepository:
    def __init__(self, snapshot: Snapshot, store: Path, options: Options, mask: Callable[[str], str]) -> None:
        self._snapshot = snapshot
        self._folder = Path(snapshot.folder)
        self._objects = Objects(store)
        self._options = options
        self._mask = mask
        self._checking = anyio.Lock()
        self._copy_for_checks: Copy | None = None

    @cached_property
    def _names(self) -> Names:
        """Read once, in a few hundredths of a second for 20,000 files."""
        try:
            left_out = json.loads((self._objects.folder / LEFT_OUT).read_text())
        except OSError as error:
            problem = f"The run's snapshot cannot be read in {self._objects.folder}: {error.strerror}."
            raise GitError(f"{problem} Resume the run on the machine that started it.") from None
        return Names(self._objects.files(self._snapshot.commit), left_out)

    # Files

    async def locate(self, view: View, name: str, *, to_write: bool = False) -> str:
        path = name
        if not self._names.version(view, name):  # A file that is there may have any name.
            path = plain_path(name, self._snapshot.folder)
        problem = self._names.closed(view, path)
        if to_write and not problem:
            problem = self._obstacle_to_writing(view, path)
        if problem:
            raise ToolError(problem)
        return path

    def _obstacle_to_writing(self, view: View, path: str) -> str | None:
        version = self._names.version(view, path)
        if not path:
            return "Give the path of a file."
        if mode_of(version) == LINK:
            return f"{path} is a symbolic link, and links are not followed. Use the real path."
        return None if version else self._names.obstacle(view, path)

    async def paths(self, view: View) -> list[str]:
        return await run_sync(self._names.paths, view)

    async def version(self, view: View, path: str) -> Version:
        return self._names.version(view, path)

    async def read(self, view: View, path: str) -> bytes:
        version = self._names.version(view, path)
        if not version:
            raise ToolError(f"The repository has no file {path or '.'}. List or search it to find the name.")
        content = await run_sync(self._objects.read, version)
        if mode_of(version) == LINK:
            raise ToolError(f"{path} is a symbolic link to {content.decode(errors='replace')}, and is not followed.")
        return content

    async def read_text(self, view: View, path: str) -> str:
        file = await run_sync(TextFile.of, await self.read(view, path), path)
        return self._mask(file.plain)

    async def store(self, content: bytes, *, like: Version) -> Version:
        return await run_sync(self._objects.write, content, mode_of(like) or FILE)

    async def search(self, view: View, pattern: str, path: str) -> list[tuple[str, int, str]]:
        return await run_sync(self._search, view, pattern, path)

    def _search(self, view: View, pattern: str, path: str) -> list[tuple[str, int, str]]:
        commit = self._commit(view)
        places = []
        if path:
            anywhere = "" if "/" in path else "**/"
            places = [f":(literal){path}", *(f":(glob){anywhere}{glob}" for glob in choices(path))]
        arguments = ["grep", "-I", "-n", "-z", "--perl-regexp", "-e", _ANY_LINE_END + pattern, commit, "--", *places]
        try:
            done = self._objects.git(*arguments, statuses=_GREP_STATUSES, seconds=SEARCH_SECONDS)
        except subprocess.TimeoutExpired:
            raise ToolError(f"The search took over {SEARCH_SECONDS} seconds. Simplify the pattern.") from None
        except ValueError:
            raise ToolError("The pattern has a character that cannot be searched for.") from None
        if done.returncode > 1:
            raise ToolError(f"The pattern cannot be used: {done.stderr.decode(errors='replace').strip()[:300]}")
        matches = []
        for line in self._mask(done.stdout.decode(errors="replace")).split("\n"):
            fields = line.removeprefix(f"{commit}:").split("\0", 2)
            if fields[2:]:
                matches.append((fields[0], int(fields[1]), fields[2].removesuffix("\r")))
        return matches

    # Changes

    async def merge(self, view: View, changes: Mapping[str, Change]) -> Merge:
        merge = Merge()
        for path, change in changes.items():
            ours = self._names.version(view, path)
            if ours == change.before:
                merge.files[path] = change.after
            elif not ours and not change.after:
                if self._went_two_ways(view, changes, change.before):
                    merge.conflicts.append(path)
            elif (merged := await run_sync(self._objects.merge_file, ours, change.before, change.after)) is None:
                merge.conflicts.append(path)
            else:
                merge.files[path] = merged
        new = [path for path, version in merge.files.items() if version and not self._names.version(view, path)]
        if new:
            removals = {path: version for path, version in merge.files.items() if not version}
            merge.conflicts += [path for path in new if self._names.obstacle(view | removals, path)]
        return merge

    def _went_two_ways(self, view: View, changes: Mapping[str, Change], version: Version) -> bool:
        """Whether a file that both sides removed was moved to two places, or moved by one and deleted by the other."""
        ours = {path for path, found in view.items() if found == version and path not in self._names.files}
        theirs = {path for path, change in changes.items() if change.after == version and not change.before}
        return ours != theirs and id_of(version) != EMPTY  # Any new empty file would look like a move.

    async def diff(self, changes: Mapping[str, Change], *, from_top: bool = False) -> Diff:
        if not changes:
            return Diff(patch=b"", summary="No file is changed.")
        if from_top:
            changes = {self._snapshot.prefix + path: change for path, change in changes.items()}
        return await run_sync(self._diff, changes)

    def _diff(self, changes: Mapping[str, Change]) -> Diff:
        """Of two trees that hold only the changed files, so the size of the repository does not matter."""
        before = self._objects.commit({path: change.before for path, change in changes.items()})
        after = self._objects.commit({path: change.after for path, change in changes.items()})
        options = ["-r", "--find-renames", "--numstat", "--patch", "--binary"]
        counts, _, patch = self._objects.git("diff-tree", *options, before, after).stdout.partition(b"\n\n")
        return Diff(patch=patch, summary=_summary(counts.decode(errors="replace")))

    async def apply(self, changes: Mapping[str, Change]) -> None:
        await run_sync(apply_changes, self._objects, self._folder, changes)

    # Real files

    async def check(self, view: View, command: str) -> CheckOutcome:
        async with self._checking:  # All of a run's checks share one copy.
            if self._copy_for_checks is None:
                self._copy_for_checks = await run_sync(self._new_copy)
            copy = self._copy_for_checks
            await run_sync(self._fill, copy, view)
            return await run_check(copy, self._folder, command, self._options.check_seconds)

    @asynccontextmanager
    async def export(self, view: View, paths: list[str]) -> AsyncIterator[Path]:
        versions = {path: self._names.version(view, path) for path in paths}
        files = {path: version for path, version in versions.items() if mode_of(version) != LINK}
        async with self._empty_copy() as copy:
            await run_sync(copy.check_out, await run_sync(self._objects.commit, files))
            yield copy.folder

    @asynccontextmanager
    async def working_copy(self, view: View) -> AsyncIterator[Copy]:
        async with self._empty_copy() as copy:
            await run_sync(partial(self._fill, copy, view))
            yield copy

    async def aclose(self) -> None:
        if self._copy_for_checks:
            await run_sync(self._copy_for_checks.remove, abandon_on_cancel=True)

    @asynccontextmanager
    async def _empty_copy(self) -> AsyncIterator[Copy]:
        copy = await run_sync(self._new_copy)
        try:
            yield copy
        finally:
            with anyio.CancelScope(shield=True):
                await run_sync(copy.remove)

    def _new_copy(self) -> Copy:
        origin = Origin(self._folder, self._names.left_out, self._options.check_variables, self._mask)
        return Copy(self._objects, origin)

    def _fill(self, copy: Copy, view: View) -> None:
        copy.check_out(self._commit(view))
        copy.equip()

    def _commit(self, view: View) -> str:
        return self._objects.commit(view, parent=self._snapshot.commit)


def _summary(counts: str) -> str:
    """From the lines of `git diff --numstat`, which has dashes for a binary file."""
    rows = [line.split("\t", 2) for line in counts.split("\n") if line]
    added = sum(int(row[0]) for row in rows if row[0].isdecimal())
    removed = sum(int(row[1]) for row in rows if row[1].isdecimal())
    files = "1 file" if len(rows) == 1 else f"{len(rows):,} files"
    lines = [f"{files} changed: +{added:,} -{removed:,} lines."]
    for plus, minus, path in rows[:MOST_FILES_IN_SUMMARY]:
        lines.append(f"{path} (binary)" if plus == "-" else f"{path} +{plus} -{minus}")
    if len(rows) > MOST_FILES_IN_SUMMARY:
        lines.append(f"and {len(rows) - MOST_FILES_IN_SUMMARY:,} more")
    return "\n".join(lines)
