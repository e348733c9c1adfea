"""Tool calls written as JSON in a reply's text, which is how the host and models without native calls make them."""

import re
from typing import Any

from roma_engine.models.protocol import Call
from roma_engine.text.json_replies import Unusable, bracketed, first_object, values

AMBIGUOUS = "To call a tool, reply with only its JSON. To answer, leave that JSON out, or describe it in words."
MALFORMED = 'No tool was called. A call is complete JSON with just these two keys: {"tool": "...", "arguments": {...}}'
# An object that names a tool and starts the reply, or starts a line of it and has the key "tool".
_NEAR_MISS = re.compile(
    r'(?:\A(?:```\w*\s)?[\s\[]*+\{[^{}]{0,2000}?"(?:tool|name)"|^\{\s*"tool")\s*:\s*"[\w.-]{1,64}__', re.MULTILINE
)


def read_calls(text: str, *, wants_data: bool) -> list[Call]:
    """The calls that a reply makes. Only the text decides, so a replay finds the same ones whatever servers are up."""
    calls: list[Call] = []
    spans = bracketed(text) if '"tool"' in text else ()
    for span in spans:
        found = _calls_in(span, is_whole_reply=span == text and not wants_data)
        if found and _is_in_mid_sentence(span, text):
            raise Unusable(AMBIGUOUS)  # It may be quoting what a page told it to do.
        calls += [call for call in found if call not in calls]
    if not calls and not wants_data and _NEAR_MISS.search(text):
        raise Unusable(MALFORMED)
    return calls


def _calls_in(span: str, *, is_whole_reply: bool) -> list[Call]:
    """The calls, if the span is one call or a list of nothing but calls."""
    value = next(values(span), None)
    entries = value if isinstance(value, list) else [value]
    if not all(map(_is_call, entries)):
        return []
    calls = [_as_call(entry) for entry in entries]
    if all("__" in call.name for call in calls):
        return calls
    # A name that cannot be a tool's is a slip if the reply is nothing else, and otherwise just JSON in an answer.
    is_slip = is_whole_reply and isinstance(value, dict) and "arguments" in value
    return calls if is_slip else []


def _is_in_mid_sentence(span: str, text: str) -> bool:
    before, _, after = text.partition(span)
    starts_line = not before.rpartition("\n")[2].strip()
    ends_line = not after.partition("\n")[0].strip(" ,`\r")
    ends_reply = not after.strip(" .`\r\n")
    precedes_another = after.lstrip(" ,").startswith("{")
    return not ((starts_line and ends_line) or ends_reply or precedes_another)


def _is_call(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("tool"), str) and entry.keys() <= {"tool", "arguments"}


def _as_call(entry: Any) -> Call:
    arguments = entry.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = first_object(arguments)
    return Call(name=entry["tool"], arguments=arguments if isinstance(arguments, dict) else str(arguments))
