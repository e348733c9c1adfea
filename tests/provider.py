"""A scripted OpenAI-compatible provider on loopback.

`script(call)` runs in the request's own thread, so it may block on an event. It returns text, a dict (sent as JSON
text), a `Raw` reply, or None for the default: atomic, a result that names the task, and a verdict of ok.
"""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ROLES = ("atomizer", "planner", "executor", "aggregator", "verifier")


def default_reply(role, task):
    replies = {"atomizer": {"atomic": True}, "planner": {"atomic": True}, "verifier": {"ok": True}}
    return replies.get(role, f"result of {task}")


def plan(*goals, combine="synthesize"):
    """A plan of atomic subtasks. A goal is its own id, or a dict of fields."""
    entries = [goal if isinstance(goal, dict) else {"id": goal} for goal in goals]
    return {"subtasks": [{"goal": entry["id"], "atomic": True, **entry} for entry in entries], "combine": combine}


def splitting(root, *goals, combine="synthesize", then=lambda call: None):
    """A script that splits the task `root` into these goals, and leaves all else to `then`."""

    def script(call):
        if call.task == root and call.role == "atomizer":
            return {"atomic": False}
        if call.task == root and call.role == "planner" and "<objection>" not in call.text:
            return plan(*goals, combine=combine)
        return then(call)

    return script


@dataclass
class Call:
    body: dict
    headers: Message

    @property
    def role(self):
        """The model's name, which `Provider.settings` makes the role's."""
        return self.body["model"]

    @property
    def text(self):
        contents = [message.get("content") or "" for message in self.body["messages"]]
        return "\n".join(c if isinstance(c, str) else "".join(p.get("text", "") for p in c) for c in contents)

    @property
    def task(self):
        return self.text.partition("<task>")[2].partition("</task>")[0]

    @property
    def tools(self):
        return [tool["function"]["name"] for tool in self.body.get("tools", ())]

    @property
    def tool_outputs(self):
        return [message["content"] for message in self.body["messages"] if message["role"] == "tool"]


@dataclass
class Raw:
    message: dict = field(default_factory=dict)
    finish_reason: str = "stop"
    usage: dict | None = None
    status: int = 200
    headers: dict = field(default_factory=dict)


def error(status, message, **headers):
    return Raw({"message": message}, status=status, headers={k.replace("_", "-"): v for k, v in headers.items()})


def calling(*calls):
    """A reply with native tool calls, each a (name, arguments) pair."""
    wire = [
        {"id": f"c{n}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for n, (name, arguments) in enumerate(calls)
    ]
    return Raw({"content": None, "tool_calls": wire}, "tool_calls")


class Provider(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 512

    def __init__(self, script=None, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.script, self.calls = script or (lambda call: None), []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def settings(self, default=""):
        """The `[models]` tables of a roma.toml, with a model named for each role. Put them after any plain keys."""
        tables = "".join(f'[models.{role}]\nmodel = "openai/{role}"\n' for role in ROLES)
        return f'[models.default]\napi_base = "{self.url}"\napi_key = "sk-scripted-key"\n{default}\n{tables}'

    def handle_error(self, request, client_address):
        """Clients hang up on purpose in these tests."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        call = Call(json.loads(self.rfile.read(int(self.headers["content-length"]))), self.headers)
        self.server.calls.append(call)
        reply = self.server.script(call)
        reply = default_reply(call.role, call.task) if reply is None else reply
        if not isinstance(reply, Raw):
            reply = Raw({"content": reply if isinstance(reply, str) else json.dumps(reply)})
        usage = reply.usage or {"prompt_tokens": len(call.text) // 4, "completion_tokens": 10}
        choice = {"index": 0, "message": {"role": "assistant", **reply.message}, "finish_reason": reply.finish_reason}
        usage = {**usage, "total_tokens": usage["prompt_tokens"] + usage["completion_tokens"]}
        body = {
            "id": "x",
            "object": "chat.completion",
            "created": 1,
            "model": call.role,
            "choices": [choice],
            "usage": usage,
        }
        content = json.dumps(body if reply.status == 200 else {"error": reply.message}).encode()
        with suppress(OSError):
            self.send_response(reply.status)
            for name, value in {
                "content-type": "application/json",
                "content-length": len(content),
                **reply.headers,
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def provider(script=None, port=0):
    with Provider(script, port) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
