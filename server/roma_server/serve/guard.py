"""Who may reach the HTTP server: one check of Host, Origin and token around every route."""

import ipaddress
import logging
import re
import secrets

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
_AUTHORITY = re.compile(r"(?:([a-z0-9_.-]+)|\[([0-9a-f:.]+)\])(?::\d{1,5})?")
log = logging.getLogger(__name__)


async def guarded(app: ASGIApp, runs: Runs, settings: Settings, host: str) -> ASGIApp:
    """The app behind the guard, which leaves the Caller in the scope as `roma.caller`."""
    guard = _Guard(app, runs.store, settings, local=is_loopback(host))
    if (settings.public_urls or not is_loopback(host)) and not await guard.wants_token():
        raise RomaError(
            f"Serving on {settings.public_urls[0] if is_loopback(host) else host} would let anyone on the network "
            "start runs. First set ROMA_TOKEN, run `roma-mcp token add NAME`, or set [oauth] in roma.toml."
        )
    return guard


class _Guard:
    def __init__(self, app: ASGIApp, store: Store, settings: Settings, *, local: bool) -> None:
        self._app, self._store, self._settings, self._local = app, store, settings, local
        self._token = settings.token.get_secret_value().strip().encode() if settings.token else b""
        self._issuer = Issuer(settings.oauth) if settings.oauth else None
        self._closed = bool(self._token or self._issuer)
        self._public = {url.partition("://")[2]: url for url in settings.public_urls}

    async def wants_token(self) -> bool:
        """The first named token closes a running server, and nothing opens it again."""
        if not self._closed and await self._store.identities.any_exists():
            self._closed = True
        return self._closed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif response := await self._response(scope):
            await response(scope, receive, send)
        else:
            await self._app(scope, receive, self._while_admitted(scope, send))

    async def _response(self, scope: Scope) -> Response | None:
        """The guard's own answer, or None to let the request in."""
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        if not self._answers_to(host):
            return _error(421, "This server does not answer to that Host. Behind a proxy, set public_urls.")
        own = [self._public[host]] if host in self._public else [f"http://{host}", f"https://{host}"]
        if "origin" in headers and origin not in (*own, *self._settings.public_urls):
            return _error(403, "Pages of other origins may not call this server.")
        address = self._public.get(host) or next(iter(self._settings.public_urls), f"{scope['scheme']}://{host}")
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
            return _error(401, str(error), {"WWW-Authenticate": self._challenge(address, "authorization" in headers)})
        except RomaError as error:
            log.warning("%s", error)  # It may name the store, which is no business of a stranger's.
            return _error(503, "The server cannot reach its database or OAuth issuer; its log says why. Try again.")
        scope["roma.caller"] = caller
        # The MCP transport binds each session to this, and treats it as absent for anyone else.
        scope["user"] = AuthenticatedUser(AccessToken(token="", client_id=caller.name, scopes=[]))
        return None

    def _answers_to(self, host: str) -> bool:
        """A page that rebinds its own name to this address still sends that name as Host."""
        if not (match := _AUTHORITY.fullmatch(host)):
            return False
        name = match[1] or match[2]
        if is_loopback(name) or host in self._public:
            return True
        return not self._local and (not self._public or _is_address(name))

    async def _identify(self, scope: Scope) -> Caller:
        if not await self.wants_token():
            return Caller()
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            raise BadToken("Send a token as Authorization: Bearer TOKEN.")
        if secrets.compare_digest(token.encode("latin-1"), self._token):
            return Caller()
        if self._issuer and token.count(".") == 2:
            return await self._issuer.holder(token)
        if caller := await tokens.holder(self._store, token):
            return caller
        raise BadToken("That token is unknown or revoked. Ask the operator for a new one.")

    def _while_admitted(self, scope: Scope, send: Send) -> Send:
        """End an event stream, in place of its next event, once its token no longer holds."""
        if "roma.caller" not in scope or (scope["method"] == "POST" and scope["roma.caller"].name.startswith("oauth:")):
            return send  # A JWT that expires during a call does not cost the caller its answer.
        streaming = ended = False

        async def checked(message: Message) -> None:
            nonlocal streaming, ended
            if message["type"] == "http.response.start":
                streaming = Headers(raw=message.get("headers", [])).get("content-type", "").startswith("text/event-")
            elif streaming:
                try:
                    await self._identify(scope)
                except BadToken:
                    message = {"type": "http.response.body"}
                except RomaError:
                    pass  # An outage revokes nothing.
            if not ended:
                ended = message["type"] == "http.response.body" and not message.get("more_body")
                await send(message)

        return checked

    def _metadata(self, address: str) -> Response:
        """RFC 9728: where an MCP host learns which issuer to sign in with."""
        if not (oauth := self._settings.oauth):
            return _error(404, "This server has no OAuth issuer. Ask the operator for a token.")
        document = {
            "resource": f"{address}/mcp",
            "resource_name": "roma-mcp",
            "authorization_servers": [oauth.issuer],
            "bearer_methods_supported": ["header"],
        }
        return JSONResponse(document | ({"scopes_supported": oauth.scopes} if oauth.scopes else {}))

    def _challenge(self, address: str, tried: bool) -> str:
        oauth = self._settings.oauth
        fields = {
            "error": tried and "invalid_token",
            "resource_metadata": oauth and f"{address}{METADATA}/mcp",
            "scope": oauth and " ".join(oauth.scopes),
        }
        return ("Bearer " + ", ".join(f'{name}="{value}"' for name, value in fields.items() if value)).strip()


def _error(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"error": message}, status, headers)


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
