"""Where each host lists its servers, for the whole user and not one project."""

import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class HostSettings:
    """Where a host keeps its settings, and how they list servers."""

    name: str
    title: str
    path: Path
    servers_key: str = "mcpServers"
    needs_type: bool = False
    """Whether an entry says `"type": "stdio"`."""
    toml: bool = False
    permissions_path: Path | None = None
    """The file that says which tools it may call unasked, if that is another one."""


def find_host(name: str, platform: str = sys.platform, *, file: Path | None = None) -> HostSettings:
    """`file` is one to change in place of the host's usual file."""
    user = Path.home()
    desktop = _desktop_folder(platform) / "claude_desktop_config.json"
    claude_code = _folder("CLAUDE_CONFIG_DIR", user) / ".claude.json"
    claude_rules = _folder("CLAUDE_CONFIG_DIR", user / ".claude") / "settings.json"
    vscode = _applications_folder(platform) / "Code" / "User" / "mcp.json"
    codex = _folder("CODEX_HOME", user / ".codex") / "config.toml"
    gemini = _folder("GEMINI_CLI_HOME", user) / ".gemini"
    hosts = [
        HostSettings("claude-desktop", "Claude Desktop", desktop),
        HostSettings("claude-code", "Claude Code", claude_code, needs_type=True, permissions_path=claude_rules),
        HostSettings("cursor", "Cursor", user / ".cursor" / "mcp.json"),
        HostSettings("vscode", "VS Code", vscode, servers_key="servers", needs_type=True),
        HostSettings("codex", "Codex", codex, servers_key="mcp_servers", toml=True),
        HostSettings("gemini", "Gemini CLI", gemini / "settings.json", permissions_path=gemini / "policies/roma.toml"),
        HostSettings("opencode", "OpenCode", _opencode_file(), servers_key="mcp"),
    ]
    host = next(host for host in hosts if host.name == name)
    if file is None:
        return host
    if name == "vscode" and file.name == ".mcp.json":  # It shares this file with Claude Code, in that one's layout.
        host = replace(host, servers_key="mcpServers")
    return replace(host, path=file.expanduser().absolute())


def _opencode_file() -> Path:
    folder = _folder("XDG_CONFIG_HOME", Path.home() / ".config") / "opencode"
    commented = folder / "opencode.jsonc"
    return commented if commented.exists() else folder / "opencode.json"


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
