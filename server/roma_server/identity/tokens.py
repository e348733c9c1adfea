"""Named tokens. Only a digest is stored; a token is too random to need a slow hash."""

import re
import secrets
import time
from dataclasses import dataclass
from hashlib import sha256

from roma_engine import RomaError
from roma_engine.errors import NotFound, unknown
from roma_engine.storage.database import Database, Transaction
from roma_server.contract.arguments import Caller

PREFIX = "roma_"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")  # No colon, which the names of OAuth users have.


@dataclass(frozen=True)
class Token:
    name: str
    admin: bool
    created: float
    revoked: bool


async def add(database: Database, name: str, *, admin: bool = False) -> str:
    """Return a new token, which cannot be read again. A revoked name may be given a new one, and keeps its runs."""
    if not _NAME.fullmatch(name) or name == "default":
        raise RomaError(
            f"{name[:100]!r} cannot name a token. Use up to 64 letters, digits and . _ @ -, starting with a letter "
            "or digit; `default` is reserved."
        )
    token = PREFIX + secrets.token_urlsafe(32)
    async with database.transaction() as transaction:
        if not await transaction.execute(
            "INSERT INTO tokens (name, digest, admin, created) VALUES (?, ?, ?, ?) ON CONFLICT (name) DO UPDATE"
            " SET digest = excluded.digest, admin = excluded.admin, created = excluded.created"
            " WHERE substr(tokens.digest, 1, 5) = 'none:' RETURNING name",
            (name, _digest(token), int(admin), time.time()),
        ):
            raise RomaError(f"{name} has a token already. To replace it, first run: roma-mcp token revoke {name}")
    return token


async def revoke(database: Database, name: str) -> None:
    """The row stays, so that a server which has had tokens never falls open."""
    if name not in (names := [token.name for token in await listed(database)]):
        raise NotFound(unknown("token name", "(a token)" if name.startswith(PREFIX) else name, names))
    async with database.transaction() as transaction:
        await transaction.execute("UPDATE tokens SET digest = ? WHERE name = ?", (_no_digest(), name))


async def listed(database: Database) -> list[Token]:
    rows = await database.read("SELECT name, admin, created, digest FROM tokens ORDER BY name")
    return [
        Token(name, bool(admin), created, revoked=digest.startswith("none:"))
        for name, admin, created, digest in rows
        if _NAME.fullmatch(name)
    ]


async def ever_used(database: Database) -> bool:
    return bool(await database.read("SELECT 1 FROM tokens LIMIT 1"))


async def holder(database: Database, token: str) -> Caller | None:
    rows = await database.read("SELECT name, admin FROM tokens WHERE digest = ?", (_digest(token),))
    return Caller(rows[0][0], admin=bool(rows[0][1])) if rows else None


async def lock(transaction: Transaction, name: str) -> None:
    """Hold an identity's row until the transaction ends. An OAuth user is given one, which no token matches."""
    await transaction.execute(
        "INSERT INTO tokens (name, digest, admin, created) VALUES (?, ?, 0, ?)"
        " ON CONFLICT (name) DO UPDATE SET admin = tokens.admin",
        (name, _no_digest(), time.time()),
    )


def _digest(token: str) -> str:
    return f"sha256:{sha256(token.encode()).hexdigest()}"


def _no_digest() -> str:
    return f"none:{secrets.token_hex(16)}"
