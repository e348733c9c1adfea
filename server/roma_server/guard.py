"""Who may reach the HTTP server: one check of Host, Origin and token around every route."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from roma_engine import RomaError
from roma_server.arguments import Caller
from roma_server.runs import Runs
from roma_server.settings import Settings

OPEN_PATHS = ("/", "/health", "/openapi.json")
"""These carry no data, and so need no token."""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


async def guarded(app: ASGIApp, runs: Runs, settings: Settings, host: str) -> ASGIApp:
    """The app behind the guard, which leaves the Caller in the scope as `roma.caller`."""
    token = settings.token.get_secret_value() if settings.token else None
    if not token and not is_loopback(host):
        raise RomaError(f"Serving on {host} would let anyone on the network start runs. Set ROMA_TOKEN first.")

    def refusal(scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if is_loopback(host) and not is_loopback(_hostname(headers.get("host", ""))):
            return JSONResponse({"error": "This server answers only to localhost."}, 421)
        if "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host"):
            return JSONResponse({"error": "Pages of other origins may not call this server."}, 403)
        if scope["path"] in OPEN_PATHS:
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if token and not (scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), token.encode())):
            return JSONResponse(
                {"error": "Send the token as Authorization: Bearer."}, 401, {"WWW-Authenticate": "Bearer"}
            )
        scope["roma.caller"] = Caller()
        return None

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        response = refusal(scope) if scope["type"] == "http" else None
        await (response or app)(scope, receive, send)

    return guard


def _hostname(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""
