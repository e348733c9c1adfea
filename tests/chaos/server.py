"""The servers of a chaos run: `python -m tests.chaos.server` loads everything once, and then forks one for each order.

An order is a line of JSON on standard input, and is answered with the new process's id. Each server is the real one on
HTTP. Only its model, which spares it LiteLLM, and its wall clock are stand-ins.
"""

import asyncio
import gc
import json
import logging
import mmap
import os
import signal
import socket
import sqlite3
import struct
import sys
import tempfile
import threading
import time
import traceback
from contextlib import asynccontextmanager
from contextvars import ContextVar
from pathlib import Path

import anyio
import uvicorn

from roma_engine import Reply, Traits, Usage
from roma_engine.models.faults import Fault
from roma_engine.models.health import Health
from roma_engine.models.retries import Rates, Remote, Setback
from roma_engine.models.throttle import Throttle
from roma_engine.storage.databases import reserve, sqlite
from roma_server.app import open_runs
from roma_server.config import settings
from roma_server.mcp.server import RomaServer
from roma_server.serve.guard import guarded
from tests.chaos import wire
from tests.chaos.job import REPLY_TOKENS, TOKEN_PRICE
from tests.harness import scripted

JULIAN_DAY_OF_1970 = 2440587.5
current_run = ContextVar("current_run")


class Model(Remote):
    """A client of the stand-in provider. Retries, pauses and budgets are the product's own."""

    def __init__(self, port):
        super().__init__("stand-in", Throttle(), Health("stand-in"))
        self._port = port

    async def traits(self):
        return Traits(max_tokens=REPLY_TOKENS, native_tools=True, input_price=0, output_price=TOKEN_PRICE)

    def rates(self, request, prompt_tokens):
        return Rates(0, TOKEN_PRICE)

    async def send(self, request):
        body = {
            "run_id": current_run.get(),
            "role": request.role,
            "text": "\n".join(message.content for message in request.messages),
            "max_tokens": request.max_tokens,
            "sent": time.monotonic(),
        }
        status, text = await wire.post(self._port, f"/model/{os.getpid()}", body)
        if status != 200:
            raise Setback(Fault("provider_error", text))
        reply = json.loads(text)
        tokens = reply.pop("tokens")
        return Reply(**reply, usage=Usage(model_calls=1, output_tokens=tokens, cost_usd=tokens * TOKEN_PRICE))


def note_claims(store):
    """A request does not name its run, but the task that makes it stems from the one that claimed the run."""
    claim = store.claim

    async def noted(run_id, **options):
        current_run.set(run_id)
        return await claim(run_id, **options)

    store.claim = noted


def follow_clock(path):
    """Add the seconds in this file to the wall clock, for Python and for SQLite."""
    with open(path, "rb") as file:
        offset = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    real_time = time.time
    real_connect = sqlite3.connect

    def connect(*arguments, **options):
        connection = real_connect(*arguments, **options)
        connection.create_function("julianday", 1, lambda now: time.time() / 86_400 + JULIAN_DAY_OF_1970)
        return connection

    time.time = lambda: real_time() + struct.unpack("d", offset)[0]
    sqlite3.connect = connect


@asynccontextmanager
async def serving(listener, model):
    async with open_runs(model=model) as runs:
        note_claims(runs.store)
        server = RomaServer(runs)
        app = await guarded(server.streamable_http_app(), runs, settings.load(), "127.0.0.1")
        config = uvicorn.Config(app, log_config=None, access_log=False, ws="none", lifespan="off")
        config.load()
        http = uvicorn.Server(config)
        http.lifespan = config.lifespan_class(config)
        async with server.session_manager.run():
            await http.startup([listener])  # `serve` would also wake ten times a second.
            yield runs
            await http.shutdown([listener])


async def serve_forever(listener, order):
    async with serving(listener, Model(order["stand_in"])):
        await anyio.sleep_forever()


def become_server(listener, order):
    try:
        os.environ.update(order["environment"], CHAOS_PROCESS=str(os.getpid()))
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        with socket.create_connection(("127.0.0.1", order["log"])) as log:  # A file would suffer from the full disk.
            os.dup2(log.fileno(), sys.stderr.fileno())
        follow_clock(order["clock"])
        anyio.run(serve_forever, listener, order)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


async def warm_up(home):
    """Solve a chained job, so that no server has to import or build what is left until its first use."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    os.environ["ROMA_HOME"] = str(home)
    (home / "roma.toml").write_text("toolkits = []")
    (home / "mcp.json").write_text(json.dumps({"mcpServers": {"inner": {"url": f"http://127.0.0.1:{port}/mcp"}}}))
    chain = {"id": "a", "goal": "a", "executors": ["inner__solve"], "arguments": {"goal": "inner"}}
    async with serving(listener, scripted(lambda call: None, [])) as runs:
        state = await wire.call_tool(port, "solve", goal="root", subtasks=[chain])
        run_id = state["run_id"]
        await wire.call_tool(port, "steer", run_id=run_id, feedback="Be brief.")
        await wire.call_tool(port, "approve", run_id=run_id, approval_ids=[state["approvals"][0]["id"]])
        await wire.call_tool(port, "rerun", run_id=run_id, node_id="0.1")
        await wire.call_tool(port, "cancel", run_id=run_id)
        await runs.wiring.aclose()  # The server would wait for its own connection to itself.


def main():
    sqlite.POLL_SECONDS = 0.5  # Otherwise idle servers use most of the CPU.
    reserve.REPLY_BYTES = 0  # It takes long to fill, and this full disk has no use for it.
    logging.basicConfig()  # Or else the SDK installs a handler that folds long lines.
    with tempfile.TemporaryDirectory() as home:
        asyncio.run(warm_up(Path(home)))
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join()
    gc.collect()
    gc.freeze()  # Otherwise a server's first collection copies every page.
    print("ready", flush=True)

    children = []
    for line in sys.stdin:
        order = json.loads(line)
        with socket.create_server(("127.0.0.1", order["port"]), reuse_port=True) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            pid = os.fork()
            if not pid:
                become_server(listener, order)
        children.append(pid)
        print(pid, flush=True)
    for pid in children:  # None is reaped before this, so no other program can have been given its id.
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


if __name__ == "__main__":
    main()
