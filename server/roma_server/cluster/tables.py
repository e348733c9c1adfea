"""The cluster's store: its tables of workers, leaves in hand and reservations, and every statement on them."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from roma_engine.runtime.limits.budget import Amount, Claim
from roma_engine.storage.database import Database, Row, Transaction
from roma_engine.storage.records import RunRecord
from roma_engine.storage.store import LEASE_SECONDS, Store

RUNS = "roma_runs"  # Each of the two names a DBOS queue, and the workflow that takes from it.
LEAVES = "roma_leaves"
APPLICATION = "roma-mcp"
PROTOCOL = "1"  # DBOS's application version. Releases that share it take over each other's work.

TABLES = (
    "CREATE TABLE workers (id TEXT PRIMARY KEY, lease_until DOUBLE PRECISION NOT NULL)",
    # A leaf is queued until it has a worker, and over once it has a report. One that is `detached` has left the queue.
    """CREATE TABLE leaves (
        run_id TEXT NOT NULL, id TEXT NOT NULL, brief TEXT NOT NULL, worker TEXT, token BIGINT UNIQUE,
        detached BIGINT NOT NULL DEFAULT 0, awaited TEXT, report TEXT, PRIMARY KEY (run_id, id))""",
    """CREATE TABLE claims (
        id BIGINT PRIMARY KEY, run_id TEXT NOT NULL, worker TEXT NOT NULL, token BIGINT NOT NULL,
        tokens BIGINT NOT NULL, cost DOUBLE PRECISION NOT NULL)""",
    "CREATE INDEX claims_by_run ON claims (run_id)",
)

# A leaf has a token of its own, so a change of its run's owner costs it nothing, and a worker that was taken for
# dead can record no step, and so start no call with effects.
LEAF_FENCE = "ended IS NULL AND EXISTS (SELECT 1 FROM leaves WHERE leaves.token = ? FOR SHARE)"


async def exist(database: Database) -> bool:
    return bool(await database.read("SELECT 1 FROM pg_tables WHERE schemaname = 'roma' AND tablename = 'claims'"))


def reports_of(run_id: str) -> str:
    """The name under which news of a run's leaves is announced, so that it wakes the owner alone."""
    return f"{run_id}/leaves"


async def _enqueue(transaction: Transaction, queue: str, jobs: Sequence[tuple[int, Sequence[str]]]) -> None:
    """Add jobs, each a priority and ids, in the same commit as the rows that they name."""
    if not jobs:
        return
    sql = (
        "SELECT dbos.enqueue_workflow(?, ?, ARRAY(SELECT to_json(id) FROM unnest(?::text[]) id),"
        " priority => ?::int, app_version => ?, application_name => ?)"
    )
    rows = [(queue, queue, list(ids), priority, PROTOCOL, APPLICATION) for priority, ids in jobs]
    await transaction.execute_many(sql, rows)
    await transaction.announce(queue)


# Runs. A job clears `queued` only while its run is settled, so a run that can advance has exactly one job.


async def queue_run(database: Database, run_id: str) -> bool:
    """False if the run has a job already, or cannot advance."""
    sql = "UPDATE runs SET queued = 1 WHERE id = ? AND queued = 0 AND status = 'running' AND idle = 0 RETURNING id"
    async with database.transaction() as transaction:
        if not await transaction.execute(sql, (run_id,)):
            return False
        await _enqueue(transaction, RUNS, [(0, [run_id])])
    return True


async def end_run_job(database: Database, run_id: str, *, hand_over: bool) -> bool:
    """End the job if the run is settled, or else queue another if `hand_over`. False if the job must go on."""
    sql = "UPDATE runs SET queued = 0 WHERE id = ? AND (status <> 'running' OR idle = 1) RETURNING id"
    async with database.transaction() as transaction:
        if await transaction.execute(sql, (run_id,)):
            return True
        if hand_over:
            await _enqueue(transaction, RUNS, [(0, [run_id])])
    return hand_over


# Leaves


class LeafNews(NamedTuple):
    leaf_id: str
    report: str | None
    awaited: list[str]


class ClaimedLeaf(NamedTuple):
    brief: str
    run_seconds: float


async def exchange_leaves(
    database: Database, owner: RunRecord, briefs: Mapping[str, str], first_priority: int
) -> list[LeafNews]:
    """Take the workers' news, and queue new leaves in the order of `briefs`, in one commit."""
    async with database.transaction() as transaction:
        news = await transaction.execute(
            "WITH over AS (DELETE FROM leaves WHERE run_id = ? AND report IS NOT NULL"
            " AND EXISTS (SELECT 1 FROM runs WHERE runs.id = ? AND runs.token = ?) RETURNING id, report, awaited)"
            " SELECT * FROM over UNION ALL"
            " SELECT id, report, awaited FROM leaves WHERE run_id = ? AND report IS NULL AND awaited IS NOT NULL",
            (owner.id, owner.id, owner.token, owner.id),
        )
        if briefs:
            rows = await transaction.execute(
                "INSERT INTO leaves (run_id, id, brief) SELECT ?, * FROM unnest(?::text[], ?::text[])"
                " ON CONFLICT DO NOTHING RETURNING id",
                (owner.id, list(briefs), list(briefs.values())),
            )
            added = {leaf_id for (leaf_id,) in rows}
            in_order = [(owner.id, leaf_id) for leaf_id in briefs if leaf_id in added]
            await _enqueue(transaction, LEAVES, list(enumerate(in_order, first_priority)))
    return [LeafNews(leaf_id, report, json.loads(awaited or "[]")) for leaf_id, report, awaited in news]


async def claim_leaf(database: Database, run_id: str, leaf_id: str, worker_id: str, token: int) -> ClaimedLeaf | None:
    """None if another worker has the leaf."""
    # The owner stores its clock whenever it renews its lease, so the lease tells how long ago that was.
    since = f"least({database.now} - lease_until + {LEASE_SECONDS}, {LEASE_SECONDS})"
    async with database.transaction() as transaction:
        rows = await transaction.execute(
            "UPDATE leaves SET worker = ?, token = ? FROM runs WHERE runs.id = run_id AND run_id = ?"
            " AND leaves.id = ? AND report IS NULL AND (worker IS NULL OR leaves.token = ?)"
            f" RETURNING brief, seconds + CASE WHEN lease_until > 0 AND idle = 0 THEN {since} ELSE 0 END",
            (worker_id, token, run_id, leaf_id, token),
        )
    return ClaimedLeaf(*rows[0]) if rows else None


async def show_awaited(database: Database, run_id: str, token: int, awaited: list[str]) -> None:
    """Tell the owner what a leaf waits for while its worker keeps a call alive."""
    async with database.transaction() as transaction:
        sql = "UPDATE leaves SET awaited = ?, detached = 1 WHERE token = ?"
        await transaction.execute(sql, (json.dumps(awaited), token))
        await transaction.announce(reports_of(run_id))


async def report_leaf(database: Database, run_id: str, token: int, report: str, *, drop_claims: bool) -> None:
    async with database.transaction() as transaction:
        await transaction.execute("UPDATE leaves SET report = ?, brief = '' WHERE token = ?", (report, token))
        if drop_claims:
            await transaction.execute(_DROP_CLAIMS, (run_id, token))
        await transaction.announce(reports_of(run_id))


# Reservations

# What is held for a nested agent belongs to no worker and outlasts them all. In place of a token it has one of these.
_WORKING = -1
_RESTING = -2
_DROP_CLAIMS = "DELETE FROM claims WHERE run_id = ? AND token = ?"
# One statement, so that a call which is being recorded counts as either spent or reserved, and never as neither.
_STANDING = (
    "SELECT input_tokens + output_tokens + coalesce(tokens, 0), cost_usd + coalesce(cost, 0), calls FROM runs,"
    f" (SELECT sum(tokens) AS tokens, sum(cost) AS cost, count(*) FILTER (WHERE token <> {_RESTING}) AS calls"
    " FROM claims WHERE run_id = ? AND id <> ?) c"
    " WHERE runs.id = ?"
)


class Standing(NamedTuple):
    used: Amount
    calls: int
    """How many hold a reservation."""


async def standing(database: Database, run_id: str) -> Standing | None:
    """None if the run has been deleted."""
    return _standing_of(await database.read(_STANDING, (run_id, 0, run_id)))


async def locked_standing(transaction: Transaction, run_id: str, own_claim_id: int) -> Standing | None:
    """Without one's own claim. No other worker can reserve for the run until the transaction ends."""
    await transaction.execute("SELECT pg_advisory_xact_lock(hashtextextended(?, 0))", (run_id,))
    return _standing_of(await transaction.execute(_STANDING, (run_id, own_claim_id, run_id)))


def _standing_of(rows: Sequence[Row]) -> Standing | None:
    if not rows:
        return None
    tokens, cost, calls = rows[0]
    return Standing(Amount(tokens, cost), calls)


async def put_claim(transaction: Transaction, claim_id: int, holder: RunRecord, worker_id: str, claim: Claim) -> None:
    await transaction.execute(
        "INSERT INTO claims VALUES (?, ?, ?, ?, ?, ?)"
        " ON CONFLICT (id) DO UPDATE SET tokens = excluded.tokens, cost = excluded.cost",
        (claim_id, holder.id, worker_id, holder.token, claim.tokens, claim.cost),
    )


async def put_hold(transaction: Transaction, claim_id: int, run_id: str, amount: Amount, *, is_working: bool) -> None:
    await transaction.execute("DELETE FROM claims WHERE id = ?", (claim_id,))
    if any(amount):
        row = (claim_id, run_id, _WORKING if is_working else _RESTING, int(amount.tokens), amount.cost)
        await transaction.execute("INSERT INTO claims VALUES (?, ?, '', ?, ?, ?)", row)


async def count_leaves_and_holds(transaction: Transaction, run_id: str) -> tuple[int, int]:
    """How many of a run's leaves are unfinished, and how many calls hold a part of its budget."""
    [(leaves, holds)] = await transaction.execute(
        "SELECT (SELECT count(*) FROM leaves WHERE run_id = ? AND report IS NULL),"
        " (SELECT count(*) FROM claims WHERE run_id = ? AND worker = '')",
        (run_id, run_id),
    )
    return leaves, holds


def drop_claim_with_next_step(store: Store, claim_id: int) -> None:
    store.writer.queue_statement("DELETE FROM claims WHERE id = ?", (claim_id,))


async def drop_claims(database: Database, holder: RunRecord) -> None:
    async with database.transaction() as transaction:
        await transaction.execute(_DROP_CLAIMS, (holder.id, holder.token))


# Workers


async def renew_worker(database: Database, worker_id: str, seconds: float) -> None:
    """With no seconds, the lease is marked as given up."""
    until = f"{database.now} + {seconds}" if seconds else "0"
    sql = f"INSERT INTO workers VALUES (?, {until}) ON CONFLICT (id) DO UPDATE SET lease_until = excluded.lease_until"
    async with database.transaction() as transaction:
        await transaction.execute(sql, (worker_id,))


async def has_live_worker(database: Database) -> bool:
    return bool(await database.read(f"SELECT 1 FROM workers WHERE lease_until > {database.now} LIMIT 1"))


async def lapsed_workers(database: Database, other_than: str) -> dict[str, bool]:
    """For each, whether it gave its lease up."""
    sql = f"SELECT id, lease_until FROM workers WHERE lease_until < {database.now} AND id <> ?"
    return {worker_id: not lease_until for worker_id, lease_until in await database.read(sql, (other_than,))}


async def end_frozen_transactions(database: Database, older_than_seconds: int) -> None:
    """A worker that froze in mid-statement holds its locks, and PostgreSQL's timeouts see only idle transactions."""
    await database.read(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database()"
        " AND usename = current_user"
        " AND (application_name = 'roma-mcp' OR starts_with(application_name, 'dbos_transact'))"
        " AND wait_event = 'ClientRead' AND xact_start IS NOT NULL"
        f" AND state_change < now() - interval '{older_than_seconds} s'"
        " AND EXISTS (SELECT FROM workers WHERE lease_until < date_part('epoch', now()))"
    )


async def take_back_from(database: Database, worker_id: str) -> None:
    """Free a dead worker's leaves and reservations. DBOS recovers its jobs, but a detached leaf has none."""
    async with database.transaction() as transaction:
        leaves = await transaction.execute(
            "UPDATE leaves SET worker = NULL, token = NULL, awaited = '[]' WHERE worker = ? AND report IS NULL"
            " RETURNING run_id, id, detached",
            (worker_id,),
        )
        jobs = [(0, (run_id, leaf_id)) for run_id, leaf_id, detached in leaves if detached]
        await _enqueue(transaction, LEAVES, jobs)
        await transaction.execute("DELETE FROM claims WHERE worker = ?", (worker_id,))
        for run_id in {run_id for run_id, _, _ in leaves}:
            await transaction.announce(reports_of(run_id))


async def forget_worker(database: Database, worker_id: str) -> None:
    async with database.transaction() as transaction:
        await transaction.execute(f"DELETE FROM workers WHERE id = ? AND lease_until < {database.now}", (worker_id,))


async def forget_ended_runs(database: Database) -> None:
    async with database.transaction() as transaction:
        for table in ("leaves", "claims"):
            sql = f"DELETE FROM {table} WHERE NOT EXISTS (SELECT 1 FROM runs WHERE id = run_id AND ended IS NULL)"
            await transaction.execute(sql)
