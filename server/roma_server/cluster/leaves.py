"""The worker's side of a leaf: rebuild the little of its run that it needs, perform it, and report."""

import logging
import secrets
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import anyio

from roma_engine.errors import Failure, Interruption, NotFound, RomaError, StoreError, first_cause
from roma_engine.loop.execute import leaf_for
from roma_engine.owner import attend, open_run
from roma_engine.runtime.run import Place, Run, Sharing
from roma_engine.runtime.tool_session import ToolSession
from roma_engine.storage.database import Disconnected
from roma_engine.storage.records import RunRecord
from roma_engine.storage.writer import Fenced
from roma_engine.values.spec import Spec
from roma_engine.values.tasks import Brief
from roma_server.cluster import tables
from roma_server.cluster.budget import SharedBudget
from roma_server.cluster.queues import Report, persist
from roma_server.config import settings
from roma_server.wiring.services import Wiring

LOOK_SECONDS = 5  # In case a notification is lost.
SMALLEST_LEAF_TOKEN = 2**62  # No owner's token is as large.
DRAINING = Interruption("draining", "The worker is stopping.")
log = logging.getLogger(__name__)


@dataclass
class _Shared:
    """What the leaves of one run have in common on one worker."""

    spec: Spec
    tool_session: ToolSession = field(default_factory=ToolSession)
    fetching: anyio.Lock = field(default_factory=anyio.Lock)
    fetched: set[tuple[str, float | None]] = field(default_factory=set)
    """The id and end of each step whose files are in this worker's copy of the workspace."""


class Leaves:
    def __init__(self, wiring: Wiring, worker_id: str) -> None:
        self.draining = False
        self._wiring = wiring
        self._store = wiring.store
        self._worker_id = worker_id
        self._shared: dict[str, _Shared] = {}

    async def work(self, run_id: str, leaf_id: str, free_slot: Callable[[], None]) -> None:
        """Take a queued leaf as far as it goes. `free_slot` is called early if a tool call waits for someone."""
        database = self._store.database
        token = SMALLEST_LEAF_TOKEN + secrets.randbits(62)
        claimed = await persist(partial(tables.claim_leaf, database, run_id, leaf_id, self._worker_id, token))
        if claimed is None:
            return
        node_id, _, path = leaf_id.partition("/")
        try:
            brief = Brief.model_validate_json(claimed.brief)
            async with self._open(run_id, node_id, token, claimed.run_seconds) as run:
                work = partial(_perform, Place(run, brief.task, path), brief)
                report = await attend(run, work, _LeafDuty(self, run, node_id, free_slot))
        except Exception as caught:  # One leaf's fault must not end the others.
            error = first_cause(caught)
            if isinstance(error, Fenced | NotFound | Disconnected):
                report = Report()
            else:
                report = Report(interruption=describe(error))
        written = report.model_dump_json(exclude_defaults=True)
        await persist(partial(tables.report_leaf, database, run_id, token, written, drop_claims=not report.result))

    @asynccontextmanager
    async def _open(self, run_id: str, node_id: str, token: int, seconds: float) -> AsyncIterator[Run]:
        store = self._store
        record = replace(await store.run(run_id), token=token, fence=tables.LEAF_FENCE, seconds=seconds)
        if record.status != "running" or self.draining:
            raise Fenced
        steps = await store.node_steps(run_id, node_id)
        spec = self._shared[run_id].spec if run_id in self._shared else await store.spec(run_id)
        services = self._wiring.services(settings.load(), spec)

        shared = self._shared.get(run_id)
        if shared is None or not shared.tool_session.in_use:  # One that is not in use is being closed.
            shared = self._shared[run_id] = _Shared(spec)
        sharing = Sharing(SharedBudget(store, record, spec.limits, self._worker_id), shared.tool_session)
        try:
            async with open_run(services, record, spec, steps, sharing) as run:
                await self._fetch_files(run, shared)
                yield run
        finally:
            if self._shared.get(run_id) is shared and not shared.tool_session.in_use:
                del self._shared[run_id]

    async def _fetch_files(self, run: Run, shared: _Shared) -> None:
        """Bring in what other leaves have written since this worker last looked."""
        steps = await self._store.file_changes(run.id)
        for step in steps:  # Another machine's clock may be ahead, and this leaf's versions must come after theirs.
            run.journal.timeline.follow(step)
        async with shared.fetching:
            unseen = [step for step in steps if (step.id, step.ended) not in shared.fetched]
            changed = {name for step in unseen for name in step.files}
            if changed:
                for step in steps:
                    step.files = {name: digest for name, digest in step.files.items() if name in changed}
                await run.workspace.restore(steps)
            shared.fetched.update((step.id, step.ended) for step in unseen)


async def _perform(at: Place, brief: Brief) -> Report:
    try:
        return Report(result=await leaf_for(at.task.subtask).perform(at, brief))
    except Failure as failure:
        return Report(failure=(failure.code, str(failure)))


class _LeafDuty:
    """Heed the run's state, and tell its owner what the leaf waits for."""

    seconds_to_next_look = LOOK_SECONDS

    def __init__(self, leaves: Leaves, run: Run, node_id: str, free_slot: Callable[[], None]) -> None:
        self.node_id = node_id
        self._leaves = leaves
        self._run = run
        self._free_slot = free_slot
        self._shown: list[str] = []

    async def read_state(self) -> RunRecord:
        run = self._run
        current = await persist(partial(run.store.run, run.id))
        if current.final:
            raise Fenced
        if self._leaves.draining or current.status != "running":
            run.journal.halt(DRAINING)
        return current

    async def look(self, current: RunRecord) -> Report | None:
        run = self._run
        halt = run.journal.halted
        if run.activity.idle and halt:
            return Report() if halt is DRAINING else Report(interruption=(halt.code, str(halt)))
        awaited = run.journal.awaited if run.activity.idle else []
        if awaited and not run.journal.must_keep_owner:
            return Report(awaited=awaited)
        if awaited != self._shown:
            self._shown = awaited
            await persist(partial(tables.show_awaited, run.store.database, run.id, run.record.token, awaited))
            self._free_slot()
        return None


def describe(error: BaseException) -> tuple[str, str]:
    """The code and message with which a worker's fault interrupts a run."""
    if isinstance(error, StoreError):
        return "storage", str(error)
    if isinstance(error, RomaError):
        return "settings", str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]  # The error's own words could hold a secret.
    message = f"{type(error).__name__} in {place.name}, line {place.lineno}"
    log.error("A worker met an internal error: %s", message)
    return "internal", f"An internal error stopped the run; please report it. {message}"
