"""Changing one value of a JSON text that may have comments and trailing commas, and no other character of it."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from roma_toolkits.formats.jsonc import without_comments, without_trailing_commas

_BETWEEN = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


class _Member(NamedTuple):
    key_start: int
    start: int
    end: int


def assign(text: str, keys: Sequence[str], value: Any) -> str:
    """The text, which must be valid, with this value at the end of these keys. Missing objects are made."""
    if not without_comments(text).strip():
        text = f"{text.rstrip()}\n{{\n}}\n".lstrip()
    uncommented = without_comments(text)
    plain = without_trailing_commas(uncommented)
    opening = plain.index("{")
    first_line = re.search(r'^([ \t]+)"', plain, re.MULTILINE)
    unit = first_line[1] if first_line else "  "
    while True:
        members, closing = _members(plain, opening)
        key, *keys = keys
        if not (keys and key in members and plain[members[key].start] == "{"):
            break
        opening = members[key].start
    for inner in reversed(keys):
        value = {inner: value}

    def written(indent: str) -> str:
        return json.dumps(value, indent=unit).replace("\n", f"\n{indent}")

    if member := members.get(key):
        return text[: member.start] + written(_indent(text, member.key_start)) + text[member.end :]
    outer, last = _indent(text, opening), max(members.values(), default=None)
    indent = _indent(text, last.key_start) if last and "\n" in plain[opening : last.key_start] else outer + unit
    after = last.end if last else opening + 1
    comma = "," if last and "," not in uncommented[after:closing] else ""
    comments = text[after:closing].rstrip()  # They stay beside the member that they follow.
    addition = f"{comma}{comments}\n{indent}{json.dumps(key)}: {written(indent)}\n{outer}"
    return text[:after] + addition + text[closing:]


def _members(plain: str, opening: int) -> tuple[dict[str, _Member], int]:
    """An object's members, and where it closes. Of a repeated key the last counts, as it does for hosts."""

    def skip(position: int) -> int:
        match = _BETWEEN.match(plain, position)
        return match.end() if match else position

    members, end = {}, opening + 1
    while plain[key_start := skip(end)] != "}":
        key, end = _DECODER.raw_decode(plain, key_start)
        _, end = _DECODER.raw_decode(plain, start := skip(end))
        members[key] = _Member(key_start, start, end)
    return members, key_start


def _indent(text: str, position: int) -> str:
    line = text[text.rfind("\n", 0, position) + 1 : position]
    return line[: len(line) - len(line.lstrip(" \t"))]
