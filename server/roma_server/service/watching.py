"""Noticing that a run has changed, whichever process changed it."""

from dataclasses import replace

from roma_engine.storage.records import RunRecord
from roma_server.service.runs import Runs
from roma_server.service.state import count_pending


async def edition(runs: Runs, run: RunRecord) -> object:
    """A value that differs whenever the run's state or trace does, and is much cheaper to read than either.

    The store signals changes of status but not each step, so whoever follows a run compares these.
    """
    steps = await runs.store.count_steps(run.id)
    steady = replace(run, seconds=0, token=0, owned=not run.settled and runs.runner.is_attended(run))
    return steady, steps, await count_pending(runs.store, run), runs.runner.faults.get(run.id)
