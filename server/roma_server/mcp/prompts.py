"""An MCP prompt for each profile, which hosts offer as a slash command."""

import json
from typing import Any

from mcp.types import GetPromptResult, Prompt, PromptArgument, PromptMessage, TextContent

from roma_engine.errors import RomaError, unknown
from roma_server.config import profiles, settings
from roma_server.contract.arguments import LONGEST_GOAL
from roma_server.mcp.wire import protocol_errors

_GOAL = PromptArgument(name="goal", description="The whole job, in your own words.", required=True)
_TEXT = """\
Call the solve tool of roma-mcp with profile {profile} and the goal below. Its agents see nothing of this chat, so put \
whatever else they need from it in context. Then do what each result's `next` says until the run ends, and give me \
the answer with its sources and any gaps.

Goal:
{goal}"""


def list_prompts() -> list[Prompt]:
    with protocol_errors():
        known = profiles.descriptions(settings.load())
    return [
        Prompt(name=name, description=description or None, arguments=[_GOAL]) for name, description in known.items()
    ]


def get_prompt(name: str, arguments: dict[str, Any]) -> GetPromptResult:
    with protocol_errors():
        known = profiles.descriptions(settings.load())
        if name not in known:
            raise RomaError(unknown("prompt", name, known))
        goal = _goal(name, arguments)
    text = _TEXT.format(profile=json.dumps(name, ensure_ascii=False), goal=goal)
    message = PromptMessage(role="user", content=TextContent(type="text", text=text))
    return GetPromptResult(description=known[name] or None, messages=[message])


def _goal(prompt: str, arguments: dict[str, Any]) -> str:
    extra = arguments.keys() - {"goal"}
    if extra:
        raise RomaError(unknown("argument", min(extra), ["goal"]))
    goal: str = arguments.get("goal", "").strip()
    if not goal or len(goal) > LONGEST_GOAL:
        raise RomaError(f"The prompt {prompt} needs a goal, of at most {LONGEST_GOAL:,} characters.")
    return goal
