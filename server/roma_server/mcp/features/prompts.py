"""An MCP prompt for each profile and each recipe, which hosts offer as a slash command."""

import json
from collections.abc import Container
from typing import Any

from mcp.types import GetPromptResult, Prompt, PromptArgument, PromptMessage, TextContent

from roma_engine.errors import RomaError, unknown
from roma_server.config import profiles, settings
from roma_server.contract.arguments import LONGEST_GOAL
from roma_server.mcp.wire import protocol_errors
from roma_server.recipes import catalogue
from roma_server.recipes.filling import values_of

_GOAL = PromptArgument(name="goal", description="The whole job, in your own words.", required=True)
_TEXT = """\
Call the solve tool of roma-mcp with profile {profile} and the goal below. Its agents see nothing of this chat, so put \
whatever else they need from it in context. Then do what each result's `next` says until the run ends, and give me \
the answer with its sources and any gaps.

Goal:
{goal}"""
_RECIPE_TEXT = """\
Call the solve tool of roma-mcp with the arguments below. Then do what each result's `next` says until the run ends, \
and give me the answer with its files and any gaps.

{arguments}"""


def list_prompts() -> list[Prompt]:
    with protocol_errors():
        known = profiles.descriptions(settings.load())
    prompts = [Prompt(name=name, description=text or None, arguments=[_GOAL]) for name, text in known.items()]
    for name, recipe in _recipes(known).items():
        prompts.append(Prompt(name=name, description=recipe.description or None, arguments=_arguments_of(recipe)))
    return prompts


def _recipes(profile_names: Container[str]) -> dict[str, catalogue.Recipe]:
    """By the name of their prompt. A profile keeps its own."""
    recipes, _ = catalogue.read_all()
    return {f"recipe-{name}" if name in profile_names else name: recipe for name, recipe in recipes.items()}


def _needs_goal(recipe: catalogue.Recipe) -> bool:
    return "goal" not in recipe.arguments and "goal" not in recipe.parameters


def _arguments_of(recipe: catalogue.Recipe) -> list[PromptArgument]:
    arguments = [_GOAL] if _needs_goal(recipe) else []
    for name, parameter in recipe.parameters.items():
        arguments.append(PromptArgument(name=name, description=parameter.meaning, required=parameter.is_required))
    return arguments


def _recipe_prompt(recipe: catalogue.Recipe, arguments: dict[str, Any]) -> GetPromptResult:
    parameters = {name: value for name, value in arguments.items() if value != ""}  # A form sends its blank fields.
    call: dict[str, Any] = {"recipe": recipe.name, "parameters": parameters}
    if _needs_goal(recipe):
        call["goal"] = _goal(recipe.name, {"goal": parameters.pop("goal", "")})
    values_of(recipe, parameters)
    return _prompt(recipe.description, _RECIPE_TEXT.format(arguments=json.dumps(call, ensure_ascii=False)))


def _prompt(description: str, text: str) -> GetPromptResult:
    message = PromptMessage(role="user", content=TextContent(type="text", text=text))
    return GetPromptResult(description=description or None, messages=[message])


def get_prompt(name: str, arguments: dict[str, Any]) -> GetPromptResult:
    with protocol_errors():
        known = profiles.descriptions(settings.load())
        recipes = _recipes(known)
        if name in recipes:
            return _recipe_prompt(recipes[name], arguments)
        if name not in known:
            raise RomaError(unknown("prompt", name, [*known, *recipes]))
        goal = _goal(name, arguments)
    text = _TEXT.format(profile=json.dumps(name, ensure_ascii=False), goal=goal)
    return _prompt(known[name], text)


def _goal(prompt: str, arguments: dict[str, Any]) -> str:
    extra = arguments.keys() - {"goal"}
    if extra:
        raise RomaError(unknown("argument", min(extra), ["goal"]))
    goal: str = arguments.get("goal", "").strip()
    if not goal or len(goal) > LONGEST_GOAL:
        raise RomaError(f"The prompt {prompt} needs a goal, of at most {LONGEST_GOAL:,} characters.")
    return goal
