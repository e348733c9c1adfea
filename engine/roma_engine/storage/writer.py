"""Committing steps. All the steps that end while one commit is under way share the next."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio

from roma_engine.errors import DiskFull, StoreError
from roma_engine.storage.database import Database, Disconnected, Row, Transaction
from roma_engine.storage.records import STEP_COLUMNS, USAGE, RunRecord, Step, pack
from roma_engine.values.tasks import Usage

COMMIT_TRIES = 3  # The steps are paid for, so a restart of the database must not lose them.
SAVE_AGAIN_SECONDS = 0.2  # For steps that had no room. Once there is some, another process may soon take the run over.
ADD_USAGE = ", ".join(f"{name} = {name} + ?" for name in USAGE)

_PUT_STEP = (
    f"INSERT INTO steps (run_id, {', '.join(STEP_COLUMNS)}) VALUES (?{', ?' * len(STEP_COLUMNS)})"
    " ON CONFLICT (run_id, node_id, path) DO UPDATE SET "
    + ", ".join(f"{name} = excluded.{name}" for name in STEP_COLUMNS[2:])
    + " WHERE steps.state <> 'done'"
)


class Fenced(Exception):
    """The run was cancelled, or another process owns it now."""


class Author(NamedTuple):
    """Who writes steps. `fence` is the SQL condition that `token` must still meet."""

    run_id: str
    token: int
    fence: str = "token = ?"

    @classmethod
    def of(cls, run: RunRecord) -> "Author":
        return cls(run.id, run.token, run.fence)


@dataclass
class _Batch:
    steps: dict[Author, dict[str, Step]] = field(default_factory=dict)
    statements: list[tuple[str, Row]] = field(default_factory=list)
    committed: anyio.Event = field(default_factory=anyio.Event)
    fenced: set[Author] = field(default_factory=set)
    error: StoreError | None = None


class StepWriter:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._batch = _Batch()
        self._has_work = anyio.Event()
        self._unsaved: dict[Author, dict[str, Step]] = {}
        """Finished steps for which the disk had no room. They are paid for, so they wait here until it has."""
        self._unsaved_statements: list[tuple[str, Row]] = []
        """Those that were to be committed with them."""

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    async def save_unsaved(self, run_id: str | None = None) -> None:
        """Commit the steps that had no room, of one run or of all. Those of a replaced owner are dropped."""
        for author in [author for author in self._unsaved if run_id in (None, author.run_id)]:
            steps = dict(self._unsaved.get(author, {}))
            statements = list(self._unsaved_statements)
            await self._commit(_Batch({author: steps}, statements), is_retry=True)
            self._unsaved_statements = [later for later in self._unsaved_statements if later not in statements]
            if self._unsaved.get(author, {}).keys() == steps.keys():  # More may have come during the commit.
                self._unsaved.pop(author, None)

    def queue(self, run: RunRecord, step: Step) -> None:
        """Add a step to the next commit, without waiting for it."""
        self._batch.steps.setdefault(Author.of(run), {})[step.id] = step
        self._has_work.set()

    def queue_statement(self, sql: str, parameters: Row) -> None:
        """Add a statement, which must be harmless to repeat, to the next commit."""
        self._batch.statements.append((sql, parameters))
        self._has_work.set()

    async def record(self, run: RunRecord, step: Step) -> None:
        """Return once the step is committed."""
        batch = self._batch
        self.queue(run, step)
        await batch.committed.wait()
        if batch.error:
            raise type(batch.error)(str(batch.error))  # Each waiter needs an exception of its own.
        if Author.of(run) in batch.fenced:
            raise Fenced

    async def commit_forever(self) -> None:
        while True:
            with anyio.move_on_after(SAVE_AGAIN_SECONDS if self._unsaved else math.inf):
                await self._has_work.wait()
            if not self._has_work.is_set():
                with suppress(StoreError):
                    await self.save_unsaved()
                continue
            batch = self._batch
            self._batch = _Batch()
            self._has_work = anyio.Event()
            batch.error = await self._commit_with_retries(batch)
            if isinstance(batch.error, DiskFull):
                self._keep(batch)
            batch.committed.set()

    def _keep(self, batch: _Batch) -> None:
        self._unsaved_statements += batch.statements
        for author, steps in batch.steps.items():
            finished = {step.id: step for step in steps.values() if step.state == "done"}
            if finished:
                self._unsaved.setdefault(author, {}).update(finished)

    async def _commit_with_retries(self, batch: _Batch) -> StoreError | None:
        fault: StoreError | None = None
        for attempt in range(COMMIT_TRIES):
            try:
                await self._commit(batch, is_retry=attempt > 0)
            except (Disconnected, DiskFull) as error:  # The first that finds no room releases the reserve.
                fault = error
            except StoreError as error:
                return error
            else:
                return None
        return fault

    async def _commit(self, batch: _Batch, *, is_retry: bool) -> None:
        async with self._database.transaction() as transaction:
            for author in sorted(batch.steps):  # All processes lock rows in the same order, so none can deadlock.
                steps = list(batch.steps[author].values())
                if is_retry:
                    steps = await _not_yet_done(transaction, author.run_id, steps)
                if not await put_steps(transaction, author, steps):
                    batch.fenced.add(author)
            for sql, parameters in batch.statements:
                await transaction.execute(sql, parameters)


async def _not_yet_done(transaction: Transaction, run_id: str, steps: list[Step]) -> list[Step]:
    """A commit that lost its connection may have taken effect, and the run's totals must count a step only once."""
    # Locking the run's row waits for that commit, if the server is still working on it.
    await transaction.execute("UPDATE runs SET done = done WHERE id = ?", (run_id,))
    sql = "SELECT 1 FROM steps WHERE run_id = ? AND node_id = ? AND path = ? AND state = 'done'"
    return [step for step in steps if not await transaction.execute(sql, (run_id, step.node_id, step.path))]


async def put_steps(transaction: Transaction, author: Author, steps: Iterable[Step]) -> bool:
    """Store steps and add them to their run's totals. False if the author has been fenced off."""
    texts: dict[str, str] = {}
    rows: list[Row] = []
    usage = Usage()
    new_nodes = 0
    finished_nodes = 0
    for step in steps:
        rows.append((author.run_id, *step.row(pack(step.inputs, texts))))
        if step.state != "done":
            continue
        new_nodes += step.nodes
        if step.role == "result":
            finished_nodes += 1
        if step.usage:
            usage.add(step.usage)

    sql = (
        f"UPDATE runs SET nodes = nodes + ?, done = done + ?, {ADD_USAGE} WHERE id = ? AND {author.fence} RETURNING id"
    )
    totals = (new_nodes, finished_nodes, *dict(usage).values())
    if not await transaction.execute(sql, (*totals, author.run_id, author.token)):
        return False
    if texts:
        sql = "INSERT INTO texts VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
        await transaction.execute_many(sql, [(author.run_id, digest, body) for digest, body in texts.items()])
    if rows:
        await transaction.execute_many(_PUT_STEP, rows)
    return True
