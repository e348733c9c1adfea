"""The files that a path or a glob names. Everything here blocks."""

import re

from roma_engine import ToolError
from roma_toolkits.archives import all_inside, find_inside, split_at_container
from roma_toolkits.formats.kinds.containers import ARCHIVES
from roma_toolkits.globs import choices, fits, folded
from roma_toolkits.paths import AllowedPath, PathGuard, Skipped

_WILDCARD = re.compile(r"[*?\[{]")
_NAMES_IN_ERROR = 15


def select(guard: PathGuard, path: str, skipped: Skipped) -> list[AllowedPath]:
    """At least one file. A name that exists is never taken for a glob, so `report [1].pdf` is that file."""
    if split := split_at_container(guard, path):
        return _inside(*split)
    try:
        start = guard.find(path)
    except ToolError as error:
        files = _matches(guard, path, skipped) if _WILDCARD.search(path) else []
        if not files:
            problem = f"No file matches {path}." if _WILDCARD.search(path) else str(error)
            raise ToolError(f"{problem} {_what_is_there(guard, path)}") from None
    else:
        files = list(guard.walk(start.path, skipped))
        if not files and start.name == "." and guard.project:  # With nothing in the workspace, the project is meant.
            files = list(guard.walk(skipped=skipped))
        if not files:
            raise ToolError(f"{start.name} has no files. {_what_is_there(guard, '')}")
    return files


def _inside(container: AllowedPath, wanted: str) -> list[AllowedPath]:
    """The members that a name, a folder or a glob within the container means."""
    name = f"{container.name}/{wanted.rstrip('/')}"
    inside = all_inside(container, ARCHIVES)
    files = [file for file in inside if file.name == name or file.name.startswith(f"{name}/")]
    if not files and _WILDCARD.search(wanted):
        patterns = [folded(choice).split("/") for choice in choices(wanted)]
        for file in inside:
            parts = folded(file.name.removeprefix(f"{container.name}/")).split("/")
            if any(fits(parts, pattern) for pattern in patterns):
                files.append(file)
    return files or [find_inside(container, name)]


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts 2.txt before 10.txt, and keeps a folder's files together."""
    parts = re.split(r"([0-9]+)", name.casefold().replace("/", "\0"))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _matches(guard: PathGuard, glob: str, skipped: Skipped) -> list[AllowedPath]:
    """Those of the first place that has any: the workspace, and then each root."""
    folder_name, pattern = _split_at_wildcard(guard, glob)
    patterns = [folded(choice).split("/") for choice in choices(pattern)]
    depth = None if "**" in pattern else max(map(len, patterns))
    for folder in guard.find_all(folder_name):
        passed_over = Skipped()
        files = []
        for file in guard.walk(folder.path, passed_over, depth):
            parts = folded(file.name.removeprefix(f"{folder.name}/")).split("/")
            if any(fits(parts, choice) for choice in patterns):
                files.append(file)
        if files:
            skipped.extend(passed_over)
            return files
    return []


def _split_at_wildcard(guard: PathGuard, glob: str) -> tuple[str, str]:
    """The folder in which a glob starts, and the rest. A folder that exists may have brackets in its name."""
    parts = glob.replace("\\", "/").split("/")
    count = 0
    while count < len(parts) - 1:
        if _WILDCARD.search(parts[count]) and not guard.exists("/".join(parts[: count + 1])):
            break
        count += 1
    folder = "".join(f"{part}/" for part in parts[:count])
    return folder or ".", "/".join(parts[count:])


def _what_is_there(guard: PathGuard, path: str) -> str:
    """The content of the nearest folder that exists."""
    folder_name, _ = _split_at_wildcard(guard, path)
    folder = guard.find(folder_name if guard.exists(folder_name) else ".")
    names = [f"{entry.name}/" if entry.path.is_dir() else entry.name for entry in guard.children(folder.path)]
    listing = ", ".join(names[:_NAMES_IN_ERROR]) or "nothing"
    if len(names) > _NAMES_IN_ERROR:
        listing += f" and {len(names) - _NAMES_IN_ERROR:,} more"
    if folder.name != ".":
        return f"{folder.name} has: {listing}."
    roots = ", ".join(map(str, guard.roots)) or "none"
    return f"The workspace has: {listing}. The roots are: {roots}."
