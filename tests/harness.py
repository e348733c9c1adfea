"""Three ways to drive the product. The fixture `home` is a fresh ROMA_HOME; write roma.toml and mcp.json there.

- `inside()`: the MCP server in this process, optionally with a scripted model in place of every provider. It is by
  far the quickest, since LiteLLM loads at most once.
- `stdio(home)` and `http_server(home)`: the real command, in a process of its own.
- `cli(home, ...)`: a command line.

`tests.provider` has the scripted provider and ways to write scripts.
"""

import inspect
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from mcp import Client, StdioServerParameters

from roma_engine import FunctionModel, Reply, Request, Traits
from roma_engine.errors import first_cause
from roma_server.app import open_runs
from roma_server.mcp.server import RomaServer
from tests.provider import default_reply

COMMAND = [sys.executable, "-m", "roma_server"]


class Refused(Exception):
    """A tool error."""


class Host:
    """An MCP client whose tool calls are methods: `await host.solve(goal="...")`."""

    def __init__(self, client, runs=None, calls=None):
        self.client, self.runs, self.calls = client, runs, calls

    def __getattr__(self, tool):
        async def call(**arguments):
            result = await self.client.call_tool(tool, arguments)
            if result.is_error:
                raise Refused(result.content[0].text)
            assert len(json.dumps(result.structured_content, ensure_ascii=False).encode()) <= 18_000
            assert len(result.model_dump_json().encode()) <= 40_000  # Both forms, as Codex shows them.
            return result.structured_content

        return call

    async def play(self, result, script=lambda call: None):
        """Be the model until the run needs something else. The script's calls have `role`, `task` and `text`."""
        while result["status"] == "needs_input":
            answers = []
            for request in result["requests"]:
                call = ModelCall(request["role"], request["prompt"])
                answers.append({"id": request["id"], "text": _text(script(call), call)})
            result = await self.respond(run_id=result["run_id"], answers=answers)
        return result

    async def decide(self, result, /, **arguments):
        """Approve the first pending approval, or decide it as the arguments say."""
        return await self.approve(run_id=result["run_id"], approval_ids=[result["approvals"][0]["id"]], **arguments)

    async def pages(self, **arguments):
        pages = [await self.get_trace(**arguments)]
        while pages[-1]["next_cursor"]:
            pages.append(await self.get_trace(**arguments, cursor=pages[-1]["next_cursor"]))
        return pages

    async def nodes(self, result):
        return {node["id"]: node for page in await self.pages(run_id=result["run_id"]) for node in page["nodes"]}


@dataclass
class ModelCall:
    role: str
    text: str
    request: Request | None = None

    @property
    def task(self):
        return self.text.partition("<task>")[2].partition("</task>")[0]

    @property
    def tools(self):
        return [tool.name for tool in self.request.tools]

    @property
    def tool_outputs(self):
        return re.findall(r"<tool_output of=.*?>\n(.*?)\n</tool_output>", self.text, re.DOTALL)


def _text(reply, call):
    reply = default_reply(call.role, call.task) if reply is None else reply
    return reply if isinstance(reply, str | Reply) else json.dumps(reply)


def scripted(script, calls, traits=None):
    """A model in this process. `script(call)` may be async, and returns text, JSON, a Reply, or None."""

    async def complete(request):
        calls.append(call := ModelCall(request.role, "\n".join(m.content for m in request.messages), request))
        reply = script(call)
        return _text(await reply if inspect.isawaitable(reply) else reply, call)

    return FunctionModel(complete, "scripted", traits or Traits())


@asynccontextmanager
async def inside(script=None, *, traits=None, toolkits=(), **client_options):
    """The server in this process, on ROMA_HOME. `host.calls` lists the script's calls; `toolkits` are added."""
    calls = []
    model = scripted(script, calls, traits) if script else None
    async with open_runs(model=model, toolkits=toolkits) as runs, Client(RomaServer(runs), **client_options) as client:
        yield Host(client, runs, calls)


def environment(home, **variables):
    return (
        {name: value for name, value in os.environ.items() if not name.startswith("ROMA_")}
        | {"ROMA_HOME": str(home)}
        | variables
    )


@asynccontextmanager
async def connect(target, **client_options):
    try:
        async with Client(target, **client_options) as client:
            yield Host(client)
    except BaseExceptionGroup as group:
        raise first_cause(group) from None


def stdio(home, env=None, **client_options):
    server = StdioServerParameters(command=COMMAND[0], args=COMMAND[1:], env=environment(home, **env or {}), cwd="/")
    return connect(server, **client_options)


@contextmanager
def http_server(home, *arguments, **variables):
    """Yields the process, with its address, such as http://127.0.0.1:4321, as `url`."""
    command = [*COMMAND, *(arguments or ("serve", "--http")), "--port", "0"]
    with subprocess.Popen(command, env=environment(home, **variables), stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            address = re.search(r"http://[\w.:\[\]]+", line)
            assert address, line + process.stderr.read()
            process.url = address[0]
            threading.Thread(target=lambda: [sys.stderr.write(line) for line in process.stderr], daemon=True).start()
            yield process
        finally:
            process.terminate()
            process.wait(30)


def cli(home, *arguments, stdin=None, **variables):
    command, env = [*COMMAND, *map(str, arguments)], environment(home, **variables)
    return subprocess.run(
        command, env=env, input=stdin, capture_output=True, encoding="utf-8", timeout=120, check=False
    )
