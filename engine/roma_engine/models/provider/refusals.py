"""Reading what a provider refused in a request, so that it can be sent again without that.

A refusal is named by a word: a parameter, `tools`, `tool:NAME`, `json_schema`, `schema:DIGEST`, `reasoning` (what
was carried back), `chat_completions`, or `whole_replies`. A clear one holds for the model from then on. A guess
holds for one conversation, so that one odd request cannot spoil the others.
"""

import json
import re
from collections.abc import Collection
from hashlib import sha256
from typing import Any, NamedTuple

from roma_engine.models.faults import NO_TOOLS

SHORTEST_LIMIT = 256  # A smaller number in a complaint about `max_tokens` is no limit on replies.
_PLAIN = ("temperature", "reasoning_effort", "tool_choice", "stream_options")
_FORMAT = re.compile(r"response_?(format|schema|json_schema)|output_(format|config)|json|grammar|\bformat\b", re.I)
_BAD_SCHEMA = re.compile(r"(invalid|unsupported)( json)? schema|\.schema\b|schema (is too|conversion)", re.I)
_UNSUPPORTED = re.compile(
    r"support|unavailable|not (allowed|permitted|available)|unknown|unrecognized|must be|should be", re.I
)
_DEFINITION = re.compile(r"schema|parameters|declaration|tools(\[|\.)\d", re.I)
_TOOL_NUMBER = re.compile(r"(?:tools|function_?declarations)(?:\[|\.)(\d+)(?![\d\]]*\.function_?decl)", re.I)
_REASONING = re.compile(r"`?thinking`? block|reasoning_(content|details)|encrypted.content|type 'reasoning'", re.I)
_MUST_STREAM = re.compile(r"non-streaming|only supports? stream|streaming is required|must be streamed", re.I)


class Refusal(NamedTuple):
    what: str
    is_clear: bool


def schema_name(schema: dict[str, Any]) -> str:
    return "schema:" + sha256(json.dumps(schema).encode()).hexdigest()[:12]


def diagnose(complaint: str, sent: dict[str, Any], *, streamed: bool) -> Refusal | None:
    """What to do without next time. None if the complaint points at nothing that can be changed."""
    if "/v1/responses" in complaint:
        return Refusal("chat_completions", True)
    if "max_completion_tokens" in complaint and "max_tokens" in sent and _UNSUPPORTED.search(complaint):
        return Refusal("max_tokens", True)
    if not streamed and _MUST_STREAM.search(complaint):
        return Refusal("whole_replies", True)
    for name in _PLAIN:
        if name in complaint and name in sent:
            return Refusal(name, True)
    if streamed and re.search(r"\bstream(ing)?\b", complaint) and _UNSUPPORTED.search(complaint):
        return Refusal("stream", True)
    if "cache_control" in complaint:
        return Refusal("cache_control", bool(_UNSUPPORTED.search(complaint)))
    if _REASONING.search(complaint):
        return Refusal("reasoning", False)

    tools = [tool["function"]["name"] for tool in sent.get("tools", ()) if "function" in tool]
    if tool := _named_tool(complaint, tools):
        return Refusal(f"tool:{tool}", True)
    if "response_format" in sent and _FORMAT.search(_words(complaint)):
        return _format_refusal(complaint, sent["response_format"], is_certain=not tools)
    if tools and re.search(r"tool|function", complaint, re.I):
        return Refusal("tools", bool(NO_TOOLS.search(complaint)))
    if "response_format" in sent:  # Servers word this refusal in too many ways to recognise.
        return _format_refusal(complaint, sent["response_format"], is_certain=False)
    return None


def stated_reply_limit(complaint: str, asked: int) -> int | None:
    """The longest reply that the model allows, if the complaint is that more was asked for."""
    if not re.search(r"max_?(completion_|output_?)?tokens", complaint, re.I):
        return None
    numbers = [int(number) for number in re.findall(r"(?<![\w.-])\d{3,7}(?![\w-])", _words(complaint))]
    return max((number for number in numbers if SHORTEST_LIMIT <= number < asked), default=None)


def notes(refused: Collection[str], tools: Collection[str]) -> list[str]:
    """For the trace: how a request that offers these tools differs from what was meant."""
    said = []
    for what in sorted(refused):
        kind, _, name = what.partition(":")
        if kind == "tool" and name in tools:
            said.append(f"The provider refused the tool {name}, so it was left out.")
        elif what in (*_PLAIN, "tools", "json_schema", "response_format", "cache_control", "reasoning"):
            said.append(f"The provider refused `{what}`, so the request does without it.")
    return said


def _words(complaint: str) -> str:
    """Without an HTTP status, which looks like any other number."""
    return re.sub(r"""(code|status)\W{1,4}\d{3}\b""", "", complaint, flags=re.I)


def _named_tool(complaint: str, tools: list[str]) -> str | None:
    """The tool whose definition is at fault. A complaint about a call may name its tool too."""
    if not _DEFINITION.search(complaint):
        return None
    for name in tools:
        if re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", complaint):
            return name
    number = _TOOL_NUMBER.search(complaint)
    return tools[int(number[1])] if number and int(number[1]) < len(tools) else None


def _format_refusal(complaint: str, response_format: dict[str, Any], *, is_certain: bool) -> Refusal:
    """From a schema to any JSON, and from there to plain text."""
    is_unsupported = is_certain and bool(_UNSUPPORTED.search(complaint))
    if response_format["type"] != "json_schema":
        return Refusal("response_format", is_unsupported)
    if _BAD_SCHEMA.search(complaint):
        return Refusal(schema_name(response_format["json_schema"]["schema"]), is_certain)
    return Refusal("json_schema", is_unsupported)
