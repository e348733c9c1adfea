"""Building the toolkits that the settings and mcp.json describe."""

import importlib
import logging
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from importlib.metadata import entry_points
from weakref import WeakValueDictionary

import anyio
from anyio.abc import TaskGroup
from pydantic import ValidationError

from roma_engine import RomaError, Toolkit, ToolkitConfig
from roma_engine.errors import explain, unknown
from roma_server.config.settings import Settings, home
from roma_toolkits.agents.agent import AcpAgent
from roma_toolkits.mcp_client import Servers
from roma_toolkits.unusable import Unusable

BUILT_IN = {
    "files": "files.toolkit",
    "calculator": "calculator",
    "code": "code.toolkit",
    "data": "data.toolkit",
    "report": "report.toolkit",
    "media": "media",
    "repo": "repo.toolkit",
    "web": "web.toolkit",
    "documents": "files.library.documents",
    "coingecko": "crypto.coingecko",
    "binance": "crypto.binance",
    "defillama": "crypto.defillama",
    "arkham": "crypto.arkham",
}
"""The module of each toolkit, under roma_toolkits. It is imported only when a run uses it."""
ENTRY_POINT_GROUP = "roma_mcp.toolkits"

log = logging.getLogger(__name__)


class _Selection(dict[str, Toolkit]):
    """The toolkits that one caller was given. Unlike a plain dict, it can be referred to weakly."""


@dataclass(frozen=True)
class _Built:
    config: ToolkitConfig
    toolkit: Toolkit


class Toolkits:
    """One instance of each toolkit, shared by all runs while its settings stay the same.

    When they change, runs that have the old instance keep it. It is closed after the last of them has let go of it.
    """

    def __init__(self, tasks: TaskGroup, added: Sequence[Toolkit] = ()) -> None:
        self._tasks = tasks
        self._added = added
        self._servers = Servers(home(), tasks)
        self._current: dict[str, _Built] = {}
        self._replaced: list[Toolkit] = []
        self._agents: dict[str, AcpAgent] = {}
        self._selections: WeakValueDictionary[int, _Selection] = WeakValueDictionary()
        """Those that a caller still holds."""

    def select(self, settings: Settings, names: Sequence[str], agents: Sequence[str] = ()) -> dict[str, Toolkit]:
        """The named toolkits and agents, and every server of mcp.json. Of two with one name, the later stands."""
        toolkits = [self._get(name, _config(settings, name)) for name in names]
        toolkits += self._servers.toolkits(settings.servers)
        toolkits += [self._agent(name, settings) for name in agents if name in settings.agents]
        toolkits += self._added
        selection = _Selection({toolkit.name: toolkit for toolkit in toolkits})
        self._selections[id(selection)] = selection
        self._close_unused()
        return selection

    async def aclose(self) -> None:
        toolkits = [built.toolkit for built in self._current.values()] + self._replaced
        async with anyio.create_task_group() as closing:
            closing.start_soon(self._servers.aclose)
            for toolkit in toolkits:
                closing.start_soon(_close, toolkit)

    def _get(self, name: str, config: ToolkitConfig) -> Toolkit:
        earlier = self._current.get(name)
        if earlier and earlier.config == config:
            return earlier.toolkit
        toolkit = _build(name, config)
        self._current[name] = _Built(config, toolkit)
        if earlier and earlier.toolkit is not toolkit:  # A factory may return the same instance every time.
            self._replaced.append(earlier.toolkit)
        return toolkit

    def _agent(self, name: str, settings: Settings) -> Toolkit:
        if name not in self._agents or self._agents[name].options != settings.agents[name]:
            self._agents[name] = AcpAgent(name, settings.agents[name], home())
        return self._agents[name]

    def _close_unused(self) -> None:
        for toolkit in list(self._replaced):
            if not any(toolkit in selection.values() for selection in self._selections.values()):
                self._replaced.remove(toolkit)
                self._tasks.start_soon(_close, toolkit)


def check_toolkits(settings: Settings) -> None:
    """Refuse a toolkit's name or option that is misspelt, before any run needs it."""
    for name in settings.agents.keys() & BUILT_IN.keys():
        raise RomaError(f"Wrong settings: [agents.{name}] has the name of a toolkit. Give it another.")
    names = {*settings.tools, *settings.toolkits}
    for profile in settings.profiles.values():
        names.update(profile.toolkits)
    for name in sorted(names - BUILT_IN.keys()):
        installed = entry_points(group=ENTRY_POINT_GROUP).names
        if name not in installed:
            raise RomaError(f"Wrong settings: {unknown('toolkit', name, [*BUILT_IN, *installed])}")
    for name in settings.tools:
        _build(name, _config(settings, name))


def _config(settings: Settings, name: str) -> ToolkitConfig:
    return ToolkitConfig(home(), tuple(settings.roots), settings.tools.get(name, {}))


def _build(name: str, config: ToolkitConfig) -> Toolkit:
    factory: Callable[[ToolkitConfig], Toolkit]
    try:
        if name in BUILT_IN:
            factory = importlib.import_module(f"roma_toolkits.{BUILT_IN[name]}").toolkit
        else:
            factory = entry_points(group=ENTRY_POINT_GROUP)[name].load()
        toolkit: Toolkit = factory(deepcopy(config))  # A factory may change its options, which are compared later.
    except ValidationError as error:
        raise RomaError(f"Wrong settings under [tools.{name}]: {explain(error)}") from None
    except Exception as error:  # Another package's fault must not take the other toolkits with it.
        reason = f"It could not be loaded ({type(error).__name__}: {error}). Reinstall its package."
        return Unusable(name, reason, reason)
    toolkit.name = name
    return toolkit


async def _close(toolkit: Toolkit) -> None:
    try:
        await toolkit.aclose()
    except Exception as error:  # Another package's fault must not stop the server.
        log.warning("Closing the toolkit %s raised %s.", toolkit.name, type(error).__name__)
