"""Every place where the server reaches past the MCP SDK's public interface.

tests/server/mcp/test_sdk.py fails when a new SDK moves one of these.
"""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any

from mcp.server.context import ServerRequestContext
from mcp.server.mcpserver import MCPServer
from mcp.types import NotificationParams, RequestParams

_TRACING_MIDDLEWARE = "OpenTelemetryMiddleware"  # By name, since the class is in a private module.


def remove_tracing(server: MCPServer[Any]) -> None:
    """Stop the SDK from opening a span for each request."""
    server.middleware[:] = [layer for layer in server.middleware if type(layer).__name__ != _TRACING_MIDDLEWARE]


def handle(
    server: MCPServer[Any], method: str, params: type[RequestParams], handler: Callable[..., Awaitable[Any]]
) -> None:
    """Replace a method's handler with one that gets the request, and so knows who is asking."""
    server._lowlevel_server.add_request_handler(method, params, handler)


def listen(server: MCPServer[Any], method: str, handler: Callable[..., Awaitable[None]]) -> None:
    """Hear of a notification from the host."""
    server._lowlevel_server.add_notification_handler(method, NotificationParams, handler)


def session_state(request: ServerRequestContext[Any, Any]) -> dict[str, Any]:
    """A dict that lasts as long as the request's session."""
    return request.session._connection.state


def session_exit_stack(request: ServerRequestContext[Any, Any]) -> AsyncExitStack:
    """A stack that is closed when the request's session ends."""
    return request.session._connection.exit_stack
