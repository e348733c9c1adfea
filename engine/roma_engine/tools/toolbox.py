"""All toolkits as one run sees them: safe names, who gets which tools, and a catalogue for the planner."""

import re
from collections.abc import Collection, Mapping, Sequence
from hashlib import sha256
from typing import Any

import anyio

from roma_engine.errors import ToolError, unknown
from roma_engine.models.protocol import ToolSpec, signature
from roma_engine.text.strings import defuse, shorten
from roma_engine.text.tool_schemas import expand_parameters
from roma_engine.tools import search
from roma_engine.tools.agent import Agent
from roma_engine.tools.protocol import Tool, Toolkit
from roma_engine.values.tasks import Kind

LONGEST_NAME = 64  # What providers accept.
LONGEST_PREFIX = 30
LONGEST_DESCRIPTION = 2000
CATALOGUE_CHARACTERS = 5000
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")


def qualify(toolkit: str, tool: str) -> str:
    """`toolkit__tool`, or, where that is not a safe and unambiguous name, one that ends in its digest."""
    name = f"{toolkit}__{tool}"
    if len(name) <= LONGEST_NAME and not _UNSAFE.search(name) and name.index("__") == len(toolkit):
        return name
    suffix = "_" + sha256(f"{toolkit}\n{tool}".encode()).hexdigest()[:8]
    safe = f"{_safe_prefix(toolkit)}__{_UNSAFE.sub('_', tool)}"
    return safe[: LONGEST_NAME - len(suffix)] + suffix


def _safe_prefix(toolkit: str) -> str:
    return _UNSAFE.sub("_", toolkit)[:LONGEST_PREFIX]


class Toolbox:
    """An executor is the name of a toolkit, or of one tool.

    When a toolkit's tools change, later selections see that. A selection already made keeps its tools and their specs.
    """

    def __init__(self, toolkits: Mapping[str, Toolkit]) -> None:
        self.toolkits = toolkits
        self.problems: dict[str, str] = {}
        """Why each unusable toolkit is so."""
        self._tools: dict[str, dict[str, Tool]] = {}
        """By toolkit, and then by qualified name."""
        self._revisions: dict[str, int] = {}
        """Of each toolkit, when its tools were read."""
        self._specs: dict[tuple[str, str, str], ToolSpec] = {}

    def owners(self, executor: str) -> list[str]:
        """The toolkits that an executor's name may belong to."""
        return [
            name
            for name in self.toolkits
            if executor == name or executor.startswith((f"{name}__", f"{_safe_prefix(name)}__"))
        ]

    async def find(self, executor: str) -> dict[str, Tool]:
        """The tools that an executor stands for."""
        owners = self.owners(executor)
        await self._load(owners)
        found = {}
        for owner in owners:
            for name, tool in self._tools.get(owner, {}).items():
                if executor in (owner, name, f"{owner}__{tool.name}"):
                    found[name] = tool
        return found

    async def select(self, executors: Sequence[str], kind: Kind | None = None) -> dict[str, Tool]:
        """The tools of the named executors; with none named, all that suit a kind of leaf."""
        selected: dict[str, Tool] = {}
        if executors:
            for executor in executors:
                selected |= await self.find(executor)
            return selected
        await self._load(self.toolkits)
        for owner in self.toolkits:
            for name, tool in self._tools.get(owner, {}).items():
                if kind is None or kind in tool.kinds:
                    selected[name] = tool
        return selected

    def is_agent(self, executor: str) -> bool:
        return isinstance(self.toolkits.get(executor), Agent)

    def outage(self, executor: str) -> str | None:
        """Why an executor that exists cannot be used."""
        for name in self.owners(executor):
            if name in self.problems:
                return f"{name} is unavailable: {self.problems[name]}"
            for tool, reason in self.toolkits[name].dropped.items():
                if executor in (qualify(name, tool), f"{name}__{tool}"):
                    return f"{executor} is unavailable: {reason}"
        return None

    def complaint(self, executor: str) -> str:
        """Why `find` found nothing."""
        known = [*self.toolkits, *(name for tools in self._tools.values() for name in tools)]
        if executor in self.toolkits and self.toolkits[executor].dropped and executor not in self.problems:
            reasons = " ".join(f"{tool}: {reason}" for tool, reason in self.toolkits[executor].dropped.items())
            return shorten(f"{executor} has no usable tool. {reasons}", LONGEST_DESCRIPTION)
        return self.outage(executor) or unknown("executor", executor, known)

    def spec(self, name: str, tool: Tool) -> ToolSpec:
        key = (name, tool.description, repr(tool.parameters))
        if key not in self._specs:
            description = defuse(shorten(tool.description, LONGEST_DESCRIPTION))
            parameters = expand_parameters(_without_null_defaults(tool.parameters))
            self._specs[key] = ToolSpec(name=name, description=description, parameters=parameters)
        return self._specs[key]

    async def catalogue(self, executors: Sequence[str], goal: str) -> str:
        """A line a toolkit, for the planner."""
        allowed = await self.select(executors)
        by_toolkit = {}
        for owner in self.toolkits:
            tools = {name: tool for name, tool in self._tools.get(owner, {}).items() if name in allowed}
            if tools:
                by_toolkit[owner] = tools
        room = CATALOGUE_CHARACTERS // max(len(by_toolkit), 1)
        lines = []
        for owner, tools in by_toolkit.items():
            start = f"{owner}: {shorten(self.toolkits[owner].description, min(200, room // 3))} Tools: "
            lines.append(start + self._listing(tools, goal, room - len(start)))
        for name, toolkit in self.toolkits.items():
            if self.is_agent(name) and name not in self.problems and not executors:
                lines.append(f"{name}: {shorten(toolkit.description, 300)}")
        if self.problems and not executors:
            lines.append(f"Unavailable now: {', '.join(self.problems)}")
        return "\n".join(lines)

    def _listing(self, tools: Mapping[str, Tool], goal: str, room: int) -> str:
        """The fullest that fits: the tools with their parameters, their names, or the likeliest names."""
        listing = ", ".join(f"{name}({signature(self.spec(name, tool).parameters)})" for name, tool in tools.items())
        if len(listing) <= room:
            return listing
        listing = ", ".join(dict.fromkeys([*search.rank(tools, goal, len(tools)), *tools]))
        if len(listing) <= room:
            return listing
        whole_names = listing[: max(room, 0)].rpartition(", ")[0]
        return f"{whole_names} ({len(tools)} in all)"

    async def _load(self, names: Collection[str]) -> None:
        stale = [name for name in names if self._revisions.get(name) != self.toolkits[name].revision]
        if stale:
            async with anyio.create_task_group() as tasks:
                for name in stale:
                    tasks.start_soon(self._read, name)

    async def _read(self, name: str) -> None:
        toolkit = self.toolkits[name]
        revision = toolkit.revision  # Taken first, so that a change during the reading is not missed.
        try:
            self._tools[name] = {qualify(name, tool.name): tool for tool in await toolkit.tools()}
        except ToolError as error:
            if name not in self._tools:
                self.problems[name] = str(error)
                return
            # The tools that it had stay on offer, and a call to one says what is wrong.
        self._revisions[name] = revision
        self.problems.pop(name, None)


def _without_null_defaults(parameters: dict[str, Any]) -> dict[str, Any]:
    """Show a Python function's `x: int | None = None` as a plain optional integer, which every provider takes."""
    if not isinstance(parameters.get("properties"), dict):
        return parameters
    properties = dict(parameters["properties"])
    for name, schema in properties.items():
        match schema:
            case {"default": None, "anyOf": [*choices, {"type": "null"}]}:
                properties[name] = {**schema, "anyOf": choices}
    return {**parameters, "properties": properties}
