"""The servers of mcp.json as toolkits, kept in step with the file."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakSet

import anyio
from anyio.abc import TaskGroup

from roma_engine import RomaError, Toolkit
from roma_toolkits.mcp_client.config import FILE, Entry, Policy, parse_entry, read_entries
from roma_toolkits.unusable import Unusable

if TYPE_CHECKING:
    from roma_toolkits.mcp_client.toolkit import Server


class Servers:
    """Nothing starts, and no fault is raised, before a server's first use.

    A server whose entry is unchanged keeps its process, and whatever state that holds. One whose entry was changed or
    removed is retired: its process ends as soon as no run uses it.
    """

    def __init__(self, home: Path, tasks: TaskGroup) -> None:
        self._home = home
        self._tasks = tasks
        self._version: object = None
        self._toolkits: list[Toolkit] = []
        self._listed: dict[str, Server] = {}
        self._retired: WeakSet[Server] = WeakSet()
        """Each is forgotten with the last run that holds it."""

    def toolkits(self, policies: Mapping[str, Policy]) -> list[Toolkit]:
        """A toolkit for each server. The file is read again if it, or a policy, has changed."""
        modified = None
        with suppress(OSError):
            modified = (self._home / FILE).stat().st_mtime_ns
        version = (modified, dict(policies))
        if version != self._version:
            self._toolkits = self._load(policies)
            self._version = version
        return self._toolkits

    async def aclose(self) -> None:
        async with anyio.create_task_group() as closing:
            for server in [*self._listed.values(), *self._retired]:
                closing.start_soon(server.aclose)

    def _load(self, policies: Mapping[str, Policy]) -> list[Toolkit]:
        try:
            written = read_entries(self._home)
        except RomaError as error:
            # Nothing is retired, so that a slip while editing the file costs no server its state.
            return [_unusable(FILE, str(error))]

        toolkits: list[Toolkit] = []
        listed: dict[str, Server] = {}
        for name, value in written.items():
            try:
                entry = parse_entry(name, value, self._home, policies.get(name))
            except RomaError as error:
                toolkits.append(_unusable(name, str(error)))
                continue
            if entry:
                listed[name] = self._server(entry)
                toolkits.append(listed[name])

        for name in policies:
            if name not in written:
                reason = f"roma.toml has [servers.{name}], but {_not_listed(name, written)} Rename or remove the table."
                toolkits.append(_unusable(name, reason))

        for name, server in self._listed.items():
            if listed.get(name) is not server:
                server.retire()
                self._retired.add(server)
        self._listed = listed
        return toolkits

    def _server(self, entry: Entry) -> "Server":
        from roma_toolkits.mcp_client.toolkit import Server

        earlier = self._listed.get(entry.name)
        if earlier and earlier.entry == entry:
            return earlier
        return Server(entry, self._tasks)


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


def _unusable(name: str, reason: str) -> Toolkit:
    return Unusable(name, "An MCP server that is not set up rightly.", reason)


def _not_listed(name: str, written: Mapping[str, object]) -> str:
    return f"{FILE} has no server {name!r} (it has: {', '.join(written) or 'none'})."
