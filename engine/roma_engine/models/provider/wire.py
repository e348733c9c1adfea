"""Requests in the chat-completions form that LiteLLM takes."""

import json
from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

from roma_engine.models.protocol import Call, Message, Request, without_native_tools
from roma_engine.models.provider import images, refusals
from roma_engine.models.provider.formats import Format, format_for
from roma_engine.models.provider.routes import Route

SHORTEST_CACHED = 4000  # Characters. Providers cache no less than about a thousand tokens.
MEMO = "roma"
"""Our own entry in a reply's `carry`, never sent: the `model` that wrote the rest, the `prefix` that it followed,
and what was `refused` in this conversation."""

Parts = Mapping[str, dict[str, Any]]
"""For the path of each image, the part of a message that shows it."""


@dataclass
class Written:
    """A request as one route is to get it."""

    parameters: dict[str, Any]
    format: Format | None = None
    prefix: str = ""
    """A digest of the prompt, where reasoning is bound to it."""
    notes: list[str] = field(default_factory=list)


def refused_earlier(request: Request, model: str) -> set[str]:
    """What this model refused in the conversation's earlier turns."""
    memos = [_memo(message) for message in request.messages]
    return {what for memo in memos if memo.get("model") == model for what in memo.get("refused", ())}


def write(request: Request, route: Route, refused: Collection[str]) -> Written:
    settings = route.settings
    written = Written({}, notes=refusals.notes(refused, [tool.name for tool in request.tools]))
    tools = [tool for tool in request.tools if f"tool:{tool.name}" not in refused]
    is_native = bool(tools) and route.takes_tools and "tools" not in refused
    may_call = bool(tools) and not request.must_answer
    if not is_native:
        request = without_native_tools(request.model_copy(update={"tools": tools}))
    if tools and not route.takes_tools:
        written.notes.append("The model has no native tool calls, so the tools were described in the prompt.")
    if not is_native or (request.must_answer and not route.forbids_calls):
        tools = []

    definitions = [{"type": "function", "function": tool.model_dump()} for tool in tools]
    shown = _images(request.messages, route, written.notes)
    messages, written.prefix = _messages(request.messages, shown, definitions, route, refused)
    if route.marks_cache and "cache_control" not in refused:
        _mark_cache(messages)
    parameters: dict[str, Any] = {"messages": messages, "temperature": settings.temperature}
    parameters["max_completion_tokens" if "max_tokens" in refused else "max_tokens"] = request.max_tokens
    if tools:
        parameters["tools"] = definitions
        parameters["tool_choice"] = "none" if request.must_answer else None
    if settings.reasoning_effort and not route.takes_effort:
        written.notes.append("The model takes no `reasoning_effort`, so the request does without it.")
    elif request.role != "probe":
        parameters["reasoning_effort"] = settings.reasoning_effort

    if not may_call or (is_native and route.takes_schema_with_tools):
        written.format = _format(request, route, refused, written.notes)
    if written.format:
        parameters["response_format"] = deepcopy(written.format.parameter)  # LiteLLM changes schemas in place.
    elif request.wants_json and not (tools or may_call):
        parameters["response_format"] = {"type": "json_object"}

    left_out = set(refused) - {"max_tokens"}
    written.parameters = {
        name: value for name, value in parameters.items() if value is not None and name not in left_out
    }
    return written


def merged(*arguments: Mapping[str, Any]) -> dict[str, Any]:
    """LiteLLM's arguments, of which the later win. Their `extra_body` tables are pooled."""
    whole: dict[str, Any] = {}
    for part in arguments:
        for name, value in part.items():
            is_pooled = name == "extra_body" and name in whole and isinstance(value, dict)
            whole[name] = whole[name] | value if is_pooled else value
    return whole


def _format(request: Request, route: Route, refused: Collection[str], notes: list[str]) -> Format | None:
    if (
        request.reply_schema is None
        or route.dialect is None
        or "json_schema" in refused
        or "response_format" in refused
    ):
        return None
    chosen = format_for(request.reply_schema, route.dialect)
    if chosen is None or refusals.schema_name(chosen.schema) in refused:
        notes.append("The provider cannot enforce this reply's schema, so the reply is only checked afterwards.")
        return None
    return chosen


def _memo(message: Message) -> dict[str, Any]:
    return dict((message.carry or {}).get(MEMO, {}))


def _messages(
    messages: list[Message], shown: Parts, tools: list[dict[str, Any]], route: Route, refused: Collection[str]
) -> tuple[list[dict[str, Any]], str]:
    """The messages, and their digest if reasoning is bound to it. Reasoning goes back only where it is valid."""
    digest = sha256(json.dumps(tools).encode()) if route.binds_reasoning else None
    entries = []
    for message in messages:
        memo = _memo(message)
        is_own = memo.get("model", route.name) == route.name
        is_in_place = digest is None or memo.get("prefix") == digest.hexdigest()
        entry = _message(message, shown, with_carry=is_own)
        if digest:
            digest.update(json.dumps(entry, sort_keys=True).encode())
        if message.carry and is_own and is_in_place and "reasoning" not in refused:
            entry |= {name: deepcopy(value) for name, value in message.carry.items() if name != MEMO}
        entries.append(entry)
    return entries, digest.hexdigest() if digest else ""


def _message(message: Message, shown: Parts, *, with_carry: bool) -> dict[str, Any]:
    entry: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.images:
        entry["content"] = [_text(message.content), *(dict(shown[path]) for path in message.images)]
    if message.call_id:
        entry["tool_call_id"] = message.call_id
    if message.calls:
        entry["content"] = message.content or None
        entry["tool_calls"] = [_call(call, with_carry=with_carry) for call in message.calls]
    return entry


def _call(call: Call, *, with_carry: bool) -> dict[str, Any]:
    entry = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _object(call.arguments)}}
    return entry | deepcopy(call.carry) if with_carry and call.carry else entry


def _object(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else "{}"


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _images(messages: list[Message], route: Route, notes: list[str]) -> Parts:
    paths = [path for message in messages for path in message.images or ()]
    parts = {}
    for path in dict.fromkeys(paths):
        name = Path(path).name
        try:
            image = images.encode(Path(path), route.image_limits, len(paths))
        except OSError:
            parts[path] = _text(f"(The image {name} is no longer in the workspace.)")
            continue
        parts[path] = {"type": "image_url", "image_url": {"url": image.url}}
        if image.was_scaled:
            notes.append(f"The image {name} is over the provider's limits, so it was scaled down.")
    return parts


def _mark_cache(messages: list[dict[str, Any]]) -> None:
    """Mark what siblings share, which is all before the task, and what the next turn will repeat."""
    mark = {"cache_control": {"type": "ephemeral"}}
    if isinstance(first := messages[1]["content"], str):
        shared, tag, own = first.partition("<task>")
        if shared and len(messages[0]["content"]) + len(shared) >= SHORTEST_CACHED:
            messages[1]["content"] = [_text(shared) | mark, _text(tag + own)]
    if len(messages) > 2:
        messages[-1] |= mark
