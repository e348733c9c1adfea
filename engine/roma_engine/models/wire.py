"""Requests in the chat-completions form that LiteLLM takes, and how to bend one that a provider refuses."""

import base64
import json
import mimetypes
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from roma_engine.models.protocol import Message, Request, without_native_tools

SHORTEST_CACHED = 4000  # Characters. Providers cache no less than about a thousand tokens.
_OPTIONAL = ("response_format", "temperature", "cache_control")


@dataclass
class Quirks:
    """What one model has refused so far. It is remembered, so that only the first calls pay for learning it."""

    without: set[str] = field(default_factory=set)
    dropped_tools: set[str] = field(default_factory=set)
    completion_tokens: bool = False

    def learn(self, complaint: str, sent: dict[str, Any]) -> bool:
        """Adapt to a refusal of the request `sent`. False if the complaint names nothing that can be changed."""
        names = [tool["function"]["name"] for tool in sent.get("tools", ())]
        place = re.search(r"(?:tools|function_?declarations)(?:\[|\.)(\d+)(?![\d\]]*\.function_?decl)", complaint, re.I)
        if named := [name for name in names if re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", complaint)]:
            self.dropped_tools.update(named)
        elif place and int(place[1]) < len(names):
            self.dropped_tools.add(names[int(place[1])])
        elif "max_completion_tokens" in complaint and "max_tokens" in sent:
            self.completion_tokens = True
        elif refused := [name for name in _OPTIONAL if name in complaint and f'"{name}"' in json.dumps(sent)]:
            self.without.update(refused)
        elif names and re.search(r"tool|function", complaint, re.I):
            self.without.add("tools")
        elif "response_format" in sent:  # Servers word this refusal in too many ways to recognise.
            self.without.add("response_format")
        else:
            return False
        return True

    def notes(self, request: Request) -> list[str]:
        dropped = [tool.name for tool in request.tools if tool.name in self.dropped_tools]
        return [f"The provider refused the tool {name}, so it was left out." for name in dropped] + [
            f"The provider refused `{name}`, so the request does without it." for name in sorted(self.without)
        ]


def arguments(request: Request, quirks: Quirks, *, temperature: float | None, mark_cache: bool) -> dict[str, Any]:
    tools = [tool for tool in request.tools if tool.name not in quirks.dropped_tools]
    if not tools or "tools" in quirks.without:
        request, tools = without_native_tools(request.model_copy(update={"tools": tools})), []
    messages = _messages(request.messages)
    if mark_cache and "cache_control" not in quirks.without:
        _mark_cache(messages)
    wanted = {
        "messages": messages,
        "max_completion_tokens" if quirks.completion_tokens else "max_tokens": request.max_tokens,
        "temperature": temperature,
        "tools": [{"type": "function", "function": tool.model_dump()} for tool in tools] or None,
        "tool_choice": "none" if tools and request.must_answer else None,
        "response_format": {"type": "json_object"} if request.wants_json and not tools else None,
    }
    return {name: value for name, value in wanted.items() if value is not None and name not in quirks.without}


def _messages(messages: list[Message]) -> list[dict[str, Any]]:
    sent: list[dict[str, Any]] = []
    for message in messages:
        entry: dict[str, Any] = {"role": message.role, "content": message.content, **(message.carry or {})}
        if message.images:
            entry["content"] = [_text(message.content), *map(_image, message.images)]
        if message.call_id:
            entry["tool_call_id"] = message.call_id
        if message.calls:
            entry["content"] = message.content or None
            entry["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": _object(call.arguments)},
                }
                for call in message.calls
            ]
        sent.append(entry)
    return sent


def _object(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else "{}"


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _image(path: str) -> dict[str, Any]:
    try:
        content = base64.b64encode(Path(path).read_bytes()).decode()
    except OSError:
        return _text(f"(The image {Path(path).name} is no longer in the workspace.)")
    return {"type": "image_url", "image_url": {"url": f"data:{mimetypes.guess_type(path)[0]};base64,{content}"}}


def _mark_cache(messages: list[dict[str, Any]]) -> None:
    """Mark what siblings share, which is all before the task, and what the next turn will repeat."""
    mark = {"cache_control": {"type": "ephemeral"}}
    if isinstance(first := messages[1]["content"], str):
        shared, tag, own = first.partition("<task>")
        if shared and len(messages[0]["content"]) + len(shared) >= SHORTEST_CACHED:
            messages[1]["content"] = [_text(shared) | mark, _text(tag + own)]
    if len(messages) > 2:
        messages[-1] |= mark
