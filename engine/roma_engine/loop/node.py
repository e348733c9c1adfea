"""A node while it is being solved: its task, what its subtasks have found, and why this round is needed."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal

from roma_engine.history import reuse
from roma_engine.runtime.feed import Feed
from roma_engine.runtime.journal import dump
from roma_engine.runtime.run import Place, Run
from roma_engine.storage.records import Step
from roma_engine.text.json_replies import read_data
from roma_engine.text.strings import shorten
from roma_engine.values.patches import View
from roma_engine.values.spec import ROOT
from roma_engine.values.steering import LONGEST_GOAL_SHOWN
from roma_engine.values.tasks import Brief, Combine, Finding, Gap, Item, Override, Patch, Plan, Result, Task

STARTS_AT_ONCE = 50  # A wide plan starts in batches, no faster than its calls are made.

Reason = Literal["too_hard", "cut_off", "failed", "verifier", "person", "sample"]
"""Why a node needs another round. The first three are ways in which an attempt in one piece can fail.

With `sample`, nothing was wrong: a person has approved a for_each's first items, and the rest are to be done.
"""


@dataclass(frozen=True)
class Rule:
    """What a reason allows the next round to do."""

    counts_as_repair: bool
    may_split_a_leaf: bool
    """Whether the planner is asked about a node that has no subtasks so far."""
    may_repeat: bool
    """Whether it is worth executing or aggregating again when the planner adds nothing."""


RULES: dict[Reason, Rule] = {
    "too_hard": Rule(counts_as_repair=True, may_split_a_leaf=True, may_repeat=True),
    "cut_off": Rule(counts_as_repair=True, may_split_a_leaf=True, may_repeat=True),
    "failed": Rule(counts_as_repair=True, may_split_a_leaf=True, may_repeat=False),
    "verifier": Rule(counts_as_repair=True, may_split_a_leaf=True, may_repeat=True),
    "sample": Rule(counts_as_repair=False, may_split_a_leaf=False, may_repeat=True),
    "person": Rule(counts_as_repair=False, may_split_a_leaf=False, may_repeat=True),
}


@dataclass(frozen=True)
class Retry:
    """Why there is another round, with the attempt that did not stand."""

    why: Reason
    attempt: Result
    objection: str

    @property
    def rule(self) -> Rule:
        return RULES[self.why]


@dataclass(frozen=True)
class Judgement:
    """What becomes of a round's result. It stands unless there is a `retry`."""

    result: Result
    retry: Retry | None = None
    setback: str = ""
    """If this is an earlier round's result: why the attempt to improve it failed."""


@dataclass(slots=True)
class Node:
    run: Run
    task: Task
    round: int = 1
    retry: Retry | None = None
    """None in the first round."""
    repairs: int = 0
    findings: dict[str, Finding] = field(default_factory=dict)
    """The finished subtasks of every round, by id."""
    combine: Combine = "synthesize"
    children: int = 0
    """How many child ids are taken, replaced subtasks included."""
    gaps: list[Gap] = field(default_factory=list)
    """What the plans had to leave out."""
    atomizer_fault: str = ""
    """Why the atomizer gave no answer, if it gave none."""
    plan_feedback: str = ""
    """What a person said while this round's plan was being made."""
    blocked: Result | None = None
    """The failure that stands in for solving the node, because what it needs is not there."""
    is_edited: bool = False
    """A person who reviewed its result wrote another."""

    # In a run with a repository
    builds_on: list[Finding] = field(default_factory=list)
    """The siblings that it waited for, directly or not."""
    start_view: View | None = None
    """Its parent's view with their patches."""
    patches: list[Patch] = field(default_factory=list)
    """Those of theirs that had to be made again for that."""
    view_gaps: list[Gap] = field(default_factory=list)

    # Of an item in a batch
    prepared: Result | None = None
    """The first round's result."""
    answered_in: str | None = None

    # Of a for_each
    items: list[Item] | None = None
    feed_in: Feed | None = None
    feed_out: Feed | None = None
    is_sampled: bool = False

    @property
    def is_root(self) -> bool:
        return self.task.depth == 0

    @property
    def is_split(self) -> bool:
        """Whether its result comes from its subtasks', of which a for_each may have none."""
        return bool(self.findings or self.task.subtask.for_each)

    @property
    def is_sampling(self) -> bool:
        return bool(self.task.subtask.for_each and self.run.spec.sample) and not self.is_sampled

    def child_ids(self, plan: Plan) -> dict[str, str]:
        return {subtask.id: f"{self.task.id}.{number}" for number, subtask in enumerate(plan.subtasks, plan.first)}

    def child(self, task: Task) -> "Node":
        is_redoing = self.retry is not None and self.retry.why != "sample"
        task.is_repair = self.task.is_repair or is_redoing
        return Node(self.run, task)

    def at(self, path: str) -> Place:
        """A position in the journal, within this round."""
        return Place(self.run, self.task, f"round{self.round}/{path}")

    def steer(self, feedback: str) -> None:
        """Add a person's feedback, which this node and those below it see from now on."""
        self.task = self.task.steered(feedback)

    def start_round(self, retry: Retry) -> None:
        self.round += 1
        self.retry = retry
        if retry.rule.counts_as_repair:
            self.repairs += 1
        if self.combine in ("last", "count"):
            self.combine = "synthesize"  # Code would give the same answer again, and ignore the objection.

    def brief(self) -> Brief:
        """The node as a role sees it."""
        brief = Brief(
            task=self.task,
            findings=self.findings,
            combine=self.combine,
            children=self.children,
            gaps=self.gaps,
            repairs=self.repairs,
        )
        if self.retry:
            brief.attempt = self.retry.attempt
            brief.objection = self.retry.objection
            brief.by_person = self.retry.why == "person"
        return brief


Solve = Callable[[Node], Awaitable[Result]]


async def settle(node: Node, solve: Solve) -> Finding:
    """Solve a node as one step, so that a resume never looks inside a finished one."""
    run = node.run
    asked = node.task
    override = Place(run, asked, "override").recorded(Override)
    if override:
        _apply(override, node)
    task = node.task

    async def work(step: Step) -> Result:
        fingerprint = reuse.fingerprint(asked)
        provenance = reuse.Provenance(goal=task.goal, fingerprint=fingerprint, answered_in=node.answered_in)
        earlier = None if override else run.cached(earlier_results).get(fingerprint)
        if override and override.result is not None:
            result = written_by_person(task, override.result)
            result.feedback = override.feedback
        elif node.blocked:
            result = node.blocked
        elif earlier:
            result = await _reuse(run, step, earlier)
            provenance.reused_from = earlier.origin
            provenance.reads = earlier.reads or None
        else:
            result = await solve(node)
        if corrections := _corrections(node, asked, override):
            result = result.model_copy(update={"corrections": corrections})
        step.inputs = dump(provenance)
        step.outcome = result.status
        return result

    result = await Place(run, task, "result").step("result", Result, work)
    subtask = task.subtask
    return Finding(
        key=subtask.id,
        goal=task.goal,
        kind=subtask.kind,
        result=result,
        subtask=subtask,
        node_id=task.id,
        follows=task.follows,
    )


def _corrections(node: Node, asked: Task, override: Override | None) -> list[str]:
    """What people said about this node and those below. Told nothing, a verifier would reject what they asked for."""
    said = list(node.task.feedback[len(asked.feedback) :])
    if node.task.goal != asked.goal:
        said.append(f"Do this instead: {node.task.goal}")
    if node.is_edited or (override and override.result is not None):
        said.append("I wrote this part's result myself. Take it as right.")
    corrections = [f'About "{shorten(asked.goal, LONGEST_GOAL_SHOWN)}": {words}' for words in said]
    for finding in node.findings.values():
        corrections += finding.result.corrections
    return corrections


def earlier_results(run: Run) -> dict[str, reuse.Earlier]:
    """What a rerun was given to reuse, by fingerprint."""
    return reuse.stored_results(run.journal.done(f"{ROOT}/reusable"))


def _apply(override: Override, node: Node) -> None:
    if override.goal:
        subtask = node.task.subtask.model_copy(update={"goal": override.goal})
        node.task = node.task.model_copy(update={"subtask": subtask})
    node.steer(override.feedback)
    node.is_sampled = override.sampled


async def _reuse(run: Run, step: Step, earlier: reuse.Earlier) -> Result:
    for name, version in earlier.files.items():
        await run.workspace.write(step, name, await run.workspace.blobs.get(run.id, version))
    return earlier.result.model_copy()


def written_by_person(task: Task, text: str) -> Result:
    """The text was checked against the task's schema when they gave it."""
    data = read_data(text, task.output_schema) if task.output_schema else None
    return Result(text=text, data=data)
