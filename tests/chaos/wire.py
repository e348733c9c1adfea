"""As little HTTP and MCP as a chaos run needs. Full clients would cost more CPU than the servers under test."""

import asyncio
import json
import re
from contextlib import closing

PROTOCOL = "2026-07-28"


class Refused(Exception):
    """A tool error."""


async def post(port, path, body, **headers):
    """The reply's status and text. Raises OSError if there is none."""
    content = json.dumps(body).encode()
    headers |= {
        "Host": f"127.0.0.1:{port}",
        "Accept": "application/json, text/event-stream",
        "Content-Type": "application/json",
        "Content-Length": len(content),
    }
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with closing(writer):
        writer.write(f"POST {path} HTTP/1.0\r\n{head}\r\n".encode() + content)
        reply = (await reader.read()).decode()
    head, _, text = reply.partition("\r\n\r\n")
    if not text:
        raise ConnectionError("The server hung up.")
    return int(head.split()[1]), text


async def call_tool(port, tool, **arguments):
    meta = {"io.modelcontextprotocol/protocolVersion": PROTOCOL, "io.modelcontextprotocol/clientCapabilities": {}}
    parameters = {"name": tool, "arguments": arguments, "_meta": meta}
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": parameters}
    headers = {"MCP-Protocol-Version": PROTOCOL, "Mcp-Method": "tools/call", "Mcp-Name": tool}
    _, text = await post(port, "/mcp", request, **headers)
    events = re.findall(r"^data: (.*)", text, re.MULTILINE)
    try:
        message = json.loads(events[-1] if events else text)
    except ValueError:
        raise ConnectionError("The reply broke off.") from None
    if "error" in message:
        raise Refused(message["error"]["message"])
    if message["result"].get("isError"):
        raise Refused(message["result"]["content"][0]["text"])
    return message["result"]["structuredContent"]


async def read_request(reader):
    """Its path and its JSON, which is None if it has no body."""
    head = (await reader.readuntil(b"\r\n\r\n")).decode()
    length = re.search(r"content-length: (\d+)", head, re.IGNORECASE)
    content = await reader.readexactly(int(length[1])) if length else b""
    return head.split()[1], json.loads(content) if content else None


def write_reply(writer, status, body):
    content = b"" if body is None else json.dumps(body).encode()
    head = f"HTTP/1.1 {status} -\r\nContent-Type: application/json\r\nContent-Length: {len(content)}\r\n"
    writer.write(f"{head}Connection: close\r\n\r\n".encode() + content)
