"""The database's tables, as a list of numbered migrations, and the upgrade that applies them.

A database's format is the number of its last migration; an empty one has format 0. Each migration commits in one
transaction with the new number, under a lock that other processes wait for. So a process that is killed leaves a whole
format behind, and processes that start together apply each migration once.

To change the format, append a migration to MIGRATIONS. Never edit one that has been released.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Protocol

import anyio

from roma_engine.errors import StoreError
from roma_engine.storage.database import Dialect, Transaction
from roma_engine.storage.tables import search
from roma_engine.storage.tables.writes import list_format_1_calls

APPLICATION_ID = 0x524F4D41  # "ROMA". It marks our SQLite files, and names our advisory lock in PostgreSQL.
ABANDONED_SECONDS = 15  # Longer than any lease, so one that is not renewed in this time has no living owner.
LEASE_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Migration:
    """The change from the format before to this one."""

    format: int
    statements: Sequence[str] = ()
    """One statement each, in SQL that SQLite and PostgreSQL both accept."""
    convert: Callable[[Transaction], Awaitable[None]] | None = None
    """For changes to rows that SQL cannot express. It runs after the statements, in the same transaction."""
    by_dialect: Mapping[Dialect, Sequence[str]] = field(default_factory=dict)
    """Statements that each database needs in its own words. They run after the shared ones."""


_FORMAT_1_USAGE = """
    model_calls BIGINT NOT NULL DEFAULT 0,
    input_tokens BIGINT NOT NULL DEFAULT 0,
    output_tokens BIGINT NOT NULL DEFAULT 0,
    cached_tokens BIGINT NOT NULL DEFAULT 0,
    cost_usd DOUBLE PRECISION NOT NULL DEFAULT 0,
    unpriced_calls BIGINT NOT NULL DEFAULT 0"""

_FORMAT_1 = (
    f"""CREATE TABLE runs (
        id TEXT PRIMARY KEY, caller TEXT NOT NULL, request_id TEXT, goal TEXT NOT NULL,
        status TEXT NOT NULL DEFAULT 'running', error_code TEXT, error_message TEXT,
        started DOUBLE PRECISION NOT NULL, ended DOUBLE PRECISION, seconds DOUBLE PRECISION NOT NULL DEFAULT 0,
        token BIGINT NOT NULL DEFAULT 0, lease_until DOUBLE PRECISION NOT NULL DEFAULT 0,
        idle BIGINT NOT NULL DEFAULT 0, queued BIGINT NOT NULL DEFAULT 0, answers BIGINT NOT NULL DEFAULT 0,
        nodes BIGINT NOT NULL DEFAULT 1, done BIGINT NOT NULL DEFAULT 0, {_FORMAT_1_USAGE},
        UNIQUE (caller, request_id))""",
    "CREATE INDEX runs_by_start ON runs (started, id)",
    "CREATE INDEX runs_by_caller ON runs (caller, started, id)",
    "CREATE TABLE specs (run_id TEXT PRIMARY KEY, spec TEXT NOT NULL)",
    f"""CREATE TABLE steps (
        run_id TEXT NOT NULL, node_id TEXT NOT NULL, path TEXT NOT NULL, role TEXT NOT NULL, state TEXT NOT NULL,
        outcome TEXT NOT NULL, model TEXT NOT NULL, started DOUBLE PRECISION NOT NULL, ended DOUBLE PRECISION,
        nodes BIGINT NOT NULL, answer BIGINT NOT NULL, {_FORMAT_1_USAGE},
        files TEXT NOT NULL, output TEXT NOT NULL, inputs TEXT NOT NULL,
        PRIMARY KEY (run_id, node_id, path))""",
    "CREATE INDEX steps_waiting ON steps (run_id, started) WHERE state = 'waiting'",
    "CREATE INDEX steps_answered ON steps (run_id, answer) WHERE answer > 0",
    "CREATE INDEX steps_with_files ON steps (run_id, started) WHERE files <> ''",
    "CREATE TABLE texts (run_id TEXT NOT NULL, digest TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (run_id, digest))",
    """CREATE TABLE tokens (
        name TEXT PRIMARY KEY, digest TEXT NOT NULL UNIQUE, admin BIGINT NOT NULL,
        created DOUBLE PRECISION NOT NULL)""",
)

_FORMAT_2 = (
    "ALTER TABLE runs ADD COLUMN detached BIGINT NOT NULL DEFAULT 0",
    "CREATE TABLE host_modes (run_id TEXT PRIMARY KEY, delegated BIGINT NOT NULL, whole_prompts BIGINT NOT NULL)",
    """CREATE TABLE host_workers (
        run_id TEXT NOT NULL, id TEXT NOT NULL, seen DOUBLE PRECISION NOT NULL, calls BIGINT NOT NULL DEFAULT 0,
        record TEXT NOT NULL DEFAULT '{}', PRIMARY KEY (run_id, id))""",
    """CREATE TABLE host_claims (
        run_id TEXT NOT NULL, node_id TEXT NOT NULL, path TEXT NOT NULL, role TEXT NOT NULL, worker TEXT NOT NULL,
        biased BIGINT NOT NULL, PRIMARY KEY (run_id, node_id, path))""",
    """CREATE TABLE writes (
        run_id TEXT NOT NULL, made_in TEXT NOT NULL, node_id TEXT NOT NULL, path TEXT NOT NULL, family TEXT NOT NULL,
        call_key TEXT NOT NULL, call TEXT NOT NULL, output TEXT NOT NULL,
        PRIMARY KEY (run_id, made_in, node_id, path))""",
    "CREATE INDEX writes_by_call ON writes (family, call_key)",
    "CREATE INDEX writes_by_node ON writes (family, node_id, path, made_in)",
    *search.TABLE,
)


async def _convert_format_1(transaction: Transaction) -> None:
    await list_format_1_calls(transaction)
    await search.index_format_1_runs(transaction)


MIGRATIONS: Sequence[Migration] = (Migration(1, _FORMAT_1), Migration(2, _FORMAT_2, _convert_format_1, search.INDEXES))


class Upgradable(Protocol):
    """The parts of an upgrade that differ between SQLite and PostgreSQL."""

    dialect: Dialect
    now: str
    place: str
    """The database's name in messages. It holds no secret."""

    def schema_transaction(self) -> AbstractAsyncContextManager[Transaction]:
        """A transaction that one process at a time can hold, whatever the format is."""

    async def read_format(self, transaction: Transaction) -> int: ...

    async def write_format(self, transaction: Transaction, number: int) -> None: ...

    async def block_writers(self, transaction: Transaction) -> None:
        """Wait for other processes' writes to end, and allow no more until this transaction ends."""

    async def back_up(self, number: int) -> None:
        """Called before each migration of a database that has tables, with the format that it has."""

    def in_dialect(self, statement: str) -> str: ...


def latest_format(migrations: Sequence[Migration]) -> int:
    numbers = [migration.format for migration in migrations]
    if numbers != list(range(1, len(numbers) + 1)):
        raise ValueError(f"Migrations must be numbered from 1 with no gap, but these are {numbers}.")
    return len(numbers)


def refuse_newer(found: int, latest: int, place: object) -> None:
    if found > latest:
        raise StoreError(
            f"The database {place} has format {found}, from a newer roma-mcp; this one reads up to format "
            f"{latest}. Upgrade roma-mcp, and restart this process. The database was left as it is."
        )


async def upgrade(database: Upgradable, migrations: Sequence[Migration]) -> None:
    """Apply the migrations that the database lacks."""
    latest = latest_format(migrations)
    leases = _LeaseWatch(database)
    while True:
        async with database.schema_transaction() as transaction:
            found = await database.read_format(transaction)
            refuse_newer(found, latest, database.place)
            if found == latest:
                return
            if found > 0:
                await database.block_writers(transaction)
            must_wait = found > 0 and await leases.any_held(transaction)
            if not must_wait:
                await _apply(database, transaction, migrations[found])
        if must_wait:
            await anyio.sleep(LEASE_POLL_SECONDS)


async def _apply(database: Upgradable, transaction: Transaction, migration: Migration) -> None:
    previous = migration.format - 1
    if previous > 0:
        await database.back_up(previous)
    for statement in (*migration.statements, *migration.by_dialect.get(database.dialect, ())):
        await transaction.execute(database.in_dialect(statement))
    if migration.convert:
        await migration.convert(transaction)
    await database.write_format(transaction, migration.format)


class _LeaseWatch:
    """Keeps an upgrade away from runs in progress, whose older owner could no longer record the calls it has paid for.

    A lease that is renewed has a living owner, and the upgrade is refused. One left by a crash is waited for.
    """

    def __init__(self, database: Upgradable) -> None:
        self._database = database
        self._first_seen: dict[str, float] = {}
        self._deadline = 0.0

    async def any_held(self, transaction: Transaction) -> bool:
        rows = await transaction.execute(f"SELECT id, lease_until FROM runs WHERE lease_until > {self._database.now}")
        if not rows:
            return False
        if not self._first_seen:
            self._first_seen = {row[0]: row[1] for row in rows}
            self._deadline = anyio.current_time() + ABANDONED_SECONDS
        for run_id, lease_until in rows:
            if self._first_seen.get(run_id) != lease_until:
                raise StoreError(
                    f"The database {self._database.place} needs an upgrade, but an older roma-mcp is working on run "
                    f"{run_id}. Let the run end or stop that process, then try again."
                )
        return anyio.current_time() < self._deadline
