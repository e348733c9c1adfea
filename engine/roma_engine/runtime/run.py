"""What a run has to work with, and the place in its journal where work is recorded."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, Protocol

from roma_engine.citations.marks import lookalikes
from roma_engine.models.protocol import Host, Model
from roma_engine.runtime.activity import Activity, Gate
from roma_engine.runtime.budget import Budget, Clock
from roma_engine.runtime.journal import Journal, Output, dump
from roma_engine.runtime.slots import Slots
from roma_engine.storage.records import UNKNOWN, RunRecord, Step
from roma_engine.storage.store import Store
from roma_engine.storage.workspace import Blobs, Workspace
from roma_engine.tools.protocol import ToolContext, Toolkit, ToolResult
from roma_engine.tools.toolbox import Toolbox
from roma_engine.values.spec import Spec
from roma_engine.values.tasks import Approval, Brief, Decision, Plan, Result, Task, Verdict


class Roles(Protocol):
    """The five roles. Whatever one does that costs money or takes time belongs in a step of `at`."""

    async def atomize(self, at: "Place", brief: Brief) -> bool: ...

    async def plan(self, at: "Place", brief: Brief) -> Plan: ...

    async def execute(self, at: "Place", brief: Brief) -> Result: ...

    async def aggregate(self, at: "Place", brief: Brief) -> Result: ...

    async def verify(self, at: "Place", brief: Brief) -> Verdict: ...


@dataclass(frozen=True)
class Services:
    """What the runs of one process share."""

    store: Store
    workspaces: Path
    blobs: Blobs
    roles: Roles
    models: Mapping[str, Model | Host]
    """By role or by kind of leaf. `default` serves those that have none."""
    model_slots: Slots
    tool_slots: Slots
    toolkits: Mapping[str, Toolkit] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()
    tabulate: Callable[[ToolResult, str, ToolContext], Awaitable[ToolResult]] | None = None
    """Turns a large tabular result into a table of the given name."""
    observe: Callable[[RunRecord, Spec, Step], None] = lambda run, spec, step: None
    """Hears of each step once it is committed."""
    delegate: Callable[["Place", Brief], Awaitable[Result]] | None = None
    """Has a leaf performed elsewhere, in place of `working.perform`."""

    def workspace(self, run_id: str) -> Workspace:
        return Workspace(self.workspaces, run_id, self.blobs)


class Run:
    """A run while this process works on it. All of this is rebuilt from the journal on a resume."""

    def __init__(self, services: Services, record: RunRecord, spec: Spec, steps: Iterable[Step]) -> None:
        self.id, self.services, self.spec, self.limits = record.id, services, spec, spec.limits
        self.clock = Clock(spec.limits, record.seconds)
        self.activity = Activity(self._on_idle)
        self.journal = Journal(
            services.store, record, steps, self.activity, lambda step: services.observe(record, spec, step)
        )
        self.budget = Budget(spec.limits, self.journal.usage)
        self.workspace = services.workspace(record.id)
        self.toolbox = Toolbox(services.toolkits)
        self.state: dict[str, Any] = {}
        self.cleanups: list[Callable[[], Awaitable[None]]] = []
        self.references: dict[tuple[int, int], tuple[str, str | None]] = {}
        self.reusable: dict[str, Gate | ToolResult] = {}
        """Read-only calls, in flight or done, by key."""
        outcomes = (step.outcome for step in self.journal.recorded.values())
        self.doubts = {*spec.doubts, *(key.removeprefix(UNKNOWN) for key in outcomes if key.startswith(UNKNOWN))}
        """The keys of calls that may or may not have taken effect."""

    def _on_idle(self, idle: bool) -> None:
        self.clock.pause(idle)
        self.services.store.wake(self.id)

    @property
    def secrets(self) -> list[str]:
        return [*self.services.secrets, *(secret for kit in self.services.toolkits.values() for secret in kit.secrets)]

    @cached_property
    def lookalikes(self) -> set[str]:
        """The brackets in the caller's words that are no citation marks. Every node needs them."""
        return lookalikes(f"{self.spec.goal}\n\n{self.spec.context}") if self.spec.citations else set()

    def model(self, *names: str) -> Model | Host:
        models = self.services.models
        return next((models[name] for name in names if name in models), None) or models["default"]


@dataclass(frozen=True, slots=True)
class Place:
    """A position in the journal: a node, and a path such as `round2/execute/turn3`. `at / "name"` goes deeper."""

    run: Run
    task: Task
    path: str = ""

    def __truediv__(self, name: str) -> "Place":
        return Place(self.run, self.task, f"{self.path}/{name}" if self.path else name)

    @property
    def id(self) -> str:
        return f"{self.task.id}/{self.path}"

    def recorded(self, kind: type[Output]) -> Output | None:
        step = self.run.journal.done(self.id)
        return kind.model_validate_json(step.output) if step and step.outcome != "error" else None

    def new_step(self, role: str) -> Step:
        return Step(self.task.id, self.path, role)

    async def step(self, role: str, kind: type[Output], action: Callable[[Step], Awaitable[Output]]) -> Output:
        return await self.run.journal.step(self.new_step(role), kind, action)

    async def ask(self, approval: Approval, *, keeps_run: bool = False) -> Decision:
        """Wait for a person."""

        async def prepare(step: Step) -> None:
            step.inputs = dump(approval)

        return await self.run.journal.ask(self.new_step("approval"), Decision, prepare, keeps_run=keeps_run)


def trace_ids(run_id: str, spec: Spec, step_id: str) -> tuple[str, str]:
    """A step's W3C trace and span ids. They follow from its position, so every process agrees on them."""
    trace = spec.traceparent.split("-")[1] if spec.traceparent else sha256(run_id.encode()).hexdigest()[:32]
    return trace, sha256(f"{run_id}/{step_id}".encode()).hexdigest()[:16]
