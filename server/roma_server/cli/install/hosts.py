"""Where each host lists its servers, for the whole user and not one project."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Place:
    title: str
    path: Path
    key: str = "mcpServers"
    typed: bool = False
    """Whether an entry says `"type": "stdio"`."""
    toml: bool = False


def place(host: str, platform: str = sys.platform) -> Place:
    user = Path.home()
    applications = {
        "darwin": user / "Library" / "Application Support",
        "win32": _folder("APPDATA", user / "AppData" / "Roaming"),
    }.get(platform, _folder("XDG_CONFIG_HOME", user / ".config"))
    desktop = applications / "Claude"
    if platform == "win32":  # Windows gives the packaged build of Claude Desktop an APPDATA of its own.
        packages = _folder("LOCALAPPDATA", user / "AppData" / "Local") / "Packages"
        desktop = next(packages.glob("Claude_*/LocalCache/Roaming/Claude"), desktop)
    return {
        "claude-desktop": Place("Claude Desktop", desktop / "claude_desktop_config.json"),
        "claude-code": Place("Claude Code", _folder("CLAUDE_CONFIG_DIR", user) / ".claude.json", typed=True),
        "cursor": Place("Cursor", user / ".cursor" / "mcp.json"),
        "vscode": Place("VS Code", applications / "Code" / "User" / "mcp.json", "servers", typed=True),
        "codex": Place("Codex", _folder("CODEX_HOME", user / ".codex") / "config.toml", "mcp_servers", toml=True),
    }[host]


def _folder(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()
