"""Named tokens. Only a digest is stored; a token is too random to need a slow hash."""

import re
import secrets
from hashlib import sha256

from roma_engine import RomaError
from roma_engine.errors import NotFound, unknown
from roma_engine.storage.store import Store
from roma_engine.storage.tables.identities import Identity
from roma_server.contract.caller import Caller

PREFIX = "roma_"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")  # No colon, which the names of OAuth users have.


async def add(store: Store, name: str, *, admin: bool = False) -> str:
    """Return a new token, which cannot be read again. A revoked name may be given a new one, and keeps its runs."""
    if not _NAME.fullmatch(name) or name == "default":
        raise RomaError(
            f"{name[:100]!r} cannot name a token. Use up to 64 letters, digits and . _ @ -, starting with a letter "
            "or digit; `default` is reserved."
        )
    token = PREFIX + secrets.token_urlsafe(32)
    if not await store.identities.add(name, _digest(token), admin=admin):
        raise RomaError(f"{name} has a token already. To replace it, first run: roma-mcp token revoke {name}")
    return token


async def revoke(store: Store, name: str) -> None:
    names = [identity.name for identity in await listed(store)]
    if name not in names:
        shown = "(a token)" if name.startswith(PREFIX) else name  # A token given in place of its name is a secret.
        raise NotFound(unknown("token name", shown, names))
    await store.identities.revoke(name)


async def listed(store: Store) -> list[Identity]:
    """The named tokens, without the rows of OAuth users."""
    return [identity for identity in await store.identities.listed() if _NAME.fullmatch(identity.name)]


async def holder(store: Store, token: str) -> Caller | None:
    identity = await store.identities.with_digest(_digest(token))
    return Caller(identity.name, admin=identity.admin) if identity else None


def _digest(token: str) -> str:
    return f"sha256:{sha256(token.encode()).hexdigest()}"
