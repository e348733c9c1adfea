"""Our entry in a host's list of servers, and the host's other servers in ours."""

import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from roma_engine import RomaError
from roma_server.cli.install.config import Config
from roma_server.cli.install.hosts import Place
from roma_server.config.settings import home
from roma_toolkits.mcp_client.config import parse_entry, read_entries

NAME = "roma"
_OUR_WORD = re.compile(
    r"(.*[/\\](bin|Scripts)[/\\])?roma[-_](mcp|server)(\.\w+|[\[@=:].*)?"  # A program, package, module or image.
    r"|git\+.*/roma-mcp\b.*|.*roma_mcp-[^/\\]*\.whl"
    r"|https?://(localhost|127\.0\.0\.1|\[::1\]):8765/mcp/?",
    re.IGNORECASE,
)
_CODEX_KEYS = {
    "http_headers": "headers",
    "enabled_tools": "include",
    "disabled_tools": "exclude",
    "startup_timeout_sec": "start_seconds",
    "tool_timeout_sec": "timeout_seconds",
}


def register(config: Config, place: Place) -> None:
    """Set only what starts this installation, so that keys and options that the user added to the entry stay."""
    entry = (place.key, NAME)
    if config.table(*entry).keys() & {"url", "serverUrl"}:
        raise RomaError(f"{config.path} already has a remote server named {NAME!r}. Rename or remove it first.")
    if place.typed:
        config.assign((*entry, "type"), "stdio")
    program = shutil.which("roma-mcp", path=sysconfig.get_path("scripts"))
    if program and not Path(program).is_absolute():  # Windows also looks in the working directory.
        program = None
    config.assign((*entry, "command"), program or sys.executable)
    config.assign((*entry, "args"), [] if program else ["-P", "-m", "roma_server"])
    if os.environ.get("ROMA_HOME"):
        config.assign((*entry, "env", "ROMA_HOME"), str(home()))


def import_servers(theirs: Config, place: Place, ours: Config) -> Iterator[str]:
    """Add the host's servers to our mcp.json, and say what became of each."""
    present = read_entries(home())
    nest = ("mcp",) if isinstance(ours.values.get("mcp"), dict) and "mcp" not in present else ()
    keys = [(*nest, key) for key in ("mcpServers", "servers") if key in ours.table(*nest)]
    table = keys[0] if keys else nest if present else (*nest, "mcpServers")
    for name, entry in theirs.table(place.key).items():
        if name == NAME:
            continue
        if not isinstance(entry, dict):
            yield f"Left out {name}: it is not a server's entry."
        elif _is_us(entry):
            yield f"Left out {name}: it is roma-mcp itself."
        elif name in present:
            yield f"Left out {name}: {ours.path} has a server of that name."
        else:
            entry = _from_codex(entry) if place.toml else entry
            ours.assign((*table, name), entry)
            try:
                yield f"Imported {name}{'' if parse_entry(name, entry, home()) else ', which is disabled'}."
            except RomaError as error:
                yield f"Imported {name}, but it needs mending. {error}"


def _is_us(entry: dict[str, Any]) -> bool:
    command, arguments = str(entry.get("command") or ""), entry.get("args")
    words = [command, re.split(r"[/\\]", command)[-1], *command.split(), str(entry.get("url"))]
    words += map(str, arguments) if isinstance(arguments, list) else ()
    return any(_OUR_WORD.fullmatch(word) or _is_our_script(word) for word in words)


def _is_our_script(word: str) -> bool:
    checkout = word.removesuffix("scripts/run")
    return checkout != word and os.path.isdir(os.path.join(os.path.expanduser(checkout), "server", "roma_server"))


def _from_codex(entry: dict[str, Any]) -> dict[str, Any]:
    """Codex names the variables that hold secrets in keys of its own, where mcp.json writes ${NAME}."""
    entry = {_CODEX_KEYS.get(key, key): value for key, value in entry.items()}
    try:
        names = [each["name"] if isinstance(each, dict) else each for each in entry.pop("env_vars", ())]
        env = {name: f"${{{name}:-}}" for name in names}
        headers = {header: f"${{{name}}}" for header, name in entry.pop("env_http_headers", {}).items()}
        if name := entry.pop("bearer_token_env_var", None):
            headers["Authorization"] = f"Bearer ${{{name}}}"
        return entry | {key: more | entry.get(key, {}) for key, more in (("env", env), ("headers", headers)) if more}
    except (TypeError, AttributeError, KeyError):
        raise RomaError("A server's env, env_vars or headers are not as Codex writes them. Mend them first.") from None
