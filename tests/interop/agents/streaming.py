"""A scripted provider for real agent programs, on loopback. It streams the Messages, Responses and Gemini APIs.

`script(turn)` runs in the request's own thread. It returns text, a `Use` of a tool, or a `Refusal`.
"""

import json
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

# What every reply says that it used. The input includes the cached tokens.
INPUT_TOKENS = 1200
CACHED_TOKENS = 200
OUTPUT_TOKENS = 30


@dataclass
class Turn:
    """One request."""

    path: str
    body: dict

    @property
    def text(self):
        """Every string in the request, whichever field it is in."""
        return "\n".join(_strings(self.body))

    @property
    def system(self):
        places = [self.body.get(key) for key in ("system", "instructions", "systemInstruction")]
        places += [item for item in self.body.get("input", ()) if item.get("role") == "developer"]
        return "\n".join(_strings(places))

    @property
    def tools(self):
        """The tools' names. One in a namespace is NAMESPACE.NAME."""
        names = []
        for holder in [self.body, *self.body.get("input", ())]:
            for tool in holder.get("tools", ()):
                if "tools" in tool:
                    names += [f"{tool['name']}.{inner['name']}" for inner in tool["tools"]]
                elif "functionDeclarations" in tool:
                    names += [inner["name"] for inner in tool["functionDeclarations"]]
                else:
                    names.append(tool.get("name") or tool["type"])
        return names

    @property
    def tool_outputs(self):
        """The text of each tool's result so far."""
        outputs = [item["output"] for item in self.body.get("input", ()) if "output" in item]
        for message in self.body.get("messages", ()):
            if isinstance(message["content"], list):
                outputs += [block["content"] for block in message["content"] if block["type"] == "tool_result"]
        for message in self.body.get("contents", ()):
            outputs += [part["functionResponse"] for part in message["parts"] if "functionResponse" in part]
        return ["\n".join(_strings(output)) for output in outputs]


@dataclass
class Use:
    """A tool call. Text for `arguments` makes it a custom tool's call, and `namespace` is for the Responses API."""

    name: str
    arguments: dict | str
    namespace: str | None = None


@dataclass
class Refusal:
    status: int
    error: dict
    headers: dict = field(default_factory=dict)


def _strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings(list(value.values()))
    elif isinstance(value, list):
        for inner in value:
            yield from _strings(inner)


def _messages_events(turn, reply):
    if isinstance(reply, Use):
        block = {"type": "tool_use", "id": f"toolu_{uuid4().hex}", "name": reply.name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(reply.arguments)}
        stop_reason = "tool_use"
    else:
        block = {"type": "text", "text": ""}
        delta = {"type": "text_delta", "text": reply}
        stop_reason = "end_turn"
    usage = {"input_tokens": INPUT_TOKENS - CACHED_TOKENS, "cache_read_input_tokens": CACHED_TOKENS, "output_tokens": 0}
    message = {
        "id": f"msg_{uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": turn.body["model"],
        "content": [],
        "usage": usage,
    }
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": OUTPUT_TOKENS}},
        {"type": "message_stop"},
    ]


def _responses_events(turn, reply):
    if isinstance(reply, Use):
        item = {"call_id": f"call_{uuid4().hex}", "name": reply.name, "namespace": reply.namespace}
        if isinstance(reply.arguments, str):
            item |= {"type": "custom_tool_call", "input": reply.arguments}
        else:
            item |= {"type": "function_call", "arguments": json.dumps(reply.arguments)}
    else:
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": reply}]}
    usage = {
        "input_tokens": INPUT_TOKENS,
        "input_tokens_details": {"cached_tokens": CACHED_TOKENS},
        "output_tokens": OUTPUT_TOKENS,
        "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
    }
    response = {"id": f"resp_{uuid4().hex}"}
    return [
        {"type": "response.created", "response": response},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": response | {"usage": usage}},
    ]


def _gemini_events(turn, reply):
    part = (
        {"functionCall": {"name": reply.name, "args": reply.arguments}} if isinstance(reply, Use) else {"text": reply}
    )
    usage = {
        "promptTokenCount": INPUT_TOKENS,
        "cachedContentTokenCount": CACHED_TOKENS,
        "candidatesTokenCount": OUTPUT_TOKENS,
        "totalTokenCount": INPUT_TOKENS + OUTPUT_TOKENS,
    }
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    return [{"candidates": [candidate], "usageMetadata": usage}]


ROUTES = {
    "/v1/messages": _messages_events,
    "/v1/responses": _responses_events,
    ":streamGenerateContent": _gemini_events,
}


class StreamingProvider(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = script
        self.turns = []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def handle_error(self, request, client_address):
        """A program may hang up at any time. Any other error is the script's, and is shown."""
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    """Any other method is refused, CONNECT included. So as a program's proxy, this keeps it off the network."""

    def do_POST(self):
        content = self.rfile.read(int(self.headers["content-length"]))
        path = self.path.partition("?")[0]
        route = next((events for ending, events in ROUTES.items() if path.endswith(ending)), None)
        if route is None:
            self.send_error(404)
            return
        turn = Turn(path, json.loads(content))
        self.server.turns.append(turn)
        reply = self.server.script(turn)
        if isinstance(reply, Refusal):
            headers = {"content-type": "application/json"} | reply.headers
            self._send(reply.status, headers, json.dumps({"type": "error", "error": reply.error}))
        else:
            self._send(200, {"content-type": "text/event-stream"}, "".join(map(_frame, route(turn, reply))))

    def _send(self, status, headers, text):
        content = text.encode()
        self.send_response(status)
        for name, value in (headers | {"content-length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def _frame(event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


@contextmanager
def streaming_provider(script):
    with StreamingProvider(script) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
