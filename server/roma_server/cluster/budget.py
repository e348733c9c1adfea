"""One exact budget for a run that many workers spend from."""

import random
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from hashlib import sha256

from roma_engine import Limits, Usage
from roma_engine.runtime.limits.budget import NOTHING, Amount, Claim, Reservation, grant, part_of_free
from roma_engine.storage.database import Disconnected
from roma_engine.storage.records import RunRecord
from roma_engine.storage.store import Store
from roma_engine.storage.writer import Fenced
from roma_server.cluster import tables

LOOK_SECONDS = 0.3  # How often a call that must wait for others looks again.


class SharedBudget:
    """What is spent is the run's totals in the database, and what is reserved is its rows in `claims`."""

    def __init__(self, store: Store, record: RunRecord, limits: Limits, worker_id: str) -> None:
        self._store = store
        self._record = record
        self._limits = limits
        self._worker_id = worker_id

    async def used(self) -> Amount:
        standing = await tables.standing(self._store.database, self._record.id)
        if standing is None:
            raise Fenced
        return standing.used

    def count(self, usage: Usage) -> None:
        """Nothing to do: recording the step adds its usage to the run's totals."""

    @asynccontextmanager
    async def reserve(self, claim: Claim, *, closing: bool = False) -> AsyncIterator[Reservation]:
        claim_id = secrets.randbits(62)
        try:
            while not (granted := await self._try_to_reserve(claim_id, claim, closing)):
                await self._pause()
            yield Reservation(granted)
        finally:
            # The call's step is queued before anything else can run, so one commit frees this and counts that.
            tables.drop_claim_with_next_step(self._store, claim_id)

    async def allot(self, call_id: str, branches: int) -> Amount:
        while not (amount := await self._try_to_allot(call_id, branches, is_rest=False)):
            await self._pause()
        return amount

    async def allot_rest(self, call_id: str, parts: int) -> Amount:
        await self.hold(call_id, NOTHING, is_working=False)
        while not (amount := await self._try_to_allot(call_id, parts, is_rest=True)):
            await self._pause()
        return amount

    async def hold(self, call_id: str, amount: Amount, *, is_working: bool) -> None:
        while True:
            with suppress(Disconnected):
                async with self._store.database.transaction() as transaction:
                    claim_id = self._id_of_hold(call_id)
                    await tables.put_hold(transaction, claim_id, self._record.id, amount, is_working=is_working)
                return
            await self._pause()

    async def _pause(self) -> None:
        await self._store.signal(self._record.id).wait(LOOK_SECONDS * random.uniform(0.5, 1.5))

    def _id_of_hold(self, call_id: str) -> int:
        """The same on every worker, and small enough for a BIGINT."""
        return int(sha256(f"{self._record.id}/{call_id}".encode()).hexdigest()[:15], 16)

    async def _try_to_allot(self, call_id: str, parts: int, *, is_rest: bool) -> Amount | None:
        run_id = self._record.id
        claim_id = self._id_of_hold(call_id)
        try:
            async with self._store.database.transaction() as transaction:
                standing = await tables.locked_standing(transaction, run_id, claim_id)
                if standing is None:
                    raise Fenced
                if is_rest and standing.calls:
                    return None
                if not is_rest:  # A worker knows only of its own leaf's branches.
                    leaves, holds = await tables.count_leaves_and_holds(transaction, run_id)
                    parts = max(leaves - 1, 0) + parts - holds
                amount = part_of_free(self._limits, standing.used, parts)
                await tables.put_hold(transaction, claim_id, run_id, amount, is_working=True)
        except Disconnected:
            return None
        return amount

    async def _try_to_reserve(self, claim_id: int, claim: Claim, closing: bool) -> Claim | None:
        try:
            async with self._store.database.transaction() as transaction:
                standing = await tables.locked_standing(transaction, self._record.id, claim_id)
                if standing is None:
                    raise Fenced
                granted = grant(claim, self._limits, standing.used, closing=closing, alone=standing.calls == 0)
                if granted:
                    await tables.put_claim(transaction, claim_id, self._record, self._worker_id, granted)
        except Disconnected:
            return None
        return granted
