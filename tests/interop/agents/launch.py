"""The pinned agent programs, each in a home of its own, with nothing of the developer's and a scripted provider."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.outside import program

KEY = "sk-scripted-0123456789"
IN_CI = ("claude", "codex")
RUN_SECONDS = 120


@dataclass
class Agent:
    name: str
    home: Path
    project: Path
    """An empty folder to start in."""
    environment: dict
    """All that the program gets. Its PATH finds the pinned program under the usual name."""

    def run(self, *arguments, stdin=""):
        """Run the program in the project."""
        return self.run_command([self.name, *arguments], stdin)

    def run_command(self, command, stdin=""):
        """Run any command as this agent's user would."""
        return subprocess.run(
            command,
            input=stdin,
            env=self.environment,
            cwd=self.project,
            capture_output=True,
            encoding="utf-8",
            timeout=RUN_SECONDS,
            check=False,
        )

    def write(self, path, text):
        """Add text to a file in the home."""
        file = self.home / path
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a", encoding="utf-8") as stream:
            stream.write(text)
        return file

    def adopt(self, monkeypatch):
        """Give this process the agent's environment in place of its own, for a server that runs inside the test."""
        for name in list(os.environ):
            if not name.startswith("PYTEST_"):
                monkeypatch.delenv(name)
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)


def isolated(name, folder, provider):
    """Set up claude, codex, gemini or opencode under `folder`, to talk to this `StreamingProvider` alone."""
    if name not in IN_CI and not shutil.which(f"pinned-{name}"):
        pytest.skip(f"{name} is installed only by `.ci/install/agents.sh all`")
    pinned = program(f"pinned-{name}")
    for part in ("bin", "user", "project", "tmp", "roma"):
        (folder / part).mkdir(parents=True)
    (folder / "bin" / name).symlink_to(pinned)
    environment = {
        "PATH": f"{folder / 'bin'}:/usr/bin:/bin",
        "HOME": str(folder / "user"),
        "TMPDIR": str(folder / "tmp"),  # Codex refuses a home that is inside the temporary folder.
        "ROMA_HOME": str(folder / "roma"),
        "LANG": "C.UTF-8",
        "HTTP_PROXY": provider.url,
        "HTTPS_PROXY": provider.url,
        "NO_PROXY": "127.0.0.1",
    }
    agent = Agent(name, folder / "user", folder / "project", environment)
    _SET_UP[name](agent, provider.url)
    return agent


def _set_up_claude(agent, url):
    agent.environment |= {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": KEY,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_TELEMETRY": "1",
    }


def _set_up_codex(agent, url):
    agent.environment["SCRIPTED_KEY"] = KEY
    settings = f"""model_provider = "scripted"
check_for_update_on_startup = false
analytics.enabled = false

[model_providers.scripted]
name = "scripted"
base_url = "{url}/v1"
env_key = "SCRIPTED_KEY"
"""
    agent.write(".codex/config.toml", settings)


def _set_up_gemini(agent, url):
    agent.environment |= {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": KEY, "GEMINI_CLI_TRUST_WORKSPACE": "true"}
    settings = {
        "model": {"name": "gemini-2.5-pro"},  # With none named, it first asks a model which to use.
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "privacy": {"usageStatisticsEnabled": False},
        "general": {"enableAutoUpdate": False},
    }
    agent.write(".gemini/settings.json", json.dumps(settings))


def _set_up_opencode(agent, url):
    for feature in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS"):
        agent.environment[f"OPENCODE_DISABLE_{feature}"] = "1"
    agent.environment["npm_config_offline"] = "true"
    settings = {
        "model": "anthropic/claude-sonnet-4-5",
        "provider": {"anthropic": {"options": {"baseURL": f"{url}/v1", "apiKey": KEY}}},
    }
    agent.write(".config/opencode/opencode.json", json.dumps(settings))


_SET_UP = {"claude": _set_up_claude, "codex": _set_up_codex, "gemini": _set_up_gemini, "opencode": _set_up_opencode}
