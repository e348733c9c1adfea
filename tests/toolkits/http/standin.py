"""A scripted HTTP server on loopback, a clock that skips waits, and a fence that keeps every packet at home."""

import json
import socket
import threading
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import anyio.lowlevel
import pytest
from ddgs.http_client import HttpClient

from roma_engine import ToolkitConfig
from roma_toolkits.http import client
from tests.toolkits.context import Context


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: Message
    json: object


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, sent = urlsplit(self.path), self.rfile.read(int(self.headers.get("content-length", 0)))
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        request = Request(self.command, url.path, query, self.headers, json.loads(sent or "null"))
        self.server.requests.append(request)
        script = self.server.scripts.get(url.path, [(404, "Nothing is scripted here")])
        reply = script.pop(0) if len(script) > 1 else script[0]
        reply = reply(request) if callable(reply) else reply
        if reply is None:
            return
        status, body, headers = (*reply, {})[:3] if isinstance(reply, tuple) else (200, reply, {})
        if not isinstance(body, bytes):
            body = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


class StandIn(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.scripts, self.requests = {}, []

    def on(self, path, *replies):
        """Answer in turn, repeating the last. A reply is a body, (status, body[, headers]), None to hang up, or a
        function of the request that gives one of those."""
        self.scripts[path] = list(replies)

    @property
    def last(self):
        return self.requests[-1]


@pytest.fixture
def ports():
    """The loopback ports that this test owns."""
    return set()


@pytest.fixture
def server(ports):
    with StandIn() as standin:
        ports.add(standin.server_port)
        threading.Thread(target=standin.serve_forever, args=(0.002,), daemon=True).start()
        yield standin
        standin.shutdown()


@pytest.fixture(autouse=True)
def fence(request, monkeypatch, ports):
    if request.node.get_closest_marker("live"):
        return
    for name in ("SERPER", "COINGECKO", "DEFILLAMA", "ARKHAM"):
        monkeypatch.delenv(f"{name}_API_KEY", raising=False)
    for name in ("SEARXNG_URL", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)
    connect = socket.socket.connect

    def connect_at_home(self, address):
        assert address[0] == "127.0.0.1" and address[1] in ports, f"a test tried to reach {address}"
        return connect(self, address)

    def refuse(*arguments, **_):
        raise AssertionError(f"a test tried to reach {arguments}")

    monkeypatch.setattr(socket.socket, "connect", connect_at_home)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(HttpClient, "request", refuse)  # ddgs opens its sockets outside Python


@dataclass
class Clock:
    now: float = 0.0

    async def sleep(self, seconds):
        until = self.now + seconds
        await anyio.lowlevel.checkpoint()
        self.now = max(self.now, until)


@pytest.fixture(autouse=True)
def clock(request, monkeypatch):
    """`now` is how long the client would have waited."""
    clock = Clock()
    if not request.node.get_closest_marker("live"):
        monkeypatch.setattr(client, "sleep", clock.sleep)
        monkeypatch.setattr(client, "current_time", lambda: clock.now)
    return clock


@pytest.fixture
async def start(tmp_path):
    """Make a toolkit, and give a function that calls its tools."""
    toolkits = []

    def start(module, **options):
        toolkit, context = module.toolkit(ToolkitConfig(tmp_path, options=options)), Context(tmp_path)
        toolkits.append(toolkit)

        async def use(tool, /, **arguments):
            return await context.use(toolkit, tool, **arguments)

        use.toolkit = toolkit
        return use

    yield start
    for toolkit in toolkits:
        await toolkit.aclose()
