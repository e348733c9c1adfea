"""The private parts of the SDK that roma_server.mcp.sdk uses. After an upgrade, a failure here says what moved."""

from mcp import Client, types
from mcp.server.mcpserver import MCPServer

from roma_server.mcp import sdk


def test_the_tracing_middleware_is_found_and_nothing_else_is_removed():
    server = MCPServer("test")
    before = list(server.middleware)
    sdk.remove_tracing(server)
    [removed] = [layer for layer in before if layer not in server.middleware]
    assert "otel" in type(removed).__module__


async def test_a_handler_can_be_replaced_and_can_keep_state_until_its_session_ends():
    server = MCPServer("test")
    ended = []

    async def count_requests(request, params):
        state = sdk.session_state(request)
        state["count"] = state.get("count", 0) + 1
        sdk.session_exit_stack(request).callback(ended.append, state["count"])
        return types.ListResourcesResult(resources=[], next_cursor=str(state["count"]))

    sdk.handle(server, "resources/list", types.PaginatedRequestParams, count_requests)
    async with Client(server, mode="legacy") as client:
        assert (await client.list_resources()).next_cursor == "1"
        assert (await client.list_resources(cursor="1")).next_cursor == "2"
        assert ended == []
    assert ended == [2, 1]
