"""Tool calls written as JSON in a reply's text, which is how the host and models without native calls make them."""

import re
from typing import Any

from roma_engine.models.protocol import Call
from roma_engine.text.json_replies import Unusable, bracketed, values

AMBIGUOUS = "To call a tool, reply with only its JSON. To answer, leave that JSON out, or describe it in words."
MALFORMED = 'No tool was called. A call is complete JSON with just these two keys: {"tool": "...", "arguments": {...}}'
# An object that names a tool and starts the reply, or starts a line of it and has the key "tool".
_NEAR_MISS = re.compile(
    r'(?:\A(?:```\w*\s)?[\s\[]*+\{[^{}]{0,2000}?"(?:tool|name)"|^\{\s*"tool")\s*:\s*"[\w.-]{1,64}__', re.MULTILINE
)


def read_calls(text: str, *, wants_data: bool) -> list[Call]:
    """The calls that a reply makes. Only the text decides, so a replay finds the same ones whatever servers are up."""
    calls: list[Call] = []
    for span in bracketed(text) if '"tool"' in text else ():
        value = next(values(span), None)
        wishes = value if isinstance(value, list) else [value]
        found = [call for wish in wishes if (call := _as_call(wish))]
        # A name that is no tool's is a slip if the reply is nothing else, and otherwise just JSON in an answer.
        slip = span == text and isinstance(value, dict) and "arguments" in value and not wants_data
        if not found or len(found) < len(wishes) or not (slip or all("__" in call.name for call in found)):
            continue
        before, _, after = text.partition(span)
        own_line = not before.rpartition("\n")[2].strip() and not after.partition("\n")[0].strip(" ,`\r")
        if not own_line and after.strip(" .`\r\n") and not after.lstrip(" ,").startswith("{"):
            raise Unusable(AMBIGUOUS)  # In mid-sentence, it may be quoting what a page told it to do.
        calls += [call for call in found if call not in calls]
    if not calls and not wants_data and _NEAR_MISS.search(text):
        raise Unusable(MALFORMED)
    return calls


def _as_call(wish: Any) -> Call | None:
    if not (isinstance(wish, dict) and isinstance(wish.get("tool"), str) and wish.keys() <= {"tool", "arguments"}):
        return None
    arguments = wish.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = next((value for value in values(arguments) if isinstance(value, dict)), arguments)
    return Call(name=wish["tool"], arguments=arguments if isinstance(arguments, dict) else str(arguments))
