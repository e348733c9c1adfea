"""Trying each part of a set-up for real. A part that fails keeps no other from being tried."""

import os
import secrets
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Literal

import anyio

from roma_engine import RomaError, ToolError, Toolkit
from roma_engine.errors import Interruption, StoreError, first_cause
from roma_engine.models.fallback import WithFallback
from roma_engine.models.protocol import Host, Model
from roma_engine.storage.databases.sqlite import Sqlite, open_sqlite
from roma_engine.storage.store import Store
from roma_engine.storage.workspace import Blobs, LocalBlobs, Workspace
from roma_engine.text.strings import scrub, shorten
from roma_engine.tools.agent import Agent
from roma_server.cli.doctor.models import WARNING, try_model
from roma_server.config import profiles, settings
from roma_server.config.settings import Settings, home
from roma_server.terminal import counted
from roma_server.wiring.services import Wiring, check_toolkits
from roma_server.wiring.storage import open_storage

CHECK_SECONDS = 120  # A local model may have to be loaded first.
LONGEST_DETAIL = 2000  # Characters.
Probe = Callable[[], Awaitable[str]]
"""Tries one part. It returns what it found, or raises what is wrong."""


@dataclass
class Check:
    name: str
    status: Literal["ok", "failed", "skipped"]
    detail: str

    @property
    def warns(self) -> bool:
        return any(line.startswith(WARNING) for line in self.detail.splitlines())


async def examine() -> list[Check]:
    try:
        current = settings.load()
    except RomaError as error:
        checks = [
            Check("settings", "failed", str(error)),
            Check("models and toolkits", "skipped", "Mend the settings."),
        ]
        return checks + await _try_all(Settings(), configured=False)
    return await _try_all(current, configured=True)


async def _try_all(current: Settings, *, configured: bool) -> list[Check]:
    """Without the operator's settings, what is left to try is the servers, and the default database if it exists."""
    probes: dict[str, Probe] = {}
    if configured:
        probes["settings"] = partial(_settings, current)
    if configured or os.path.exists(home() / "roma.db"):
        probes["database"] = partial(_database, current)
    async with _scratch_wiring(current) as wiring:
        servers = wiring.toolkits(current, [])
        if configured:
            try:
                probes |= _model_probes(wiring, current)
            except RomaError as error:
                probes["models"] = partial(_fail, error)
            probes |= _toolkit_probes(wiring, current, servers)
        hidden = list(current.secrets())
        for name, server in servers.items():
            probes[f"server {name}"] = partial(_toolkit, server)
            hidden += server.secrets
        for name, agent in wiring.toolkits(current, [], list(current.agents)).items():
            if isinstance(agent, Agent):
                probes[f"agent {name}"] = agent.try_out
                hidden += agent.secrets
        return await _run_probes(probes, hidden)


@asynccontextmanager
async def _scratch_wiring(current: Settings) -> AsyncIterator[Wiring]:
    """Wiring on a temporary store, since the real one may be the very thing that is broken."""
    with tempfile.TemporaryDirectory() as scratch:
        async with (
            open_sqlite(Path(scratch, "roma.db")) as database,
            Store.open(database) as store,
            anyio.create_task_group() as connections,
        ):
            wiring = Wiring(current, store, LocalBlobs(Path(scratch)), connections)
            try:
                yield wiring
            finally:
                await wiring.aclose()
                connections.cancel_scope.cancel()


def _toolkit_probes(wiring: Wiring, current: Settings, servers: Mapping[str, Toolkit]) -> dict[str, Probe]:
    """One for each toolkit that the settings or a profile name."""
    names = list(current.toolkits)
    for profile in current.profiles.values():
        names += profile.toolkits
    names += current.tools
    return {f"toolkit {name}": partial(_built_toolkit, wiring, current, name) for name in names if name not in servers}


async def _run_probes(probes: dict[str, Probe], hidden: list[str]) -> list[Check]:
    late = f"No answer came within {CHECK_SECONDS} s. Check that it is running, and its address or command."
    checks = {name: Check(name, "failed", late) for name in probes}

    async def attempt(check: Check) -> None:
        try:
            check.detail = await probes[check.name]()
            check.status = "ok"
        except Exception as caught:  # Whatever goes wrong is the finding.
            error = first_cause(caught)
            expected = isinstance(error, RomaError | ToolError | Interruption)
            check.detail = str(error) if expected else f"{type(error).__name__}: {error}"
        check.detail = shorten(scrub(check.detail, hidden), LONGEST_DETAIL)

    with anyio.move_on_after(CHECK_SECONDS):
        async with anyio.create_task_group() as tasks:
            for check in checks.values():
                tasks.start_soon(attempt, check)
    return list(checks.values())


async def _settings(current: Settings) -> str:
    check_toolkits(current)
    for name in current.profiles:
        profiles.prompts(current, name)
    for root in current.roots:
        if not (root.is_dir() and os.access(root, os.R_OK)):
            raise RomaError(f"The root {root} is not a folder that you can read. Create it, or take it out of roots.")
    path = home() / "roma.toml"
    return f"{path} is valid." if path.exists() else f"There is no {path}, and none is needed."


async def _database(current: Settings) -> str:
    async with open_storage(current) as (store, blobs):
        if isinstance(store.database, Sqlite):
            path = home() / "roma.db"
            if fault := await store.sqlite_damage():
                raise StoreError(f"{path} is damaged ({fault}). Restore a backup, or move it aside to start afresh.")
            finding = f"{path} is intact"
        else:
            finding = "PostgreSQL answers"
        await store.check_writable()
        runs = await store.count_runs()
        await _store_a_file(blobs)
    return f"{finding}, with {counted(runs, 'run')}. Files can be stored."


async def _store_a_file(blobs: Blobs) -> None:
    run_id = f"doctor-{secrets.token_hex(4)}"
    content = b"A file that roma-mcp doctor wrote."
    digest = sha256(content).hexdigest()
    await blobs.put(run_id, digest, content)
    await blobs.get(run_id, digest)
    await Workspace(home() / "runs", run_id, blobs).remove()


def _model_probes(wiring: Wiring, current: Settings) -> dict[str, Probe]:
    """One for each distinct model, under the first role that uses it. A model and its fallback are tried apart."""
    models: dict[object, tuple[str, Model | Host]] = {}
    for profile in (None, *current.profiles):
        for role, model in wiring.models(profiles.apply(current, profile)).items():
            role = f"{profile}.{role}" if profile else role
            if isinstance(model, WithFallback):
                first, second = model.models
                models.setdefault(first, (role, first))
                models.setdefault(second, (f"{role} fallback", second))
            else:
                key = Host if isinstance(model, Host) else model  # Every role's Host is the same host.
                models.setdefault(key, (role, model))
    return {f"model {role}": partial(try_model, model) for role, model in models.values()}


async def _fail(error: RomaError) -> str:
    raise error


async def _built_toolkit(wiring: Wiring, current: Settings, name: str) -> str:
    own = {name: current.tools[name]} if name in current.tools else {}
    check_toolkits(Settings(toolkits=[name], tools=own))
    return await _toolkit(wiring.toolkits(current, [name])[name])


async def _toolkit(toolkit: Toolkit) -> str:
    tools = await toolkit.tools()
    dropped = [f"Left out {name!r}: {reason}" for name, reason in toolkit.dropped.items()]
    return " ".join([f"{counted(len(tools), 'tool')}.", *dropped])
