"""What this server has to work with, for the `describe` verb."""

from importlib.metadata import version
from typing import Any

import anyio

from roma_engine import ToolError, Toolkit
from roma_engine.text.strings import scrub, shorten, size
from roma_engine.tools.toolbox import qualify
from roma_server.config import profiles, settings
from roma_server.contract.caller import Caller
from roma_server.identity import quotas
from roma_server.service.create import opens_runs
from roma_server.service.state import LARGEST_RESULT
from roma_server.wiring.services import Wiring

HEALTH_SECONDS = 20


async def describe(wiring: Wiring, caller: Caller) -> dict[str, Any]:
    current = settings.load()
    executors = await _executors(list(wiring.toolkits(current, current.toolkits).values()), current.secrets())
    description: dict[str, Any] = {
        "version": version("roma-mcp"),
        "home": str(settings.home()) if caller.admin else None,
        "models": {name: model.name for name, model in wiring.models(current).items()},
        "verify": current.verify,
        "profiles": profiles.descriptions(current),
        "limits": dict(current.limits),
        "roots": [str(root) for root in current.roots if caller.admin or not opens_runs(root)],
        "executors": executors,
        "omitted": 0,
    }
    if caller.name:
        quota = await quotas.report(wiring.store, quotas.quota_of(current, caller), caller)
        description["identity"] = {"name": caller.name, "admin": caller.admin, "quota": quota}
    while size(description) > LARGEST_RESULT - 20 and executors:
        longest = max((entry["tools"] for entry in executors), key=len) or executors
        description["omitted"] += len(longest) - len(longest) // 2
        del longest[len(longest) // 2 :]
    return description


async def _executors(toolkits: list[Toolkit], secrets: tuple[str, ...]) -> list[dict[str, Any]]:
    async def probe(toolkit: Toolkit, entry: dict[str, Any]) -> None:
        try:
            tools = [qualify(toolkit.name, tool.name) for tool in await toolkit.tools()]
            entry |= {"health": "ok", "tool_count": len(tools), "tools": tools}
        except ToolError as error:
            entry["health"] = shorten(scrub(f"unavailable: {error}", [*secrets, *toolkit.secrets]), 500)
        entry["description"] = shorten(toolkit.description, 200)

    entries = [{"name": kit.name, "health": "starting: it has not answered yet", "tools": []} for kit in toolkits]
    with anyio.move_on_after(HEALTH_SECONDS):
        async with anyio.create_task_group() as tasks:
            for toolkit, entry in zip(toolkits, entries, strict=True):
                tasks.start_soon(probe, toolkit, entry)
    return entries
