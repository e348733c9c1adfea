"""Changing one value of a JSON text that may have comments and trailing commas, and no other character of it."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from roma_toolkits.formats.jsonc import without_comments, without_trailing_commas

_BETWEEN = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


class _Member(NamedTuple):
    """Where a member's key starts in the text, and where its value starts and ends."""

    key_start: int
    start: int
    end: int


def assign(text: str, keys: Sequence[str], value: Any) -> str:
    """The text, which must be valid, with this value at the end of these keys. Missing objects are made."""
    if not without_comments(text).strip():
        text = f"{text.rstrip()}\n{{\n}}\n".lstrip()
    # Comments and trailing commas become spaces, so a position means the same in all three texts.
    uncommented = without_comments(text)
    plain = without_trailing_commas(uncommented)
    indent_unit = _indent_unit(plain)

    opening, (key, *missing_keys) = _deepest_object(plain, keys)
    for missing in reversed(missing_keys):
        value = {missing: value}

    def written(indent: str) -> str:
        return json.dumps(value, indent=indent_unit).replace("\n", f"\n{indent}")

    members, closing = _members(plain, opening)
    if member := members.get(key):
        return text[: member.start] + written(_indent(text, member.key_start)) + text[member.end :]

    outer_indent = _indent(text, opening)
    indent = outer_indent + indent_unit
    insert_at = opening + 1
    comma = ""
    if members:
        last = max(members.values())
        insert_at = last.end
        if "\n" in plain[opening : last.key_start]:
            indent = _indent(text, last.key_start)
        if "," not in uncommented[insert_at:closing]:
            comma = ","
    comments = text[insert_at:closing].rstrip()  # They stay beside the member that they follow.
    addition = f"{comma}{comments}\n{indent}{json.dumps(key)}: {written(indent)}\n{outer_indent}"
    return text[:insert_at] + addition + text[closing:]


def _deepest_object(plain: str, keys: Sequence[str]) -> tuple[int, Sequence[str]]:
    """Follow the keys through the objects that exist. Returns where the last one opens, and the keys left over."""
    opening = plain.index("{")
    while len(keys) > 1:
        members, _ = _members(plain, opening)
        member = members.get(keys[0])
        if not member or plain[member.start] != "{":
            break
        opening = member.start
        keys = keys[1:]
    return opening, keys


def _indent_unit(plain: str) -> str:
    first_indented_key = re.search(r'^([ \t]+)"', plain, re.MULTILINE)
    return first_indented_key[1] if first_indented_key else "  "


def _members(plain: str, opening: int) -> tuple[dict[str, _Member], int]:
    """An object's members, and where it closes. Of a repeated key the last counts, as it does for hosts."""

    def skip(position: int) -> int:
        match = _BETWEEN.match(plain, position)
        return match.end() if match else position

    members = {}
    position = skip(opening + 1)
    while plain[position] != "}":
        key, key_end = _DECODER.raw_decode(plain, position)
        start = skip(key_end)
        _, end = _DECODER.raw_decode(plain, start)
        members[key] = _Member(position, start, end)
        position = skip(end)
    return members, position


def _indent(text: str, position: int) -> str:
    line = text[text.rfind("\n", 0, position) + 1 : position]
    return line[: len(line) - len(line.lstrip(" \t"))]
