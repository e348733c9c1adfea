"""Runs and their steps in a database. Every write by an owner is fenced by its token."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import anyio

from roma_engine.errors import NotFound, StoreError
from roma_engine.storage.database import Database, Disconnected, Row, Transaction
from roma_engine.storage.records import RUN_COLUMNS, STEP_COLUMNS, USAGE, RunRecord, Step, digests, pack, unpack
from roma_engine.values.spec import Spec
from roma_engine.values.tasks import Usage

LEASE_SECONDS = 7  # With a contender that looks every second, a crashed owner is replaced within ten.
COMMIT_TRIES = 3
_OPEN = "status IN ('running', 'interrupted')"
_ADD_USAGE = ", ".join(f"{name} = {name} + ?" for name in USAGE)
_PUT_STEP = (
    f"INSERT INTO steps (run_id, {', '.join(STEP_COLUMNS)}) VALUES (?{', ?' * len(STEP_COLUMNS)})"
    " ON CONFLICT (run_id, node_id, path) DO UPDATE SET "
    + ", ".join(f"{name} = excluded.{name}" for name in STEP_COLUMNS[2:])
    + " WHERE steps.state <> 'done'"
)


class Fenced(Exception):
    """The run was cancelled, or another process owns it now."""


class Signal:
    """Set when a run's state may have changed. Take it before reading the state, and wait on it afterwards."""

    def __init__(self) -> None:
        self.event = anyio.Event()

    async def wait(self, seconds: float) -> None:
        with anyio.move_on_after(seconds):
            await self.event.wait()


_Writer = tuple[str, int, str]  # A run's id, a token, and the fence that the token must pass.


@dataclass
class _Batch:
    steps: dict[_Writer, dict[str, Step]] = field(default_factory=dict)
    riders: list[tuple[str, Row]] = field(default_factory=list)
    committed: anyio.Event = field(default_factory=anyio.Event)
    fenced: set[_Writer] = field(default_factory=set)
    error: StoreError | None = None


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._run_columns = f"{', '.join(RUN_COLUMNS)}, lease_until > {database.now}"
        self._signals: WeakValueDictionary[str, Signal] = WeakValueDictionary()
        self._batch = _Batch()
        self._queued = anyio.Event()

    @classmethod
    @asynccontextmanager
    async def open(cls, database: Database) -> AsyncIterator["Store"]:
        store = cls(database)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(store._commit_batches)
            tasks.start_soon(database.listen, store.wake)
            yield store
            tasks.cancel_scope.cancel()

    # Changes of state

    def signal(self, run_id: str) -> Signal:
        return self._signals.get(run_id) or self._signals.setdefault(run_id, Signal())

    def wake(self, run_id: str | None) -> None:
        for key in [run_id] if run_id else list(self._signals):
            if signal := self._signals.pop(key, None):
                signal.event.set()

    @asynccontextmanager
    async def _changing(self, run_id: str) -> AsyncIterator[Transaction]:
        async with self.database.transaction() as transaction:
            yield transaction
            await transaction.announce(run_id)
        self.wake(run_id)

    # Runs

    async def create(
        self,
        run_id: str,
        spec: Spec,
        steps: Sequence[Step] = (),
        *,
        caller: str = "",
        request_id: str | None = None,
        admit: Callable[[Transaction], Awaitable[None]] | None = None,
    ) -> str:
        """Store a run with its first steps. If the caller has used `request_id` before, return that run's id.

        `admit` runs in the same transaction. It may lower the spec's limits, or raise to refuse the run.
        """
        async with self._changing(run_id) as transaction:
            if await transaction.execute(
                "INSERT INTO runs (id, caller, request_id, goal, started) VALUES (?, ?, ?, ?, ?)"
                " ON CONFLICT DO NOTHING RETURNING id",
                (run_id, caller, request_id, spec.goal[:1000].replace("\0", ""), time.time()),
            ):
                if admit:
                    await admit(transaction)
                await transaction.execute("INSERT INTO specs VALUES (?, ?)", (run_id, spec.model_dump_json()))
                await _put(transaction, (run_id, 0, "token = ?"), steps)
        return await self.requested(caller, request_id) or run_id

    async def requested(self, caller: str, request_id: str | None) -> str | None:
        sql = "SELECT id FROM runs WHERE caller = ? AND request_id = ?"
        rows = await self.database.read(sql, (caller, request_id)) if request_id else ()
        return str(rows[0][0]) if rows else None

    async def run(self, run_id: str) -> RunRecord:
        if runs := await self.runs("id = ?", run_id):
            return runs[0]
        raise no_such_run(run_id)

    async def runs(self, where: str, *parameters: object, limit: int = 100) -> list[RunRecord]:
        """The newest runs that meet an SQL condition."""
        sql = f"SELECT {self._run_columns} FROM runs WHERE {where} ORDER BY started DESC, id DESC LIMIT ?"
        return [RunRecord.of(row) for row in await self.database.read(sql, (*parameters, limit))]

    async def spec(self, run_id: str) -> Spec:
        if rows := await self.database.read("SELECT spec FROM specs WHERE run_id = ?", (run_id,)):
            return Spec.model_validate_json(rows[0][0])
        raise no_such_run(run_id)

    async def cancel(self, run_id: str) -> bool:
        """Fence the owner off and void what is pending. False if the run had already ended."""
        async with self._changing(run_id) as transaction:
            rows = await transaction.execute(
                "UPDATE runs SET status = 'cancelled', token = token + 1, lease_until = 0, idle = 0, ended = ?,"
                f" error_code = NULL, error_message = NULL WHERE id = ? AND {_OPEN} RETURNING id",
                (time.time(), run_id),
            )
            await _void(transaction, run_id)
        return bool(rows)

    async def delete(self, run_id: str) -> None:
        async with self._changing(run_id) as transaction:
            await transaction.execute("DELETE FROM runs WHERE id = ?", (run_id,))
            for table in ("specs", "steps", "texts"):
                await transaction.execute(f"DELETE FROM {table} WHERE run_id = ?", (run_id,))

    # Ownership

    async def reopen(self, run_id: str) -> None:
        """Let an interrupted or idle run that has no owner be claimed again."""
        async with self._changing(run_id) as transaction:
            await transaction.execute(
                "UPDATE runs SET status = 'running', idle = 0, error_code = NULL, error_message = NULL"
                f" WHERE id = ? AND {_OPEN} AND lease_until <= {self.database.now}",
                (run_id,),
            )

    async def claim(self, run_id: str) -> RunRecord | None:
        """Become the owner, if the run can advance and has none."""
        now = self.database.now
        async with self._changing(run_id) as transaction:
            rows = await transaction.execute(
                f"UPDATE runs SET token = token + 1, lease_until = {now} + {LEASE_SECONDS}"
                f" WHERE id = ? AND status = 'running' AND idle = 0 AND lease_until <= {now}"
                f" RETURNING {self._run_columns}",
                (run_id,),
            )
        return RunRecord.of(rows[0]) if rows else None

    async def renew(self, run: RunRecord, seconds: float) -> None:
        """Extend the lease, even a lapsed one, as long as nobody else has claimed the run."""
        async with self.database.transaction() as transaction:
            await _own(transaction, run, f"seconds = ?, lease_until = {self.database.now} + {LEASE_SECONDS}", seconds)

    async def rest(self, run: RunRecord, seconds: float, *, awaited: Collection[str], keep_lease: bool) -> bool:
        """Mark the run idle, unless an answer has come that `run.answers` does not count."""
        async with self._changing(run.id) as transaction:
            if await _own(transaction, run, "seconds = ?", seconds) != run.answers:
                return False
            await _own(transaction, run, "idle = 1" if keep_lease else "idle = 1, lease_until = 0")
            await _void(transaction, run.id, but=awaited)
        return True

    async def stir(self, run: RunRecord) -> None:
        """Note that an idle run goes on without an answer, because the call that asked has ended."""
        async with self._changing(run.id) as transaction:
            await _own(transaction, run, "idle = 0")

    async def release(
        self, run: RunRecord, seconds: float, status: str = "running", error: tuple[str, str] | None = None
    ) -> None:
        """Give up the lease, leaving the run to be resumed or, with a final status, ended."""
        ended = None if status in ("running", "interrupted") else time.time()
        async with self._changing(run.id) as transaction:
            changes = "lease_until = 0, idle = 0, seconds = ?, status = ?, ended = ?, error_code = ?, error_message = ?"
            await _own(transaction, run, changes, seconds, status, ended, *(error or (None, None)))
            if ended:
                await _void(transaction, run.id)

    # Steps

    def queue(self, run: RunRecord, step: Step) -> _Batch:
        """Add a step to the next commit, which all steps that end meanwhile share."""
        self._batch.steps.setdefault((run.id, run.token, run.fence), {})[step.id] = step
        self._queued.set()
        return self._batch

    def ride(self, sql: str, parameters: Row) -> None:
        """Add a statement, which must be harmless to repeat, to the next commit."""
        self._batch.riders.append((sql, parameters))
        self._queued.set()

    async def record(self, run: RunRecord, step: Step) -> None:
        """Return once the step is committed."""
        batch = self.queue(run, step)
        await batch.committed.wait()
        if batch.error:
            raise type(batch.error)(str(batch.error))
        if (run.id, run.token, run.fence) in batch.fenced:
            raise Fenced

    async def _commit_batches(self) -> None:
        while True:
            await self._queued.wait()
            batch, self._batch, self._queued = self._batch, _Batch(), anyio.Event()
            for tries in range(COMMIT_TRIES):  # These steps are paid for, so a database's restart must not lose them.
                try:
                    await self._commit(batch, again=bool(tries))
                    batch.error = None
                except StoreError as error:
                    batch.error = error
                if not isinstance(batch.error, Disconnected):
                    break
            batch.committed.set()

    async def _commit(self, batch: _Batch, *, again: bool) -> None:
        async with self.database.transaction() as transaction:
            for writer in sorted(batch.steps):  # One order of row locks for all processes.
                steps = list(batch.steps[writer].values())
                if again:  # The last try may have taken effect, and totals must count a step once.
                    await transaction.execute("UPDATE runs SET done = done WHERE id = ?", (writer[0],))  # Outwait it.
                    sql = "SELECT 1 FROM steps WHERE run_id = ? AND node_id = ? AND path = ? AND state = 'done'"
                    steps = [s for s in steps if not await transaction.execute(sql, (writer[0], s.node_id, s.path))]
                if not await _put(transaction, writer, steps):
                    batch.fenced.add(writer)
            for sql, parameters in batch.riders:
                await transaction.execute(sql, parameters)

    async def answer(self, run_id: str, steps: Iterable[Step]) -> None:
        """Supply the outputs of waiting steps. One that was answered first elsewhere stays as it is."""
        async with self._changing(run_id) as transaction:
            sql = "UPDATE runs SET answers = answers + 1 WHERE id = ? RETURNING answers"
            for (number,) in await transaction.execute(sql, (run_id,)):
                for step in steps:
                    usage = tuple(dict(step.usage or Usage()).values())
                    if await transaction.execute(
                        f"UPDATE steps SET state = 'done', output = ?, ended = ?, answer = ?, {_ADD_USAGE}"
                        " WHERE run_id = ? AND node_id = ? AND path = ? AND state = 'waiting' RETURNING path",
                        (step.output, time.time(), number, *usage, run_id, step.node_id, step.path),
                    ):
                        sql = f"UPDATE runs SET idle = 0, {_ADD_USAGE} WHERE id = ?"
                        await transaction.execute(sql, (*usage, run_id))

    async def steps(
        self, run_id: str, where: str = "TRUE", *parameters: object, inputs: bool = False, limit: int = 2**62
    ) -> list[Step]:
        """A run's steps that meet an SQL condition, oldest first. Inputs are large, and are read only on request."""
        columns = ", ".join(STEP_COLUMNS if inputs else (*STEP_COLUMNS[:-1], "''"))
        sql = f"SELECT {columns} FROM steps WHERE run_id = ? AND ({where}) ORDER BY started, node_id, path LIMIT ?"
        steps = [Step.of(row) for row in await self.database.read(sql, (run_id, *parameters, limit))]
        if inputs:
            wanted = list({digest for step in steps for digest in digests(step.inputs)})
            texts: dict[str, str] = {}
            for start in range(0, len(wanted), 500):
                some = wanted[start : start + 500]
                sql = f"SELECT digest, body FROM texts WHERE run_id = ? AND digest IN ({', '.join('?' * len(some))})"
                texts.update((row[0], row[1]) for row in await self.database.read(sql, (run_id, *some)))
            for step in steps:
                step.inputs = unpack(step.inputs, texts)
        return steps

    async def step(self, run_id: str, node_id: str, path: str, *, inputs: bool = False) -> Step | None:
        return next(iter(await self.steps(run_id, "node_id = ? AND path = ?", node_id, path, inputs=inputs)), None)


def no_such_run(run_id: str) -> NotFound:
    return NotFound(f"Run {run_id[:100]!r} was not found. get_trace without a run_id lists the runs.")


async def _own(transaction: Transaction, run: RunRecord, changes: str, *parameters: object) -> int:
    sql = f"UPDATE runs SET {changes} WHERE id = ? AND token = ? RETURNING answers"
    if rows := await transaction.execute(sql, (*parameters, run.id, run.token)):
        return int(rows[0][0])
    raise Fenced


async def _void(transaction: Transaction, run_id: str, but: Collection[str] = ()) -> None:
    rows = await transaction.execute(
        "SELECT node_id, path FROM steps WHERE run_id = ? AND state = 'waiting'", (run_id,)
    )
    if stale := [(run_id, node, path) for node, path in rows if f"{node}/{path}" not in but]:
        sql = "UPDATE steps SET state = 'void' WHERE run_id = ? AND node_id = ? AND path = ?"
        await transaction.execute_many(sql, stale)


async def _put(transaction: Transaction, writer: _Writer, steps: Iterable[Step]) -> bool:
    run_id, token, fence = writer
    texts: dict[str, str] = {}
    rows: list[Row] = []
    usage, nodes, done = Usage(), 0, 0
    for step in steps:
        rows.append((run_id, *step.row(pack(step.inputs, texts))))
        if step.state == "done":
            nodes, done = nodes + step.nodes, done + (step.role == "result")
            if step.usage:
                usage.add(step.usage)
    if not await transaction.execute(
        f"UPDATE runs SET nodes = nodes + ?, done = done + ?, {_ADD_USAGE} WHERE id = ? AND {fence} RETURNING id",
        (nodes, done, *dict(usage).values(), run_id, token),
    ):
        return False
    if texts:
        sql = "INSERT INTO texts VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
        await transaction.execute_many(sql, [(run_id, *text) for text in texts.items()])
    if rows:
        await transaction.execute_many(_PUT_STEP, rows)
    return True
