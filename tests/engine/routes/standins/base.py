"""What the stand-ins share. Each speaks one provider's own API on loopback, and refuses what that provider's
documentation says it refuses. None of them is the provider.

`script(heard)` gives a reply: text, JSON, a `Say`, or None for the role's default. Every reply comes with reasoning,
in the provider's form, and `heard.reasoning` has what a request brought back.
"""

import json
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

from roma_engine.roles.sections import shipped_prompts
from tests.provider import ROLES, default_reply

INPUT_TOKENS = 1000  # What every reply says that it used.
OUTPUT_TOKENS = 100


class Refusal(Exception):
    """A 400."""


def require(condition, message):
    if not condition:
        raise Refusal(message)


@dataclass
class Heard:
    """A request, whatever its provider's form."""

    body: dict
    texts: list[str] = field(default_factory=list)
    tools: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    images: int = 0
    schema: dict | None = None
    may_call: bool = True
    streams: bool = False

    @property
    def text(self):
        return "\n".join([*self.texts, *self.outputs])

    @property
    def task(self):
        return self.text.partition("<task>")[2].partition("</task>")[0]

    @property
    def role(self):
        return next((role for role in ROLES if self.text.startswith(shipped_prompts()[role])), "probe")


@dataclass
class Say:
    text: str = ""
    calls: list[tuple[str, dict]] = field(default_factory=list)
    cut_off: bool = False
    thought: str = ""
    """The stand-in fills this in, with a value that no other reply has."""

    def numbered_calls(self, prefix):
        return [(f"{prefix}{self.thought}x{index}", *call) for index, call in enumerate(self.calls)]


def halves(text):
    """A stream brings a text in pieces."""
    middle = len(text) // 2
    return [piece for piece in (text[:middle], text[middle:]) if piece]


def subschemas(schema):
    """A schema and all those within it."""
    if not isinstance(schema, dict):
        return
    yield schema
    inner = [schema.get("items"), *schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())]
    for group in ("properties", "$defs"):
        inner += schema.get(group, {}).values()
    for each in inner:
        yield from subschemas(each)


def check_name(name, place, longest=64):
    pattern = f"^[a-zA-Z0-9_-]{{1,{longest}}}$"
    require(re.match(pattern, name), f"{place}: the name does not match the pattern '{pattern}'")


class StandIn(ThreadingHTTPServer):
    """A subclass gives `hear`, `whole` and `events`."""

    daemon_threads = True
    prefix = "/v1"
    stream_type = "text/event-stream"

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = script
        self.heard = []
        self.said = []
        self.refusals = []
        self.url = f"http://127.0.0.1:{self.server_port}{self.prefix}"
        self._numbers = count(1)

    def serve(self, path, body):
        """The status, the content type and the content."""
        try:
            heard = self.hear(path, body)
        except Refusal as refusal:
            self.refusals.append(str(refusal))
            return 400, "application/json", json.dumps(self.error(str(refusal)))
        self.heard.append(heard)
        say = self.script(heard)
        if say is None:
            say = default_reply(heard.role, heard.task)
        if not isinstance(say, Say):
            say = Say(say if isinstance(say, str) else json.dumps(say))
        say = Say(say.text, say.calls, say.cut_off, thought=f"thought{next(self._numbers):05}")
        self.said.append(say)
        if heard.streams:
            return 200, self.stream_type, "".join(map(self.frame, self.events(heard, say)))
        return 200, "application/json", json.dumps(self.whole(heard, say))

    def error(self, message):
        return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": None}}

    def frame(self, event):
        if isinstance(event, str):
            return f"data: {event}\n\n"
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event)}\n\n"


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self):
        self._send(404, "application/json", "{}")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self._send(*self.server.serve(self.path, body))

    def _send(self, status, content_type, content):
        with suppress(OSError):
            self.send_response(status)
            self.send_header("content-type", content_type)
            self.send_header("content-length", str(len(content.encode())))
            self.end_headers()
            self.wfile.write(content.encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving(kind, script=lambda heard: None):
    with kind(script) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
