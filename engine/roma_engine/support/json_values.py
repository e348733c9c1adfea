"""Looking inside JSON, as a value or as text."""

import json
import re
from collections.abc import Iterator
from hashlib import sha256
from typing import Any

MOST_LEVELS = 100  # A stored step is read back with up to 200, and wraps its values in a few of its own.
TOO_DEEP = f"is nested more than {MOST_LEVELS} levels deep"

# Each level of JSON within JSON doubles the backslashes.
_ESCAPES = re.compile(r"(?:\\{1,4}(?:u[0-9a-fA-F]{4}|/))+")


def scalars(value: Any) -> Iterator[Any]:
    """Every string, number and boolean in a value, in order. Keys and nulls are left out."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from scalars(item)
    elif value is not None:
        yield value


def nested_values(value: Any) -> Iterator[tuple[Any, int]]:
    """The value and all that it holds, each with its depth. There is no recursion, so any depth can be walked."""
    waiting = [(value, 0)]
    while waiting:
        value, depth = waiting.pop()
        yield value, depth
        if isinstance(value, dict):
            waiting += [(inner, depth + 1) for inner in value.values()]
        elif isinstance(value, list):
            waiting += [(inner, depth + 1) for inner in value]


def is_too_deep(value: Any) -> bool:
    return any(depth > MOST_LEVELS for _, depth in nested_values(value))


def call_key(name: str, arguments: object) -> str:
    """The same for identical calls. It is part of stored step paths."""
    return sha256(json.dumps([name, arguments], sort_keys=True).encode()).hexdigest()[:12]


def unescape(text: str) -> str:
    """The text with JSON's escapes of letters and slashes undone, even if it is JSON within JSON, or cut short."""
    return _ESCAPES.sub(_decode, text)


def _decode(match: re.Match[str]) -> str:
    escapes = re.sub(r"\\+", r"\\", match[0])
    decoded: str = json.loads(f'"{escapes}"')
    # Half of a surrogate pair, as a cut leaves it, becomes U+FFFD.
    return decoded.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
