"""Telling a dead owner from one that slept.

The wall clock cannot: after a laptop's sleep every lease has lapsed, and after the clock is set back none does. So a
process that wants a run watches its lease, and takes over only if nobody renews it while the watcher is awake.
"""

import time

import anyio

from roma_engine.storage.records import Lease, RunRecord
from roma_engine.storage.store import LEASE_SECONDS, Store

RENEW_SECONDS = 2
CONTEND_SECONDS = 1  # How often to look whether another process has let go of a run.
GRACE_SECONDS = RENEW_SECONDS + 1  # For the owner of a lapsed lease to wake and renew it.
LONGEST_BREAK_SECONDS = 3  # Between two looks. After a longer one, the owner may have been stopped as well.


class Contender:
    """One process's attempts to own one run. Try again at least every CONTEND_SECONDS."""

    def __init__(self, store: Store, run_id: str) -> None:
        self._store = store
        self._run_id = run_id
        self._seen: Lease | None = None
        self._seen_since = 0.0
        self._last_look = 0.0
        self._last_look_by_wall = 0.0

    async def claim(self) -> RunRecord | None:
        """Become the owner, if the run can advance and its lease is free or abandoned."""
        lease = await self._store.lease(self._run_id)
        if lease.is_free or self._is_abandoned(lease):
            return await self._store.claim(self._run_id, replacing=lease)
        return None

    def _is_abandoned(self, lease: Lease) -> bool:
        now = anyio.current_time()
        now_by_wall = time.time()  # The event loop's clock may stand still during a sleep.
        longest_break = max(now - self._last_look, now_by_wall - self._last_look_by_wall)
        if lease != self._seen or longest_break > LONGEST_BREAK_SECONDS:
            self._seen = lease
            self._seen_since = now
        self._last_look = now
        self._last_look_by_wall = now_by_wall
        patience = GRACE_SECONDS if lease.has_lapsed else LEASE_SECONDS
        return now - self._seen_since >= patience
