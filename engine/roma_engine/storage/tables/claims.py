"""The host's workers, and their claims on the requests that wait for the host.

A claim holds for as long as its worker has been seen lately, so one write renews or frees all of a worker's claims. It
stays after its request is answered, as the record of who answered.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from roma_engine.storage.database import Database, Transaction

TABLES = ("host_modes", "host_workers", "host_claims")
_WITH_WORKER = "host_claims c JOIN host_workers w ON w.run_id = c.run_id AND w.id = c.worker"
_IS_REQUEST = "state = 'waiting' AND role <> 'approval'"


@dataclass(frozen=True)
class HostMode:
    delegated: bool = False
    whole_prompts: bool = False
    """The host has said that it reads each prompt alone."""


@dataclass
class Worker:
    run_id: str
    id: str
    calls: int
    """A fencing token: only the worker's latest call may change it."""
    record: str
    """JSON, of what it has been sent."""


@dataclass(frozen=True)
class Waiting:
    """A request, without its prompt."""

    node_id: str
    path: str
    role: str

    @property
    def id(self) -> str:
        return f"{self.node_id}/{self.path}"


@dataclass(frozen=True)
class Claim:
    request: Waiting
    worker: str
    biased: bool = False
    """The request should have gone to another worker, but there was none."""


class Claims:
    def __init__(self, database: Database) -> None:
        self._database = database

    # How a run's requests are handed out

    async def mode(self, run_id: str) -> HostMode:
        sql = "SELECT delegated, whole_prompts FROM host_modes WHERE run_id = ?"
        for delegated, whole_prompts in await self._database.read(sql, (run_id,)):
            return HostMode(bool(delegated), bool(whole_prompts))
        return HostMode()

    async def turn_on(self, run_id: str, mode: HostMode) -> None:
        """What is on already stays on."""
        if mode != HostMode():
            async with self._database.transaction() as transaction:
                await _turn_on(transaction, run_id, mode)

    # Workers

    async def add_worker(self, run_id: str, worker_id: str) -> Worker:
        async with self._database.transaction() as transaction:
            await transaction.execute(
                f"INSERT INTO host_workers (run_id, id, seen) VALUES (?, ?, {self._database.now})", (run_id, worker_id)
            )
        return Worker(run_id, worker_id, calls=0, record="{}")

    async def check_in(self, run_id: str, worker_id: str, answering: Sequence[Waiting]) -> Worker | None:
        """Renew a worker's claims, and note it as the author of these answers. None if there is no such worker."""
        async with self._database.transaction() as transaction:
            await _lock(transaction, run_id)
            rows = await transaction.execute(
                f"UPDATE host_workers SET calls = calls + 1, seen = {self._database.now}"
                " WHERE run_id = ? AND id = ? RETURNING calls, record",
                (run_id, worker_id),
            )
            if not rows:
                return None
            for request in answering:
                await _put(transaction, run_id, Claim(request, worker_id))
        return Worker(run_id, worker_id, *rows[0])

    async def check_out(self, worker: Worker, claims: Sequence[Claim], lapse: float, *, leaves: bool = False) -> bool:
        """Store the worker's record and its new claims, all or none. A worker that leaves frees all that it holds.

        False if a request is no longer to be had, or the worker has made a later call.
        """
        async with self._database.transaction() as transaction:
            await _lock(transaction, worker.run_id)
            for claim in claims:
                if not await self._is_to_be_had(transaction, worker, claim.request, lapse):
                    return False
            is_latest = await transaction.execute(
                f"UPDATE host_workers SET record = ?, seen = {0 if leaves else self._database.now}"
                " WHERE run_id = ? AND id = ? AND calls = ? RETURNING id",
                (worker.record, worker.run_id, worker.id, worker.calls),
            )
            if not is_latest:
                return False
            for claim in claims:
                await _put(transaction, worker.run_id, claim)
        return True

    async def _is_to_be_had(self, transaction: Transaction, worker: Worker, request: Waiting, lapse: float) -> bool:
        rows = await transaction.execute(
            f"SELECT 1 FROM steps s WHERE run_id = ? AND node_id = ? AND path = ? AND {_IS_REQUEST}"
            f" AND NOT EXISTS ({self._live_claim} AND w.id <> ?)",
            (worker.run_id, request.node_id, request.path, lapse, worker.id),
        )
        return bool(rows)

    async def is_latest_call(self, worker: Worker) -> bool:
        sql = "SELECT 1 FROM host_workers WHERE run_id = ? AND id = ? AND calls = ?"
        return bool(await self._database.read(sql, (worker.run_id, worker.id, worker.calls)))

    async def seen_within(self, run_id: str, seconds: float) -> dict[str, tuple[float, str]]:
        """For each such worker, how many seconds ago that was, and its record."""
        now = self._database.now
        sql = f"SELECT id, {now} - seen, record FROM host_workers WHERE run_id = ? AND seen > {now} - ?"
        rows = await self._database.read(sql, (run_id, seconds))
        return {worker_id: (float(absence), record) for worker_id, absence, record in rows}

    # Requests. They come oldest first.

    async def unclaimed(self, run_id: str, lapse: float, limit: int) -> list[Waiting]:
        rows = await self._database.read(
            f"SELECT node_id, path, role FROM steps s WHERE run_id = ? AND {_IS_REQUEST}"
            f" AND NOT EXISTS ({self._live_claim}) ORDER BY started LIMIT ?",
            (run_id, lapse, limit),
        )
        return [Waiting(*row) for row in rows]

    async def held(self, run_id: str, lapse: float) -> set[str]:
        """The ids of the requests on which a claim holds."""
        if not await self.seen_within(run_id, lapse):
            return set()
        sql = f"SELECT node_id, path FROM steps s WHERE run_id = ? AND {_IS_REQUEST} AND EXISTS ({self._live_claim})"
        return {f"{node_id}/{path}" for node_id, path in await self._database.read(sql, (run_id, lapse))}

    async def waiting_at(self, run_id: str, node_ids: Collection[str]) -> list[Waiting]:
        """The requests of these nodes, claimed or not."""
        if not node_ids:
            return []
        # The state is tested here, so that the database looks up the nodes and does not go through all that waits.
        rows = await self._database.read(
            f"SELECT started, node_id, path, role, state FROM steps WHERE run_id = ? AND node_id {_among(node_ids)}",
            (run_id, *node_ids),
        )
        waiting = sorted(tuple(row) for row in rows if row[4] == "waiting" and row[3] != "approval")
        return [Waiting(node_id, path, role) for _, node_id, path, role, _ in waiting]

    async def at(self, run_id: str, node_ids: Collection[str]) -> list[Claim]:
        """The claims on these nodes' requests, lapsed and answered ones too."""
        if not node_ids:
            return []
        rows = await self._database.read(
            f"SELECT node_id, path, role, worker FROM host_claims WHERE run_id = ? AND node_id {_among(node_ids)}",
            (run_id, *node_ids),
        )
        return [Claim(Waiting(node_id, path, role), worker) for node_id, path, role, worker in rows]

    async def writers_below(self, run_id: str, node_id: str) -> set[str]:
        sql = (
            "SELECT DISTINCT worker FROM host_claims"
            " WHERE run_id = ? AND node_id LIKE ? AND role IN ('executor', 'aggregator')"
        )
        return {worker for (worker,) in await self._database.read(sql, (run_id, f"{node_id}.%"))}

    async def count_biased(self, run_id: str) -> dict[str, int]:
        """By role."""
        sql = "SELECT role, count(*) FROM host_claims WHERE run_id = ? AND biased <> 0 GROUP BY role"
        return {role: int(count) for role, count in await self._database.read(sql, (run_id,))}

    @property
    def _live_claim(self) -> str:
        """A query for the claim that holds on the step `s`. Its parameter is the seconds after which one lapses."""
        return (
            f"SELECT 1 FROM {_WITH_WORKER} WHERE c.run_id = s.run_id AND c.node_id = s.node_id AND c.path = s.path"
            f" AND w.seen > {self._database.now} - ?"
        )


async def _turn_on(transaction: Transaction, run_id: str, mode: HostMode) -> None:
    await transaction.execute(
        "INSERT INTO host_modes VALUES (?, ?, ?) ON CONFLICT (run_id) DO UPDATE"
        " SET delegated = host_modes.delegated | excluded.delegated,"
        " whole_prompts = host_modes.whole_prompts | excluded.whole_prompts",
        (run_id, int(mode.delegated), int(mode.whole_prompts)),
    )


async def _lock(transaction: Transaction, run_id: str) -> None:
    """Writing the run's one row makes those who change its claims take turns, in PostgreSQL too."""
    await _turn_on(transaction, run_id, HostMode())


async def _put(transaction: Transaction, run_id: str, claim: Claim) -> None:
    request = claim.request
    await transaction.execute(
        "INSERT INTO host_claims VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (run_id, node_id, path) DO UPDATE"
        " SET worker = excluded.worker, biased = excluded.biased WHERE host_claims.worker <> excluded.worker",
        (run_id, request.node_id, request.path, request.role, claim.worker, int(claim.biased)),
    )


def _among(values: Collection[str]) -> str:
    return f"IN ({', '.join('?' * len(values))})"
