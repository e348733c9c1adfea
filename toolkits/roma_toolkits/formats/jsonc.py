"""JSON with comments and trailing commas, as hosts write it. They become spaces, so every position and line holds."""

import json
import re
from typing import Any

_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
# Text copied from a web page is indented with no-break spaces.
_COMMENT = re.compile(rf"{_STRING}|(//[^\r\n]*|/\*[\s\S]*?\*/|\xa0+)|/\*[\s\S]*")
_TRAILING_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*[\]}}])")


def loads(text: str, **options: Any) -> Any:
    """As `json.loads`. A text with no value at all is an empty object, as it is to an editor."""
    plain = without_trailing_commas(without_comments(text))
    return json.loads(plain if plain.strip() else "{}", **options)


def without_comments(text: str) -> str:
    return _COMMENT.sub(_blank, text)


def without_trailing_commas(uncommented: str) -> str:
    return _TRAILING_COMMA.sub(_blank, uncommented)


def _blank(match: re.Match[str]) -> str:
    return re.sub(r"[^\n]", " ", match[1]) if match[1] else match[0]
