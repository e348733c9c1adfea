"""Taking a copy of the user's tree as it stands: tracked or not, committed or not, but nothing that git ignores."""

import json
import os
import re
import shutil
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from roma_engine import RomaError
from roma_engine.values.patches import Snapshot
from roma_toolkits.repo.git.command import GitError, list_users_files
from roma_toolkits.repo.git.names import parents
from roma_toolkits.repo.git.objects import EXECUTABLE, FILE, LINK, Objects

MAX_FILES = 500_000
MAX_BYTES = 2_000_000_000
MAX_FILE_BYTES = 100_000_000  # A larger file is treated as if it were ignored.
LEFT_OUT = "left-out.json"
"""In the store: the ignored files and folders, the submodules and the very large files."""

_LITTER = re.compile(r"(__pycache__/|\.pyc|\.DS_Store)$")
_GROUPS_SHOWN = 25
_KINDS_SHOWN = 8


def take_snapshot(folder: Path, store: Path, *, check: str | None, home: Path, with_hidden: bool = True) -> Snapshot:
    """`home` is ROMA_HOME. If that lies in the folder, it is no part of the snapshot."""
    try:
        listed = list_users_files(folder, "--cached", "--others")
        ignored = list_users_files(folder, "--others", "--ignored", "--directory")
    except GitError as error:
        remedy = "If it is a plain folder, run `git init` there first."
        raise RomaError(f"{folder} cannot be used as a git repository. {remedy} {error}") from None
    if "./" in ignored:
        raise RomaError(f"Git ignores {folder}, so it has no files to change. Name the repository's own folder.")

    own = f"{home.relative_to(folder).as_posix()}/" if home.is_relative_to(folder) else None
    if own:
        listed = [name for name in listed if not name.startswith(own)]
        ignored = [name for name in ignored if not (name.startswith(own) or own.startswith(name))]
    if not with_hidden:  # They are treated as ignored, so a check still has them.
        ignored += filter(is_hidden, listed)
        listed = [name for name in listed if not is_hidden(name)]
    modes, others = _sort_out(folder, listed)

    objects = Objects(store)
    try:
        objects.create()
        commit = objects.commit_contents(_contents(folder, modes))
    except GitError as error:
        raise RomaError(str(error)) from None
    left_out = _outermost(name.rstrip("/") for name in (*_without_leftovers(ignored), *others))
    (store / LEFT_OUT).write_text(json.dumps(left_out))
    summary = _summary(list(modes), check)
    return Snapshot(folder=str(folder), prefix=_prefix(folder), commit=commit, check=check, summary=summary)


def _prefix(folder: Path) -> str:
    top = next((parent for parent in (folder, *folder.parents) if (parent / ".git").exists()), folder)
    return "".join(f"{part}/" for part in folder.relative_to(top).parts)


def is_hidden(name: str) -> bool:
    """Whether a relative path is a dot file, or lies in a dot folder."""
    return "/." in f"/{name}"


def share_snapshot(store: Path, other: Path) -> None:
    """Give a rerun the same store. Git never changes an object's file, so a hard link is as good as a copy."""
    try:
        shutil.copytree(store, other, copy_function=_link_or_copy)
    except OSError as error:
        raise RomaError(f"Cannot copy the run's snapshot of its repository: {error}. Start a new run.") from None


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _sort_out(folder: Path, names: list[str]) -> tuple[dict[str, str], list[str]]:
    """The mode of each file that is there, and the names of what is too large, or a repository of its own."""
    if len(names) > MAX_FILES:
        raise RomaError(f"{folder} has over {MAX_FILES:,} files. Name a subfolder, or have git ignore some.")

    @cache
    def is_behind_link(parent: str) -> bool:
        return bool(parent) and (os.path.islink(f"{folder}/{parent}") or is_behind_link(parent.rpartition("/")[0]))

    modes = {}
    others = []
    total = 0
    for name in names:
        if is_behind_link(name.rpartition("/")[0]):
            continue
        try:
            status = os.lstat(f"{folder}/{name}")
        except (FileNotFoundError, NotADirectoryError):
            continue  # It is deleted, and git has not been told.
        except OSError as error:
            raise _unreadable(name, error) from None
        if stat.S_ISLNK(status.st_mode):
            modes[name] = LINK
        elif stat.S_ISREG(status.st_mode) and status.st_size <= MAX_FILE_BYTES:
            modes[name] = EXECUTABLE if status.st_mode & stat.S_IXUSR else FILE
            total += status.st_size
        elif stat.S_ISREG(status.st_mode) or os.path.lexists(f"{folder}/{name}/.git"):
            others.append(name)
        elif stat.S_ISDIR(status.st_mode) and not os.listdir(f"{folder}/{name}"):
            others.append(name)  # A submodule that has not been fetched.
    if total > MAX_BYTES:
        raise RomaError(f"{folder} has over {MAX_BYTES // 10**9} GB. Name a subfolder, or have git ignore its data.")
    return modes, others


def _contents(folder: Path, modes: dict[str, str]) -> Iterator[tuple[str, str, bytes]]:
    for name, mode in modes.items():
        try:
            yield name, mode, read_entry(f"{folder}/{name}", mode)
        except OSError as error:
            raise _unreadable(name, error) from None


def read_entry(path: str, mode: str) -> bytes:
    """What git keeps of a file or a link."""
    if mode == LINK:
        return os.fsencode(os.readlink(path))
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def _unreadable(name: str, error: OSError) -> RomaError:
    return RomaError(f"Cannot read {name!r} in the repository: {error.strerror}. Mend that, or have git ignore it.")


def _without_leftovers(ignored: list[str]) -> list[str]:
    """Git also lists a folder that it does not ignore, if that holds only what it does.

    One that holds only litter, as another branch leaves it, must stay open for new files.
    """
    litter = {name for name in ignored if _LITTER.search(name)}
    with_litter = {f"{folder}/" for name in litter for folder in parents(name.rstrip("/"))}
    with_more = {f"{folder}/" for name in {*ignored} - litter - with_litter for folder in parents(name.rstrip("/"))}
    leftovers = with_litter - with_more - litter
    return [name for name in ignored if name not in leftovers]


def _outermost(names: Iterable[str]) -> list[str]:
    """Git lists a folder that holds only ignored files, and those files too."""
    kept: list[str] = []
    for name in sorted(names, key=lambda name: name.split("/")):
        if not kept or not f"{name}/".startswith(f"{kept[-1]}/"):
            kept.append(name)
    return kept


def _summary(names: list[str], check: str | None) -> str:
    return f"{overview(names)}\nThe check: {check or '(none)'}"


def overview(names: list[str]) -> str:
    folders = Counter("/".join(name.split("/")[:-1][:2]) + "/" for name in names if "/" in name)
    kinds = Counter(os.path.splitext(name)[1] or "(none)" for name in names)
    top = [name for name in names if "/" not in name]
    lines = [
        f"{len(names):,} files. By kind: {_counts(kinds, _KINDS_SHOWN)}",
        f"By folder: {_counts(folders, _GROUPS_SHOWN)}",
        f"At the top: {', '.join(top[:_GROUPS_SHOWN])}",
    ]
    return os.fsencode("\n".join(lines)).decode(errors="replace")


def _counts(counts: Counter[str], most: int) -> str:
    shown = ", ".join(f"{name} {count:,}" for name, count in counts.most_common(most))
    return f"{shown}, and {len(counts) - most:,} others" if len(counts) > most else shown
