"""A stand-in for E2B's API and one sandbox. It runs no code: `programs` says what each program does."""

import json
import threading
from datetime import UTC, datetime
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

KEY = "e2b_" + "0a" * 20


class Service(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.programs, self.files, self.contexts = {}, {}, {}
        self.created, self.uploads = [], []
        self.alive, self.refusal = False, None
        self.interrupted = threading.Event()

    def save(self, path, content):
        self.files[path] = (content, datetime.now(UTC).isoformat())

    def answer(self, method, path, query, headers, body):
        if path.startswith(("/v2/sandboxes", "/sandboxes")):
            return self.control(method, path, headers, body)
        if path == "/files" and method == "GET":
            return 200, self.files[query["path"][0]][0]
        if path == "/files":
            form = message_from_bytes(f"Content-Type: {headers['Content-Type']}\r\n\r\n".encode() + body)
            self.save(name := query["path"][0], form.get_payload()[0].get_payload(decode=True))
            self.uploads.append(name)
            return 200, [{"name": name, "type": "file", "path": name}]
        request = json.loads(body or "{}")
        if path == "/filesystem.Filesystem/ListDir":
            entries = [
                {"path": name, "type": "FILE_TYPE_FILE", "size": len(content), "modifiedTime": time}
                for name, (content, time) in self.files.items()
            ]
            return 200, {"entries": entries}
        if path == "/filesystem.Filesystem/Remove":
            del self.files[request["path"]]
        elif path == "/contexts":
            self.contexts["c"] = request
            return 200, {"id": "c", **request}
        elif path == "/contexts/c":
            del self.contexts["c"]
            self.interrupted.set()
        elif path == "/execute":
            events = self.programs[request["code"]](**self.contexts[request["context_id"]])
            return 200, "".join(json.dumps(event) + "\n" for event in events).encode()
        elif path != "/filesystem.Filesystem/MakeDir":
            return 404, {"message": f"no route {path}"}
        return 200, {}

    def control(self, method, path, headers, body):
        if status := 401 if headers["X-API-Key"] != KEY else self.refusal:
            return status, {"code": status, "message": "refused"}
        if path == "/v2/sandboxes":
            self.created.append(json.loads(body))
            self.alive, self.files = True, {}
            ids = {"sandboxID": "s", "templateID": "t", "clientID": "c", "envdAccessToken": "token"}
            return 201, {**ids, "envdVersion": "0.6.7"}
        if not self.alive:
            return 404, {"code": 404, "message": "no such sandbox"}
        self.alive = method != "DELETE"
        return 204, b""

    def handle_error(self, request, client_address):
        """A client that has given up on a program closes its connection."""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while self.headers.get("Transfer-Encoding") and (size := int(self.rfile.readline(), 16)):
            body += self.rfile.read(size + 2)[:-2]
        if self.headers.get("Transfer-Encoding"):
            self.rfile.readline()
        url = urlsplit(self.path)
        status, reply = self.server.answer(self.command, url.path, parse_qs(url.query), self.headers, body)
        reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_DELETE = do_POST

    def log_message(self, *arguments):
        pass
