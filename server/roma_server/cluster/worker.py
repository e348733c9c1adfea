"""A worker process: DBOS gives it the ids of runs and leaves, and it works on them until it is told to stop."""

import os
import secrets
import signal
import socket
import sys
from contextlib import suppress
from functools import partial

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup
from anyio.from_thread import BlockingPortal
from dbos import DBOS

from roma_engine.errors import NotFound, first_cause
from roma_engine.owner import open_run, own
from roma_engine.runtime.run import Run, Sharing
from roma_engine.storage.database import Disconnected
from roma_engine.storage.leases import CONTEND_SECONDS
from roma_engine.storage.records import RunRecord
from roma_engine.storage.writer import Fenced
from roma_server.cluster import tables
from roma_server.cluster.budget import SharedBudget
from roma_server.cluster.dispatch import Dispatch
from roma_server.cluster.leases import Lease
from roma_server.cluster.leaves import DRAINING, Leaves, describe
from roma_server.cluster.queues import dbos_url, persist
from roma_server.cluster.tables import APPLICATION, LEAVES, PROTOCOL, RUNS
from roma_server.config import settings
from roma_server.wiring.services import Wiring

POLL_SECONDS = 1  # For jobs that were recovered, or whose notification was lost.
SETTLE_SECONDS = 0.02  # For DBOS to notice that a job has returned.
DRAIN_SECONDS = 600
PARTING_SECONDS = 5
QUEUE_CONNECTIONS = 4


class Worker:
    def __init__(self, wiring: Wiring, tasks: TaskGroup) -> None:
        self.id = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(4)}"
        self._wiring = wiring
        self._store = wiring.store
        self._tasks = tasks
        self._leaves = Leaves(wiring, self.id)
        self._owned: set[Run] = set()

    def drain(self) -> None:
        """Start no more calls. What is in hand goes back to the queues once its calls in flight are recorded."""
        self._leaves.draining = True
        for run in self._owned:
            run.journal.halt(DRAINING)
        self._store.wake(None)

    async def take_leaf(self, run_id: str, leaf_id: str) -> None:
        """Returns when the leaf no longer needs its place in the queue, which may be before it ends."""
        freed = anyio.Event()

        async def work() -> None:
            await self._leaves.work(run_id, leaf_id, freed.set)
            freed.set()

        self._tasks.start_soon(work)
        await freed.wait()
        self._store.wake(LEAVES)

    async def wake_on_change(self, queue: str) -> None:
        """Have DBOS look at a queue whenever a job is added or a place falls free, rather than at its next poll."""
        while True:
            changed = self._store.signal(queue)
            DBOS.wake_queue(queue)
            await changed.wait(5 * SETTLE_SECONDS)
            if not changed.event.is_set():  # On a busy machine, that may have been too soon.
                DBOS.wake_queue(queue)
                await changed.event.wait()
            await anyio.sleep(SETTLE_SECONDS)

    async def take_run(self, run_id: str) -> None:
        with suppress(NotFound):
            while not await persist(partial(self._advance, run_id)):
                pass

    async def _advance(self, run_id: str) -> bool:
        """Own the run if it can be owned. True once this job is over."""
        store = self._store
        changed = store.signal(run_id)
        run = await store.run(run_id)
        if run.settled or self._leaves.draining:
            return await tables.end_run_job(store.database, run_id, hand_over=self._leaves.draining)
        claimed = None if run.owned else await store.claim(run_id)
        if claimed:
            await self._own(claimed)
        else:
            await changed.wait(CONTEND_SECONDS)
        return False

    async def _own(self, claimed: RunRecord) -> None:
        fault = None
        try:
            await self._work_on(claimed)
        except Exception as caught:  # One run's fault must not end the others.
            error = first_cause(caught)
            if not isinstance(error, Disconnected | NotFound):
                fault = describe(error)
        await persist(partial(self._put_down, claimed, fault))

    async def _work_on(self, claimed: RunRecord) -> None:
        spec = await self._store.spec(claimed.id)
        services = self._wiring.services(settings.load(), spec)
        steps = await self._store.steps(claimed.id)
        dispatch = Dispatch()
        sharing = Sharing(budget=SharedBudget(self._store, claimed, spec.limits, self.id), workers=dispatch)
        async with open_run(services, claimed, spec, steps, sharing) as run, anyio.create_task_group() as tasks:
            tasks.start_soon(dispatch.exchange_forever, run)
            self._owned.add(run)
            try:
                if self._leaves.draining:
                    run.journal.halt(DRAINING)
                await own(run)
            finally:
                self._owned.remove(run)
            tasks.cancel_scope.cancel()

    async def _put_down(self, claimed: RunRecord, fault: tuple[str, str] | None) -> None:
        await tables.drop_claims(self._store.database, claimed)
        if fault and not (run := await self._store.run(claimed.id)).final:  # No caller here could be told.
            with suppress(Fenced):
                await self._store.release(claimed, run.seconds, "interrupted", fault)


def _launch(current: settings.Settings, worker: Worker, portal: BlockingPortal) -> None:
    """DBOS runs each job on a thread, which only waits for the work on our loop. Its journal is ours, not DBOS's."""
    DBOS(
        config={
            "name": APPLICATION,
            "system_database_url": dbos_url(current),
            "application_version": PROTOCOL,
            "executor_id": worker.id,
            "sys_db_pool_size": QUEUE_CONNECTIONS,
            "log_level": "ERROR",
        }
    )

    @DBOS.workflow(name=RUNS, max_recovery_attempts=None)
    def take_run(run_id: str) -> None:
        portal.call(worker.take_run, run_id)

    @DBOS.workflow(name=LEAVES, max_recovery_attempts=None)
    def take_leaf(run_id: str, leaf_id: str) -> None:
        portal.call(worker.take_leaf, run_id, leaf_id)

    DBOS.launch()
    # Runs have a queue of their own, with no limit, so that a waiting parent never holds a leaf's place.
    for name, most in {RUNS: None, LEAVES: current.limits.max_concurrency}.items():
        DBOS.register_queue(
            name, worker_concurrency=most, polling_interval_sec=POLL_SECONDS, on_conflict="always_update"
        )


async def serve_queues(current: settings.Settings, wiring: Wiring) -> None:
    """Work until a signal, then drain. A second signal, or a drain that takes too long, ends the process at once."""
    for model in set(wiring.models(current).values()):  # Loading a provider's library would hold up the first jobs.
        with suppress(Exception):  # A run that needs the model reports what is wrong with it.
            await model.traits()
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:

        async def abort() -> None:
            with anyio.move_on_after(DRAIN_SECONDS):
                await anext(signals)
            with anyio.move_on_after(PARTING_SECONDS), suppress(Exception):
                await lease.renew(0)
            os._exit(1)  # Unwinding would tell DBOS that the jobs had failed, and it recovers only pending ones.

        async with anyio.create_task_group() as duties:
            async with BlockingPortal() as portal, anyio.create_task_group() as tasks:
                worker = Worker(wiring, tasks)
                lease = Lease(wiring.store.database, worker.id)
                await lease.renew()
                duties.start_soon(lease.keep)
                await to_thread.run_sync(_launch, current, worker, portal)
                async with anyio.create_task_group() as watching:
                    watching.start_soon(lease.watch_others)
                    for queue in (RUNS, LEAVES):
                        watching.start_soon(worker.wake_on_change, queue)
                    print(f"Worker {worker.id} is ready.", file=sys.stderr, flush=True)
                    await anext(signals)
                    watching.cancel_scope.cancel()
                print("Draining: calls in flight finish first.", file=sys.stderr, flush=True)
                duties.start_soon(abort)
                worker.drain()
                await to_thread.run_sync(partial(DBOS.destroy, workflow_completion_timeout_sec=2 * DRAIN_SECONDS))
            duties.cancel_scope.cancel()
    with anyio.move_on_after(PARTING_SECONDS):
        await lease.renew(0)
