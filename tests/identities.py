"""A server for several identities, and a scripted OAuth issuer on loopback."""

import json
import threading
import time
from contextlib import asynccontextmanager, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from roma_server.config import settings
from roma_server.identity import tokens
from roma_server.rest.routes import rest_app
from roma_server.serve.guard import guarded
from tests.harness import inside

RUNS = "/api/v1/runs"
AUDIENCE = "https://roma.example.com/mcp"


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


class Team:
    """REST behind the guard, in this process. Nothing listens, whatever address the guard is told of."""

    def __init__(self, client, host):
        self.client = client
        self.runs = host.runs
        self.calls = host.calls
        self.store = host.runs.store

    async def member(self, name, admin=False):
        return await tokens.add(self.store, name, admin=admin)

    async def get(self, path=RUNS, token=None, **headers):
        return await self.client.get(path, headers=(bearer(token) if token else {}) | headers)

    async def post(self, token, path="", **arguments):
        return await self.client.post(RUNS + path, json=arguments, headers=bearer(token))


@asynccontextmanager
async def team(script=None, *, address="127.0.0.1", **options):
    async with inside(script, **options) as host:
        app = await guarded(rest_app(host.runs), host.runs, settings.load(), address)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1:8765") as client:
            yield Team(client, host)


class Issuer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/realm"
        self.keys = {}
        self.asked = []
        self.documents = {
            "/realm/.well-known/openid-configuration": {"issuer": self.url, "jwks_uri": f"{self.url}/keys"},
            "/realm/keys": {"keys": []},
        }
        self.add_key("first")

    def settings(self, more=""):
        return f'[oauth]\nissuer = "{self.url}"\naudience = "{AUDIENCE}"\n{more}\n'

    def add_key(self, key_id, algorithm="ES256", publish=True, **fields):
        key = {
            "ES": lambda: ec.generate_private_key(ec.SECP256R1()),
            "Ed": ed25519.Ed25519PrivateKey.generate,
        }.get(algorithm[:2], lambda: rsa.generate_private_key(65537, 2048))()
        self.keys[key_id] = key, algorithm
        if publish:
            public = jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True)
            self.documents["/realm/keys"]["keys"].append({**public, "kid": key_id, **fields})

    def claims(self, **changes):
        claims = {"iss": self.url, "aud": AUDIENCE, "sub": "a", "exp": time.time() + 600} | changes
        return {name: value for name, value in claims.items() if value is not None}

    def token(self, key_id="first", header=None, **changes):
        return jwt.encode(self.claims(**changes), *self.keys[key_id], {"kid": key_id} if header is None else header)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response(200 if self.path in self.server.documents else 404)
        self.end_headers()
        self.wfile.write(json.dumps(self.server.documents.get(self.path)).encode())

    def log_message(self, *_):
        pass


@contextmanager
def issuing():
    with Issuer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
