"""Checking JWTs against the keys that the team's OAuth issuer publishes."""

import json
import logging
import math
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx
import jwt

from roma_engine import RomaError
from roma_server.config.settings import OAuth, check_secure
from roma_server.contract.caller import Caller

ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")
FRESH_SECONDS = 300  # How long a key that the issuer has withdrawn may still be honoured.
STALE_SECONDS = 3600  # The same, while the issuer cannot be reached.
PAUSE_SECONDS = 10  # After a failure or an unknown key, so that callers cannot make us flood the issuer.
FETCH_SECONDS = 10
SKEW_SECONDS = 30  # Clocks differ.
LARGEST_DOCUMENT = 1_000_000  # Bytes.
LONGEST_SUBJECT = 255  # As in OpenID Connect.
_REASONS: dict[type[Exception], str] = {
    jwt.ExpiredSignatureError: "The token has expired. Sign in again.",
    jwt.ImmatureSignatureError: "The token is not valid yet. Check the clocks.",
    jwt.InvalidAudienceError: "The token is for another audience. Ask the issuer for one for this server.",
    jwt.InvalidIssuerError: "The token is from another issuer. Sign in with the one that this server names.",
    jwt.MissingRequiredClaimError: "The token lacks one of the claims iss, aud, sub and exp. Have the issuer add it.",
}
log = logging.getLogger(__name__)


class BadToken(RomaError):
    """The message never quotes the token."""


class IssuerDown(RomaError):
    """No token can be judged for now."""


class Issuer:
    def __init__(self, settings: OAuth) -> None:
        self._settings = settings
        self._keys: list[dict[str, Any]] = []
        self._fetched = -math.inf
        self._paused_until = -math.inf
        self._fetching = anyio.Lock()

    async def holder(self, token: str) -> Caller:
        try:
            subject = (await self._claims(token))["sub"]
        except jwt.PyJWTError as error:
            reason = _REASONS.get(type(error), "The token is malformed, or not signed by a current key of the issuer.")
            raise BadToken(reason) from None
        if not (isinstance(subject, str) and subject.isprintable() and 0 < len(subject) <= LONGEST_SUBJECT):
            raise BadToken(f"The token's sub must be 1 to {LONGEST_SUBJECT} printable characters.")
        return Caller(f"oauth:{subject}", admin=subject in self._settings.admins)

    async def _claims(self, token: str) -> dict[str, Any]:
        header = jwt.get_unverified_header(token)
        algorithm = header.get("alg")
        if algorithm not in ALGORITHMS:
            raise BadToken(f"The token must be signed with one of {', '.join(ALGORITHMS)}.")
        for key in await self._current_keys(header.get("kid")):
            if key.get("alg", algorithm) != algorithm:
                continue
            try:
                return jwt.decode(
                    token,
                    jwt.PyJWK(key, algorithm),
                    algorithms=[algorithm],
                    issuer=[self._settings.issuer],
                    audience=self._settings.audience,
                    leeway=SKEW_SECONDS,
                    options={"require": ["iss", "aud", "sub", "exp"]},
                )
            except (jwt.InvalidSignatureError, jwt.InvalidKeyError, jwt.PyJWKError, ValueError, TypeError):
                continue  # A token that names no key may fit the next.
        raise jwt.InvalidSignatureError

    async def _current_keys(self, key_id: str | None) -> list[dict[str, Any]]:
        """The keys that may have signed a token, fetched again if the cache is old or has none."""
        if self._needs_refresh(key_id):
            async with self._fetching:
                # Another request may have fetched them while this one waited for the lock.
                if self._needs_refresh(key_id) and anyio.current_time() >= self._paused_until:
                    await self._refresh()
                    if self._needs_refresh(key_id):
                        self._paused_until = anyio.current_time() + PAUSE_SECONDS
        if self._cache_age() > STALE_SECONDS:
            raise IssuerDown("The OAuth issuer's keys cannot be read; the server's log says why. Try again shortly.")
        return self._cached_keys(key_id)

    def _cached_keys(self, key_id: str | None) -> list[dict[str, Any]]:
        return [key for key in self._keys if key_id is None or key.get("kid") == key_id]

    def _cache_age(self) -> float:
        return anyio.current_time() - self._fetched

    def _needs_refresh(self, key_id: str | None) -> bool:
        return self._cache_age() > FRESH_SECONDS or not self._cached_keys(key_id)

    async def _refresh(self) -> None:
        try:
            with anyio.fail_after(FETCH_SECONDS):
                # Making a client reads the certificates from disk, which would block the event loop.
                async with await anyio.to_thread.run_sync(httpx.AsyncClient) as client:
                    key_set = await _document(client, await self._keys_address(client))
            keys = key_set.get("keys")
            if not isinstance(keys, list):
                raise ValueError("its jwks_uri gives no list of keys")
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, TimeoutError) as error:
            log.warning("Cannot read the keys of %s: %r. Check [oauth] issuer.", self._settings.issuer, error)
        else:
            self._keys = [key for key in keys if isinstance(key, dict) and key.get("use", "sig") == "sig"]
            self._fetched = anyio.current_time()

    async def _keys_address(self, client: httpx.AsyncClient) -> str:
        """By OpenID Connect discovery, or else RFC 8414."""
        issuer = urlsplit(self._settings.issuer.rstrip("/"))
        try:
            metadata = await _document(client, f"{issuer.geturl()}/.well-known/openid-configuration")
        except (httpx.HTTPStatusError, ValueError):
            path = f"/.well-known/oauth-authorization-server{issuer.path}"
            metadata = await _document(client, issuer._replace(path=path).geturl())
        if metadata.get("issuer") != self._settings.issuer:
            raise ValueError(f"it calls itself {metadata.get('issuer')}, and the two must match exactly")
        return check_secure(str(metadata.get("jwks_uri")))


async def _document(client: httpx.AsyncClient, url: str) -> dict[str, Any]:
    content = b""
    async with client.stream("GET", url, timeout=FETCH_SECONDS) as response:
        async for chunk in response.raise_for_status().aiter_bytes():
            content += chunk
            if len(content) > LARGEST_DOCUMENT:
                raise ValueError(f"{url} is over {LARGEST_DOCUMENT:,} bytes")
    document = json.loads(content)
    if not isinstance(document, dict):
        raise ValueError(f"{url} is not a JSON object")
    return document
