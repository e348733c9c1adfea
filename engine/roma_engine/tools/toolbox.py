"""All toolkits as one run sees them: safe names, who gets which tools, a catalogue, and search."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from hashlib import sha256

import anyio

from roma_engine.errors import ToolError, unknown
from roma_engine.models.protocol import ToolSpec, signature
from roma_engine.text.schemas import simplify
from roma_engine.text.strings import defuse, shorten
from roma_engine.tools.protocol import Tool, Toolkit
from roma_engine.values.tasks import Kind

LONGEST_NAME = 64  # What providers accept.
CATALOGUE_CHARACTERS = 5000
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_]+")


def qualify(toolkit: str, tool: str) -> str:
    """`toolkit__tool`, or, where that is not a safe and unambiguous name, one that ends in its digest."""
    name = f"{toolkit}__{tool}"
    if re.fullmatch(rf"[A-Za-z0-9_-]{{1,{LONGEST_NAME}}}", name) and name.index("__") == len(toolkit):
        return name
    digest = sha256(f"{toolkit}\n{tool}".encode()).hexdigest()[:8]
    return f"{_plain(toolkit)}__{re.sub(r'[^A-Za-z0-9_-]', '_', tool)}"[: LONGEST_NAME - 9] + f"_{digest}"


def _plain(toolkit: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", toolkit)[:30]


class Toolbox:
    def __init__(self, toolkits: Mapping[str, Toolkit]) -> None:
        self.toolkits = toolkits
        self.problems: dict[str, str] = {}
        """Why each unusable toolkit is so."""
        self._tools: dict[str, dict[str, Tool]] = {}
        self._specs: dict[str, ToolSpec] = {}

    async def _load(self, names: Collection[str]) -> None:
        async def load(name: str) -> None:
            try:
                self._tools[name] = {qualify(name, tool.name): tool for tool in await self.toolkits[name].tools()}
                self.problems.pop(name, None)
            except ToolError as error:
                self.problems[name] = str(error)

        if missing := [name for name in names if name not in self._tools]:
            async with anyio.create_task_group() as tasks:
                for name in missing:
                    tasks.start_soon(load, name)

    def owners(self, executor: str) -> list[str]:
        """The toolkits that an executor's name may belong to."""
        return [
            name
            for name in self.toolkits
            if executor == name or executor.startswith((f"{name}__", f"{_plain(name)}__"))
        ]

    async def find(self, executor: str) -> dict[str, Tool]:
        """The tools that a toolkit's or tool's name stands for."""
        await self._load(owners := self.owners(executor))
        return {
            name: tool
            for owner in owners
            for name, tool in self._tools.get(owner, {}).items()
            if executor in (owner, name, f"{owner}__{tool.name}")
        }

    async def select(self, executors: Sequence[str], kind: Kind | None = None) -> dict[str, Tool]:
        """The tools of the named executors; with none named, all that suit a kind of leaf."""
        if executors:
            return {name: tool for executor in executors for name, tool in (await self.find(executor)).items()}
        await self._load(self.toolkits)
        everything = (item for owner in self.toolkits for item in self._tools.get(owner, {}).items())
        return {name: tool for name, tool in everything if kind is None or kind in tool.kinds}

    def outage(self, executor: str) -> str | None:
        return next(
            (
                f"{name} is unavailable: {self.problems[name]}"
                for name in self.owners(executor)
                if name in self.problems
            ),
            None,
        )

    def complaint(self, executor: str) -> str:
        """Why `find` found nothing."""
        known = [*self.toolkits, *(name for tools in self._tools.values() for name in tools)]
        return self.outage(executor) or unknown("executor", executor, known)

    def spec(self, name: str, tool: Tool) -> ToolSpec:
        if name not in self._specs:
            description = defuse(shorten(tool.description, 2000))
            self._specs[name] = ToolSpec(name=name, description=description, parameters=simplify(tool.parameters))
        return self._specs[name]

    async def catalogue(self, executors: Sequence[str], goal: str) -> str:
        """A line a toolkit, for the planner: with its tools' parameters, or their names, or the likeliest names."""
        allowed = await self.select(executors)
        kits = {owner: [name for name in self._tools.get(owner, ()) if name in allowed] for owner in self.toolkits}
        kits = {owner: names for owner, names in kits.items() if names}
        room = CATALOGUE_CHARACTERS // max(len(kits), 1)
        lines = []
        for owner, names in kits.items():
            line = f"{owner}: {shorten(self.toolkits[owner].description, min(200, room // 3))} Tools: "
            listing = ", ".join(f"{name}({signature(self.spec(name, allowed[name]).parameters)})" for name in names)
            if len(line + listing) > room:
                likeliest = search({name: allowed[name] for name in names}, goal, len(names))
                listing = ", ".join(dict.fromkeys([*likeliest, *names]))
            if len(line + listing) > room:
                listing = f"{listing[: max(room - len(line), 0)].rpartition(', ')[0]} ({len(names)} in all)"
            lines.append(line + listing)
        if self.problems and not executors:
            lines.append(f"Unavailable now: {', '.join(self.problems)}")
        return "\n".join(lines)


def search(tools: Mapping[str, Tool], query: str, limit: int) -> list[str]:
    """The tools that share the rarest words with the query, best first. A word of the name counts triple."""
    wanted = _words(query[:2000])
    found = {name: (_words(name) & wanted, _words(tool.description) & wanted) for name, tool in tools.items()}
    spread = Counter(word for in_name, in_text in found.values() for word in in_name | in_text)
    scores = {
        name: sum(math.log(1 + len(tools) / spread[word]) * (3 if word in in_name else 1) for word in in_name | in_text)
        for name, (in_name, in_text) in found.items()
    }
    return sorted((name for name in scores if scores[name]), key=lambda name: -scores[name])[:limit]


def _words(text: str) -> set[str]:
    return {word.lower().removesuffix("s") for word in _WORD.findall(text)}
