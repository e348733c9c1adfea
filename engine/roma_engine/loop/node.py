"""A node while it is being solved: its task, what its subtasks have found, and why this round is needed."""

from dataclasses import dataclass, field
from typing import Literal

from roma_engine.runtime.run import Place, Run
from roma_engine.values.tasks import Brief, Combine, Finding, Gap, Result, Task

Reason = Literal["too_hard", "cut_off", "failed", "verifier", "person"]
"""Why a node needs another round. The first three are ways in which an attempt in one piece can fail."""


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

    @property
    def is_root(self) -> bool:
        return self.task.depth == 0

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
        if self.combine == "last":
            self.combine = "synthesize"  # Passing the last result on unchanged would ignore the objection.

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
