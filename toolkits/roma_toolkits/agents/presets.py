"""How each known agent is started, so that it asks before it acts and runs nothing that a repository has set up."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from roma_engine.models.command.programs.opencode import settings_without_servers


@dataclass(frozen=True)
class Preset:
    title: str = "A coding agent"
    program: str = ""
    package: str = ""
    """What npm installs it from."""
    arguments: tuple[str, ...] = ()
    mode: str | None = None
    own_variables: tuple[str, ...] = ()
    """How the names of the variables start that hold its own keys and settings, and are passed on."""
    variables: Callable[[], dict[str, str]] = dict
    session_options: dict[str, Any] = field(default_factory=dict)


def _opencode_variables() -> dict[str, str]:
    asked_for = ("edit", "bash", "webfetch", "websearch", "external_directory")
    return {
        "OPENCODE_PERMISSION": json.dumps(dict.fromkeys(asked_for, "ask")),
        "OPENCODE_DISABLE_PROJECT_CONFIG": "1",
        "OPENCODE_CONFIG_CONTENT": json.dumps(settings_without_servers()),
    }


PRESETS = {
    "claude": Preset(
        title="Claude Code",
        program="claude-agent-acp",
        package="@agentclientprotocol/claude-agent-acp",
        mode="default",
        own_variables=(
            *("ANTHROPIC_", "CLAUDE_CONFIG_DIR", "CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CODE_EXECUTABLE"),
            *("CLAUDE_CODE_USE_", "CLAUDE_CODE_DISABLE_", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"),
        ),
        # By default it sends the file that any @path names, and retries even a bad key for three minutes.
        variables=lambda: {"CLAUDE_CODE_DISABLE_ATTACHMENTS": "1", "CLAUDE_CODE_MAX_RETRIES": "4"},
        # Settings hold hooks, and rules that allow commands unasked.
        session_options={"claudeCode": {"options": {"settingSources": [], "strictMcpConfig": True}}},
    ),
    "codex": Preset(
        title="Codex",
        program="codex-acp",
        package="@agentclientprotocol/codex-acp",
        mode="read-only",
        own_variables=("OPENAI_API_KEY", "OPENAI_BASE_URL", "CODEX_API_KEY", "CODEX_HOME", "CODEX_PATH"),
    ),
    "gemini": Preset(
        title="Gemini CLI",
        program="gemini",
        package="@google/gemini-cli",
        arguments=("--acp", "-e", "none", "--allowed-mcp-server-names", "none"),
        mode="default",
        own_variables=(
            *("GEMINI_API_KEY", "GEMINI_MODEL", "GEMINI_CLI_HOME"),
            *("GOOGLE_API_KEY", "GOOGLE_GEMINI_", "GOOGLE_GENAI_", "GOOGLE_CLOUD_"),
        ),
        # In a folder that it trusts, it obeys the repository's settings, with their hooks.
        variables=lambda: {"GEMINI_CLI_TRUST_WORKSPACE": "false"},
    ),
    "opencode": Preset(
        title="OpenCode",
        program="opencode",
        package="opencode-ai",
        arguments=("acp",),
        mode="build",
        own_variables=("OPENCODE_API_KEY", "OPENCODE_CONFIG", "OPENCODE_DISABLE_"),
        variables=_opencode_variables,
    ),
}
