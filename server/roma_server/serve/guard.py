"""Who may reach the HTTP server: one check of Host, Origin and token around every route."""

import ipaddress
import logging
import re
import secrets
from dataclasses import replace

from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from roma_engine import RomaError
from roma_engine.storage.store import Store
from roma_server.config.settings import Settings, is_loopback
from roma_server.contract.caller import Caller
from roma_server.identity import tokens
from roma_server.identity.issuer import BadToken, Issuer
from roma_server.service.runs import Runs
from roma_server.telemetry import metrics

OPEN_PATHS = ("/", "/health", "/openapi.json")
"""These carry no data, and so need no token."""
METADATA = "/.well-known/oauth-protected-resource"
# A Host header: a name or an IPv6 address in brackets, then perhaps a port.
_AUTHORITY = re.compile(r"(?:([a-z0-9_.-]+)|\[([0-9a-f:.]+)\])(?::\d{1,5})?")
log = logging.getLogger(__name__)


async def guarded(app: ASGIApp, runs: Runs, settings: Settings, host: str) -> ASGIApp:
    """The app behind the guard, which leaves the Caller in the scope as `roma.caller`."""
    guard = _Guard(app, runs.store, settings, local=is_loopback(host))
    is_exposed = settings.public_urls or not is_loopback(host)
    if is_exposed and not await guard.wants_token():
        address = settings.public_urls[0] if is_loopback(host) else host
        raise RomaError(
            f"Serving on {address} would let anyone on the network "
            "start runs. First set ROMA_TOKEN, run `roma-mcp token add NAME`, or set [oauth] in roma.toml."
        )
    return guard


class _Guard:
    def __init__(self, app: ASGIApp, store: Store, settings: Settings, *, local: bool) -> None:
        self._app = app
        self._store = store
        self._settings = settings
        self._local = local
        self._token = settings.token.get_secret_value().strip().encode() if settings.token else b""
        self._issuer = Issuer(settings.oauth) if settings.oauth else None
        self._needs_token = bool(self._token or self._issuer)
        self._public = {url.partition("://")[2]: url for url in settings.public_urls}

    async def wants_token(self) -> bool:
        """Once a named token exists, everyone needs a token, even after the last one is revoked."""
        if not self._needs_token and await self._store.identities.any_exists():
            self._needs_token = True
        return self._needs_token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif response := await self._response(scope):
            await response(scope, receive, send)
        else:
            await self._app(scope, receive, self._rechecking_token(scope, send))

    async def _response(self, scope: Scope) -> Response | None:
        """The guard's own answer, or None to let the request in."""
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        origin = headers.get("origin", "").lower()
        if not self._answers_to(host):
            return _error(421, "This server does not answer to that Host. Behind a proxy, set public_urls.")
        if "origin" in headers and origin not in self._allowed_origins(host):
            return _error(403, "Pages of other origins may not call this server.")
        address = self._address(scope["scheme"], host)
        if scope["path"] in OPEN_PATHS:
            return None
        if scope["path"] in (METADATA, f"{METADATA}/mcp"):
            return self._metadata(address)
        try:
            caller = await self._identify(scope)
            if scope["path"] == "/metrics":
                if not caller.admin:
                    return _error(403, "Only an admin may read the metrics. Use ROMA_TOKEN or an admin's token.")
                return Response(await metrics.exposition(self._store), media_type=metrics.MEDIA_TYPE)
        except BadToken as error:
            challenge = self._challenge(address, sent_token="authorization" in headers)
            return _error(401, str(error), {"WWW-Authenticate": challenge})
        except RomaError as error:
            log.warning("%s", error)  # It may name the database, so the caller is not shown it.
            return _error(503, "The server cannot reach its database or OAuth issuer; its log says why. Try again.")
        scope["roma.caller"] = replace(caller, on_shared_server=self._needs_token)
        # The MCP transport binds each session to this, and treats it as absent for anyone else.
        scope["user"] = AuthenticatedUser(AccessToken(token="", client_id=caller.name, scopes=[]))
        return None

    def _allowed_origins(self, host: str) -> list[str]:
        if host in self._public:
            return list(self._settings.public_urls)
        return [f"http://{host}", f"https://{host}", *self._settings.public_urls]

    def _address(self, scheme: str, host: str) -> str:
        """The URL by which this caller should know the server."""
        if host in self._public:
            return self._public[host]
        if self._settings.public_urls:
            return self._settings.public_urls[0]
        return f"{scheme}://{host}"

    def _answers_to(self, host: str) -> bool:
        """Against DNS rebinding: a page that points its own name at this address still sends that name as Host."""
        match = _AUTHORITY.fullmatch(host)
        if not match:
            return False
        name = match[1] or match[2]
        if is_loopback(name) or host in self._public:
            return True
        if self._local:
            return False
        return not self._public or _is_address(name)

    async def _identify(self, scope: Scope) -> Caller:
        if not await self.wants_token():
            return Caller()
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        token = token.strip()
        if scheme.lower() != "bearer" or not token:
            raise BadToken("Send a token as Authorization: Bearer TOKEN.")
        if secrets.compare_digest(token.encode("latin-1"), self._token):
            return Caller()
        if self._issuer and token.count(".") == 2:  # A JWT.
            return await self._issuer.holder(token)
        if caller := await tokens.holder(self._store, token):
            return caller
        raise BadToken("That token is unknown or revoked. Ask the operator for a new one.")

    def _rechecking_token(self, scope: Scope, send: Send) -> Send:
        """End an event stream, in place of its next event, once its token no longer holds."""
        caller = scope.get("roma.caller")
        if caller is None:
            return send
        if scope["method"] == "POST" and caller.name.startswith("oauth:"):
            return send  # A JWT that expires during a call does not cost the caller its answer.
        streaming = False
        ended = False

        async def checked(message: Message) -> None:
            nonlocal streaming, ended
            if message["type"] == "http.response.start":
                content_type = Headers(raw=message.get("headers", [])).get("content-type", "")
                streaming = content_type.startswith("text/event-")
            elif streaming:
                try:
                    await self._identify(scope)
                except BadToken:
                    message = {"type": "http.response.body"}  # An empty, last chunk.
                except RomaError:
                    pass  # An outage revokes nothing.
            if not ended:
                ended = message["type"] == "http.response.body" and not message.get("more_body")
                await send(message)

        return checked

    def _metadata(self, address: str) -> Response:
        """RFC 9728: where an MCP host learns which issuer to sign in with."""
        oauth = self._settings.oauth
        if not oauth:
            return _error(404, "This server has no OAuth issuer. Ask the operator for a token.")
        document = {
            "resource": f"{address}/mcp",
            "resource_name": "roma-mcp",
            "authorization_servers": [oauth.issuer],
            "bearer_methods_supported": ["header"],
        }
        if oauth.scopes:
            document["scopes_supported"] = oauth.scopes
        return JSONResponse(document)

    def _challenge(self, address: str, *, sent_token: bool) -> str:
        """The WWW-Authenticate header of a 401."""
        fields = []
        if sent_token:
            fields.append('error="invalid_token"')
        if oauth := self._settings.oauth:
            fields.append(f'resource_metadata="{address}{METADATA}/mcp"')
            if scopes := " ".join(oauth.scopes):
                fields.append(f'scope="{scopes}"')
        return f"Bearer {', '.join(fields)}".strip()


def _error(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"error": message}, status, headers)


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
