"""Between MCP's messages and the service: who is asking, and a result as hosts read it."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mcp import MCPError
from mcp.types import INTERNAL_ERROR, INVALID_PARAMS, CallToolResult, TextContent

from roma_engine.errors import RomaError, StoreError
from roma_server.contract.arguments import Caller
from roma_server.service.runs import State

_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


def tool_result(result: State) -> CallToolResult:
    """Some hosts read only the text, and some only the structured content."""
    text = json.dumps(result, ensure_ascii=False, separators=(",", ":"))
    if "text" in result:
        text = result["text"] + (f"\nnext_cursor: {result['next_cursor']}" if result["next_cursor"] else "")
    return CallToolResult(content=[TextContent(type="text", text=text)], structured_content=result)


def caller_of(request_context: Any) -> Caller:
    """Whom the HTTP guard admitted, or on stdio the operator, with what the request's `_meta` says."""
    request, meta = request_context.request, request_context.meta or {}
    caller: Caller = request.scope["roma.caller"] if request else Caller()
    chain = meta["roma/chain"] if isinstance(meta.get("roma/chain"), dict) else {}
    wishes = chain["limits"] if isinstance(chain.get("limits"), dict) else {}
    depths = [str(depth) for depth in (chain.get("depth"), os.environ.get("ROMA_CHAIN_DEPTH"))]
    parent = str(meta.get("traceparent") or (request and request.headers.get("traceparent")))
    return replace(
        caller,
        chain_depth=max((int(depth[:9]) for depth in depths if depth.isdecimal()), default=0),
        chain_limits={
            name: max(int(amount) if name == "max_tokens" else amount, 0)
            for name in ("max_tokens", "max_cost_usd", "max_seconds")
            if isinstance(amount := wishes.get(name), int | float) and abs(amount) < 1e18
        },
        traceparent=parent if _TRACEPARENT.fullmatch(parent) else None,
    )


@contextmanager
def protocol_errors(**data: str) -> Iterator[None]:
    """Outside a tool call, what the caller must hear of is a JSON-RPC error."""
    try:
        yield
    except RomaError as error:
        code = INTERNAL_ERROR if isinstance(error, StoreError) else INVALID_PARAMS
        raise MCPError(code, str(error), data or None) from None
