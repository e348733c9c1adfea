"""Working through the questions: several at once, within one budget, and from wherever the last call stopped."""

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import anyio

from roma_engine import Result
from roma_engine.values.spec import ROOT
from roma_server.contract import arguments
from roma_server.evaluation.budget import TOLERANCE, SharedBudget
from roma_server.evaluation.jobs import OPERATOR, Job, Judge, Solver
from roma_server.evaluation.questions import Question
from roma_server.service.runs import Runs, State

ARMS = ("roma", "baseline")
GROWTH = 4  # A run that outgrows its share asks for this many times as much.


@dataclass
class Row:
    """One question in one arm."""

    question: Question
    arm: str
    solving: Job
    reply: str = ""
    judging: Job | None = None
    verdict: str | None = None

    @property
    def jobs(self) -> list[Job]:
        return [self.solving, self.judging] if self.judging else [self.solving]


class Evaluation:
    def __init__(
        self, runs: Runs, solver: Solver, judge: Judge | None, *, budget: float, concurrency: int, retry: bool
    ) -> None:
        self.solver = solver
        self.judge = judge
        self.budget = budget
        self.rows: list[Row] = []
        self.pending: list[State] = []
        """The results of the runs that wait for a host or a person."""
        self.fault: dict[str, Any] | None = None
        """The error of the first run that was interrupted."""
        self.out_of_budget = False
        self._runs = runs
        self._concurrency = concurrency
        self._retry = retry
        self._shares = SharedBudget(budget)
        self._active_jobs = 0

    async def load(self, questions: Sequence[Question], *, baseline: bool) -> None:
        """Find the work of earlier calls. What it has spent, or may still spend, comes out of the budget."""
        arms = ARMS if baseline else ("roma",)
        repeats: Counter[str] = Counter()  # A question that stands twice is solved twice.
        for question in questions:
            repeats[question.text] += 1
            for arm in arms:
                job = self.solver.job(question.text, repeats[question.text], baseline=arm == "baseline")
                row = Row(question, arm, await job.load(self._runs))
                await self._load_reply(row)
                self.rows.append(row)
        self._shares.free -= sum(job.committed for job in self.jobs())

    def jobs(self) -> list[Job]:
        return [job for row in self.rows for job in row.jobs]

    async def run(self, done: Callable[[Row], None]) -> None:
        # A host that judges reads gold answers, so it does that only when it has nothing left to solve.
        judge_last = bool(self.judge and self.judge.is_host)

        async def solve(row: Row) -> None:
            if await self._finish(row.solving, failed=not row.reply, may_begin=not self.out_of_budget):
                await self._load_reply(row)
            if not judge_last:
                await judge(row)
            done(row)

        async def judge(row: Row) -> None:
            if row.judging and await self._finish(row.judging, failed=not row.verdict):
                row.verdict = await self._verdict(row.judging)

        await self._for_each_row(solve)
        if judge_last and all(row.solving.ended for row in self.rows):
            await self._for_each_row(judge)

    async def _for_each_row(self, action: Callable[[Row], Awaitable[None]]) -> None:
        rows = iter(self.rows)

        async def work() -> None:
            for row in rows:
                await action(row)

        async with anyio.create_task_group() as tasks:
            for _ in range(self._concurrency):
                tasks.start_soon(work)

    async def _finish(self, job: Job, *, failed: bool, may_begin: bool = True) -> bool:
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
            await job.add_run(self._runs, share)
            return True
        self._shares.release(share)
        return False

    async def _wait(self, job: Job) -> None:
        run_id = await self._runs.solve(OPERATOR, arguments.Solve(run_id=job.runs[-1].id))
        state = await self._runs.wait(OPERATOR, run_id, math.inf)
        job.runs[-1] = await self._runs.get(OPERATOR, run_id)
        # A run that has not ended keeps its share, since any process may take it up.
        self._shares.release(0 if job.open else job.unspent)
        if job.open and state["status"] == "interrupted":
            self.fault = self.fault or state["error"]
        elif job.open:
            self.pending.append(state)

    async def _load_reply(self, row: Row) -> None:
        if row.solving.ended:
            row.reply = (await self._result(row.solving)).text
        if self.judge and row.reply:
            row.judging = await self.judge.job(row.question, row.solving.runs[-1].id, row.reply).load(self._runs)
            row.verdict = await self._verdict(row.judging)

    async def _verdict(self, job: Job) -> str | None:
        data = (await self._result(job)).data if job.ended else None
        return str(data["grade"]) if isinstance(data, dict) else None

    async def _result(self, job: Job) -> Result:
        step = await self._runs.store.step(job.runs[-1].id, ROOT, "result")
        return Result.model_validate_json(step.output) if step else Result()
