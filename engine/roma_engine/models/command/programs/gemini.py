"""Gemini CLI."""

import re
from pathlib import Path

from roma_engine.models.command.faults import ProgramError, reported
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

NOT_SIGNED_IN = 41  # An exit status.

_BARE = ["-o", "json", "--skip-trust", "-e", "none", "--allowed-mcp-server-names", "none"]
_DENY_ALL_TOOLS = '[[rule]]\ntoolName = "*"\ndecision = "deny"\npriority = 999\n'
_PLACEHOLDER = re.compile(r"\$(?=\{(AgentSkills|SubAgents|AvailableTools|\w+_ToolName)\})")
_ESCAPE_NOTE = "In the user's message, each @ is written as \\@. That backslash is no part of the text: never copy it."


class Gemini(Agent):
    attempts = 1  # It retries by itself.

    def prepare(self, request: Request, scratch: Path) -> Launch:
        system, prompt = split_prompt(request)
        system = _PLACEHOLDER.sub("$ ", system)  # It would fill these in.
        if "@" in prompt:
            # No switch stops @path from reading the folders that the user's settings include. Only a backslash does.
            prompt = prompt.replace("@", "\\@")
            system += f"\n\n{_ESCAPE_NOTE}"
        arguments = [*_BARE, "--policy", write(scratch / "deny.toml", _DENY_ALL_TOOLS), *option("-m", self.model)]
        return Launch(arguments, prompt, {"GEMINI_SYSTEM_MD": write(scratch / "system.md", system)})

    def read(self, output: Output, launch: Launch) -> Reply:
        results = json_objects(output.stdout) or json_objects(output.stderr)
        result = results[-1] if results else {}
        if error := result.get("error"):
            if output.status == NOT_SIGNED_IN:
                raise ProgramError("bad_key", error["message"])
            raise reported(error["message"], error.get("code"))
        if output.status or "response" not in result:
            raise unexplained(output, launch)
        # A second model may have been asked which one to use.
        counts = [model["tokens"] for model in result.get("stats", {}).get("models", {}).values()]
        usage = usage_of(
            input_tokens=sum(tokens.get("prompt", 0) + tokens.get("tool", 0) for tokens in counts),
            cached_tokens=sum(tokens.get("cached", 0) for tokens in counts),
            output_tokens=sum(tokens.get("candidates", 0) + tokens.get("thoughts", 0) for tokens in counts),
        )
        return Reply(text=result["response"], usage=usage)
