"""Solving and judging every question, under one setting or two."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from roma_server.evaluation.jobs import Job, Judge, Solver
from roma_server.evaluation.questions import Question
from roma_server.evaluation.scheduler import Scheduler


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
    def __init__(self, scheduler: Scheduler, solvers: Mapping[str, Solver], judge: Judge | None) -> None:
        """`solvers` has one for each arm."""
        self.scheduler = scheduler
        self.solvers = solvers
        self.judge = judge
        self.rows: list[Row] = []

    async def load(self, questions: Sequence[Question]) -> None:
        """Find the work of earlier calls."""
        repeats: Counter[str] = Counter()  # A question that stands twice is solved twice.
        for question in questions:
            repeats[question.text] += 1
            for arm, solver in self.solvers.items():
                job = solver.job(question.text, repeats[question.text])
                row = Row(question, arm, await self.scheduler.admit(job))
                await self._load_reply(row)
                self.rows.append(row)

    async def run(self, done: Callable[[Row], None]) -> None:
        scheduler = self.scheduler
        # A host that judges reads gold answers, so it does that only when it has nothing left to solve.
        judge_last = bool(self.judge and self.judge.is_host)

        async def solve(row: Row) -> None:
            if await scheduler.finish(row.solving, failed=not row.reply, may_begin=not scheduler.out_of_budget):
                await self._load_reply(row)
            if not judge_last:
                await judge(row)
            done(row)

        async def judge(row: Row) -> None:
            if row.judging and await scheduler.finish(row.judging, failed=not row.verdict):
                row.verdict = await self._verdict(row.judging)

        await scheduler.for_each(self.rows, solve)
        if judge_last and all(row.solving.ended for row in self.rows):
            await scheduler.for_each(self.rows, judge)

    async def _load_reply(self, row: Row) -> None:
        if row.solving.ended:
            row.reply = (await row.solving.result(self.scheduler.runs)).text
        if self.judge and row.reply:
            row.judging = await self.scheduler.admit(self.judge.job(row.question, row.solving.runs[-1].id, row.reply))
            row.verdict = await self._verdict(row.judging)

    async def _verdict(self, job: Job) -> str | None:
        data = (await job.result(self.scheduler.runs)).data if job.ended else None
        return str(data["grade"]) if isinstance(data, dict) else None
