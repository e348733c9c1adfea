"""Where each host lists its servers, for the whole user and not one project."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class HostSettings:
    """Where a host keeps its settings, and how they list servers."""

    title: str
    path: Path
    servers_key: str = "mcpServers"
    needs_type: bool = False
    """Whether an entry says `"type": "stdio"`."""
    toml: bool = False


def find_host(name: str, platform: str = sys.platform) -> HostSettings:
    user = Path.home()
    claude_code = _folder("CLAUDE_CONFIG_DIR", user)
    vscode = _applications_folder(platform) / "Code" / "User"
    codex = _folder("CODEX_HOME", user / ".codex")
    hosts = {
        "claude-desktop": HostSettings("Claude Desktop", _desktop_folder(platform) / "claude_desktop_config.json"),
        "claude-code": HostSettings("Claude Code", claude_code / ".claude.json", needs_type=True),
        "cursor": HostSettings("Cursor", user / ".cursor" / "mcp.json"),
        "vscode": HostSettings("VS Code", vscode / "mcp.json", servers_key="servers", needs_type=True),
        "codex": HostSettings("Codex", codex / "config.toml", servers_key="mcp_servers", toml=True),
    }
    return hosts[name]


def _applications_folder(platform: str) -> Path:
    """Where desktop applications keep their settings."""
    if platform == "darwin":
        return Path.home() / "Library" / "Application Support"
    if platform == "win32":
        return _folder("APPDATA", Path.home() / "AppData" / "Roaming")
    return _folder("XDG_CONFIG_HOME", Path.home() / ".config")


def _desktop_folder(platform: str) -> Path:
    usual = _applications_folder(platform) / "Claude"
    if platform != "win32":
        return usual
    # Windows gives the packaged build of Claude Desktop an APPDATA of its own.
    packages = _folder("LOCALAPPDATA", Path.home() / "AppData" / "Local") / "Packages"
    return next(packages.glob("Claude_*/LocalCache/Roaming/Claude"), usual)


def _folder(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()
