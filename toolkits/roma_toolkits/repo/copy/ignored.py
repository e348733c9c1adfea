"""Giving a working copy what git ignores but a project needs, such as its .venv or node_modules. This blocks."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

# What is small is copied, so that a command which writes to it does not write to the user's tree.
MOST_FILES_COPIED = 2_000
MOST_BYTES_COPIED = 20_000_000

# Caches and the usual outputs of builds. They are of the unchanged code, and a build would overwrite them.
_MADE_AGAIN = {
    *("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".tox", ".nox", ".coverage"),
    *("htmlcov", "coverage", "build", "dist", "target", ".next", ".nuxt", ".turbo", ".gradle"),
}
_CACHES_IN_NODE_MODULES = {".cache", ".vite", ".vite-temp", ".vitest", ".tmp"}


def lend(original: Path, copy: Path, names: Iterable[str]) -> None:
    for name in names:
        source = original / name
        target = copy / name
        is_in_the_way = os.path.lexists(target) or target.parent.resolve() != target.parent
        is_made_again = source.name in _MADE_AGAIN and not os.path.lexists(source / ".git")  # Or it is a submodule.
        if is_made_again or source.suffix == ".pyc" or is_in_the_way:
            continue
        with suppress(FileNotFoundError, NotADirectoryError, FileExistsError):  # It is gone, or replaced.
            target.parent.mkdir(parents=True, exist_ok=True)
            _lend_one(source, target, original, copy)


def _lend_one(source: Path, target: Path, original: Path, copy: Path) -> None:
    if source.is_symlink():
        _relink(source, target, original, copy)
    elif source.name == "node_modules":
        _mirror_packages(source, target, original, copy)
    elif (source / "pyvenv.cfg").exists() or not _is_small(source):
        target.symlink_to(source)
    elif source.is_dir():
        target.mkdir()
        for child in source.iterdir():
            if child.name not in ("__pycache__", ".git"):
                _lend_one(child, target / child.name, original, copy)
    elif source.is_file():
        with suppress(PermissionError):  # The check could not have read it either.
            shutil.copy2(source, target)


def _mirror_packages(source: Path, target: Path, original: Path, copy: Path) -> None:
    """A link for each package. A workspace's own packages are links already, and must lead into the copy."""
    target.mkdir()
    for child in source.iterdir():
        if child.is_symlink():
            _relink(child, target / child.name, original, copy)
        elif child.is_dir() and (child.name.startswith("@") or child.name == ".bin"):
            _mirror_packages(child, target / child.name, original, copy)
        elif child.name not in _CACHES_IN_NODE_MODULES:
            (target / child.name).symlink_to(child)


def _relink(source: Path, target: Path, original: Path, copy: Path) -> None:
    destination = Path(os.path.normpath(source.parent / os.readlink(source)))
    if destination.is_relative_to(original):
        destination = copy / destination.relative_to(original)
    target.symlink_to(destination)


def _is_small(source: Path) -> bool:
    if not source.is_dir():
        return source.stat().st_size <= MOST_BYTES_COPIED
    files = 0
    size = 0
    for parent, _, names in os.walk(source):
        files += len(names)
        if files > MOST_FILES_COPIED:
            return False
        size += sum(os.lstat(os.path.join(parent, name)).st_size for name in names)
    return size <= MOST_BYTES_COPIED
