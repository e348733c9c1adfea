"""A server built on the MCP SDK, which speaks both eras. As a script it serves stdio."""

from typing import Annotated

import anyio
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.types import ToolAnnotations
from pydantic import BaseModel

READ_ONLY = ToolAnnotations(read_only_hint=True)


class Colour(BaseModel):
    colour: str


def ask_colour() -> Elicit[Colour]:
    return Elicit("Which colour?", Colour)


def build(**options):
    server = MCPServer("modern", log_level="CRITICAL", **options)

    @server.tool(annotations=READ_ONLY)
    async def echo(text: str, times: int = 1) -> str:
        return text * times

    @server.tool(annotations=READ_ONLY)
    async def era(context: Context) -> str:
        return context.request_context.protocol_version

    @server.tool()
    async def paint(choice: Annotated[Colour, Resolve(ask_colour)]) -> str:
        return f"painted {choice.colour}"

    @server.tool()
    async def hang() -> str:
        await anyio.sleep(60)
        return "woke"

    @server.resource("note://plans", description="What we mean to do.")
    def plans() -> str:
        return "Plant trees."

    @server.resource("blob://{name}", mime_type="application/pdf")
    def blob(name: str) -> bytes:
        return b"%PDF " + name.encode()

    return server


if __name__ == "__main__":
    build().run()
