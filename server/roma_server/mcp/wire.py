"""Between MCP's messages and the service: who is asking, and a result as hosts read it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mcp import MCPError
from mcp.server.context import ServerRequestContext
from mcp.types import INTERNAL_ERROR, INVALID_PARAMS, CallToolResult, TextContent

from roma_engine.errors import RomaError, StoreError
from roma_server.contract.caller import Caller, caller_of_request
from roma_server.service.runs import State


def tool_result(result: State) -> CallToolResult:
    """Some hosts read only the text, and some only the structured content."""
    text = json.dumps(result, ensure_ascii=False, separators=(",", ":"))
    if "text" in result:
        text = result["text"] + (f"\nnext_cursor: {result['next_cursor']}" if result["next_cursor"] else "")
    return CallToolResult(content=[TextContent(type="text", text=text)], structured_content=result)


def caller_of(request: ServerRequestContext[Any, Any]) -> Caller:
    return caller_of_request(request.request, request.meta)


@contextmanager
def protocol_errors(**data: str) -> Iterator[None]:
    """Outside a tool call, what the caller must hear of is a JSON-RPC error."""
    try:
        yield
    except RomaError as error:
        code = INTERNAL_ERROR if isinstance(error, StoreError) else INVALID_PARAMS
        raise MCPError(code, str(error), data or None) from None
