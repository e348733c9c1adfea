"""Globs, as people and models write them."""

import re
import unicodedata
from collections.abc import Sequence
from fnmatch import fnmatchcase

from roma_engine import ToolError

_CHOICE = re.compile(r"\{([^{}]*,[^{}]*)\}")
_MAX_CHOICES = 100


def matching(names: Sequence[str], path: str) -> list[str]:
    """The file with this path, or those below it; and otherwise those that it matches as a glob."""
    named = [name for name in names if not path or name == path or name.startswith(f"{path}/")]
    if named:
        return named
    patterns = [folded(choice).split("/") for choice in choices(path)]
    return [name for name in names if any(fits(folded(name).split("/"), pattern) for pattern in patterns)]


def choices(pattern: str) -> list[str]:
    """`*.{pdf,docx}` is `*.pdf` and `*.docx`."""
    choice = _CHOICE.search(pattern)
    if not choice:
        return [pattern]
    endings = choices(pattern[choice.end() :])
    patterns = [pattern[: choice.start()] + word + ending for word in choice[1].split(",") for ending in endings]
    if len(patterns) > _MAX_CHOICES:
        raise ToolError(f"The glob has more than {_MAX_CHOICES} choices. Use * for some of them.")
    return patterns


def fits(parts: list[str], pattern: list[str]) -> bool:
    """`**` stands for any number of folders, and `*` stays within one name."""
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0].startswith("**"):
        in_place = pattern[1:] if pattern[0] == "**" and pattern[1:] else [pattern[0].replace("**", "*"), *pattern[1:]]
        return fits(parts, in_place) or fits(parts[1:], pattern)
    return fnmatchcase(parts[0], pattern[0]) and fits(parts[1:], pattern[1:])


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()
