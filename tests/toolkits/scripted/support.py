"""Starts the scripted MCP servers, and stands in for the run that calls them."""

import json
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import anyio
import uvicorn
from starlette.responses import PlainTextResponse

from roma_engine import Decision
from roma_toolkits.mcp_client import Policy, Servers
from tests.toolkits.context import Context

HERE = Path(__file__).parent
MODERN = {"command": sys.executable, "args": [str(HERE / "modern.py")]}


def legacy(*flags, **keys):
    return {"command": sys.executable, "args": ["-S", str(HERE / "legacy.py"), *flags], **keys}


@dataclass
class Person(Context):
    """Answers each question with the next of `replies`, after `delay` seconds."""

    depth: int = 0
    replies: list = field(default_factory=list)
    asked: list = field(default_factory=list)
    delay: float = 0

    async def ask(self, name, approval):
        self.asked.append(approval)
        await anyio.sleep(self.delay)
        reply = self.replies.pop(0)
        return reply if isinstance(reply, Decision) else Decision(result=reply)

    async def save_handle(self, handle):
        self.handle = handle


@asynccontextmanager
async def loaded(home, entry, **policy):
    """The toolkit for one entry, named "it"."""
    (home / "mcp.json").write_text(json.dumps({"mcpServers": {"it": entry}}))
    async with anyio.create_task_group() as tasks:
        (toolkit,) = Servers(home, tasks).toolkits({"it": Policy(**policy)})
        try:
            yield toolkit
        finally:
            await toolkit.aclose()


def listener(port=0):
    return socket.create_server(("127.0.0.1", port))


def address(sock):
    return f"http://127.0.0.1:{sock.getsockname()[1]}"


@asynccontextmanager
async def serving(app, sock=None):
    """Serve an ASGI app on loopback, and yield its address."""
    sock = sock or listener()
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, log_level="critical", timeout_graceful_shutdown=0.1))
    server.capture_signals = nullcontext
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(server.serve, [sock])
        await until(lambda: server.started)
        try:
            yield address(sock)
        finally:
            server.should_exit = True


def refusing(app, status, when):
    """The app, except that requests whose headers satisfy `when` get `status`."""

    async def guarded(scope, receive, send):
        headers = {name.decode(): value.decode() for name, value in scope.get("headers", ())}
        refused = scope["type"] == "http" and when(headers)
        await (PlainTextResponse("No.", status) if refused else app)(scope, receive, send)

    return guarded


def legacy_only(app):
    return refusing(app, 400, lambda headers: headers.get("mcp-protocol-version", "") >= "2026")


async def until(condition):
    with anyio.fail_after(30):
        while not condition():  # noqa: ASYNC110
            await anyio.sleep(0.02)


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    if Path("/proc/self").exists():
        try:
            return stat.read_text().rpartition(") ")[2][0] != "Z"
        except OSError:
            return False
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


def parent_of(pid):
    if (stat := Path(f"/proc/{pid}/stat")).exists():
        return int(stat.read_text().rpartition(") ")[2].split()[1])
    return int(subprocess.check_output(["ps", "-o", "ppid=", "-p", str(pid)]))


def set_up(home, settings="", /, **servers):
    """Write a home's mcp.json, and a roma.toml with no verifier and no toolkits of its own."""
    home.mkdir(exist_ok=True)
    (home / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    (home / "roma.toml").write_text(f'verify = "off"\ntoolkits = []\n{settings}')


def direct(key, tool, /, **arguments):
    """A subtask that is one call, with no model."""
    return {"id": key, "goal": key, "executors": [tool], "arguments": arguments}
