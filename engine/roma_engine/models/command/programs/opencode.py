"""OpenCode."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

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
from roma_engine.models.settings import UNKNOWN_WINDOW
from roma_engine.values.tasks import Usage

_AGENT = "bare"
_BARE = ["run", "--pure", "--format", "json", "--title", "x", "--agent", _AGENT, "--print-logs", "--log-level", "ERROR"]
_VARIABLES = {"OPENCODE_DISABLE_PROJECT_CONFIG": "1", "OPENCODE_DISABLE_CLAUDE_CODE": "1", "OPENCODE_DB": ":memory:"}
_STREAM_ERROR = re.compile(r'^timestamp=.* message="stream error" .*?error\.error="((?:[^"\\\n]|\\.)*)"', re.MULTILINE)


class OpenCode(Agent):
    window = UNKNOWN_WINDOW  # Its model may be anyone's.

    def prepare(self, request: Request, scratch: Path) -> Launch:
        system, prompt = split_prompt(request)
        settings = settings_without_servers()
        # Settings expand {file:...} and {env:...}, but not within a file that they include.
        system_file = write(scratch / "system.md", system)
        agent = {"mode": "primary", "prompt": f"{{file:{Path(system_file).as_posix()}}}", "permission": {"*": "deny"}}
        settings["agent"] = {_AGENT: agent}
        variables = _VARIABLES | {"OPENCODE_CONFIG_CONTENT": json.dumps(settings, ensure_ascii=False)}
        return Launch([*_BARE, *option("--model", self.model)], prompt, variables)

    def should_stop(self, line: str) -> bool:
        """It obeys a Retry-After of hours, and only its log shows that it is waiting."""
        return bool(_STREAM_ERROR.match(line))

    def read(self, output: Output, launch: Launch) -> Reply:
        events = json_objects(output.stdout)
        steps = [event["part"] for event in events if event.get("type") == "step_finish"]
        errors = [event["error"] for event in events if event.get("type") == "error"]
        if errors:
            raise _error(errors[-1])
        if output.status or not steps:
            logged = _STREAM_ERROR.findall(output.stderr)
            raise reported(logged[-1]) if logged else unexplained(output, launch)
        parts = [event["part"] for event in events if event.get("type") == "text"]
        last = steps[-1]
        return Reply(
            text="".join(part["text"] for part in parts if part.get("messageID") == last.get("messageID")),
            cut_off=last.get("reason") == "length",
            refused=last.get("reason") == "content-filter",
            usage=_usage(steps),
        )


def _error(error: dict[str, Any]) -> ProgramError:
    details = error.get("data", {})
    return reported(details.get("message") or str(error.get("name")), details.get("statusCode"))


def _usage(steps: list[dict[str, Any]]) -> Usage | None:
    counts = [step.get("tokens", {}) for step in steps]
    cached = sum(tokens.get("cache", {}).get("read", 0) for tokens in counts)
    uncached = sum(tokens.get("input", 0) + tokens.get("cache", {}).get("write", 0) for tokens in counts)
    return usage_of(
        input_tokens=uncached + cached,
        cached_tokens=cached,
        output_tokens=sum(tokens.get("output", 0) + tokens.get("reasoning", 0) for tokens in counts),
        cost=sum(step.get("cost", 0) for step in steps),
    )


def settings_without_servers() -> dict[str, Any]:
    """For OPENCODE_CONFIG_CONTENT."""
    settings = _parse(os.environ.get("OPENCODE_CONFIG_CONTENT", ""))
    settings["mcp"] = {name: {"enabled": False} for name in _server_names()}
    settings["share"] = "disabled"
    return settings


def _server_names() -> list[str]:
    """The MCP servers in the user's settings. They can be turned off only one by one."""
    folders = [
        Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "opencode"),
        Path.home() / ".opencode",
    ]
    if folder := os.environ.get("OPENCODE_CONFIG_DIR"):
        folders.append(Path(folder))
    files = [folder / name for folder in folders for name in ("config.json", "opencode.json", "opencode.jsonc")]
    if file := os.environ.get("OPENCODE_CONFIG"):
        files.append(Path(file))
    names = ["roma"]
    for path in files:
        with suppress(OSError):  # OpenCode cannot read it either.
            names += _parse(path.read_text("utf-8", errors="replace")).get("mcp") or ()
    return names


def _parse(text: str) -> dict[str, Any]:
    """Its settings are JSON with comments."""
    import json_repair

    settings = json_repair.loads(text)
    return settings if isinstance(settings, dict) else {}
