"""Everything that shapes a run's tree. It is stored at the start, so later changes of settings cannot alter it."""

from datetime import date
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from roma_engine.values.patches import Snapshot
from roma_engine.values.tasks import Combine, Finding, Override, Strict, Subtask

Review = Literal["plan", "all_plans", "results", "answer"]
Verify = Literal["root", "all", "off"]
Atomizer = Literal["auto", "always"]
ROOT = "0"
LIMIT_CODES = ("max_tokens", "max_cost_usd", "max_seconds", "max_nodes", "max_items")
"""The limits that can leave a gap, which then has the limit's name as its code."""


class Limits(Strict):
    """Bounds on one run, over its whole tree."""

    max_depth: int = Field(default=3, ge=0, le=20)
    max_subtasks: int = Field(default=20, ge=1)
    max_nodes: int = Field(default=500, ge=1)
    max_items: int | None = Field(default=100_000, ge=1)
    """For items that code listed, which then do not count as nodes. With None, they do."""
    max_repairs: int = Field(default=2, ge=0)
    max_turns: int = Field(default=12, ge=1)
    max_concurrency: int = Field(default=16, ge=1)
    max_tokens: int = Field(default=5_000_000, ge=0)
    max_cost_usd: float = Field(default=5.0, ge=0)
    max_seconds: float = Field(default=3600, ge=0)
    outage_seconds: float = Field(default=600, ge=0)

    @model_validator(mode="after")
    def _let_max_nodes_bind_items(self) -> Self:
        """Whoever set max_nodes alone meant it for all that a run does."""
        if "max_nodes" in self.model_fields_set and "max_items" not in self.model_fields_set:
            self.__dict__["max_items"] = None  # Assigning it would mark it as set.
        return self

    def lowered(self, **wishes: float | None) -> "Limits":
        """These limits, with each wish granted only where it is stricter."""
        granted = {name: min(wish, getattr(self, name)) for name, wish in wishes.items() if wish is not None}
        return Limits(**{**dict(self), **granted})


class Derivation(BaseModel):
    """The run that a rerun or a follow-up was made from, and what a rerun was asked to change. It is only shown."""

    kind: Literal["rerun", "follow_up"]
    run_id: str
    node_id: str | None = None
    override: Override = Field(default_factory=Override)
    refresh: bool = False
    changed_files: str = Field(default="", description="In a refresh: the names of some, and a count of the rest.")
    unsteered: bool = False
    has_new_context: bool = False
    max_cost_usd: float | None = None


class Spec(BaseModel):
    goal: str
    context: str = ""
    files: list[str] = Field(default_factory=list)
    inventory: str = Field(default="", description="What the files are, in a few lines.")
    origins: dict[str, Any] = Field(default_factory=dict, description="Where the files came from, for a refresh.")
    project: list[str] = Field(default_factory=list, description="The host's open folders, which tools may read.")
    project_summary: str = Field(default="", description="What they hold. Without it, no prompt speaks of them.")
    subtasks: list[Subtask] | None = None
    combine: Combine = Field(default="synthesize", description="For the caller's own subtasks.")
    sample: int | None = None
    repository: Snapshot | None = None
    earlier: list[Finding] = Field(default_factory=list)
    output_schema: dict[str, Any] | None = None
    review: list[Review] = Field(default_factory=list)
    must_plan: bool = False
    verify: Verify = "root"
    atomizer: Atomizer = "auto"
    limits: Limits = Field(default_factory=Limits)
    asked_cost_usd: float | None = Field(default=None, description="The caller's own cap, which binds reruns too.")
    toolkits: list[str] = Field(default_factory=list)
    agents: list[str] = Field(default_factory=list, description="The outside agents that it may use.")
    profile: str | None = None
    prompts: dict[str, str] = Field(default_factory=dict)
    citations: bool = False
    reuse_calls: bool = False
    today: date = Field(default_factory=date.today)
    doubts: list[str] = Field(
        default_factory=list, description="Calls of unknown outcome in the runs that this redoes."
    )
    family: str = Field(default="", description="Of a rerun: the id of the first run that it stems from.")
    derivation: Derivation | None = None
    chain_depth: int = 0
    traceparent: str | None = None

    def is_for_agent(self, subtask: Subtask) -> bool:
        return subtask.uses_model and len(subtask.executors) == 1 and subtask.executors[0] in self.agents

    def verifies(self, depth: int) -> bool:
        return self.verify == "all" or (self.verify == "root" and depth == 0)
