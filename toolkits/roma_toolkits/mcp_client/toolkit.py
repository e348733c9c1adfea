"""An MCP server as a toolkit."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup
from mcp import Client, types
from mcp.shared.exceptions import MCPError
from pydantic import JsonValue

from roma_engine import Tool, ToolContext, ToolError, Toolkit, ToolResult
from roma_toolkits.mcp_client import nested_run as chain
from roma_toolkits.mcp_client.config import Entry
from roma_toolkits.mcp_client.session.connection import Connection
from roma_toolkits.mcp_client.content import convert
from roma_toolkits.mcp_client.session.link import pages


class Server(Toolkit):
    def __init__(self, entry: Entry, tasks: TaskGroup) -> None:
        description = entry.launch.description or f"The MCP server {entry.name}."
        super().__init__(entry.name, description, secrets=entry.secrets)
        self.entry = entry
        self._connection = Connection(entry, tasks)
        self._slots = anyio.Semaphore(entry.policy.max_concurrency)
        self._listed: list[types.Tool] | None = None

    async def tools(self) -> Sequence[Tool]:
        link = await self._connection.open()
        if link.tools is not self._listed:
            self._tools = self._offer(link.tools, link.offers_resources)
            self._listed = link.tools
        return self._tools

    async def abandon(self, handle: JsonValue) -> None:
        await chain.cancel(self._connection, handle)

    async def aclose(self) -> None:
        await self._connection.aclose()

    def _offer(self, listed: list[types.Tool], offers_resources: bool) -> list[Tool]:
        chained = chain.is_roma(listed)
        tools = [
            Tool(
                tool.name,
                tool.description or tool.title or "",
                tool.input_schema,
                partial(self._run if chained and tool.name in chain.STARTERS else self._call, tool.name),
                effects="none" if tool.annotations and tool.annotations.read_only_hint else "outside",
            )
            for tool in listed
            if not (chained and tool.name in chain.RESERVED)
        ]
        if offers_resources:
            taken = {tool.name for tool in tools}
            for tool in (Tool.of(self.list_resources), Tool.of(self.read_resource)):
                tools.append(replace(tool, name=f"mcp_{tool.name}") if tool.name in taken else tool)
        policy = self.entry.policy
        allowed = [
            replace(
                tool,
                needs_approval=policy.approval == "always" or (policy.approval == "writes" and tool.effects != "none"),
                kinds=("think", "search", "code"),
            )
            for tool in tools
            if any(fnmatchcase(tool.name, pattern) for pattern in policy.include)
            and not any(fnmatchcase(tool.name, pattern) for pattern in policy.exclude)
        ]
        if tools and not allowed:
            names = ", ".join(tool.name for tool in tools[:30])
            raise ToolError(f"`include` and `exclude` leave the MCP server {self.name!r} no tool. It has: {names}.")
        return allowed

    async def _call(self, name: str, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        async with self._slots:
            reply = await self._connection.request(
                lambda client: client.call_tool(name, arguments, meta=chain.meta(context)), context
            )
        return await convert(self.name, reply.content, context, reply.structured_content, reply.is_error)

    async def _run(self, name: str, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        async with self._slots:
            return await chain.InnerRun(self._connection, context).complete(name, arguments)

    async def list_resources(self, context: ToolContext) -> ToolResult:
        """List the documents and data that this server offers, with the URI to read each by."""

        async def fetch(client: Client) -> list[str]:
            found: list[tuple[str, types.Resource | types.ResourceTemplate]] = []
            found += [(each.uri, each) for page in await pages(client.list_resources) for each in page.resources]
            with suppress(MCPError):  # Templates are optional.
                for page in await pages(client.list_resource_templates):
                    found += [(each.uri_template, each) for each in page.resource_templates]
            return [f"{uri} ({each.title or each.name}) {each.description or ''}".strip() for uri, each in found]

        async with self._slots:
            lines = await self._connection.request(fetch, context)
        return ToolResult(text="\n".join(lines) or "The server lists no resources.")

    async def read_resource(self, uri: str, context: ToolContext) -> ToolResult:
        """Read one of this server's resources by its URI. Fill in any {placeholders} of a template first."""
        async with self._slots:
            reply = await self._connection.request(
                lambda client: client.read_resource(uri, meta=chain.meta(context)), context
            )
        return await convert(self.name, reply.contents, context)
