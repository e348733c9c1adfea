"""The files, folders and globs that a caller names in `files`: which may be read, and what they hold.

The toolkits are imported where they are used, since they load the document readers, and a start must be quick.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from roma_engine import RomaError, ToolError
from roma_engine.text.strings import shorten
from roma_server.config.settings import home
from roma_server.contract.caller import Caller
from roma_server.service.inputs import uploads
from roma_toolkits.project import Project

LARGEST_FILE = 200_000_000  # Bytes.
_NAMES_SHOWN = 5
_WILDCARD = re.compile(r"[*?\[{]")


class Missing(RomaError):
    """The name is allowed, but no file answers to it."""


@dataclass
class Found:
    """What one entry of `files` stands for."""

    address: Path
    """The entry as an absolute path, with its links and wildcards as they were given."""
    base: Path
    """The real path of the lone file, of the folder, or of the folder in which the glob starts."""
    files: list[Path]
    skips: list[str] = field(default_factory=list)
    """What was passed over, as warnings."""

    @property
    def is_lone_file(self) -> bool:
        return self.files == [self.base]


def exposes_runs(root: Path) -> bool:
    """Whether toolkits would reach other runs through this root. They skip ROMA_HOME only in a root above it."""
    return root == home() or any(root.is_relative_to((home() / name).resolve()) for name in ("runs", "uploads"))


def check_roots(roots: Sequence[Path], caller: Caller) -> None:
    if not caller.admin and any(map(exposes_runs, roots)):
        raise RomaError(
            "This server's roots name ROMA_HOME or its runs or uploads, which hold everyone's files, so only an admin "
            "may start a run. The operator must take that folder out of roots in roma.toml."
        )


def locate(name: str, roots: Sequence[Path], caller: Caller) -> Found:
    """The files that a name stands for, if the caller may read them. A link is judged by where it leads. This blocks.

    A person at the command line (`any_file`) may name any file, even in ROMA_HOME, since they can open it anyway.
    """
    try:
        if name.startswith(uploads.SCHEME):
            return _uploaded(name, caller)
        candidates = _candidates(name, roots, caller)
        allowed = [path for path in candidates if _may_read(path.resolve(), roots, caller)]
        if not allowed:
            raise _refusal(name, [path.resolve() for path in candidates], roots, caller)
        for path in allowed:  # A name that exists is never taken for a glob.
            if path.is_file():
                return _lone_file(name, path)
            if path.is_dir():
                return _collection(name, path, roots, caller)
        if _WILDCARD.search(name):
            return _first_with_matches(name, allowed, roots, caller)
    except (OSError, RuntimeError, ValueError, ToolError) as error:
        raise RomaError(f"Cannot read {name}: {error}.") from error
    raise Missing(f"{name} is not a file or a folder. Check the path.")


def locate_folder(name: str, roots: Sequence[Path], caller: Caller) -> Path:
    """The real path of a folder that the caller may read."""
    try:
        candidates = [path.resolve() for path in _candidates(name, roots, caller)]
        allowed = [path for path in candidates if _may_read(path, roots, caller, is_folder=True)]
        folders = [path for path in allowed if path.is_dir()]
    except (OSError, RuntimeError, ValueError, ToolError) as error:
        raise RomaError(f"Cannot read {name}: {error}.") from error
    if not allowed:
        raise _refusal(name, candidates, roots, caller)
    if not folders:
        raise RomaError(f"{name} is not a folder. Check the path.")
    return folders[0]


def _candidates(name: str, roots: Sequence[Path], caller: Caller) -> list[Path]:
    """What the name may mean. A relative one is tried in each root, or at the command line in the current folder."""
    if not name.strip():
        raise RomaError("files has an empty name. Give a file, a folder or a glob.")
    if name.startswith("file://"):
        name = url2pathname(urlsplit(name).path)
    path = Path(name).expanduser()
    if caller.any_file or path.is_absolute():
        return [path.absolute()]
    return [root / path for root in (*caller.project, *roots)]


def _uploaded(name: str, caller: Caller) -> Found:
    path = uploads.path_of(caller, name)
    if path.is_file():
        return _lone_file(name, path)
    is_glob = _WILDCARD.search(name) and uploads.path_of(caller, name.partition("/")[0]).is_dir()
    if not (is_glob or path.is_dir()):
        raise Missing(
            f"{name} is not among your uploads, which are kept for {uploads.KEPT_HOURS} hours. Send it again."
        )
    return _collection(name, path, [uploads.folder_of(caller)], caller)


def _lone_file(name: str, address: Path) -> Found:
    path = address.resolve()
    if path.stat().st_size > LARGEST_FILE:
        raise RomaError(f"{name} is over {LARGEST_FILE // 10**6} MB. Give a smaller file, or a part of it.")
    return Found(address, path, [path])


def _first_with_matches(name: str, globs: Sequence[Path], roots: Sequence[Path], caller: Caller) -> Found:
    for glob in globs[:-1]:
        try:
            return _collection(name, glob, roots, caller)
        except Missing:
            continue
    return _collection(name, globs[-1], roots, caller)


def _collection(name: str, address: Path, roots: Sequence[Path], caller: Caller) -> Found:
    """The files of a folder or a glob, chosen as the `files` toolkit would choose them."""
    from roma_toolkits.files.selection import select
    from roma_toolkits.paths import MAX_FILES, PathGuard, Skipped

    path = address.resolve()
    base = next(folder for folder in (path, *path.parents) if folder.is_dir())
    if caller.any_file:
        roots = [base, *roots]
    skipped = Skipped()
    project = Project(caller.project, home())
    guard = PathGuard(Path(os.devnull), roots, home(), project=project)  # There is no workspace yet.
    try:
        files = [file.path for file in select(guard, str(path), skipped)]
    except ToolError as error:
        if f"{MAX_FILES:,} files" in str(error):
            raise RomaError(f"{name} has more than {MAX_FILES:,} files. Name a smaller folder.") from None
        files = []

    @cache
    def is_open(folder: Path) -> bool:
        return _is_readable(folder / "file", roots) or project.opens(folder)

    files = [file for file in files if is_open(file.parent)]
    reasons = {
        "hidden, lock files or node_modules": skipped.hidden,
        "ignored by git": skipped.ignored,
        "links that are broken or lead outside": skipped.links,
        "folders that cannot be opened": skipped.closed_folders,
    }
    if base in home().resolve().parents and str(home().resolve()) not in skipped.hidden:
        reasons["ROMA_HOME, which holds keys and other runs"] = [str(home().resolve())]
    skips = []
    for reason, paths in reasons.items():
        if paths:
            names = [skipped_path.removeprefix(f"{base.as_posix()}/") for skipped_path in paths]
            skips.append(f"Skipped in {shorten(name, 100)}, as {reason}: {some_of(names)}.")
    if not files:
        raise Missing(" ".join([f"No file was found for {name}. Check the path or the glob.", *skips]))
    return Found(address, base, files, skips)


def some_of(names: Sequence[str]) -> str:
    shown = ", ".join(shorten(name, 100) for name in names[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        return f"{shown} and {len(names) - _NAMES_SHOWN:,} more"
    return shown


def _may_read(path: Path, roots: Sequence[Path], caller: Caller, *, is_folder: bool = False) -> bool:
    if caller.any_file or _is_readable(path / "file" if is_folder else path, roots):
        return True
    return Project(caller.project, home()).opens(path)


def _is_readable(path: Path, roots: Sequence[Path]) -> bool:
    from roma_toolkits.paths import is_readable

    return _is_in_a_root(path, roots) and is_readable(_with_home_as_configured(path), roots, home())


def _is_in_a_root(path: Path, roots: Sequence[Path]) -> bool:
    return any(path.is_relative_to(root) for root in roots)


def _with_home_as_configured(path: Path) -> Path:
    """Some file systems take a name in any case, so another spelling of ROMA_HOME must not pass for another folder."""
    configured = home().resolve()
    for folder in path.parents:
        if folder.exists() and configured.exists() and folder.samefile(configured):
            return configured / path.relative_to(folder)
    return path


def _refusal(name: str, candidates: Sequence[Path], roots: Sequence[Path], caller: Caller) -> RomaError:
    for path in candidates:
        if reason := Project(caller.project, home()).why_closed(path):
            return RomaError(f"{name} may not be read: {reason}")
    if any(_is_in_a_root(path, roots) for path in candidates):
        return RomaError(
            f"{name} is outside the folders that may be read: it is in ROMA_HOME, which holds keys and other runs. "
            "To build on a run's files, use from_run. Otherwise copy the file to another folder in roots."
        )
    listed = ", ".join(map(str, (*caller.project, *roots))) or "none are set"
    note = f"{caller.project_note} " if caller.project_note else ""
    return RomaError(
        f"{name} is outside the folders that may be read ({listed}). {note}"
        'To allow it, add its folder to roots in roma.toml, as roots = ["/path/to/folder"].'
    )
