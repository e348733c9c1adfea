"""Working through jobs: several at once, within one budget, and from wherever the last call stopped."""

import math
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import anyio

from roma_server.contract import arguments
from roma_server.evaluation.budget import TOLERANCE, SharedBudget
from roma_server.evaluation.jobs import OPERATOR, Job
from roma_server.service.runs import Runs, State

GROWTH = 4  # A run that outgrows its share asks for this many times as much.
OVER_BUDGET = "/plan/budget"  # How the id of an approval ends, if it asks whether to begin items that may not all fit.

Value = TypeVar("Value")


class Scheduler:
    def __init__(self, runs: Runs, *, budget: float, concurrency: int, retry: bool) -> None:
        self.runs = runs
        self.budget = budget
        self.pending: list[State] = []
        """The results of the runs that wait for a host or a person."""
        self.fault: dict[str, Any] | None = None
        """The error of the first run that was interrupted."""
        self.out_of_budget = False
        self._jobs: dict[str, Job] = {}
        self._concurrency = concurrency
        self._retry = retry
        self._shares = SharedBudget(budget)
        self._active_jobs = 0

    async def admit(self, job: Job) -> Job:
        """The job with the work of earlier calls. What it has spent, or may still spend, comes out of the budget."""
        if job.key not in self._jobs:
            self._jobs[job.key] = await job.load(self.runs)
            self._shares.free -= job.committed
        return self._jobs[job.key]

    def jobs(self) -> list[Job]:
        return list(self._jobs.values())

    @property
    def spent(self) -> float:
        return sum(job.spent for job in self._jobs.values())

    @contextmanager
    def keeping_back(self, dollars: float) -> Iterator[None]:
        """The work inside cannot spend this much of the budget. If it runs out, the work after it still may begin."""
        self._shares.free -= dollars
        try:
            yield
        finally:
            self._shares.free += dollars
            self.out_of_budget = False

    async def for_each(self, values: Iterable[Value], action: Callable[[Value], Awaitable[object]]) -> None:
        left = iter(values)

        async def work() -> None:
            for value in left:
                await action(value)

        async with anyio.create_task_group() as tasks:
            for _ in range(self._concurrency):
                tasks.start_soon(work)

    async def finish(self, job: Job, *, failed: bool, may_begin: bool = True) -> bool:
        """Take a job as far as it can go. True if that ended it."""
        if not self._may_work_on(job, failed=failed, may_begin=may_begin):
            return False
        self._active_jobs += 1
        try:
            while True:
                has_run = self._resume() if job.open else await self._add_run(job)
                if not has_run:
                    return False
                await self._wait(job)
                if not job.starved:
                    return job.ended
        finally:
            self._active_jobs -= 1

    def _may_work_on(self, job: Job, *, failed: bool, may_begin: bool) -> bool:
        if self.fault:
            return False
        if job.open:
            return True
        if job.ended:
            retry = failed and self._retry and job.runs[-1].status != "completed"
            if not retry:
                return False
        has_room = self._active_jobs + len(self.pending) < self._concurrency
        return may_begin and has_room

    def _resume(self) -> bool:
        """Count an open run in again, if the budget still covers the open runs."""
        if self._shares.free < -TOLERANCE:  # Its share was given under a larger budget.
            self.out_of_budget = True
            return False
        self._shares.resume()
        return True

    async def _add_run(self, job: Job) -> bool:
        """Reserve a share of the budget, and start the job's next run with it. False if none was started."""
        wanted = self.budget / self._concurrency
        if job.starved:
            wanted = max(wanted, GROWTH * job.share)
        allowed = max(job.limit - job.spent, 0)
        was_out_of_budget = self.out_of_budget
        share = await self._shares.reserve(min(wanted, allowed))

        stopped_meanwhile = self.fault or self.out_of_budget != was_out_of_budget
        if job.starved and share <= job.unspent + TOLERANCE:  # No more than what has just proved too little.
            self.out_of_budget = True
        elif not stopped_meanwhile:
            await job.add_run(self.runs, share)
            return True
        self._shares.release(share)
        return False

    async def _wait(self, job: Job) -> None:
        run_id = await self.runs.solve(OPERATOR, arguments.Solve(run_id=job.runs[-1].id))
        state = await self.runs.wait(OPERATOR, run_id, math.inf)
        while asked := [each["id"] for each in state["approvals"] if each["id"].endswith(OVER_BUDGET)]:
            # The run knows only its share. If that proves too little, it is given more.
            await self.runs.approve(OPERATOR, arguments.Approve(run_id=run_id, approval_ids=asked))
            state = await self.runs.wait(OPERATOR, run_id, math.inf)
        job.runs[-1] = await self.runs.get(OPERATOR, run_id)
        # A run that has not ended keeps its share, since any process may take it up.
        self._shares.release(0 if job.open else job.unspent)
        if job.open and state["status"] == "interrupted":
            self.fault = self.fault or state["error"]
        elif job.open:
            self.pending.append(state)
