"""Claude Code."""

from pathlib import Path
from typing import Any

from roma_engine.errors import RomaError
from roma_engine.models.command.faults import reported
from roma_engine.models.command.process import Output
from roma_engine.models.command.programs.base import (
    Agent,
    Launch,
    json_objects,
    option,
    split_prompt,
    unexplained,
    usage_of,
    write,
)
from roma_engine.models.protocol import Reply, Request
from roma_engine.models.settings import ModelSettings
from roma_engine.values.tasks import Usage

_BARE = ["--safe-mode", "--tools", "", "--strict-mcp-config", "--disable-slash-commands", "--no-session-persistence"]


class Claude(Agent):
    own_settings = ("reasoning_effort", "max_tokens")

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        if settings.reasoning_effort in ("none", "minimal"):
            raise RomaError('With cli = "claude", the least reasoning_effort under [models] is "low".')

    def prepare(self, request: Request, scratch: Path) -> Launch:
        system, prompt = split_prompt(request)
        arguments = ["-p", *_BARE, "--output-format", "json"]
        arguments += ["--system-prompt-file", write(scratch / "system.md", system)]
        arguments += option("--model", self.model)
        arguments += option("--effort", self.settings.reasoning_effort)
        variables = {"CLAUDE_CODE_MAX_RETRIES": "0"}  # It would retry even a bad key for three minutes.
        if self.settings.max_tokens:
            variables["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = str(self.settings.max_tokens)
        return Launch(arguments, prompt, variables)

    def read(self, output: Output, launch: Launch) -> Reply:
        results = [event for event in json_objects(output.stdout) if "is_error" in event or "result" in event]
        if not results:
            raise unexplained(output, launch)
        result = results[-1]
        stop_reason = result.get("stop_reason")
        if stop_reason == "refusal":
            return Reply(refused=True, usage=_usage(result))
        if result.get("is_error") or output.status:
            message = result.get("result") or " ".join(result.get("errors", ())) or str(result.get("subtype"))
            raise reported(message, result.get("api_error_status"))
        return Reply(text=result.get("result") or "", cut_off=stop_reason == "max_tokens", usage=_usage(result))


def _usage(result: dict[str, Any]) -> Usage | None:
    tokens = result.get("usage") or {}
    cached = tokens.get("cache_read_input_tokens") or 0
    uncached = (tokens.get("input_tokens") or 0) + (tokens.get("cache_creation_input_tokens") or 0)
    return usage_of(
        input_tokens=uncached + cached,
        cached_tokens=cached,
        output_tokens=tokens.get("output_tokens") or 0,
        cost=result.get("total_cost_usd"),
    )
