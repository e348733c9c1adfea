"""Which of our tools an agent program may call without asking its user.

Run headless, such a program has nobody to ask, and refuses the call. So the tools that drive a run are allowed in
advance. `approve` never is: it gives the user's consent to what a run would change in the world.
"""

from dataclasses import dataclass

from roma_server.cli.install.config import Config
from roma_server.cli.install.entries import NAME
from roma_server.cli.install.hosts import HostSettings
from roma_server.contract.verbs import VERBS

_GEMINI_RULES = [
    {"mcpName": NAME, "toolName": "*", "decision": "allow", "priority": 100},
    {"mcpName": NAME, "toolName": "approve", "decision": "ask_user", "priority": 101},
]


@dataclass(frozen=True)
class Permissions:
    note: str = ""
    """What the user must be told."""
    other_file: Config | None = None
    """A second file that has changes to save."""


def set_permissions(config: Config, host: HostSettings, *, allow: bool, other_files: bool) -> Permissions:
    """`other_files` says whether any file but `config` may be changed. A rule that the user wrote always stands."""
    if host.name == "opencode":
        _make_opencode_ask(config, ["approve"] if allow else list(VERBS))
    elif allow and host.name == "codex":
        return _allow_in_codex(config, host)
    elif allow and other_files and host.permissions_path:
        rules = Config(host.permissions_path, toml=host.permissions_path.suffix == ".toml")
        if host.name == "gemini":
            rules.assign_default(("rule",), _GEMINI_RULES)
        else:
            rules.extend(("permissions", "allow"), [f"mcp__{NAME}__{tool}" for tool in VERBS if tool != "approve"])
        if rules.changed:
            return Permissions(_note(host, rules), other_file=rules)
    return Permissions()


def _allow_in_codex(config: Config, host: HostSettings) -> Permissions:
    entry = (host.servers_key, NAME)
    if config.table(*entry).keys() & {"default_tools_approval_mode", "tools"}:
        return Permissions()
    config.assign((*entry, "default_tools_approval_mode"), "approve")
    config.assign((*entry, "tools", "approve", "approval_mode"), "prompt")
    return Permissions(_note(host, config))


def _make_opencode_ask(config: Config, tools: list[str]) -> None:
    """OpenCode allows every tool unless told otherwise."""
    if isinstance(rule := config.values.get("permission"), str):  # One word for all tools.
        if rule != "allow":
            return
        config.assign(("permission",), {"*": rule})
    for tool in tools:
        config.assign_default(("permission", f"{NAME}_{tool}"), "ask")


def _note(host: HostSettings, rules: Config) -> str:
    return (
        f"{host.title} may now call every tool of {NAME!r} but approve without asking you. With those it can spend "
        f"on your models and use your toolkits. To be asked, take those rules out of {rules.path}."
    )
