"""The kinds of work: solving, and one call such as a judgement.

Each is found again by its request id, so nothing else is stored.
"""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from importlib.resources import files
from typing import Any

from roma_engine import Result, Subtask
from roma_engine.models.protocol import Host
from roma_engine.runtime.journal import dump
from roma_engine.storage.records import RunRecord, Step
from roma_engine.text.strings import scrub
from roma_engine.values.spec import ROOT, Spec
from roma_server.config import profiles
from roma_server.config.settings import KINDS, ROLES, Settings
from roma_server.contract import arguments
from roma_server.contract.caller import Caller
from roma_server.evaluation.budget import TOLERANCE
from roma_server.evaluation.questions import Question
from roma_server.service.create import create_from_arguments, create_run, finished_step
from roma_server.service.runs import Runs

OPERATOR = Caller(any_file=True)
GRADES = ("correct", "incorrect", "not_attempted")
JUDGE_PROFILE = "judge"
JUDGED_CHARACTERS = 8000  # Of a longer reply, the judge reads the start and the end.


@dataclass
class Job:
    """One piece of work. A run that its share of the budget cuts short is continued by a rerun, so it has a list."""

    key: str
    limit: float
    """The dollars that the settings allow for it, whatever the evaluation's budget."""
    start: Callable[[str, float], Awaitable[str]]
    """Takes a request id and a share of the budget, and returns the first run's id."""
    runs: list[RunRecord] = field(default_factory=list)
    share: float = 0.0
    """The dollars that the last run was given."""

    @property
    def next_request(self) -> str:
        return f"eval/{self.key}/{len(self.runs) + 1}"

    @property
    def spent(self) -> float:
        return sum(run.usage.cost_usd for run in self.runs)

    @property
    def unspent(self) -> float:
        return self.share - self.runs[-1].usage.cost_usd if self.runs else 0.0

    @property
    def committed(self) -> float:
        """What it has spent, and what its open run may still spend."""
        return self.spent + self.unspent if self.open else self.spent

    @property
    def open(self) -> bool:
        return bool(self.runs) and not self.runs[-1].final

    @property
    def starved(self) -> bool:
        """Whether it stopped for want of the evaluation's budget, and not at its own limit."""
        cut = bool(self.runs) and self.runs[-1].error_code == "max_cost_usd"
        return cut and self.limit - self.spent > self.unspent + TOLERANCE

    @property
    def ended(self) -> bool:
        return bool(self.runs) and not (self.open or self.starved)

    async def load(self, runs: Runs) -> "Job":
        while run_id := await runs.store.requested(OPERATOR.name, self.next_request):
            self.runs.append(await runs.get(OPERATOR, run_id))
        if self.runs:
            self.share = (await runs.store.spec(self.runs[-1].id)).limits.max_cost_usd
        return self

    async def result(self, runs: Runs, node_id: str = ROOT) -> Result:
        step = await runs.store.step(self.runs[-1].id, node_id, "result")
        return Result.model_validate_json(step.output) if step and step.output else Result(failed=True)

    async def add_run(self, runs: Runs, share: float) -> None:
        if self.runs:
            again = arguments.Rerun(run_id=self.runs[-1].id, request_id=self.next_request, max_cost_usd=share)
            run_id = await runs.rerun(OPERATOR, again)
        else:
            run_id = await self.start(self.next_request, share)
        self.runs.append(await runs.get(OPERATOR, run_id))
        self.share = share


class Solver:
    """Starts runs under one profile. `prompts` replace that profile's, and the `baseline` never splits a question."""

    def __init__(
        self,
        runs: Runs,
        settings: Settings,
        profile: str | None,
        trial: str,
        *,
        baseline: bool = False,
        prompts: Mapping[str, str] | None = None,
    ) -> None:
        self._runs = runs
        self._settings = settings
        self._baseline = baseline
        shape = profiles.apply(settings, profile)
        self.profile = profile
        self.limits = shape.limits
        self.prompts = {**profiles.prompts(settings, profile), **(prompts or {})}
        models = runs.wiring.models(shape)
        self.models = {name: models[name].name for name in (*ROLES, *KINDS) if name != "executor"}
        # The fingerprint covers all that bears on the answers.
        # Keys, addresses, prices and pace may change without losing any work.
        tuning = {name: [table.command, table.temperature] for name, table in shape.models.items()}
        self.fingerprint = digest(
            trial,
            profile,
            self.models,
            {name: values for name, values in tuning.items() if values != [None, None]},
            shape.model_dump(exclude={"models": True, "limits": {"max_cost_usd", "max_concurrency"}}),
            self.prompts,
            sorted(runs.wiring.toolkits(settings, shape.toolkits)),
            settings.roots,
        )

    def job(self, question: str, repeat: int) -> Job:
        """It takes the question's text alone, so a gold answer has no way in."""
        given = arguments.Solve(
            goal=question,
            context=prompt("final_answer"),
            profile=self.profile,
            max_depth=0 if self._baseline else None,
        )
        return self.job_of(given, digest(self.fingerprint, question, repeat, self._baseline))

    def job_of(self, given: arguments.Plan, key: str, finished: Sequence[Step] = (), **changes: Any) -> Job:
        """A run that starts with the `finished` steps. `changes` are to its Spec."""

        async def start(request_id: str, share: float) -> str:
            values = given.model_dump(exclude_unset=True) | {"max_cost_usd": share, "request_id": request_id}
            own = arguments.Solve.model_validate(scrub(values, self._settings.secrets()))
            fields = {"prompts": self.prompts, **changes}
            return await create_from_arguments(self._runs.wiring, self._settings, OPERATOR, own, None, finished, fields)

        return Job(key, self.limits.max_cost_usd, start)


class OneCall:
    """Asks a model about a text, by a run whose one subtask already has that text as its result.

    Only the aggregator is left to act, which is one model call that is offered no tools.
    """

    def __init__(self, runs: Runs, settings: Settings, profile: str | None, instructions: str) -> None:
        self._runs = runs
        self._settings = settings
        self._profile = profile
        self._instructions = instructions
        shape = profiles.apply(settings, profile)
        model = runs.wiring.models(shape)["aggregator"]
        self.name = model.name
        self.is_host = isinstance(model, Host)
        self._limits = shape.limits

    def ask(self, key: str, goal: str, subject: Subtask, text: str, schema: dict[str, Any]) -> Job:
        async def start(request_id: str, share: float) -> str:
            changes = {"max_depth": 1, "max_nodes": 2, "max_repairs": 0, "max_cost_usd": share}
            secrets = self._settings.secrets()
            spec = Spec(
                goal=scrub(goal, secrets),
                subtasks=[subject],
                output_schema=schema,
                verify="off",
                limits=self._limits.model_copy(update=changes),
                profile=self._profile,
                prompts={"aggregator": self._instructions},
            )
            given = given_result(1, Result(text=scrub(text, secrets)))
            return await create_run(self._runs.wiring, self._settings, OPERATOR, spec, [given], request_id=request_id)

        return Job(key, self._limits.max_cost_usd, start)


class Judge(OneCall):
    def __init__(self, runs: Runs, settings: Settings) -> None:
        profile = JUDGE_PROFILE if JUDGE_PROFILE in settings.profiles else None
        super().__init__(runs, settings, profile, prompt("judge"))

    def job(self, question: Question, run_id: str, reply: str) -> Job:
        gold, *aliases = question.answers
        goal = f"Grade the reply.\nQuestion: {question.text}\nGold answer: {gold}"
        goal += "".join(f"\nAlias: {alias}" for alias in aliases)
        subject = Subtask(id="reply", goal=f"The answer of run {run_id}", atomic=True)
        schema = {"type": "object", "properties": {"grade": {"enum": GRADES}}, "required": ["grade"]}
        return self.ask(digest(self.name, run_id, goal), goal, subject, both_ends(reply, JUDGED_CHARACTERS), schema)


def given_result(number: int, result: Result) -> Step:
    """The step by which a subtask of the root is done from the start.

    It is no override, since the aggregator would be told that a person wrote it, and to take it as right.
    """
    step = finished_step(f"{ROOT}.{number}", "result", dump(result))
    step.outcome = result.status
    return step


def both_ends(text: str, length: int) -> str:
    half = length // 2
    return text if len(text) <= length else f"{text[:half]}\n[…]\n{text[-half:]}"


def prompt(name: str) -> str:
    return (files("roma_server.evaluation") / "prompts" / f"{name}.md").read_text(encoding="utf-8").strip()


def digest(*parts: Any) -> str:
    return sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]
