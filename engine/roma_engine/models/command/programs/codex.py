"""Codex."""

import glob
import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from roma_engine.errors import Interruption
from roma_engine.models.command.faults import LASTING, ProgramError, reported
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

SKILL_DEPTH = 6  # How many folders deep skills are looked for.

_BARE = ["exec", "--json", "--ephemeral", "--skip-git-repo-check", "--ignore-user-config", "-s", "read-only"]
_FEATURES_OFF = ("shell_tool", "view_image", "goals", "apps", "plugins", "hooks", "sleep_tool", "image_generation")
_OVERRIDES = {
    "web_search": "disabled",
    "agents.enabled": False,
    "project_doc_max_bytes": 0,
    "skills.include_instructions": False,
    "skills.bundled.enabled": False,
    "include_permissions_instructions": False,
    "include_environment_context": False,
    "features.unbounded_connection_retries": False,
}
_KEPT_SETTINGS = (
    "model",
    "model_provider",
    "model_reasoning_effort",
    "openai_base_url",
    "chatgpt_base_url",
    "cli_auth_credentials_store",
    "forced_login_method",
    "forced_chatgpt_workspace_id",
    "check_for_update_on_startup",
    "analytics",
    "feedback",
)
"""Those of the user's that say where prompts go, as whom, and what else is reported. The rest could add tools."""
_STATUS = re.compile(r"status:? (\d{3})\b")


class Codex(Agent):
    own_settings = ("reasoning_effort",)

    def prepare(self, request: Request, scratch: Path) -> Launch:
        system, prompt = split_prompt(request)
        home = Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")
        overrides, variables = _kept_settings(home / "config.toml")
        overrides |= _OVERRIDES
        overrides["model_instructions_file"] = write(scratch / "system.md", system)
        # $name in a prompt inserts the file of the skill with that name, and no one switch turns all skills off.
        overrides["skills.config"] = [{"path": path, "enabled": False} for path in _skill_files(home)]
        if self.settings.reasoning_effort:
            overrides["model_reasoning_effort"] = self.settings.reasoning_effort

        arguments = _BARE + [f"--disable={feature}" for feature in _FEATURES_OFF]
        for key, value in overrides.items():
            arguments += ["-c", f"{key}={_toml(value)}"]
        arguments += option("--model", self.model)
        return Launch([*arguments, "-"], prompt, variables)

    def should_stop(self, line: str) -> bool:
        """It reconnects five times even with a bad key."""
        return any(error.code in LASTING for error in _errors(json_objects(line)))

    def read(self, output: Output, launch: Launch) -> Reply:
        events = json_objects(output.stdout)
        completed = [event for event in events if event.get("type") == "turn.completed"]
        if not completed:
            errors = _errors(events)
            raise errors[-1] if errors else unexplained(output, launch)
        items = [event["item"] for event in events if event.get("type") == "item.completed"]
        texts = [item["text"] for item in items if item.get("type") == "agent_message"]
        tokens = completed[-1].get("usage") or {}
        usage = usage_of(
            input_tokens=tokens.get("input_tokens", 0),
            cached_tokens=tokens.get("cached_input_tokens", 0),
            output_tokens=tokens.get("output_tokens", 0),
        )
        return Reply(text=texts[-1] if texts else "", usage=usage)  # Earlier messages are remarks on the way.


def _errors(events: list[dict[str, Any]]) -> list[ProgramError]:
    errors = []
    for event in events:
        if event.get("type") in ("error", "turn.failed"):
            message = event.get("error", event).get("message", "")
            status = _STATUS.search(message)
            errors.append(reported(message, int(status[1]) if status else None))
    return errors


def _kept_settings(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """What to pass on from the settings that Codex is told to ignore, and the variables that this refers to."""
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        return {}, {}
    except (OSError, ValueError) as error:  # To go on would send the prompt to a provider that the user didn't choose.
        raise Interruption("unknown_model", f"Mend {path}, which cannot be read: {error}.") from None
    settings |= settings.get("profiles", {}).get(settings.get("profile"), {})
    kept = {key: settings[key] for key in _KEPT_SETTINGS if key in settings}
    provider = settings.get("model_providers", {}).get(kept.get("model_provider"))
    if provider is None:
        return kept, {}
    kept["model_providers"] = {kept["model_provider"]: provider}
    return kept, _take_secrets(provider)


def _take_secrets(provider: dict[str, Any]) -> dict[str, str]:
    """Move a provider's token and headers into variables, since every user of the machine can read a command line."""
    variables = {}
    if token := provider.pop("experimental_bearer_token", None):
        variables["CODEX_PROVIDER_TOKEN"] = token
        provider.setdefault("env_key", "CODEX_PROVIDER_TOKEN")
    for number, (header, value) in enumerate(provider.pop("http_headers", {}).items()):
        variable = f"CODEX_PROVIDER_HEADER_{number}"
        variables[variable] = value
        provider.setdefault("env_http_headers", {}).setdefault(header, variable)
    return variables


def _skill_files(home: Path) -> list[str]:
    files = []
    for folder in (home / "skills", Path.home() / ".agents" / "skills", Path("/etc/codex/skills")):
        for depth in range(SKILL_DEPTH + 1):
            files += glob.glob(os.path.join(glob.escape(str(folder)), "*/" * depth, "SKILL.md"))
    return files


def _toml(value: Any) -> str:
    """A value as TOML on one line."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_toml(key)}={_toml(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
