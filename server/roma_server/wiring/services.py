"""Putting together what the engine needs for a run: storage, models, toolkits and concurrency limits."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from roma_engine import ModelRoles, ToolContext, Toolkit, ToolResult
from roma_engine.models.fallback import WithFallback
from roma_engine.models.protocol import Host, Model
from roma_engine.models.provider import ProviderModel, close_connections
from roma_engine.models.settings import ModelSettings
from roma_engine.runtime.limits.slots import Slots
from roma_engine.runtime.run import Run, Services
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.store import Store
from roma_engine.storage.workspace import Blobs, Workspace
from roma_engine.text.strings import mask
from roma_engine.tools.repository import Repository
from roma_engine.values.spec import Spec
from roma_server.config import profiles
from roma_server.config.settings import Settings, Shape, home
from roma_server.wiring.models import Models, media_models, settings_by_role
from roma_server.wiring.toolkits import Toolkits, check_toolkits

__all__ = ["Wiring", "check_toolkits", "repository_store"]

WARM_UP_SECONDS = 0.5  # Time for the host to list the tools, before loading LiteLLM slows the process.
CLOSE_SECONDS = 10


class Wiring:
    """Settings are read afresh for each run. What they describe is built once, and shared while it stays the same."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        blobs: Blobs,
        tasks: TaskGroup,
        *,
        model: Model | None = None,
        toolkits: Sequence[Toolkit] = (),
    ) -> None:
        """`model` stands in for every configured model. `toolkits` are added to every run; the caller closes them."""
        self.store = store
        self.observers: list[Callable[[RunRecord, Spec, Step], None]] = []
        """Each hears of every step that this process commits."""
        self._blobs = blobs
        self._tasks = tasks
        self._only_model = model
        self._models = Models()
        self._toolkits = Toolkits(tasks, added=toolkits)
        concurrency = _highest_concurrency(settings)
        self._model_slots = Slots(concurrency)
        self._tool_slots = Slots(concurrency)

    def workspace(self, run_id: str) -> Workspace:
        return Workspace(home() / "runs", run_id, self._blobs)

    def services(self, settings: Settings, spec: Spec) -> Services:
        """For a run: its own choice of toolkits, with today's models, servers and keys."""
        profile = spec.profile if spec.profile in profiles.descriptions(settings) else None
        shape = profiles.apply(settings, profile)
        return Services(
            store=self.store,
            workspaces=home() / "runs",
            blobs=self._blobs,
            roles=ModelRoles(),
            models=self.models(shape),
            media=media_models(shape),
            model_slots=self._model_slots,
            tool_slots=self._tool_slots,
            toolkits=self.toolkits(settings, spec.toolkits, spec.agents),
            secrets=settings.secrets(),
            tabulate=_save_table if "data" in spec.toolkits else None,
            observe=self.observe,
            open_repository=partial(_open_repository, settings),
        )

    def observe(self, run: RunRecord, spec: Spec, step: Step) -> None:
        for observer in self.observers:
            observer(run, spec, step)

    def models(self, shape: Shape) -> dict[str, Model | Host]:
        """A model for each role and kind."""
        return {name: self._model(settings) for name, settings in settings_by_role(shape).items()}

    def _model(self, settings: ModelSettings) -> Model | Host:
        return self._only_model or self._models.get(settings)

    def toolkits(self, settings: Settings, names: Sequence[str], agents: Sequence[str] = ()) -> dict[str, Toolkit]:
        """The named toolkits and agents, and every server of mcp.json. Hold on to the result while you use them."""
        return self._toolkits.select(settings, names, agents)

    def warm_up(self, settings: Settings) -> None:
        """Load LiteLLM in the background, if a provider is set."""
        models = self.models(settings).values()
        providers = [model for model in models if isinstance(model, ProviderModel | WithFallback)]
        if providers:
            self._tasks.start_soon(_load, providers)

    async def aclose(self) -> None:
        with anyio.move_on_after(CLOSE_SECONDS, shield=True):
            async with anyio.create_task_group() as closing:
                closing.start_soon(close_connections)
                closing.start_soon(self._toolkits.aclose)


async def _load(models: Sequence[Model]) -> None:
    await anyio.sleep(WARM_UP_SECONDS)
    for model in models:
        await model.traits()
    gc.freeze()  # Otherwise each full garbage collection walks LiteLLM's million objects while calls wait.


def _highest_concurrency(settings: Settings) -> int:
    """All runs share the slots, so there must be enough for the profile that allows the most."""
    highest = settings.limits.max_concurrency
    for profile in settings.profiles.values():
        if "max_concurrency" in profile.limits.model_fields_set:
            highest = max(highest, profile.limits.max_concurrency)
    return highest


def repository_store(workspace: Workspace) -> Path:
    """Where a run keeps its snapshot and its patches' contents. It goes when the run's folder does."""
    return workspace.folder.parent / "repository"


def _open_repository(settings: Settings, run: Run) -> Repository:
    from roma_toolkits.repo.options import Options
    from roma_toolkits.repo.repository import GitRepository

    assert run.spec.repository
    options = Options.model_validate(settings.tools.get("repo", {}))
    return GitRepository(run.spec.repository, repository_store(run.workspace), options, partial(mask, run.secrets))


async def _save_table(result: ToolResult, name: str, context: ToolContext) -> ToolResult:
    from roma_toolkits.data.large_results import save_table

    return await save_table(result, name, context)
