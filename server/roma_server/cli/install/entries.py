"""Our entry in a host's list of servers, and the host's other servers in ours."""

import json
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from roma_engine import RomaError
from roma_engine.models.command import NESTING_VARIABLE
from roma_server.cli.install.config import Config
from roma_server.cli.install.hosts import HostSettings
from roma_server.config.settings import home
from roma_toolkits.mcp_client.config import parse_entry, read_entries

NAME = "roma"
CODEX_GRACE_MILLISECONDS = 10_000  # Its first turn waits one second for servers, and we take longer to start.
_OPENCODE_VARIABLE = re.compile(r"\{env:(\w+)\}")
_OUR_WORD = re.compile(
    r"(.*[/\\](bin|Scripts)[/\\])?roma[-_](mcp|server)(\.\w+|[\[@=:].*)?"  # A program, package, module or image.
    r"|git\+.*/roma-mcp\b.*"  # A repository.
    r"|.*roma_mcp-[^/\\]*\.whl"  # A wheel.
    r"|https?://(localhost|127\.0\.0\.1|\[::1\]):8765/mcp/?",  # Our default HTTP address.
    re.IGNORECASE,
)
_CODEX_KEYS = {
    "http_headers": "headers",
    "enabled_tools": "include",
    "disabled_tools": "exclude",
    "startup_timeout_sec": "start_seconds",
    "tool_timeout_sec": "timeout_seconds",
}


def register(config: Config, host: HostSettings) -> None:
    """Set what starts this installation and gets it found, and keep the keys that the user added to the entry."""
    entry = (host.servers_key, NAME)
    if config.table(*entry).keys() & {"url", "serverUrl", "httpUrl"}:
        raise RomaError(f"{config.path} already has a remote server named {NAME!r}. Rename or remove it first.")
    command, *arguments = _our_command_line()
    if host.name == "opencode":
        config.assign((*entry, "type"), "local")
        config.assign((*entry, "command"), [command, *arguments])
        variables_key = "environment"
    else:
        if host.needs_type:
            config.assign((*entry, "type"), "stdio")
        config.assign((*entry, "command"), command)
        config.assign((*entry, "args"), arguments)
        variables_key = "env"

    if host.name == "claude-code":
        config.assign_default((*entry, "alwaysLoad"), True)  # Otherwise its model must search for our tools.
    if host.name == "codex":
        # `required = true` would make it wait too, but then a broken server would stop Codex from starting.
        config.assign_default(("mcp_optional_startup_grace_ms",), CODEX_GRACE_MILLISECONDS)
        config.extend((*entry, "env_vars"), [NESTING_VARIABLE])  # It passes on only the variables that are named.
    if os.environ.get("ROMA_HOME"):
        config.assign((*entry, variables_key, "ROMA_HOME"), str(home()))


def _our_command_line() -> list[str]:
    program = shutil.which("roma-mcp", path=sysconfig.get_path("scripts"))
    if program and Path(program).is_absolute():  # Windows also looks in the working directory.
        return [program]
    return [sys.executable, "-P", "-m", "roma_server"]


def import_servers(theirs: Config, host: HostSettings, ours: Config) -> Iterator[str]:
    """Add the host's servers to our mcp.json, and say what became of each."""
    present = read_entries(home())
    table = _keys_of_server_table(ours, present)
    for name, entry in theirs.table(host.servers_key).items():
        if name == NAME:
            continue
        if host.name == "opencode" and isinstance(entry, dict):
            entry = _from_opencode(entry)
        if not isinstance(entry, dict):
            yield f"Left out {name}: it is not a server's entry."
        elif _is_us(entry):
            yield f"Left out {name}: it is roma-mcp itself."
        elif name in present:
            yield f"Left out {name}: {ours.path} has a server of that name."
        else:
            if host.toml:
                entry = _from_codex(entry)
            ours.assign((*table, name), entry)
            yield _import_note(name, entry)


def _keys_of_server_table(ours: Config, present: Mapping[str, Any]) -> tuple[str, ...]:
    """Where our mcp.json lists its servers. It may be laid out as any host's file is, or have them at the top."""
    outer: tuple[str, ...] = ()
    if isinstance(ours.values.get("mcp"), dict) and "mcp" not in present:
        outer = ("mcp",)
    for key in ("mcpServers", "servers"):
        if key in ours.table(*outer):
            return (*outer, key)
    if present:
        return outer
    return (*outer, "mcpServers")


def _import_note(name: str, entry: dict[str, Any]) -> str:
    try:
        server = parse_entry(name, entry, home())
    except RomaError as error:
        return f"Imported {name}, but it needs mending. {error}"
    return f"Imported {name}." if server else f"Imported {name}, which is disabled."


def _is_us(entry: dict[str, Any]) -> bool:
    """Whether the entry starts roma-mcp under another name. Importing it would make the server call itself."""
    command = str(entry.get("command") or "")
    program_name = re.split(r"[/\\]", command)[-1]
    words = [command, program_name, *command.split(), str(entry.get("url") or entry.get("httpUrl"))]
    if isinstance(entry.get("args"), list):
        words += map(str, entry["args"])
    return any(_OUR_WORD.fullmatch(word) or _is_our_script(word) for word in words)


def _is_our_script(word: str) -> bool:
    checkout = word.removesuffix("scripts/run")
    return checkout != word and os.path.isdir(os.path.join(os.path.expanduser(checkout), "server", "roma_server"))


def _from_opencode(entry: dict[str, Any]) -> dict[str, Any]:
    """OpenCode has types of its own, one list for the command and its arguments, and {env:NAME} for ${NAME}."""
    translated: dict[str, Any] = json.loads(_OPENCODE_VARIABLE.sub(r"${\1:-}", json.dumps(entry)))
    translated.pop("type", None)
    words = translated.get("command")
    if isinstance(words, list) and words:
        translated["command"] = words[0]
        translated["args"] = words[1:]
    return translated


def _from_codex(entry: dict[str, Any]) -> dict[str, Any]:
    """Codex names the variables that hold secrets in keys of its own, where mcp.json writes ${NAME}."""
    entry = {_CODEX_KEYS.get(key, key): value for key, value in entry.items()}
    try:
        env = {}
        for variable in entry.pop("env_vars", ()):
            name = variable["name"] if isinstance(variable, dict) else variable
            env[name] = f"${{{name}:-}}"
        headers = {header: f"${{{name}}}" for header, name in entry.pop("env_http_headers", {}).items()}
        if token_variable := entry.pop("bearer_token_env_var", None):
            headers["Authorization"] = f"Bearer ${{{token_variable}}}"
        if env:
            entry["env"] = env | entry.get("env", {})
        if headers:
            entry["headers"] = headers | entry.get("headers", {})
    except (TypeError, AttributeError, KeyError):
        raise RomaError("A server's env, env_vars or headers are not as Codex writes them. Mend them first.") from None
    return entry
