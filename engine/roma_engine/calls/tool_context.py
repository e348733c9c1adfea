"""What a running tool can do to its run: write files, call other tools, ask, and count work done elsewhere."""

import json
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Any

import anyio
from pydantic import JsonValue, RootModel

from roma_engine.models.protocol import Reply
from roma_engine.runtime.activity import Fork
from roma_engine.runtime.budget import WORKING_SHARE, passed
from roma_engine.runtime.journal import Output, dump
from roma_engine.runtime.run import Place, trace_ids
from roma_engine.storage.records import Step
from roma_engine.text.strings import scrub
from roma_engine.tools.protocol import Tool, ToolResult
from roma_engine.values.tasks import Approval, Decision, Gap, Source, Usage

Value = RootModel[JsonValue]
UseTool = Callable[[Place, str, dict[str, Any], Mapping[str, Tool]], Awaitable[ToolResult]]


def call_key(name: str, arguments: object) -> str:
    return sha256(json.dumps([name, arguments], sort_keys=True).encode()).hexdigest()[:12]


class Context:
    """The ToolContext of one call."""

    def __init__(
        self,
        at: Place,
        step: Step,
        tools: Mapping[str, Tool],
        free_slot: Callable[[], None],
        used: tuple[float, float],
        use_tool: UseTool,
    ) -> None:
        run = self._run = at.run
        self._at, self._step, self._free_slot, self._use_tool = at, step, free_slot, use_tool
        self._fork = Fork(run.activity)
        self._calls: Counter[str] = Counter()
        self.id, self.tools, self.state, self.depth = f"{run.id}/{at.id}", tools, run.state, run.spec.chain_depth
        self.folder: Path = run.workspace.folder
        self.tabulate = run.services.tabulate
        self.traceparent = "00-{}-{}-01".format(*trace_ids(run.id, run.spec, at.id))
        self.remaining = {
            "max_tokens": max(int(run.limits.max_tokens * WORKING_SHARE - used[0]), 0),
            "max_cost_usd": max(run.limits.max_cost_usd * WORKING_SHARE - used[1], 0),
            "max_seconds": max(run.clock.left(), 0),
        }
        self._handles, handle = _latest(at, "handle", Value)
        self.handle: JsonValue = handle.root if handle else None
        self._reports, spent = _latest(_numbered(at, "handle", self._handles), "spent", Usage)
        self._spent = spent or Usage()

    async def save_handle(self, handle: JsonValue) -> None:
        async def save(step: Step) -> Value:
            step.inputs = self._step.inputs
            return Value(handle)

        self._handles, self._reports, self._spent = self._handles + 1, 0, Usage()
        self.handle = (await _numbered(self._at, "handle", self._handles).step("handle", Value, save)).root

    async def spend(self, total: Usage) -> Gap | None:
        run = self._run

        async def count_rise(step: Step) -> Usage:
            step.usage = Usage(**{name: max(amount - getattr(self._spent, name), 0) for name, amount in total})
            run.budget.spent.add(step.usage)
            return total

        if total != self._spent:
            self._reports += 1
            place = _numbered(_numbered(self._at, "handle", self._handles), "spent", self._reports)
            self._spent = await place.step("spent", Usage, count_rise)
        limit = passed(run.limits, (await run.services.store.run(run.id)).usage)  # Other workers' spending too.
        return self._at.task.gap(limit.code, str(limit)) if limit else None

    async def write(self, name: str, content: bytes) -> str:
        return await self._run.workspace.write(self._step, name, content)

    async def delete(self, name: str) -> None:
        await self._run.workspace.delete(self._step, name)

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        # A program's calls may overlap, so their order is no key. What was asked, and how often, is.
        key = call_key(name, arguments)
        self._calls[key] += 1
        with self._branch():
            return await self._use_tool(self._at / f"call-{key}-{self._calls[key]}", name, scrub(arguments), self.tools)

    async def once(self, name: str, action: Callable[[], Awaitable[JsonValue]]) -> JsonValue:
        async def act(step: Step) -> Value:
            outer, self._step = self._step, step
            try:
                return Value(await action())
            finally:
                self._step = outer

        return (await (self._at / f"once-{name}").step("checkpoint", Value, act)).root

    async def version(self, name: str, digest: str) -> bytes | None:
        workspace = self._run.workspace
        if await self._run.services.store.has_file_version(self._run.id, digest):
            return await workspace.blobs.get(self._run.id, digest)
        path = anyio.Path(workspace.path(name))  # A person put it there, or a step that a rerun has dropped.
        return await path.read_bytes() if await path.is_file() else None

    async def ask(self, name: str, approval: Approval) -> Decision:
        approval = Approval.model_validate(scrub(approval.model_dump(), self._run.secrets))
        with self._branch():
            return await self._inner(name).ask(approval, keeps_run=self.handle is None)

    async def ask_host(self, name: str, role: str, prompt: str) -> tuple[str, list[Source]]:
        async def prepare(step: Step) -> None:
            self._run.journal.unanswered += 1
            step.model, step.inputs = "host", dump({"prompt": prompt, "role": role})

        with self._branch():
            step = self._inner(name).new_step("relay")
            reply = await self._run.journal.ask(step, Reply, prepare, keeps_run=self.handle is None)
        return reply.text, reply.sources

    def on_close(self, cleanup: Callable[[], Awaitable[None]]) -> None:
        self._run.cleanups.append(cleanup)

    def _inner(self, name: str) -> Place:
        return self._at / f"ask-{call_key(name, None)}"

    @contextmanager
    def _branch(self) -> Iterator[None]:
        self._free_slot()  # A call that waits for others holds no slot.
        self._fork.enter()
        try:
            yield
        finally:
            self._fork.leave()


def _numbered(at: Place, name: str, number: int) -> Place:
    return at / f"{name}{number if number > 1 else ''}"


def _latest(at: Place, name: str, kind: type[Output]) -> tuple[int, Output | None]:
    """How many steps of a numbered series are recorded, and the output of the last."""
    number = next(n for n in count() if not at.run.journal.done(_numbered(at, name, n + 1).id))
    return number, _numbered(at, name, number).recorded(kind) if number else None
