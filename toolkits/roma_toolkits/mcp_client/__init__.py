"""Other MCP servers as toolkits. The MCP SDK is slow to import, so it loads only when there is a server to use."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from anyio.abc import TaskGroup

from roma_engine import RomaError, Tool, ToolError, Toolkit
from roma_toolkits.mcp_client.config import FILE, Policy, parse_entry, read_entries

__all__ = ["Policy", "load_servers", "login"]


class Unusable(Toolkit):
    """Stands for a server that cannot be tried, so that its fault is reported where its tools would be."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, "An MCP server that is not set up rightly.")
        self._reason = reason

    async def tools(self) -> Sequence[Tool]:
        raise ToolError(self._reason)


def load_servers(
    home: Path, policies: Mapping[str, Policy], tasks: TaskGroup, earlier: Sequence[Toolkit] = ()
) -> list[Toolkit]:
    """A toolkit for each server in the home's mcp.json. Nothing starts, and no fault is raised, before first use.

    An `earlier` one whose entry has not changed is kept, with its process and whatever state that holds.
    """
    try:
        written = read_entries(home)
    except RomaError as error:
        return [Unusable(FILE, str(error))]
    toolkits: list[Toolkit] = []
    for name, value in written.items():
        try:
            entry = parse_entry(name, value, home, policies.get(name))
        except RomaError as error:
            toolkits.append(Unusable(name, str(error)))
            continue
        if entry:
            from roma_toolkits.mcp_client.toolkit import Server

            same = (kit for kit in earlier if isinstance(kit, Server) and kit.entry == entry)
            toolkits.append(next(same, None) or Server(entry, tasks))
    return toolkits + [
        Unusable(name, f"roma.toml has [servers.{name}], but {_not_listed(name, written)} Rename or remove the table.")
        for name in policies
        if name not in written
    ]


async def login(home: Path, name: str, show: Callable[[str], None]) -> None:
    """Sign in to a server with OAuth. `show` is given a line of text with the address for the user to open."""
    from roma_toolkits.mcp_client.session.oauth import authorize

    written = read_entries(home)
    if name not in written:
        raise RomaError(_not_listed(name, written))
    entry = parse_entry(name, written[name], home)
    if entry is None:
        raise RomaError(f"The server {name!r} is disabled in {FILE}. Enable it first.")
    await authorize(entry, show)


def _not_listed(name: str, written: Mapping[str, object]) -> str:
    return f"{FILE} has no server {name!r} (it has: {', '.join(written) or 'none'})."
