"""Owning a run: working on it under a lease until it ends, is interrupted, or has nothing to do but wait."""

import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Protocol, TypeVar

import anyio

from roma_engine.errors import DiskFull, Interruption, NotFound, StoreError, first_cause
from roma_engine.runtime.run import Run, Services, Sharing
from roma_engine.storage.leases import RENEW_SECONDS
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.workspace import history, make_private
from roma_engine.storage.writer import Fenced
from roma_engine.text.strings import scrub
from roma_engine.values.spec import LIMIT_CODES, ROOT, Spec
from roma_engine.values.tasks import Result

RELEASE_SECONDS = 10
Outcome = TypeVar("Outcome", covariant=True)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ending:
    """The status in which an owner leaves a run, and the code and message of its error."""

    status: str
    error: tuple[str, str] | None = None


UNFINISHED = Ending("running")
WAITING = Ending("waiting")  # No status: the run was marked idle, which gave up the lease too.

Linger = Callable[[Run], Awaitable[bool]]
"""Waits while a run has nothing to do and no lease. True if it is to go on from memory."""


@dataclass(frozen=True)
class Terms:
    """What an owner does beside working. By default it lets go of a run as soon as that only waits."""

    patience_seconds: float = 0
    """How long it keeps the lease of a run that waits, so that any process's answer is left to it."""
    linger: Linger | None = None
    """After that, keeps the run in memory with no lease, so that an answer need not replay the whole tree. The run
    goes on from there only if no other process has claimed it since."""
    hands_over_if_detached: bool = False
    if_cancelled: Ending = UNFINISHED


@asynccontextmanager
async def open_run(
    services: Services, record: RunRecord, spec: Spec, steps: list[Step], sharing: Sharing | None = None
) -> AsyncIterator[Run]:
    """A run rebuilt from its steps, with its files in place. Leaving releases what its tools opened."""
    run = Run(services, record, spec, steps, sharing or Sharing())
    async with run.tool_session.use():
        try:
            make_private(run.workspace.folder)
        except OSError as error:
            problem = f"Cannot create {run.workspace.folder}: {error.strerror}."
            raise StoreError(f"{problem} Free some disk space.") from error
        await run.workspace.restore(steps)
        yield run


async def own(run: Run, terms: Terms | None = None) -> Ending:
    """Work on a claimed run. However this ends, the lease is free afterwards; a StoreError is passed on."""
    terms = terms or Terms()
    ending = terms.if_cancelled
    lease = _Lease(run, terms)
    try:
        ending = await attend(run, partial(_solve_and_save, run), lease)
    except Exception as caught:  # The last resort: a bug interrupts the run, and loses nothing.
        error = first_cause(caught)
        if isinstance(error, StoreError):
            ending = UNFINISHED
            raise error from None
        if not isinstance(error, Fenced | NotFound):
            message = scrub(f"{type(error).__name__}: {error}", run.secrets)
            log.error("Run %s met an internal error: %s", run.id, message)
            message = f"An internal error stopped the run; please report it. {message}"
            ending = Ending("interrupted", ("internal", message))
    finally:
        with anyio.move_on_after(RELEASE_SECONDS, shield=True), suppress(Fenced):
            await lease.release(ending)
    return ending


class Duty(Protocol[Outcome]):
    """What a process must see to while it works on a run, or on one leaf of it."""

    @property
    def node_id(self) -> str | None:
        """The node whose answers it takes in. None means every node's."""

    @property
    def seconds_to_next_look(self) -> float: ...

    async def read_state(self) -> RunRecord:
        """Raises Fenced if the work is no longer this process's."""

    async def look(self, current: RunRecord) -> Outcome | None:
        """An outcome if the work cannot advance, and is to be put down."""


async def attend(run: Run, work: Callable[[], Awaitable[Outcome]], duty: Duty[Outcome]) -> Outcome:
    """Do the work, and meanwhile take in answers and see to the duty. The first of the two to end gives the outcome."""
    outcomes: list[Outcome] = []

    async def race(side: Callable[[], Awaitable[Outcome]]) -> None:
        outcomes.append(await side())
        tasks.cancel_scope.cancel()

    async def watch() -> Outcome:
        while True:
            signal = run.store.signal(run.id)
            current = await duty.read_state()
            if await run.journal.take_in_answers(current, duty.node_id):
                continue
            outcome = await duty.look(current)
            if outcome is not None:
                return outcome
            await signal.wait(duty.seconds_to_next_look)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(race, work)
        tasks.start_soon(race, watch)
    return outcomes[0]


class _Lease:
    """An owner's duty: renew the lease, and tell the store when the whole run only waits."""

    node_id = None

    def __init__(self, run: Run, terms: Terms) -> None:
        self._run = run
        self._terms = terms
        self._is_held = True
        self._only_waits = False
        """The store has been told so, and no call is in flight."""
        self._idle_since = 0.0
        self._renewed = anyio.current_time()

    @property
    def seconds_to_next_look(self) -> float:
        return self._renewed + RENEW_SECONDS - anyio.current_time()

    async def read_state(self) -> RunRecord:
        run = self._run
        if self.seconds_to_next_look <= 0:
            with self._halting_if_full():
                await run.store.renew(run.record, run.clock.seconds)
            self._renewed = anyio.current_time()
        current = await run.store.run(run.id)
        if current.token != run.record.token:
            raise Fenced
        return current

    @contextmanager
    def _halting_if_full(self) -> Iterator[None]:
        """Raising would cancel the calls in flight, which are paid for."""
        try:
            yield
        except DiskFull as error:
            self._run.journal.halt_for_room(str(error))

    async def look(self, current: RunRecord) -> Ending | None:
        run = self._run
        self._only_waits = False
        if current.detached and self._terms.hands_over_if_detached and not run.journal.must_keep_owner:
            run.journal.halt(Interruption("draining", "The run goes on in a process of its own."))
        if not run.activity.idle:
            if current.idle:
                with self._halting_if_full():
                    await run.store.mark_busy(run.record)
            return None
        if halt := run.journal.halted:
            return UNFINISHED if halt.code == "draining" else Ending("interrupted", (halt.code, str(halt)))
        return await self._wait(current)

    async def release(self, ending: Ending) -> None:
        run = self._run
        if not self._is_held:
            return
        with suppress(DiskFull):  # The next owner would buy again whatever is not stored when it claims the run.
            await run.store.writer.save_unsaved(run.id)
        # A run that only waits goes on waiting. Its branches have been cancelled, but their questions stand.
        goes_on_waiting = self._only_waits and ending is self._terms.if_cancelled
        if goes_on_waiting and await run.store.mark_idle(run.record, run.clock.seconds, awaited=None, keep_lease=False):
            return
        await run.store.release(run.record, run.clock.seconds, ending.status, ending.error)

    async def _wait(self, current: RunRecord) -> Ending | None:
        if not current.idle:
            self._idle_since = anyio.current_time()
        has_call_in_flight = self._run.journal.must_keep_owner
        is_patient = anyio.current_time() - self._idle_since < self._terms.patience_seconds
        if has_call_in_flight or is_patient:
            is_marked = current.idle or await self._mark_idle(keep_lease=True)
            self._only_waits = is_marked and not has_call_in_flight
            return None
        if not await self._mark_idle(keep_lease=False):
            return None
        self._is_held = False
        return None if await self._linger_and_reclaim() else WAITING

    async def _mark_idle(self, *, keep_lease: bool) -> bool:
        run = self._run
        journal = run.journal
        # Looking for abandoned questions takes a pass over all that wait. A cluster's workers ask them unseen.
        awaited = journal.awaited if journal.may_have_abandoned or run.workers else None
        journal.may_have_abandoned = False
        is_marked = await run.store.mark_idle(run.record, run.clock.seconds, awaited=awaited, keep_lease=keep_lease)
        if not is_marked and awaited is not None:
            journal.may_have_abandoned = True
        return is_marked

    async def _linger_and_reclaim(self) -> bool:
        run = self._run
        if self._terms.linger and await self._terms.linger(run):
            self._renewed = anyio.current_time()
            self._is_held = await run.store.reclaim(run.record)
        return self._is_held


async def _solve_and_save(run: Run) -> Ending:
    from roma_engine.loop.solve import solve_root  # Not at start-up, which a host waits for.

    result = await solve_root(run)
    if result.text:
        await run.journal.step(Step(ROOT, "answer", "answer"), Result, partial(_save_answer, run, result))
    return _ending_of(result)


def _ending_of(result: Result) -> Ending:
    for gap in result.gaps:
        if gap.code in LIMIT_CODES:
            return Ending("partial", (gap.code, gap.reason))
    if not result.failed:
        return Ending(result.status)
    cause = next((gap for gap in result.gaps if gap.code != "skipped"), result.gaps[0])
    was_rejected = cause.code == "rejected" and cause.node_id == ROOT
    return Ending("cancelled" if was_rejected else "failed", (cause.code, cause.reason))


async def _save_answer(run: Run, result: Result, step: Step) -> Result:
    """Write the whole answer to the workspace. The step's output is the file's name."""
    if result.data is not None:
        suffix = "json"
        text = json.dumps(result.data, ensure_ascii=False)
    else:
        suffix = "md"
        text = result.text + _reference_list(result) if run.spec.citations else result.text
    name = _unused_name(suffix, taken=history(await run.store.file_steps(run.id)))
    return Result(text=await run.workspace.write(step, name, text.encode()))


def _reference_list(result: Result) -> str:
    entries = [
        f"[{number}] {source.title} <{source.uri}>"
        for number, source in enumerate(result.sources, 1)
        if f"[{number}]" in result.text
    ]
    if not entries:
        return ""
    return "\n\n## Sources\n\n" + "\n\n".join(entries) + "\n"


def _unused_name(suffix: str, taken: Collection[str]) -> str:
    name = f"answer.{suffix}"
    numbers = count(2)
    while name in taken:
        name = f"answer-{next(numbers)}.{suffix}"
    return name
