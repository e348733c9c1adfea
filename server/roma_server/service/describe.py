"""What this server has to work with, for the `describe` verb."""

from collections.abc import Iterable, Sequence
from importlib.metadata import version
from typing import Any

import anyio

from roma_engine import ToolError, Toolkit
from roma_engine.text.strings import scrub, shorten
from roma_engine.tools.agent import Agent
from roma_engine.tools.toolbox import qualify
from roma_server.config import profiles, settings
from roma_server.contract.caller import Caller
from roma_server.contract.results import Description, Executor, Identity, Recipe
from roma_server.identity import quotas
from roma_server.recipes import catalogue
from roma_server.service.inputs import agents
from roma_server.service.inputs.input_files import exposes_runs
from roma_server.service.inputs.project import explain_roots
from roma_server.service.replies.fitting import LARGEST_RESULT, clipped, weight
from roma_server.wiring.models import media_models
from roma_server.wiring.services import Wiring

HEALTH_SECONDS = 20
_ROOM = LARGEST_RESULT - 20
_RECIPES_ROOM = _ROOM // 2
_PROFILES_ROOM = _ROOM // 4
_LONGEST_RECIPE_TEXT = 300


async def describe(wiring: Wiring, caller: Caller) -> Description:
    current = settings.load()
    toolkits = wiring.toolkits(current, current.toolkits, agents.allowed(current, caller))
    description = Description(
        version=version("roma-mcp"),
        home=str(settings.home()) if caller.admin else None,
        executors=await _probe_all(toolkits.values(), current.secrets()),
        models={name: model.name for name, model in (wiring.models(current) | media_models(current)).items()},
        verify=current.verify,
        profiles=profiles.descriptions(current),
        recipes=recipe_entries(with_paths=caller.admin),
        limits=dict(current.limits),
        roots=[str(root) for root in (*caller.project, *current.roots) if caller.admin or not exposes_runs(root)],
        roots_note=explain_roots(current, caller),
        omitted=0,
    )
    if caller.name:
        quota = await quotas.report(wiring.store, quotas.quota_of(current, caller), caller)
        description.identity = Identity(name=caller.name, admin=caller.admin, quota=quota)
    _cut_to_fit(description)
    return description


def recipe_entries(*, with_paths: bool = True) -> dict[str, Recipe]:
    recipes, problems = catalogue.read_all()
    entries = {}
    for name, recipe in recipes.items():
        meanings = {key: shorten(value.meaning, _LONGEST_RECIPE_TEXT) for key, value in recipe.parameters.items()}
        entries[name] = Recipe(description=shorten(recipe.description, _LONGEST_RECIPE_TEXT), parameters=meanings)
    for name, problem in problems.items():
        error = problem if with_paths else problem.replace(str(settings.home()), "ROMA_HOME")
        entries[name] = Recipe(description="", parameters={}, error=shorten(error, 2 * _LONGEST_RECIPE_TEXT))
    return entries


async def _probe_all(toolkits: Iterable[Toolkit], secrets: Sequence[str]) -> list[Executor]:
    executors = []
    with anyio.move_on_after(HEALTH_SECONDS):
        async with anyio.create_task_group() as tasks:
            for toolkit in toolkits:
                executor = Executor(name=toolkit.name, health="starting: it has not answered yet", tools=[])
                executors.append(executor)
                tasks.start_soon(_probe, toolkit, executor, secrets)
    return executors


async def _probe(toolkit: Toolkit, executor: Executor, secrets: Sequence[str]) -> None:
    """Fill in `executor` with what the toolkit says of itself."""
    executor.description = shorten(toolkit.description, 200)
    try:
        tools = await toolkit.tools()
        if isinstance(toolkit, Agent):
            await toolkit.try_out()
    except ToolError as error:
        executor.health = shorten(scrub(f"unavailable: {error}", [*secrets, *toolkit.secrets]), 500)
    else:
        executor.health = "ok"
        executor.tool_count = len(tools)
        executor.tools = [qualify(toolkit.name, tool.name) for tool in tools]
        dropped = [f"{name}: {reason}" for name, reason in toolkit.dropped.items()]
        if dropped:
            executor.dropped = [shorten(line, 300) for line in scrub(dropped, [*secrets, *toolkit.secrets])]


def _cut_to_fit(description: Description) -> None:
    """Recipes get half the room, and profiles a quarter. Then halve the longest list of tools until all fits.

    The executors themselves go last.
    """
    room = _RECIPES_ROOM
    for name, recipe in list(description.recipes.items()):
        room -= weight({name: recipe.as_json()})
        if room < 0:
            del description.recipes[name]
            description.omitted += 1
    for name, text in description.profiles.items():
        description.profiles[name] = clipped(text, _PROFILES_ROOM // len(description.profiles))
    while description.executors and weight(description.as_json()) > _ROOM:
        lists = [names for executor in description.executors for names in (executor.tools, executor.dropped)]
        longest: list[Any] = max(lists, key=len)
        if not longest:
            longest = description.executors
        kept = len(longest) // 2
        description.omitted += len(longest) - kept
        del longest[kept:]
