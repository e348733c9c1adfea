"""The table of named tokens, and what each identity has spent."""

import json
import secrets
import time
from dataclasses import dataclass

from roma_engine.storage.database import Database, Transaction

_NO_TOKEN = "none:"  # Starts the digest of an identity that no token matches.
# One statement, so that a dollar spent meanwhile is seen as held or as spent, never as both or neither.
_SPENDING = (
    "SELECT runs.id, runs.cost_usd, spec FROM runs JOIN specs ON specs.run_id = runs.id"
    " WHERE caller = ? AND status IN ('running', 'interrupted')"
    " UNION ALL SELECT NULL, coalesce(sum(steps.cost_usd), 0), NULL FROM runs JOIN steps ON steps.run_id = runs.id"
    " WHERE caller = ? AND (runs.ended IS NULL OR runs.ended >= ?) AND steps.ended >= ?"
)


@dataclass(frozen=True)
class Identity:
    name: str
    admin: bool
    created: float
    revoked: bool


@dataclass(frozen=True)
class Spending:
    open_runs: list[str]
    held: float
    """The dollars that the open runs may still spend."""
    spent: float


class Identities:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, name: str, digest: str, *, admin: bool) -> bool:
        """False if the name has a token that is not revoked."""
        async with self._database.transaction() as transaction:
            added = await transaction.execute(
                "INSERT INTO tokens (name, digest, admin, created) VALUES (?, ?, ?, ?) ON CONFLICT (name) DO UPDATE"
                " SET digest = excluded.digest, admin = excluded.admin, created = excluded.created"
                f" WHERE tokens.digest LIKE '{_NO_TOKEN}%' RETURNING name",
                (name, digest, int(admin), time.time()),
            )
        return bool(added)

    async def revoke(self, name: str) -> None:
        """The row stays, so that a server which has had tokens never falls open."""
        async with self._database.transaction() as transaction:
            await transaction.execute("UPDATE tokens SET digest = ? WHERE name = ?", (_unmatchable_digest(), name))

    async def listed(self) -> list[Identity]:
        rows = await self._database.read("SELECT name, admin, created, digest FROM tokens ORDER BY name")
        return [
            Identity(name, bool(admin), created, revoked=digest.startswith(_NO_TOKEN))
            for name, admin, created, digest in rows
        ]

    async def any_exists(self) -> bool:
        return bool(await self._database.read("SELECT 1 FROM tokens LIMIT 1"))

    async def with_digest(self, digest: str) -> Identity | None:
        rows = await self._database.read("SELECT name, admin, created FROM tokens WHERE digest = ?", (digest,))
        for name, admin, created in rows:
            return Identity(name, bool(admin), created, revoked=False)
        return None

    async def spending(self, name: str, since: float, locked_in: Transaction | None = None) -> Spending:
        """With a transaction, others who ask in one of their own wait until it ends."""
        parameters = (name, name, since, since)
        if locked_in:
            await _lock(locked_in, name)
            rows = await locked_in.execute(_SPENDING, parameters)
        else:
            rows = await self._database.read(_SPENDING, parameters)
        unspent = {}
        spent = 0.0
        for run_id, cost, spec in rows:
            if run_id:
                unspent[run_id] = max(json.loads(spec)["limits"]["max_cost_usd"] - cost, 0)
            else:
                spent = cost
        return Spending(list(unspent), sum(unspent.values()), spent)


async def _lock(transaction: Transaction, name: str) -> None:
    """Lock an identity's row. An OAuth user has none, and is given one that no token matches."""
    await transaction.execute(
        "INSERT INTO tokens (name, digest, admin, created) VALUES (?, ?, 0, ?)"
        " ON CONFLICT (name) DO UPDATE SET admin = tokens.admin",
        (name, _unmatchable_digest(), time.time()),
    )


def _unmatchable_digest() -> str:
    return _NO_TOKEN + secrets.token_hex(16)
