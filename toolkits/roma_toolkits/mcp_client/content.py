"""Turns every form of MCP content into text, workspace files and sources."""

import base64
import hashlib
import json
import mimetypes
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import anyio
from mcp import types

from roma_engine import Source, ToolContext, ToolResult
from roma_engine.support.json_values import scalars, unescape

MAX_ADDRESSES = 20  # A page's every link is not evidence, and would drown the sources that are.
MAX_MATCHES = 10 * MAX_ADDRESSES  # How far to look for that many different ones.
MAX_VALUES_COMPARED = 50
SMALL_CHARACTERS = 100_000  # A longer text is searched in a thread, so that other runs go on.
MAX_DEPTH = 100  # Data that nests deeper cannot be stored as a value, and is passed on as text only.

# Parentheses belong to an address only in pairs, as in Wikipedia's.
_ADDRESS = re.compile(r"https?://(?:[^\s<>\"'`\\()\[\]{}|]|\([^\s()<>\"]{0,200}\)){1,2000}")
_IMAGE_SUFFIXES = {"image/png": ".png", "image/jpeg": ".jpg", "image/gif": ".gif", "image/webp": ".webp"}
"""The images that a model can be shown."""

Block = types.ContentBlock | types.TextResourceContents | types.BlobResourceContents


def folder_of(server: str) -> str:
    """The workspace folder for a server's files."""
    return re.sub(r"[^\w-]", "_", server)[:60] or "server"


async def convert(
    server: str, blocks: Sequence[Block], context: ToolContext, data: Any = None, is_error: bool = False
) -> ToolResult:
    """`data` is the structured content, if the server sent any."""
    result = ToolResult(text="", is_error=is_error)
    parts: list[str] = []
    has_files = False
    for block in blocks:
        item = block.resource if isinstance(block, types.EmbeddedResource) else block
        if isinstance(item, types.TextResourceContents | types.BlobResourceContents):
            result.sources.append(Source(uri=item.uri))
        if isinstance(item, types.TextContent | types.TextResourceContents):
            parts.append(item.text)
        elif isinstance(item, types.ResourceLink):
            result.sources.append(Source(uri=item.uri, title=item.title or item.name))
            parts.append(f"[Resource {item.title or item.name}: {item.uri}] {item.description or ''}".strip())
        else:
            has_files = True
            encoded = item.blob if isinstance(item, types.BlobResourceContents) else item.data
            parts.append(await _save(server, encoded, item.mime_type or "application/octet-stream", context, result))
    result.text = "\n".join(parts)
    if data is None and len(result.text) < SMALL_CHARACTERS:
        _add_data_and_sources(result, data, parts, has_files)
    else:
        with anyio.CancelScope(shield=True):  # The call has been made, so its result must not be lost.
            await anyio.to_thread.run_sync(_add_data_and_sources, result, data, parts, has_files)
    return result


def _add_data_and_sources(result: ToolResult, data: Any, parts: list[str], has_files: bool) -> None:
    result.data = _as_json(result.text) if data is None else data
    if data is not None and not has_files:
        is_repeated = bool(parts) and _repeats(result.text, data)
        if not is_repeated:
            result.text = "\n".join([*parts, json.dumps(data, ensure_ascii=False)])
    if is_too_deep(result.data):
        result.data = None
    result.sources = [] if result.is_error else _sources(result.sources, result.text)


def is_too_deep(data: Any) -> bool:
    level = [data]
    for _ in range(MAX_DEPTH):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        level = list(chain.from_iterable(containers))
    return bool(level)


def _sources(resources: list[Source], text: str) -> list[Source]:
    """The resources, and then the first web addresses in the text, each once."""
    by_uri: dict[str, Source] = {}
    for source in resources:
        if not source.uri.startswith("data:"):
            by_uri.setdefault(source.uri, source)
    matches = islice(_ADDRESS.finditer(unescape(text)), MAX_MATCHES)
    addresses = dict.fromkeys(match[0].rstrip(".,;:!?*") for match in matches)
    for address in islice(addresses, MAX_ADDRESSES):
        by_uri.setdefault(address, Source(uri=address))
    return list(by_uri.values())


async def _save(server: str, encoded: str, mime_type: str, context: ToolContext, result: ToolResult) -> str:
    """Save binary content in the workspace, and return the line that stands for it in the text."""
    try:
        content = base64.b64decode(encoded + "==")  # Some servers leave the padding out; too much does no harm.
    except ValueError:
        return f"[{mime_type} content that is not valid base64]"
    kind = mime_type.partition(";")[0].strip().lower()
    suffix = _IMAGE_SUFFIXES.get(kind) or mimetypes.guess_extension(kind, strict=False) or ".bin"
    digest = hashlib.sha256(content).hexdigest()[:12]
    name = await context.write(f"{folder_of(server)}/{digest}{suffix}", content)
    if kind in _IMAGE_SUFFIXES:
        result.images.append(name)
    return f"[{kind}, {len(content):,} bytes, saved in the workspace as {name}]"


def _as_json(text: str) -> Any:
    if text.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(text, parse_constant=lambda _: None)
    return None


def _repeats(text: str, data: Any) -> bool:
    """Whether the text repeats the structured content, as it should. Some servers put only a summary there."""
    if _as_json(text) == data:
        return True
    for value in islice(scalars(data), MAX_VALUES_COMPARED):
        spellings = (str(value), json.dumps(value), json.dumps(value, ensure_ascii=False))
        if not any(spelling in text for spelling in spellings):
            return False
    return True
