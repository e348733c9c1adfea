"""Getting a tool call's result: through a task where the server demands one, and with its sound parts kept."""

import json
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
from mcp import Client, types
from mcp.shared.exceptions import MCPError
from pydantic import ConfigDict, TypeAdapter, ValidationError

from roma_toolkits.mcp_client.session.frames import MalformedReply

CANCEL_SECONDS = 1
LARGE_CHARACTERS = 100_000  # Longer structured content is parsed in a thread, so that other runs go on.
_DATA = "roma/data"
"""Structured content passes by the SDK as text, under this key of `_meta`. It refuses an array, or deep nesting."""

_BLOCK: TypeAdapter[types.ContentBlock] = TypeAdapter(types.ContentBlock)
_USED_FIELDS = ("type", "text", "data", "mimeType", "resource", "uri", "name", "title", "description")
_ENVELOPE = ("content", "structuredContent", "isError", "resultType", "_meta")


class _AnyResult(types.Result):
    model_config = ConfigDict(extra="allow")


async def await_task(client: Client, created: dict[str, Any]) -> dict[str, Any]:
    """The result of the task that a call created. The task is cancelled if the wait is."""
    task = created.get("task")
    if not isinstance(task, dict):
        return created  # The server did the work at once.
    if not isinstance(task.get("taskId"), str):
        raise MalformedReply("it started a task, but gave no taskId.")
    fetch = types.GetTaskPayloadRequest(params=types.GetTaskPayloadRequestParams(task_id=task["taskId"]))
    cancel = types.CancelTaskRequest(params=types.CancelTaskRequestParams(task_id=task["taskId"]))
    try:
        result = await client.session.send_request(fetch, _AnyResult)  # The reply comes when the task has ended.
    except anyio.get_cancelled_exc_class():
        with anyio.move_on_after(CANCEL_SECONDS, shield=True), suppress(MCPError):
            await client.session.send_request(cancel, _AnyResult)
        raise
    return result.model_extra or {}


def mend(result: dict[str, Any]) -> dict[str, Any]:
    """A result that the SDK accepts. The call has been made, so whatever the server said of it is kept, as text."""
    if result.get("resultType") == "input_required":
        return result
    content = result.get("content") or []
    blocks = [_block(block) for block in (content if isinstance(content, list) else [content])]
    mended = {"resultType": "complete", "content": blocks, "isError": result.get("isError") in (True, "true")}
    structured = result.get("structuredContent")
    mended["_meta"] = {_DATA: json.dumps(structured)}
    others = {name: value for name, value in result.items() if name not in _ENVELOPE}
    if others and not blocks and structured is None:
        blocks.append(_malformed("The result has no `content`", others))
        mended["isError"] = mended["isError"] or bool(others.get("error"))
    return mended


async def structured_content(result: types.CallToolResult) -> Any:
    text = (result.meta or {})[_DATA]
    # Without a hook in Python, the parser would keep the interpreter's lock from start to end.
    parse = partial(json.loads, text, parse_constant=lambda _: None, object_hook=lambda value: value)
    if len(text) < LARGE_CHARACTERS:
        return parse()
    with anyio.CancelScope(shield=True):  # The call has been made, so its result must not be lost.
        return await anyio.to_thread.run_sync(parse)


def _block(block: Any) -> dict[str, Any]:
    if isinstance(block, str):
        return _text(block)
    if isinstance(block, dict):
        with suppress(ValidationError):
            used = {name: block[name] for name in _USED_FIELDS if name in block}
            return _BLOCK.validate_python(used).model_dump(by_alias=True, exclude_none=True)
    return _malformed("This part of the result is not valid MCP content", block)


def _malformed(fault: str, value: Any) -> dict[str, Any]:
    return _text(f"[{fault}. The server sent:] {json.dumps(value, ensure_ascii=False)}")


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}
