"""One exact budget for a run that many workers spend from."""

import random
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from roma_engine.runtime.budget import Budget, Claim, grant
from roma_engine.runtime.run import Run
from roma_engine.storage.database import Disconnected
from roma_engine.storage.writer import Fenced
from roma_engine.values.tasks import Usage

LOOK_SECONDS = 0.3  # How often a call that must wait for others looks again.
# One statement, so that a call which is being recorded counts as either spent or reserved, and never as neither.
_USED = (
    "SELECT input_tokens + output_tokens + coalesce(tokens, 0), cost_usd + coalesce(cost, 0), calls FROM runs,"
    " (SELECT sum(tokens) AS tokens, sum(cost) AS cost, count(*) AS calls FROM claims WHERE run_id = ? AND id <> ?) c"
    " WHERE runs.id = ?"
)


class SharedBudget(Budget):
    """What is spent is the run's totals in the database, and what is reserved is its rows in `claims`."""

    def __init__(self, run: Run, worker_id: str) -> None:
        super().__init__(run.limits, run.journal.usage)
        self._store, self._record, self._worker_id = run.services.store, run.journal.run, worker_id

    async def used(self) -> tuple[float, float]:
        for tokens, cost, _ in await self._store.database.read(_USED, (self._record.id, 0, self._record.id)):
            return tokens, cost
        raise Fenced

    @asynccontextmanager
    async def reserve(self, claim: Claim, *, closing: bool = False) -> AsyncIterator[tuple[Claim, Usage]]:
        claim_id = secrets.randbits(62)
        try:
            while not (granted := await self._try(claim_id, claim, closing)):
                await self._store.signal(self._record.id).wait(LOOK_SECONDS * random.uniform(0.5, 1.5))
            yield granted, Usage()
        finally:
            # The call's step is queued before anything else can run, so one commit frees this and counts that.
            self._store.writer.queue_statement("DELETE FROM claims WHERE id = ?", (claim_id,))

    async def _try(self, claim_id: int, claim: Claim, closing: bool) -> Claim | None:
        record = self._record
        try:
            async with self._store.database.transaction() as transaction:
                await transaction.execute("SELECT pg_advisory_xact_lock(hashtextextended(?, 0))", (record.id,))
                if not (rows := await transaction.execute(_USED, (record.id, claim_id, record.id))):
                    raise Fenced
                tokens, cost, calls = rows[0]
                if granted := grant(claim, self.limits, tokens, cost, closing=closing, alone=not calls):
                    await transaction.execute(
                        "INSERT INTO claims VALUES (?, ?, ?, ?, ?, ?)"
                        " ON CONFLICT (id) DO UPDATE SET tokens = excluded.tokens, cost = excluded.cost",
                        (claim_id, record.id, self._worker_id, record.token, granted.tokens, granted.cost),
                    )
        except Disconnected:
            return None
        return granted
