"""Turns every form of MCP content into text, workspace files and sources."""

import base64
import hashlib
import json
import mimetypes
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from mcp import types

from roma_engine import Source, ToolContext, ToolResult

MAX_ADDRESSES = 20  # A page's every link is not evidence, and would drown the sources that are.
_ADDRESS = re.compile(r"https?://(?:[^\s<>\"'`\\()\[\]{}|]|\([^\s()<>\"]{0,200}\)){1,2000}")
_ESCAPE = re.compile(r"\\{1,4}(?:/|u(?![dD][89a-fA-F])([0-9a-fA-F]{4}))")  # JSON's, but for halves of characters.
_VISIBLE = {"image/png": ".png", "image/jpeg": ".jpg", "image/gif": ".gif", "image/webp": ".webp"}

Block = types.ContentBlock | types.TextResourceContents | types.BlobResourceContents


def folder_of(server: str) -> str:
    return re.sub(r"[^\w-]", "_", server)[:60] or "server"


async def convert(
    server: str, blocks: Sequence[Block], context: ToolContext, data: Any = None, is_error: bool = False
) -> ToolResult:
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
    result.data = _as_json(result.text) if data is None else data
    if data is not None and not has_files and not (parts and _is_told(data, result.text)):
        result.text = "\n".join([*parts, json.dumps(data, ensure_ascii=False)])
    plain = _ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else "/", result.text)
    addresses = (match[0].rstrip(".,;:!?*") for match in _ADDRESS.finditer(plain))
    found = list(dict.fromkeys(islice(addresses, 10 * MAX_ADDRESSES)))[:MAX_ADDRESSES]
    sources: dict[str, Source] = {}
    for source in [*result.sources, *(Source(uri=address) for address in found)]:
        sources.setdefault(source.uri, source)
    result.sources = [] if is_error else [source for source in sources.values() if not source.uri.startswith("data:")]
    return result


async def _save(server: str, encoded: str, mime_type: str, context: ToolContext, result: ToolResult) -> str:
    try:
        content = base64.b64decode(encoded + "==")
    except ValueError:
        return f"[{mime_type} content that is not valid base64]"
    kind = mime_type.partition(";")[0].strip().lower()
    suffix = _VISIBLE.get(kind) or mimetypes.guess_extension(kind, strict=False) or ".bin"
    name = await context.write(f"{folder_of(server)}/{hashlib.sha256(content).hexdigest()[:12]}{suffix}", content)
    if kind in _VISIBLE:
        result.images.append(name)
    return f"[{kind}, {len(content):,} bytes, saved in the workspace as {name}]"


def _as_json(text: str) -> Any:
    if text.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError, RecursionError):
            return json.loads(text, parse_constant=lambda _: None)
    return None


def _is_told(data: Any, text: str) -> bool:
    """Whether the text repeats the structured content, as it should. Some servers put only a summary there."""
    return _as_json(text) == data or all(
        str(value) in text or json.dumps(value) in text or json.dumps(value, ensure_ascii=False) in text
        for value in islice(_scalars(data), 50)
    )


def _scalars(data: Any) -> Iterator[Any]:
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _scalars(item)
    elif data is not None:
        yield data
