"""Looking inside JSON, as a value or as text."""

import json
import re
from collections.abc import Iterator
from typing import Any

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


def unescape(text: str) -> str:
    """The text with JSON's escapes of letters and slashes undone, even if it is JSON within JSON, or cut short."""
    return _ESCAPES.sub(_decode, text)


def _decode(match: re.Match[str]) -> str:
    escapes = re.sub(r"\\+", r"\\", match[0])
    decoded: str = json.loads(f'"{escapes}"')
    # Half of a surrogate pair, as a cut leaves it, becomes U+FFFD.
    return decoded.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
