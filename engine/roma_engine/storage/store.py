"""Runs and their steps in a database. Every write by a run's owner is fenced by the owner's token."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from weakref import WeakValueDictionary

import anyio

from roma_engine.errors import DiskFull, StoreError
from roma_engine.storage.database import Database, Transaction
from roma_engine.storage.queries import Queries
from roma_engine.storage.records import Lease, RunRecord, Step
from roma_engine.storage.tables import claims, search
from roma_engine.storage.tables.identities import Identities
from roma_engine.storage.tables.writes import Writes
from roma_engine.storage.writer import ADD_USAGE, Author, Fenced, StepWriter, put_steps
from roma_engine.values.spec import Spec
from roma_engine.values.tasks import Usage

LEASE_SECONDS = 7  # With a contender that looks every second, a crashed owner is replaced within ten.
LISTED_GOAL_CHARACTERS = 1000  # The spec has the whole goal.
LONGEST_SETBACK_SECONDS = 7 * 86_400  # A run that started later than this from now was started on a wrong clock.
_TICK_SECONDS = 1e-5
_ENDED = "ended = CASE WHEN started > ? THEN started ELSE ? END"  # Never before the start, whatever the clock says.
_RUN_TABLES = ("steps", "texts", "writes", *claims.TABLES)  # Those with many rows for each run.
_IS_OPEN = "status IN ('running', 'interrupted')"


class Signal:
    """Set when a run's state may have changed. Take it before reading the state, and wait on it afterwards."""

    def __init__(self) -> None:
        self.event = anyio.Event()

    async def wait(self, seconds: float) -> None:
        with anyio.move_on_after(seconds):
            await self.event.wait()


class Store(Queries):
    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self.writer = StepWriter(database)
        self.writes = Writes(database, self.writer)
        self.identities = Identities(database)
        self.claims = claims.Claims(database)
        self._signals: WeakValueDictionary[str, Signal] = WeakValueDictionary()

    @classmethod
    @asynccontextmanager
    async def open(cls, database: Database) -> AsyncIterator["Store"]:
        store = cls(database)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(store.writer.commit_forever)
            tasks.start_soon(database.listen, store.wake)
            try:
                yield store
            finally:
                with anyio.CancelScope(shield=True), suppress(StoreError):
                    await store.writer.save_unsaved()
            tasks.cancel_scope.cancel()

    async def check_writable(self) -> None:
        async with self.database.transaction() as transaction:
            await transaction.execute("DELETE FROM runs WHERE FALSE")

    # Noticing changes

    def signal(self, run_id: str) -> Signal:
        return self._signals.get(run_id) or self._signals.setdefault(run_id, Signal())

    def wake(self, run_id: str | None) -> None:
        """Set a run's signal, or with None every run's."""
        run_ids = [run_id] if run_id else list(self._signals)
        for key in run_ids:
            if signal := self._signals.pop(key, None):
                signal.event.set()

    @asynccontextmanager
    async def _changing(self, run_id: str) -> AsyncIterator[Transaction]:
        """A transaction whose commit wakes those who watch the run, in every process."""
        async with self.database.transaction() as transaction:
            yield transaction
            await transaction.announce(run_id)
        self.wake(run_id)

    # What callers do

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
        goal = spec.goal[:LISTED_GOAL_CHARACTERS].replace("\0", "")
        async with self._changing(run_id) as transaction:
            is_new = await transaction.execute(
                "INSERT INTO runs (id, caller, request_id, goal, started) VALUES (?, ?, ?, ?, ?)"
                " ON CONFLICT DO NOTHING RETURNING id",
                (run_id, caller, request_id, goal, await _next_start(transaction)),
            )
            if is_new:
                if admit:
                    await admit(transaction)
                await transaction.execute("INSERT INTO specs VALUES (?, ?)", (run_id, spec.model_dump_json()))
                await search.index_goal(transaction, run_id, spec.goal)
                await put_steps(transaction, Author(run_id, token=0), steps)
        return await self.requested(caller, request_id) or run_id

    async def answer(self, run_id: str, steps: Iterable[Step]) -> None:
        """Supply the outputs of waiting steps. One that was answered first elsewhere stays as it is."""
        async with self._changing(run_id) as transaction:
            sql = "UPDATE runs SET answers = answers + 1 WHERE id = ? RETURNING answers"
            counted = await transaction.execute(sql, (run_id,))
            if not counted:
                return
            for step in steps:
                await _supply(transaction, run_id, step, answer_number=counted[0][0])

    async def add_steps(self, run_id: str, steps: Sequence[Step]) -> bool:
        """Store steps on a caller's behalf, whoever owns the run. A finished step stays. False if the run has ended."""
        async with self._changing(run_id) as transaction:
            sql = f"UPDATE runs SET token = token WHERE id = ? AND {_IS_OPEN} RETURNING token"
            rows = await transaction.execute(sql, (run_id,))
            return bool(rows) and await put_steps(transaction, Author(run_id, token=rows[0][0]), steps)

    async def reopen(self, run_id: str) -> None:
        """Let an interrupted or idle run that has no owner be claimed again."""
        async with self._changing(run_id) as transaction:
            await transaction.execute(
                "UPDATE runs SET status = 'running', idle = 0, error_code = NULL, error_message = NULL"
                f" WHERE id = ? AND {_IS_OPEN} AND lease_until <= {self.database.now}",
                (run_id,),
            )

    async def detach(self, run_id: str) -> bool:
        """Mark a run for a process of its own. False if it was marked already."""
        async with self._changing(run_id) as transaction:
            sql = "UPDATE runs SET detached = 1 WHERE id = ? AND detached = 0 RETURNING id"
            return bool(await transaction.execute(sql, (run_id,)))

    async def cancel(self, run_id: str) -> bool:
        """Fence the owner off and void what is pending. False if the run had already ended."""
        now = time.time()
        async with self._changing(run_id) as transaction:
            rows = await transaction.execute(
                "UPDATE runs SET status = 'cancelled', token = token + 1, lease_until = 0, idle = 0,"
                f" {_ENDED}, error_code = NULL, error_message = NULL WHERE id = ? AND {_IS_OPEN} RETURNING id",
                (now, now, run_id),
            )
            await _void_waiting_steps(transaction, run_id)
        return bool(rows)

    async def delete(self, run_id: str) -> None:
        """Remove a run's rows. Their text and room stay in the file until `erase`."""
        try:
            await self._delete_at_once(run_id)
        except DiskFull:
            await self.database.space.delete_gradually(_RUN_TABLES, run_id)
            await self._delete_at_once(run_id)

    async def _delete_at_once(self, run_id: str) -> None:
        async with self._changing(run_id) as transaction:
            await transaction.execute("DELETE FROM runs WHERE id = ?", (run_id,))
            for table in ("specs", "search_texts", *_RUN_TABLES):
                await transaction.execute(f"DELETE FROM {table} WHERE run_id = ?", (run_id,))

    async def erase(self, run_ids: Sequence[str]) -> list[str]:
        """Free the room of deleted runs, and leave none of their text. Returns what fell short, for the user."""
        return await self.database.space.erase(run_ids, is_in_use=await self.any_run_is_owned())

    # What owners do

    async def claim(self, run_id: str, *, replacing: Lease | None = None) -> RunRecord | None:
        """Become the owner, if the run can advance and its lease has lapsed, or is still the one to be replaced."""
        await self.writer.save_unsaved(run_id)  # First, since the claim fences their author off.
        await self.database.space.reserve()
        now = self.database.now
        condition = f"lease_until <= {now}"
        parameters: tuple[object, ...] = ()
        if replacing:
            condition = "token = ? AND lease_until = ?"
            parameters = (replacing.token, replacing.until)
        async with self._changing(run_id) as transaction:
            rows = await transaction.execute(
                f"UPDATE runs SET token = token + 1, lease_until = {now} + {LEASE_SECONDS}"
                f" WHERE id = ? AND status = 'running' AND idle = 0 AND {condition} RETURNING {self._run_columns}",
                (run_id, *parameters),
            )
        return RunRecord.of(rows[0]) if rows else None

    async def reclaim(self, run: RunRecord) -> bool:
        """Become the owner again, if the run can advance and nobody else has claimed it. This updates `run.token`."""
        await self.database.space.reserve()
        async with self._changing(run.id) as transaction:
            rows = await transaction.execute(
                f"UPDATE runs SET token = token + 1, lease_until = {self.database.now} + {LEASE_SECONDS}"
                " WHERE id = ? AND token = ? AND status = 'running' AND idle = 0 RETURNING token",
                (run.id, run.token),
            )
        if rows:
            run.token = rows[0][0]
        return bool(rows)

    async def renew(self, run: RunRecord, seconds: float) -> None:
        """Extend the lease, even a lapsed one, as long as nobody else has claimed the run."""
        changes = f"seconds = ?, lease_until = {self.database.now} + {LEASE_SECONDS}"
        async with self.database.transaction() as transaction:
            await _update_as_owner(transaction, run, changes, seconds)

    async def mark_idle(
        self, run: RunRecord, seconds: float, *, awaited: Collection[str] | None, keep_lease: bool
    ) -> bool:
        """Note that the run only waits. False if an answer has come that `run.answers` does not count.

        If `awaited` is given, every other waiting step is made void.
        """
        async with self._changing(run.id) as transaction:
            answers = await _update_as_owner(transaction, run, "seconds = ?", seconds)
            if answers != run.answers:
                return False
            await _update_as_owner(transaction, run, "idle = 1" if keep_lease else "idle = 1, lease_until = 0")
            if awaited is not None:
                await _void_waiting_steps(transaction, run.id, but=set(awaited))
        return True

    async def mark_busy(self, run: RunRecord) -> None:
        """Note that an idle run goes on without an answer, because the call that asked has ended."""
        async with self._changing(run.id) as transaction:
            await _update_as_owner(transaction, run, "idle = 0")

    async def release(
        self, run: RunRecord, seconds: float, status: str = "running", error: tuple[str, str] | None = None
    ) -> None:
        """Give up the lease, leaving the run to be resumed or, with a final status, ended."""
        ended = None if status in ("running", "interrupted") else max(time.time(), run.started)
        code, message = error or (None, None)
        changes = "lease_until = 0, idle = 0, seconds = ?, status = ?, ended = ?, error_code = ?, error_message = ?"
        async with self._changing(run.id) as transaction:
            await _update_as_owner(transaction, run, changes, seconds, status, ended, code, message)
            if ended:
                await _void_waiting_steps(transaction, run.id)
                await search.index_answer(transaction, run.id)


async def _next_start(transaction: Transaction) -> float:
    """Runs are listed by their start, so a new one starts after the others, even if the clock was set back."""
    now = time.time()
    sql = "SELECT coalesce(max(started), 0) FROM runs WHERE started < ?"
    [(latest,)] = await transaction.execute(sql, (now + LONGEST_SETBACK_SECONDS,))
    return max(now, float(latest) + _TICK_SECONDS)


async def _update_as_owner(transaction: Transaction, run: RunRecord, changes: str, *parameters: object) -> int:
    """Change the run's row, and return its count of answers. Raises Fenced if it has another owner."""
    sql = f"UPDATE runs SET {changes} WHERE id = ? AND token = ? RETURNING answers"
    if rows := await transaction.execute(sql, (*parameters, run.id, run.token)):
        return int(rows[0][0])
    raise Fenced


async def _supply(transaction: Transaction, run_id: str, step: Step, answer_number: int) -> None:
    usage = tuple(dict(step.usage or Usage()).values())
    now = time.time()
    was_waiting = await transaction.execute(
        f"UPDATE steps SET state = 'done', output = ?, {_ENDED}, answer = ?, {ADD_USAGE}"
        " WHERE run_id = ? AND node_id = ? AND path = ? AND state = 'waiting' RETURNING path",
        (step.output, now, now, answer_number, *usage, run_id, step.node_id, step.path),
    )
    if was_waiting:
        await transaction.execute(f"UPDATE runs SET idle = 0, {ADD_USAGE} WHERE id = ?", (*usage, run_id))


async def _void_waiting_steps(transaction: Transaction, run_id: str, but: Collection[str] = ()) -> None:
    sql = "SELECT node_id, path FROM steps WHERE run_id = ? AND state = 'waiting'"
    waiting = await transaction.execute(sql, (run_id,))
    stale = [(run_id, node_id, path) for node_id, path in waiting if f"{node_id}/{path}" not in but]
    if stale:
        sql = "UPDATE steps SET state = 'void' WHERE run_id = ? AND node_id = ? AND path = ?"
        await transaction.execute_many(sql, stale)
