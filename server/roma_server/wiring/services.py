"""Turning settings into the models and toolkits that the engine runs on."""

import gc
import importlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import entry_points
from typing import Any

import anyio
from anyio.abc import TaskGroup
from pydantic import ValidationError

from roma_engine import ModelRoles, RomaError, Tool, ToolContext, ToolError, Toolkit, ToolkitConfig, ToolResult
from roma_engine.errors import explain, unknown
from roma_engine.models.command import CommandModel
from roma_engine.models.fallback import WithFallback
from roma_engine.models.protocol import Host, Model
from roma_engine.models.provider import ModelSettings, ProviderModel, close_connections
from roma_engine.models.throttle import Throttle
from roma_engine.runtime.run import Services
from roma_engine.runtime.slots import Slots
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.store import Store
from roma_engine.storage.workspace import Blobs, Workspace
from roma_engine.values.spec import Spec
from roma_server.config import profiles
from roma_server.config.settings import KINDS, ROLES, Settings, Shape, home, merge
from roma_toolkits.mcp_client import load_servers

BUILT_IN = {
    "files": "files.toolkit",
    "calculator": "calculator",
    "code": "code.toolkit",
    "data": "data.toolkit",
    "web": "web.toolkit",
    "documents": "files.documents",
    "coingecko": "crypto.coingecko",
    "binance": "crypto.binance",
    "defillama": "crypto.defillama",
    "arkham": "crypto.arkham",
}
"""The module of each toolkit, under roma_toolkits. It is imported only when a run uses it."""
WARM_UP_SECONDS = 0.5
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
        self._only_model = model
        self._added_toolkits = toolkits
        self.store, self._blobs, self._tasks = store, blobs, tasks
        self.observers: list[Callable[[RunRecord, Spec, Step], None]] = []
        """Each hears of every step that this process commits."""
        size = max(shape.limits.max_concurrency for shape in (settings, *_with_own_limits(settings)))
        self._slots = Slots(size), Slots(size)
        self._models: dict[str, Model | Host] = {}
        self._throttles: dict[tuple[object, ...], Throttle] = {}
        self._toolkits: dict[str, Sequence[Toolkit]] = {}

    def workspace(self, run_id: str) -> Workspace:
        return Workspace(home() / "runs", run_id, self._blobs)

    def services(self, settings: Settings, spec: Spec) -> Services:
        """For a run: its own choice of toolkits, with today's models, servers and keys."""
        profile = spec.profile if spec.profile in profiles.descriptions(settings) else None
        return Services(
            store=self.store,
            workspaces=home() / "runs",
            blobs=self._blobs,
            roles=ModelRoles(),
            models=self.models(profiles.apply(settings, profile)),
            model_slots=self._slots[0],
            tool_slots=self._slots[1],
            toolkits=self.toolkits(settings, spec.toolkits),
            secrets=settings.secrets(),
            tabulate=_save_table if "data" in spec.toolkits else None,
            observe=self.observe,
        )

    def observe(self, run: RunRecord, spec: Spec, step: Step) -> None:
        for observer in self.observers:
            observer(run, spec, step)

    def models(self, shape: Shape) -> dict[str, Model | Host]:
        """A model for each role and kind. A kind's unset fields come from executor, and a role's from default."""
        tables = {name: table.model_dump(exclude_unset=True) for name, table in shape.models.items()}
        chosen = {"default": tables.get("default", {})}
        for name in (*ROLES, *KINDS):
            chosen[name] = merge(chosen["executor" if name in KINDS else "default"], tables.get(name, {}))
        return {name: self._model(ModelSettings(**table)) for name, table in chosen.items()}

    def _model(self, settings: ModelSettings) -> Model | Host:
        if self._only_model:
            return self._only_model
        key = settings.model_dump_json() + (settings.api_key.get_secret_value() if settings.api_key else "")
        if key not in self._models:
            if settings.model == "host" and not settings.command:
                return Host()
            model: Model = CommandModel(settings) if settings.command else self._provider(settings)
            if settings.fallback:
                same_provider = not settings.command and _provider(settings.fallback) == _provider(settings.model)
                shared = {"temperature", "max_tokens", "context_tokens", "timeout_seconds"}
                inherited = settings.model_dump(include=shared | {"api_base", "api_key"} if same_provider else shared)
                model = WithFallback(model, self._provider(ModelSettings(model=settings.fallback, **inherited)))
            self._models[key] = model
        return self._models[key]

    def _provider(self, settings: ModelSettings) -> ProviderModel:
        provider = _provider(settings.model), settings.api_base, settings.rpm, settings.tpm
        return ProviderModel(settings, self._throttles.setdefault(provider, Throttle(settings.rpm, settings.tpm)))

    def toolkits(self, settings: Settings, names: Sequence[str]) -> dict[str, Toolkit]:
        """The named toolkits, and every server of mcp.json. A server takes the place of a toolkit with its name."""
        found: list[Toolkit] = []
        for name in names:
            config = ToolkitConfig(home(), tuple(settings.roots), settings.tools.get(name, {}))
            if (key := repr((name, config))) not in self._toolkits:
                self._toolkits[key] = [_build(name, config)]
            found += self._toolkits[key]
        changed = None
        with suppress(OSError):
            changed = (home() / "mcp.json").stat().st_mtime_ns
        key = json.dumps([changed, {name: policy.model_dump() for name, policy in settings.servers.items()}])
        if key not in self._toolkits:
            self._toolkits[key] = load_servers(home(), settings.servers, self._tasks, self._built())
        return {toolkit.name: toolkit for toolkit in (*found, *self._toolkits[key], *self._added_toolkits)}

    def _built(self) -> list[Toolkit]:
        return list({id(toolkit): toolkit for group in self._toolkits.values() for toolkit in group}.values())

    def warm_up(self, settings: Settings) -> None:
        """Load LiteLLM in the background, if a provider is set, once the host has had time to list the tools."""

        async def load(models: Sequence[Model]) -> None:
            await anyio.sleep(WARM_UP_SECONDS)
            for model in models:
                await model.traits()
            gc.freeze()  # Otherwise each full collection walks its million objects while calls wait.

        if providers := [m for m in self.models(settings).values() if isinstance(m, ProviderModel | WithFallback)]:
            self._tasks.start_soon(load, providers)

    async def aclose(self) -> None:
        with anyio.move_on_after(CLOSE_SECONDS, shield=True):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(close_connections)
                for toolkit in self._built():
                    tasks.start_soon(toolkit.aclose)


def check_toolkits(settings: Settings) -> None:
    """Refuse a toolkit's name or option that is misspelt, before any run needs it."""
    for name in {
        *settings.tools,
        *(name for shape in (settings, *settings.profiles.values()) for name in shape.toolkits),
    }:
        if name not in BUILT_IN and name not in (added := entry_points(group="roma_mcp.toolkits").names):
            raise RomaError(f"Wrong settings: {unknown('toolkit', name, [*BUILT_IN, *added])}")
        if name in settings.tools:
            _build(name, ToolkitConfig(home(), tuple(settings.roots), settings.tools[name]))


def _build(name: str, config: ToolkitConfig) -> Toolkit:
    factory: Any
    try:
        if name in BUILT_IN:
            factory = importlib.import_module(f"roma_toolkits.{BUILT_IN[name]}").toolkit
        else:
            factory = entry_points(group="roma_mcp.toolkits")[name].load()
        toolkit: Toolkit = factory(config)
    except ValidationError as error:
        raise RomaError(f"Wrong settings under [tools.{name}]: {explain(error)}") from None
    except Exception as error:  # Another package's fault must not take the other toolkits with it.
        return _Broken(name, f"It could not be loaded ({type(error).__name__}: {error}). Reinstall its package.")
    toolkit.name = name
    return toolkit


class _Broken(Toolkit):
    async def tools(self) -> Sequence[Tool]:
        raise ToolError(self.description)


def _provider(model: str) -> str:
    return model.partition("/")[0]


def _with_own_limits(settings: Settings) -> list[Shape]:
    return [profile for profile in settings.profiles.values() if "max_concurrency" in profile.limits.model_fields_set]


async def _save_table(result: ToolResult, name: str, context: ToolContext) -> ToolResult:
    from roma_toolkits.data.large_results import save_table

    return await save_table(result, name, context)
