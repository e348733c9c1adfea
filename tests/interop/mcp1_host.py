"""A host on version 1 of the Python SDK. It has a plan approved, is the model, and prints what it saw as JSON.

Its arguments are a URL, or the server's command.
"""

import json
import os
import sys
from importlib.metadata import version

import anyio
from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

REPLIES = {
    "planner": json.dumps({"subtasks": [{"id": city, "goal": city, "atomic": True} for city in ("Zürich", "東京")]}),
    "executor": "Mild.",
    "aggregator": "Zürich and 東京 are mild.",
    "verifier": '{"ok": true}',
}


async def main(first, *rest):
    server = StdioServerParameters(command=first, args=list(rest), env=dict(os.environ))
    transport = streamable_http_client(first) if first.startswith("http://") else stdio_client(server)
    statuses, progress = [], []

    async def on_progress(done, total, message):
        progress.append(done)

    async def call(tool, **arguments):  # The SDK checks each result against the tool's output schema.
        return (await session.call_tool(tool, arguments, progress_callback=on_progress)).structuredContent

    async with transport as (read, write, *_), ClientSession(read, write) as session:
        await session.initialize()
        tools = [tool.name for tool in (await session.list_tools()).tools]
        result = await call("plan", goal="Compare two climates")
        while result["status"] in ("needs_input", "needs_approval"):
            statuses.append(result["status"])
            answers = [{"id": request["id"], "text": REPLIES[request["role"]]} for request in result["requests"]]
            tool, arguments = ("respond", {"answers": answers}) if answers else ("approve", {})
            result = await call(tool, run_id=result["run_id"], **arguments)
        trace = await call("get_trace", run_id=result["run_id"])
    seen = {"tools": tools, "statuses": statuses, "progress": progress, "result": result, "trace": trace}
    print(json.dumps({"sdk": version("mcp"), **seen}))


anyio.run(main, *sys.argv[1:])
