"""What a running tool can do to its run: write files, ask, and count work done elsewhere.

The ToolContext protocol, in tools/protocol.py, says what each method promises.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Generic, Literal

import anyio
from pydantic import JsonValue, RootModel

from roma_engine.calls import media
from roma_engine.calls.file_writers import name_to_write
from roma_engine.calls.search import search_web
from roma_engine.models.protocol import Reply
from roma_engine.models.provider.media import Order
from roma_engine.runtime.activity import Fork
from roma_engine.runtime.drafts import draft_at
from roma_engine.runtime.journal import Output, dump
from roma_engine.runtime.limits.allowances import Allowance, Stage, spending_by_call
from roma_engine.runtime.limits.budget import NOTHING, Amount, part_of_free, passed
from roma_engine.runtime.run import Place, Run, trace_ids
from roma_engine.storage.records import Step
from roma_engine.support.json_values import call_key
from roma_engine.text.strings import mask, scrub
from roma_engine.values.tasks import Approval, Decision, Gap, Source, Usage

Value = RootModel[JsonValue]
STOP_SECONDS = 5  # For a cluster's database to note that a call has stopped.


class _Series(Generic[Output]):
    """The steps `name`, `name2`, `name3` and so on, below one place."""

    def __init__(self, at: Place, name: str, kind: type[Output]) -> None:
        self._at = at
        self._name = name
        self._length = 0
        while self._place(self._length + 1).is_done:
            self._length += 1
        self.latest: Output | None = self.last_place.recorded(kind)

    def __len__(self) -> int:
        return self._length

    @property
    def last_place(self) -> Place:
        return self._place(self._length)

    async def add(self, action: Callable[[Step], Awaitable[Output]]) -> None:
        self._length += 1
        step = self.last_place.new_step(self._name)
        self.latest = await self._at.run.journal.step_within_call(step, action)

    def _place(self, number: int) -> Place:
        return self._at / (f"{self._name}{number}" if number > 1 else self._name)


def _earlier_spending(run: Run) -> dict[str, Usage]:
    return spending_by_call(run.journal.recorded.values())


class RunAccess:
    """All of one call's ToolContext, except for calling other tools."""

    def __init__(self, at: Place, step: Step, free_slot: Callable[[], None], used: Amount) -> None:
        run = at.run
        trace_id, span_id = trace_ids(run.id, run.spec, at.id)
        self.id = f"{run.id}/{at.id}"
        self.folder = run.workspace.folder
        self.project = [Path(folder) for folder in run.spec.project]
        self.draft = draft_at(at)
        self.state = run.tool_session.state
        self.depth = run.spec.chain_depth
        self.traceparent = f"00-{trace_id}-{span_id}-01"
        self.mask: Callable[[str], str] = partial(mask, tuple(run.secrets))
        self._run = run
        self.remaining = self._as_limits(part_of_free(run.limits, used, 1))
        self._at = at
        self._step = step
        self._free_slot = free_slot
        self._fork = Fork(run.activity)
        self._handles = _Series(at, "handle", Value)
        self._totals = _Series(self._handles.last_place, "spent", Usage)
        """What the work behind the latest handle had spent, each time that it reported."""
        self._allowances = _Series(at, "allowance", Allowance)
        self._spent = run.cached(_earlier_spending).get(at.id, Usage()).model_copy()
        """By the work behind all of this call's handles."""
        self._open_questions = 0

    @property
    def handle(self) -> JsonValue:
        return self._handles.latest.root if self._handles.latest else None

    async def save_handle(self, handle: JsonValue) -> None:
        async def save(step: Step) -> Value:
            step.inputs = self._step.inputs
            return Value(handle)

        await self._handles.add(save)
        self._totals = _Series(self._handles.last_place, "spent", Usage)

    async def reserve(self, *, rest: bool = False) -> None:
        run = self._run
        earlier = self._allowance
        waiting_branches = len(run.journal.awaited)
        if earlier is None:
            await self._grant("share", await run.budget.allot(self._at.id, run.activity.busy + waiting_branches))
        elif rest and earlier.stage == "share":
            await self._grant("rest", await run.budget.allot_rest(self._at.id, 1 + waiting_branches))
        else:
            await self._hold()

    async def release(self) -> None:
        if self._allowance and self._allowance.stage != "released":
            await self._grant("released", NOTHING)

    async def stop_working(self) -> None:
        """The call has ended or is suspended. What it has not released stays held, but nobody should wait for it."""
        with anyio.move_on_after(STOP_SECONDS, shield=True):
            await self._hold(is_working=False)

    @property
    def _allowance(self) -> Allowance | None:
        latest = self._allowances.latest
        return latest if latest and latest.run_id == self._run.id else None

    async def _grant(self, stage: Stage, amount: Amount) -> None:
        allowance = Allowance(
            run_id=self._run.id,
            number=len(self._allowances) + 1,
            stage=stage,
            granted=amount,
            spent_before=Amount(self._spent.tokens, self._spent.cost_usd),
        )

        async def record(step: Step) -> Allowance:
            return allowance

        self._allowances.latest = allowance  # So that `stop_working` finds it if the recording is cancelled.
        await self._allowances.add(record)
        await self._hold()

    async def _hold(self, *, is_working: bool = True) -> None:
        if self._allowance:
            unspent = self._allowance.unspent(self._spent)
            self.remaining = self._as_limits(unspent)
            await self._run.budget.hold(self._at.id, unspent, is_working=is_working and not self._open_questions)

    def _as_limits(self, amount: Amount) -> dict[str, float]:
        seconds = max(self._run.clock.left(), 0)
        return {"max_tokens": int(amount.tokens), "max_cost_usd": amount.cost, "max_seconds": seconds}

    async def spend(self, total: Usage) -> Gap | None:
        run = self._run
        before = self._totals.latest or Usage()

        async def count_rise(step: Step) -> Usage:
            step.usage = Usage(**{name: max(amount - getattr(before, name), 0) for name, amount in total})
            run.budget.count(step.usage)
            self._spent.add(step.usage)
            return total

        if total != before:
            await self._totals.add(count_rise)
            await self._hold()
        stored = await run.store.run(run.id)  # This has other workers' spending too.
        limit = passed(run.limits, stored.usage)
        return self._at.task.gap(limit.code, str(limit)) if limit else None

    async def write(self, name: str, content: bytes) -> str:
        name = await name_to_write(self._at, name, content)
        return await self._run.workspace.write(self._step, name, content)

    async def delete(self, name: str) -> None:
        await self._run.workspace.delete(self._step, name)
        self._run.tool_session.writers.pop(name, None)

    async def once(self, name: str, action: Callable[[], Awaitable[JsonValue]]) -> JsonValue:
        async def act(checkpoint: Step) -> Value:
            outer = self._step
            self._step = checkpoint  # The files that the action writes belong to the checkpoint.
            try:
                return Value(await action())
            finally:
                self._step = outer

        value = await (self._at / f"once-{name}").step("checkpoint", Value, act)
        return value.root

    async def generate(self, kind: Literal["image", "speech"], text: str, *, voice: str = "", form: str = "") -> bytes:
        with self._waiting():  # The request takes a model's slot.
            return await media.generate(self._at, Order(kind, text, voice, form))

    async def version(self, name: str, digest: str) -> bytes | None:
        run = self._run
        if await run.store.has_file_version(run.id, digest):
            return await run.workspace.blobs.get(run.id, digest)
        path = anyio.Path(run.workspace.path(name))  # A person put it there, or a step that a rerun has dropped.
        return await path.read_bytes() if await path.is_file() else None

    async def ask(self, name: str, approval: Approval) -> Decision:
        approval = Approval.model_validate(scrub(approval.model_dump(), self._run.secrets))
        async with self._asking():
            return await self._question(name).ask(approval, keeps_run=self.handle is None)

    async def ask_host(self, name: str, role: str, prompt: str) -> tuple[str, list[Source]]:
        journal = self._run.journal

        async def prepare(step: Step) -> None:
            journal.unanswered += 1
            step.model = "host"
            step.inputs = dump({"prompt": prompt, "role": role})

        async with self._asking():
            step = self._question(name).new_step("relay")
            reply = await journal.ask(step, Reply, prepare, keeps_run=self.handle is None)
        return reply.text, reply.sources

    async def search_web(self, query: str) -> tuple[str, list[Source]]:
        with self._waiting():
            reply = await search_web(self._at / f"search-{call_key(query, None)}", query)
        return reply.text, reply.sources

    def on_close(self, cleanup: Callable[[], Awaitable[None]]) -> None:
        self._run.tool_session.cleanups.append(cleanup)

    def _question(self, name: str) -> Place:
        return self._at / f"ask-{call_key(name, None)}"

    @asynccontextmanager
    async def _asking(self) -> AsyncIterator[None]:
        self._open_questions += 1
        try:
            with self._waiting():
                await self._hold()
                yield
        finally:
            self._open_questions -= 1
        await self._hold()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """One of possibly several things that the tool waits for. A call that waits for others holds no slot."""
        self._free_slot()
        self._fork.enter()
        try:
            yield
        finally:
            self._fork.leave()
