"""A server on loopback that answers any path with what a test gives it, in any provider's format.

`script(seen)` returns a dict (JSON), an `Error`, or a `Stream`. It runs in the request's own thread.
"""

import json
import threading
from collections.abc import Iterable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Seen:
    path: str
    body: dict
    headers: Message


@dataclass
class Error:
    status: int
    error: dict | str
    headers: dict = field(default_factory=dict)


@dataclass
class Stream:
    """Server-sent events. Each is a dict, or a line that is sent as it is."""

    events: Iterable


def chat(message, finish_reason="stop", **usage):
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish_reason}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110, **usage}
    return {"id": "x", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice], "usage": usage}


def chunk(delta, finish_reason=None, **more):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return {"id": "x", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice], **more}


def claude(*content, stop_reason="end_turn", **usage):
    usage = {"input_tokens": 100, "output_tokens": 10, **usage}
    head = {"id": "m", "type": "message", "role": "assistant", "model": "claude-sonnet-5-5"}
    return {**head, "content": list(content), "stop_reason": stop_reason, "usage": usage}


def gemini(*parts, finish_reason="STOP", **more):
    candidate = {"content": {"role": "model", "parts": list(parts)}, "finishReason": finish_reason, "index": 0, **more}
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 10, "totalTokenCount": 110}
    return {"candidates": [candidate], "usageMetadata": usage}


def response(*output):
    """A reply of OpenAI's Responses API."""
    head = {"id": "resp_1", "object": "response", "created_at": 0, "model": "gpt-6-luna", "status": "completed"}
    usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
    return {**head, "output": list(output), "usage": usage}


def output_text(text, annotations=()):
    content = [{"type": "output_text", "text": text, "annotations": list(annotations)}]
    return {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content}


class _Server(ThreadingHTTPServer):
    daemon_threads = True

    def handle_error(self, request, client_address):
        """Clients hang up on purpose in these tests."""


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_POST(self):
        seen = Seen(self.path, json.loads(self.rfile.read(int(self.headers["content-length"]))), self.headers)
        self.server.seen.append(seen)
        reply = self.server.script(seen)
        with suppress(OSError):
            if isinstance(reply, Stream):
                self._stream(reply.events)
            elif isinstance(reply, Error):
                self._json(reply.status, {"error": reply.error}, reply.headers)
            else:
                self._json(200, reply, {})

    def _json(self, status, body, headers):
        self._begin(status, {"content-type": "application/json", **headers})
        self.wfile.write(json.dumps(body).encode())

    def _stream(self, events):
        self._begin(200, {"content-type": "text/event-stream"})
        for event in events:
            line = event if isinstance(event, str) else f"data: {json.dumps(event)}"
            self.wfile.write(f"{line}\n\n".encode())

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def canned(script):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.script = script
        server.seen = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
