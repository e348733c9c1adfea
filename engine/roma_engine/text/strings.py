"""Keeping text as text: free of secrets, storable, and unable to pose as part of a prompt."""

import json
import re
import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any
from urllib.parse import quote

SHORTEST_SECRET = 8  # Anything shorter is a placeholder such as "none", and would match ordinary words.
LONGEST_LABEL = 300
_TASK_TAG = re.compile(r"<(?=\s*/?\s*task\b)", re.IGNORECASE)
_KEY_CHARACTERS = string.ascii_letters + string.digits + "_-+/=.~%"
_SURROGATE = re.compile("[\ud800-\udfff]")


def scrub(value: Any, secrets: Iterable[str] = ()) -> Any:
    """A JSON value without the secrets, and without halves of characters, which UTF-8 cannot hold."""
    longest_first = _forms(secrets)

    def clean(item: Any) -> Any:
        if isinstance(item, str):
            for form in longest_first:
                item = item.replace(form, "[secret]")
            return item if item.isascii() else _SURROGATE.sub("\ufffd", item)
        if isinstance(item, dict):
            return {clean(key): clean(inner) for key, inner in item.items()}
        return [clean(inner) for inner in item] if isinstance(item, list) else item

    return clean(value)


def mask(secrets: Iterable[str], text: str) -> str:
    """The text without the secrets. One that spans lines leaves its line ends, so that line numbers hold."""
    for form in _forms(secrets):
        text = text.replace(form, "[secret]" + "\n" * form.count("\n"))
    return text


def _forms(secrets: Iterable[str]) -> list[str]:
    """Every spelling of the secrets, the longest first."""
    forms = {form for secret in secrets if len(secret) >= SHORTEST_SECRET for form in _spellings(secret)}
    return sorted(forms, key=len, reverse=True)


@cache
def _spellings(secret: str) -> tuple[str, ...]:
    return secret, quote(secret, safe="", errors="replace"), json.dumps(secret)[1:-1]


def defuse(text: str) -> str:
    """The text with no `<task>` tag, which a prompt has exactly once."""
    return _TASK_TAG.sub("&lt;", text)


def tagged(tag: str, body: str, label: str = "") -> str:
    """A section of a prompt, which its body can neither close nor pass off as the task."""
    body = defuse(body).replace(f"</{tag}", f"&lt;/{tag}")
    if tag == "task":
        return f"<task>{body}</task>"
    if not label:
        return f"<{tag}>\n{body}\n</{tag}>"
    quoted = json.dumps(shorten(label, LONGEST_LABEL), ensure_ascii=False).replace("<", "&lt;")
    return f"<{tag} of={quoted}>\n{body}\n</{tag}>"


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: max(length - 1, 0)] + "…"


def excerpt(text: str, length: int, *, from_end: bool = False) -> str:
    """For a text that is masked only later. The cut drops a word that it would split, since that may be a key."""
    if len(text) <= length:
        return text
    if from_end:
        return "…" + text[-length + 1 :].lstrip(_KEY_CHARACTERS)
    return text[: length - 1].rstrip(_KEY_CHARACTERS) + "…"


def size(value: Any) -> int:
    """Characters as JSON."""
    return len(json.dumps(value, ensure_ascii=False))


def size_in_bytes(value: Any) -> int:
    """As JSON in UTF-8. Unlike characters, bytes follow tokens about equally in every script."""
    return len(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def head(text: str, room: int, measure: Callable[[str], int] = size) -> str:
    """A start of the text whose JSON takes at most `room`, or close to all of it."""
    text = text[: max(room, 0)]
    while text and (taken := measure(text) - measure("")) > room:
        text = text[: len(text) * room // taken]
    return text


def pieces(text: str, room: int, measure: Callable[[str], int] = size) -> Iterator[str]:
    """The text in pieces whose JSON takes at most `room`. Each ends a paragraph or a line where it can."""
    position = 0
    while position < len(text):
        piece = head(text[position : position + room], room, measure) or text[position]
        if position + len(piece) < len(text):
            for separator in ("\n\n", "\n", " "):
                end = piece.rfind(separator)
                if end > len(piece) // 2:
                    piece = piece[: end + len(separator)]
                    break
        yield piece
        position += len(piece)


def fair_share(sizes: Sequence[int], room: int) -> int:
    """The largest cap under which all fit: short ones stay whole, and long ones share the rest."""
    for index, length in enumerate(sorted(sizes)):
        cap = room // (len(sizes) - index)
        if length > cap:
            return max(cap, 0)
        room -= length
    return max(sizes, default=0)
