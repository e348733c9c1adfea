"""Noticing that a run has changed, whichever process changed it. Nothing here resumes a run.

The store signals changes of status in this process, but not each step, nor another process's work. So whoever
follows a run compares its editions.
"""

from collections.abc import AsyncIterator
from dataclasses import replace

import anyio

from roma_engine.storage.records import RunRecord
from roma_engine.storage.store import Store
from roma_server.runner import Runner
from roma_server.service.replies.state import count_pending

POLL_SECONDS = 0.25
REST_FACTOR = 4  # A follower rests this many times as long as it took over a change, so a large run costs it little.
LONGEST_REST_SECONDS = 3


async def edition(store: Store, runner: Runner, run: RunRecord) -> object:
    """A value that differs when the run's state or tree does, and is much cheaper to read than either.

    The clock does not count as a change, nor does the lease of a run that has settled.
    """
    is_active = not run.settled
    return (
        replace(run, seconds=0, token=0, owned=is_active and run.owned),
        is_active and runner.is_attended(run),
        runner.faults.get(run.id),
        await store.count_steps(run.id),
        await count_pending(store, run),
    )


async def follow(store: Store, runner: Runner, run_id: str) -> AsyncIterator[RunRecord]:
    """The run now, and again whenever its edition or its clock has moved, until it is final."""
    seen = None
    while True:
        signal = store.signal(run_id)
        started = anyio.current_time()
        run = await store.run(run_id)
        latest = (await edition(store, runner, run), run.seconds)
        if latest != seen:
            seen = latest
            yield run
            if run.final:
                return
            busy_seconds = anyio.current_time() - started
            await anyio.sleep(min(busy_seconds * REST_FACTOR, LONGEST_REST_SECONDS))
        await signal.wait(POLL_SECONDS)
