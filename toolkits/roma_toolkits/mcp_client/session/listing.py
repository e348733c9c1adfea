"""A server's list of tools, read entry by entry, so that a flawed entry costs only itself."""

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.shared.inbound import find_invalid_x_mcp_header

from roma_engine.text.tool_schemas import Schema, expand, expand_parameters
from roma_toolkits.mcp_client.session.frames import MalformedReply

MAX_PAGES = 1000
FIRST_MODERN_VERSION = "2026-07-28"
_ENTRIES = "roma/entries"

Page = TypeVar("Page", bound=types.PaginatedResult)


@dataclass(frozen=True)
class ListedTool:
    name: str
    description: str
    parameters: Schema
    output_schema: Schema | None
    read_only: bool
    needs_task: bool


@dataclass
class Listing:
    tools: dict[str, ListedTool] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    """Why each other entry is left out."""


class _Unusable(Exception):
    pass


def is_modern(client: Client) -> bool:
    return client.protocol_version >= FIRST_MODERN_VERSION


async def pages(fetch: Callable[..., Awaitable[Page]]) -> tuple[list[Page], str]:
    """The pages of a list, and why it is not whole, if it is not. A cursor that comes twice ends it."""
    found = [await fetch()]
    seen = set()
    while (cursor := found[-1].next_cursor) is not None and cursor not in seen:
        if len(found) == MAX_PAGES:
            return found, f"The list goes on past {MAX_PAGES:,} pages."
        seen.add(cursor)
        try:
            found.append(await fetch(cursor=cursor))
        except ConnectionClosedError:
            raise
        except MCPError as error:
            if not cursor:
                break  # An empty cursor is a valid one, yet some servers mean the end by it.
            return found, f"Page {len(found) + 1} of the list failed: {error.message}"
    return found, ""


def set_entries_aside(page: dict[str, Any]) -> dict[str, Any]:
    """A page that the SDK accepts. It would refuse a whole page for one flaw, so the entries pass by it as text.

    It is given only what it needs itself: which arguments it must repeat in HTTP headers.
    """
    entries = page.get("tools") or []
    if not isinstance(entries, list):
        raise MalformedReply("its `tools` is not a list.")
    with_headers = []
    for entry in entries:
        properties = _field(entry, "inputSchema", "properties")
        if isinstance(_field(entry, "name"), str) and isinstance(properties, dict):
            headers = {name: schema for name, schema in properties.items() if '"x-mcp-header"' in json.dumps(schema)}
            sound = {name: schema for name, schema in headers.items() if isinstance(schema, dict)}
            if sound:
                with_headers.append({"name": entry["name"], "inputSchema": {"type": "object", "properties": sound}})
    cursor = page.get("nextCursor")
    return {
        "resultType": "complete",
        "ttlMs": 0,
        "cacheScope": "private",
        "tools": with_headers,
        "nextCursor": None if cursor is None else str(cursor),
        "_meta": {_ENTRIES: json.dumps(entries)},
    }


async def list_tools(client: Client, mask: Callable[[str], str]) -> Listing:
    try:
        found, fault = await pages(client.list_tools)
    except MCPError:
        if client.server_capabilities.tools is not None:
            raise
        return Listing()
    listing = Listing()
    entries = [entry for page in found for entry in json.loads((page.meta or {})[_ENTRIES])]
    for number, entry in enumerate(entries, 1):
        name = _field(entry, "name")
        if not isinstance(name, str) or not name.strip():
            listing.dropped[f"entry {number}"] = "It has no name."
            continue
        try:
            _add(listing, _read(entry, client, mask))
        except _Unusable as error:
            listing.dropped[name] = str(error)
    if fault:
        listing.dropped["later tools"] = fault
    return listing


def _add(listing: Listing, tool: ListedTool) -> None:
    first = listing.tools.setdefault(tool.name, tool)
    if first != tool:
        # Nobody knows which of the two the server runs, so it needs consent if either does.
        listing.tools[tool.name] = replace(first, read_only=first.read_only and tool.read_only)
        listing.dropped[f"{tool.name} (again)"] = "Two different tools have this name. The first is offered."


def _read(entry: dict[str, Any], client: Client, mask: Callable[[str], str]) -> ListedTool:
    visibility = _field(entry, "_meta", "ui", "visibility")
    if isinstance(visibility, list) and "model" not in visibility:
        raise _Unusable("The server keeps it for its own app, and hides it from models.")

    needs_task = _field(entry, "execution", "taskSupport") == "required"
    capabilities = client.server_capabilities.model_dump()
    if needs_task and _field(capabilities, "tasks", "requests", "tools", "call") is None:
        raise _Unusable("It must be called as a task, but the server does not declare that it takes tasks.")

    schema = _input_schema(entry)
    if is_modern(client) and (fault := find_invalid_x_mcp_header(schema)):
        raise _Unusable(f"Its x-mcp-header is not valid: {fault}")

    texts = [entry.get("description"), entry.get("title")]
    output_schema = entry.get("outputSchema")
    return ListedTool(
        name=entry["name"],
        description=next((mask(text) for text in texts if text and isinstance(text, str)), ""),
        parameters=expand_parameters(schema, mask=mask),
        # Matching a pattern can take any time, and a result is used even if it does not match.
        output_schema=expand(output_schema, omit=["pattern"]) if isinstance(output_schema, dict) else None,
        read_only=_field(entry, "annotations", "readOnlyHint") is True,
        needs_task=needs_task,
    )


def _input_schema(entry: dict[str, Any]) -> Schema:
    schema = entry.get("inputSchema")
    if isinstance(schema, str):
        with suppress(ValueError, RecursionError):
            schema = json.loads(schema)
    if schema in (None, True, []):  # PHP writes an empty object as [].
        return {}
    if not isinstance(schema, dict):
        raise _Unusable("Its inputSchema is not a JSON object.")
    if schema.get("type") in ("array", "string", "number", "integer", "boolean"):
        raise _Unusable(f"Its inputSchema has the type {schema['type']}, but a tool's arguments are an object.")
    return schema


def _field(value: Any, *names: str) -> Any:
    """A field of nested objects, or None if anything on the way is missing or no object."""
    for name in names:
        value = value.get(name) if isinstance(value, dict) else None
    return value
