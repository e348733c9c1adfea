"""An MCP server as a toolkit."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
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
from roma_engine.text.strings import scrub
from roma_engine.text.validation import violation
from roma_toolkits.mcp_client import nested_run
from roma_toolkits.mcp_client.config import Entry, Policy
from roma_toolkits.mcp_client.content import convert, is_too_deep
from roma_toolkits.mcp_client.session.connection import Connection
from roma_toolkits.mcp_client.session.listing import ListedTool, Listing, pages
from roma_toolkits.mcp_client.session.results import structured_content

MAX_NAMES_SHOWN = 30
MAX_CHECKED_CHARACTERS = 100_000  # Checking a longer result against its schema would hold up other runs.


class Server(Toolkit):
    def __init__(self, entry: Entry, tasks: TaskGroup) -> None:
        description = entry.launch.description or f"The MCP server {entry.name}."
        super().__init__(entry.name, description, secrets=entry.secrets)
        self.entry = entry
        self._connection = Connection(entry, tasks)
        self._slots = anyio.Semaphore(entry.policy.max_concurrency)
        self._listed: Listing | None = None
        self._retired = False
        self._users = 0
        """The requests in flight, and the runs that have called this server and are still being worked on."""

    async def tools(self) -> Sequence[Tool]:
        if self._retired and self._listed is not None:
            return self._tools  # A list is not worth starting the process again.
        with self._in_use():
            link = await self._connection.open()
        if link.listing is not self._listed:
            self._tools = self._offer(link.listing, link.offers_resources)
            self._listed = link.listing
            self.dropped = {
                name: self.entry.redact(reason)
                for name, reason in link.listing.dropped.items()
                if not _matches(name, self.entry.policy.exclude)
            }
        return self._tools

    @property
    def revision(self) -> int:
        return self._connection.changes

    async def abandon(self, handle: JsonValue) -> None:
        with self._in_use():
            await nested_run.cancel(self._connection, handle)

    def retire(self) -> None:
        """From now on, disconnect whenever there is no user. A run that still holds this toolkit connects again."""
        self._retired = True
        self._disconnect_if_unused()

    async def aclose(self) -> None:
        await self._connection.aclose()

    async def list_resources(self, context: ToolContext) -> ToolResult:
        """List the documents and data that this server offers, with the URI to read each by."""
        async with self._turn(context):
            lines = await self._connection.request(_resource_lines, context)
        return ToolResult(text="\n".join(lines) or "The server lists no resources.")

    async def read_resource(self, uri: str, context: ToolContext) -> ToolResult:
        """Read one of this server's resources by its URI. Fill in any {placeholders} of a template first."""
        async with self._turn(context):
            reply = await self._connection.request(
                lambda client: client.read_resource(uri, meta=nested_run.meta(context)), context
            )
        return await convert(self.name, reply.contents, context)

    async def _call(self, tool: ListedTool, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        async with self._turn(context):
            reply = await self._connection.request(
                lambda client: client.call_tool(tool.name, arguments, meta=nested_run.meta(context)), context
            )
        data = await structured_content(reply)
        result = await convert(self.name, reply.content, context, data, reply.is_error)
        if tool.output_schema and not reply.is_error:
            result.text += self._misfit(data, tool.output_schema, len(result.text))
        return result

    def _misfit(self, data: Any, schema: dict[str, Any], length: int) -> str:
        """A warning if a result breaks the tool's own schema. It is still the only record of what the call did."""
        if data is None:
            return "\n[The tool promises structured content, but sent none.]"
        if length > MAX_CHECKED_CHARACTERS or is_too_deep(data):
            return ""
        problem = violation(scrub(data, self.secrets), schema)
        return f"\n[This result breaks the tool's own output schema {problem}]" if problem else ""

    async def _run_nested(self, tool: ListedTool, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        async with self._turn(context):
            return await nested_run.InnerRun(self._connection, context).complete(tool.name, arguments)

    @asynccontextmanager
    async def _turn(self, context: ToolContext) -> AsyncIterator[None]:
        """Wait for one of the server's `max_concurrency` slots."""
        self._keep_for_run(context)
        with self._in_use():
            async with self._slots:
                yield

    def _keep_for_run(self, context: ToolContext) -> None:
        """Count the run as a user until work on it stops, since its next call may need state that this one leaves."""
        called: set[Server] = context.state.setdefault("mcp servers", set())
        if self in called:
            return
        called.add(self)
        self._users += 1

        async def release() -> None:
            self._release()

        context.on_close(release)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._release()

    def _release(self) -> None:
        self._users -= 1
        self._disconnect_if_unused()

    def _disconnect_if_unused(self) -> None:
        if self._retired and not self._users:
            self._connection.disconnect()

    def _offer(self, listing: Listing, offers_resources: bool) -> list[Tool]:
        """The tools that leaves may use."""
        tools = self._own_tools(list(listing.tools.values()))
        if offers_resources:
            tools += self._resource_tools(taken={tool.name for tool in tools})
        policy = self.entry.policy
        allowed = [tool for tool in tools if _is_allowed(tool, policy)]
        if tools and not allowed:
            names = ", ".join(tool.name for tool in tools[:MAX_NAMES_SHOWN])
            raise ToolError(f"`include` and `exclude` leave the MCP server {self.name!r} no tool. It has: {names}.")
        return [
            replace(tool, needs_approval=_needs_approval(tool, policy), kinds=("think", "search", "code"))
            for tool in allowed
        ]

    def _own_tools(self, listed: list[ListedTool]) -> list[Tool]:
        is_roma = nested_run.is_roma(listed)
        tools = []
        for tool in listed:
            if is_roma and tool.name in nested_run.RESERVED:
                continue
            starts_run = is_roma and tool.name in nested_run.STARTERS
            call = partial(self._run_nested if starts_run else self._call, tool)
            only_reads = tool.read_only or _matches(tool.name, self.entry.policy.read_only)
            tools.append(Tool(tool.name, tool.description, tool.parameters, call, "none" if only_reads else "outside"))
        return tools

    def _resource_tools(self, taken: set[str]) -> Iterator[Tool]:
        for tool in (Tool.of(self.list_resources), Tool.of(self.read_resource)):
            yield replace(tool, name=f"mcp_{tool.name}") if tool.name in taken else tool


def _is_allowed(tool: Tool, policy: Policy) -> bool:
    return _matches(tool.name, policy.include) and not _matches(tool.name, policy.exclude)


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _needs_approval(tool: Tool, policy: Policy) -> bool:
    if policy.approval == "writes":
        return tool.effects != "none"
    return policy.approval == "always"


async def _resource_lines(client: Client) -> list[str]:
    lines = []
    found, fault = await pages(client.list_resources)
    for page in found:
        lines += [_resource_line(resource.uri, resource) for resource in page.resources]
    if fault:
        lines.append(f"[{fault}]")
    with suppress(MCPError):  # Templates are optional.
        template_pages, fault = await pages(client.list_resource_templates)
        for templates in template_pages:
            lines += [_resource_line(template.uri_template, template) for template in templates.resource_templates]
        if fault:
            lines.append(f"[{fault}]")
    return list(dict.fromkeys(lines))


def _resource_line(uri: str, resource: types.Resource | types.ResourceTemplate) -> str:
    return f"{uri} ({resource.title or resource.name}) {resource.description or ''}".strip()
