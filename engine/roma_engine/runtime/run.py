"""What a run has to work with, and the place in its journal where work is recorded."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

from roma_engine.models.protocol import Host, Model
from roma_engine.models.provider.media import MediaModel
from roma_engine.runtime.activity import Activity
from roma_engine.runtime.journal import Journal, Output, dump
from roma_engine.runtime.limits.allowances import still_held
from roma_engine.runtime.limits.budget import Budget, Clock, LocalBudget
from roma_engine.runtime.limits.slots import Slots
from roma_engine.runtime.tool_session import ToolSession
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.store import Store
from roma_engine.storage.workspace import Blobs, Workspace
from roma_engine.tools.protocol import ToolContext, Toolkit, ToolResult
from roma_engine.tools.repository import Repository
from roma_engine.tools.toolbox import Toolbox
from roma_engine.values.spec import Spec
from roma_engine.values.tasks import Approval, Brief, Decision, Notice, Plan, Result, Task, Verdict

Value = TypeVar("Value")


class Roles(Protocol):
    """The five roles. Whatever one does that costs money or takes time belongs in a step of `at`."""

    async def atomize(self, at: "Place", brief: Brief) -> bool: ...

    async def plan(self, at: "Place", brief: Brief) -> Plan: ...

    async def execute(self, at: "Place", brief: Brief) -> Result: ...

    async def aggregate(self, at: "Place", brief: Brief) -> Result: ...

    async def verify(self, at: "Place", brief: Brief) -> Verdict: ...


class Leaf(Protocol):
    """One way of doing a task in one piece."""

    async def perform(self, at: "Place", brief: Brief) -> Result: ...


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
    media: Mapping[str, MediaModel] = field(default_factory=dict)
    """The `image` and `speech` models, where they are set."""
    secrets: tuple[str, ...] = ()
    tabulate: Callable[[ToolResult, str, ToolContext], Awaitable[ToolResult]] | None = None
    """Turns a large tabular result into a table of the given name."""
    observe: Callable[[RunRecord, Spec, Step], None] = lambda run, spec, step: None
    """Hears of each step once it is committed."""
    open_repository: Callable[["Run"], Repository] | None = None
    """For a run whose spec has a repository."""

    def workspace(self, run_id: str) -> Workspace:
        return Workspace(self.workspaces, run_id, self.blobs)


@dataclass(frozen=True)
class Sharing:
    """What a cluster supplies, because there several processes work on one run."""

    budget: Budget | None = None
    tool_session: ToolSession | None = None
    workers: Leaf | None = None
    """Has a leaf performed by another process."""


class Run:
    """A run while this process works on it. All of this is rebuilt from the journal on a resume."""

    def __init__(
        self, services: Services, record: RunRecord, spec: Spec, steps: Iterable[Step], sharing: Sharing
    ) -> None:
        self.id = record.id
        self.record = record
        self.spec = spec
        self.limits = spec.limits
        self.services = services
        self.store = services.store
        self.roles = services.roles
        self.workspace = services.workspace(record.id)
        self.toolbox = Toolbox(services.toolkits)
        self.clock = Clock(spec.limits, record.seconds)
        self.activity = Activity(self._on_idle_change)
        self.journal = Journal(self.store, record, steps, self.activity, self._on_step)
        held = still_held(self.id, list(self.journal.recorded.values()))
        self.budget = sharing.budget or LocalBudget(spec.limits, self.journal.usage, held)
        self.tool_session = sharing.tool_session or ToolSession()
        self.workers = sharing.workers
        self._cache: dict[Callable[[Run], Any], Any] = {}

    @property
    def secrets(self) -> list[str]:
        toolkit_secrets = [secret for toolkit in self.services.toolkits.values() for secret in toolkit.secrets]
        return [*self.services.secrets, *toolkit_secrets]

    @cached_property
    def repository(self) -> Repository:
        assert self.services.open_repository
        repository = self.services.open_repository(self)
        self.tool_session.cleanups.append(repository.aclose)
        return repository

    @property
    def family(self) -> str:
        """What a run and all its reruns have in common."""
        return self.spec.family or self.id

    @property
    def nodes_left(self) -> int:
        return self.limits.max_nodes - self.journal.nodes

    def cached(self, make: Callable[["Run"], Value]) -> Value:
        """What `make` returned when it was first given this run. Modules keep their own state of a run this way."""
        if make not in self._cache:
            self._cache[make] = make(self)
        return cast(Value, self._cache[make])

    def model(self, *names: str) -> Model | Host:
        """The model of the first of these roles or kinds that has one."""
        models = self.services.models
        return next(models[name] for name in (*names, "default") if name in models)

    def is_hosted(self, *names: str) -> bool:
        return isinstance(self.model(*names), Host)

    def may_split(self, task: Task) -> bool:
        """Whether a planner may. An item with content is split only by code, and only for its size."""
        if self.spec.is_for_agent(task.subtask):
            return False
        return task.uses_model and not task.items and task.depth < self.limits.max_depth

    def may_reroute(self, task: Task) -> bool:
        """Whether the task is planned if the first attempt, in one piece, fails."""
        return self.may_split(task) and not task.is_repair and self.limits.max_repairs > 0

    async def wait_for_short_queues(self, nodes_a_call: int = 1) -> None:
        """Return once few of this run's calls wait for a slot."""
        await self.services.model_slots.wait_for_short_queue(self.id, nodes_a_call)
        await self.services.tool_slots.wait_for_short_queue(self.id, nodes_a_call)

    def _on_idle_change(self, idle: bool) -> None:
        self.clock.pause(idle)
        self.store.wake(self.id)

    def _on_step(self, step: Step) -> None:
        self.services.observe(self.record, self.spec, step)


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

    @property
    def is_known(self) -> bool:
        """Whether an earlier owner of the run left a step here, finished or not."""
        return self.id in self.run.journal.recorded

    @property
    def is_done(self) -> bool:
        return self.run.journal.done(self.id) is not None

    @property
    def may_redo(self) -> bool:
        """Whether another node of this run may have tried the same before: in an earlier round, or a larger batch."""
        return self.task.is_repair or not self.path.startswith("round1/") or "/batch-" in self.path

    def has_begun(self) -> bool:
        """Whether an earlier owner left a step here or anywhere below."""
        return self.is_known or bool(self.paths_below())

    def paths_below(self) -> list[str]:
        """The rest of the path of each step that an earlier owner left below this place."""
        prefix = f"{self.path}/"
        return [path.removeprefix(prefix) for path in self.run.journal.paths(self.task.id) if path.startswith(prefix)]

    def recorded(self, kind: type[Output]) -> Output | None:
        step = self.run.journal.done(self.id)
        if step is None or step.outcome == "error":
            return None
        return kind.model_validate_json(step.output)

    def new_step(self, role: str) -> Step:
        return Step(self.task.id, self.path, role)

    async def step(self, role: str, kind: type[Output], action: Callable[[Step], Awaitable[Output]]) -> Output:
        """The recorded output, or else the action's, which is recorded first."""
        return await self.run.journal.step(self.new_step(role), kind, action)

    async def warn(self, text: str) -> None:
        """Add to the warnings in the run's result."""

        async def notice(step: Step) -> Notice:
            return Notice(text=text)

        await self.step("warning", Notice, notice)

    async def ask(self, approval: Approval, *, keeps_run: bool = False) -> Decision:
        """Wait for a person."""

        async def prepare(step: Step) -> None:
            step.inputs = dump(approval)

        return await self.run.journal.ask(self.new_step("approval"), Decision, prepare, keeps_run=keeps_run)


def trace_ids(run_id: str, spec: Spec, step_id: str) -> tuple[str, str]:
    """A step's W3C trace and span ids. They follow from its position, so every process agrees on them."""
    span_id = sha256(f"{run_id}/{step_id}".encode()).hexdigest()[:16]
    if spec.traceparent:
        return spec.traceparent.split("-")[1], span_id
    return sha256(run_id.encode()).hexdigest()[:32], span_id
