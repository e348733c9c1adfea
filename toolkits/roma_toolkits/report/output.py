"""What every writer of a file shares."""

import re
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Literal, NamedTuple

from roma_engine import Source, ToolError

Paper = Literal["a4", "letter"]

ACCENT = "1F3A5F"
MUTED = "5B6573"
LINK = "1A5FB4"
RULE = "C9CFD8"
TINT = "F2F4F7"

_NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


class Output(NamedTuple):
    content: bytes
    notes: Sequence[str] = ()
    """What the file's author should know, such as text that could not be shown."""
    sources: Sequence[Source] = ()


def printable(text: str) -> str:
    """The text with its control characters spelled out, as JSON spells them."""
    return _NOT_IN_XML.sub(lambda match: f"\\u{ord(match[0]):04x}", text.replace("\r\n", "\n"))


def require_extra(purpose: str, alternative: str) -> None:
    if not (find_spec("typst") and find_spec("vl_convert")):
        raise ToolError(f"{purpose} needs the `reports` extra: install roma-mcp[reports]. {alternative}")
