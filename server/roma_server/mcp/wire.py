"""Between MCP's messages and the service: who is asking, and a result as hosts read it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mcp import MCPError
from mcp.server.context import ServerRequestContext
from mcp.types import INTERNAL_ERROR, INVALID_PARAMS, CallToolResult, TextContent

from roma_engine.errors import RomaError, StoreError
from roma_engine.storage.records import RunRecord
from roma_server.contract.caller import Caller, caller_of_request
from roma_server.contract.results import Json

RequestContext = ServerRequestContext[Any, Any]
PROTOCOL_2026 = "2026-07-28"  # The first revision without sessions. Versions are dates, so they compare as text.


def tool_result(result: Json) -> CallToolResult:
    """Some hosts read only the text, and some only the structured content."""
    return CallToolResult(content=[TextContent(type="text", text=_as_text(result))], structured_content=result)


def _as_text(result: Json) -> str:
    if "text" not in result:
        return json.dumps(result, ensure_ascii=False, separators=(",", ":"))
    if result["next_cursor"]:
        return f"{result['text']}\nnext_cursor: {result['next_cursor']}"
    return str(result["text"])


def progress_message(run: RunRecord) -> str:
    return f"{run.done} of {run.nodes} nodes done ({run.id})"


def caller_of(request: RequestContext) -> Caller:
    is_another_roma = "roma/chain" in (request.meta or {})
    return replace(caller_of_request(request.request, request.meta), is_host=not is_another_roma)


@contextmanager
def protocol_errors(**data: str) -> Iterator[None]:
    """Outside a tool call, what the caller must hear of is a JSON-RPC error."""
    try:
        yield
    except RomaError as error:
        code = INTERNAL_ERROR if isinstance(error, StoreError) else INVALID_PARAMS
        raise MCPError(code, str(error), data or None) from None
