"""One tool call as steps of the journal: consent, the call, and a person's word before any repeat."""

import json
import logging
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Any

import anyio
from pydantic import JsonValue, RootModel

from roma_engine.activity import Fork
from roma_engine.budget import WORKING_SHARE
from roma_engine.errors import Failure, Interruption, OutcomeUnknown, StoreError, ToolError, first_cause, unknown
from roma_engine.journal import dump
from roma_engine.models.protocol import Reply
from roma_engine.replies import violation
from roma_engine.run import Place, trace_ids
from roma_engine.storage.records import Step
from roma_engine.storage.store import Fenced
from roma_engine.tasks import Approval, Decision, Source
from roma_engine.text import scrub, shorten
from roma_engine.tools import Tool, ToolResult

PREVIEW_CHARACTERS = 8000  # The most of one result that a prompt holds.
Handle = RootModel[JsonValue]
log = logging.getLogger(__name__)


class Outcome(ToolResult):
    unknown: bool = False
    refused: bool = False
    reused: bool = False


async def use_tool(at: Place, name: str, arguments: dict[str, Any] | str, allowed: Mapping[str, Tool]) -> Outcome:
    """Call one of the `allowed` tools. Whatever goes wrong comes back as a result that says so."""
    tool, recorded = allowed.get(name), at.run.journal.recorded
    request = Approval(
        kind="tool", goal=at.task.goal, tool=name, arguments=arguments if isinstance(arguments, dict) else {}
    )
    problem = None if at.run.journal.done(at.id) else _problem(name, arguments, allowed)
    feedback = ""
    if (at / "consent").id in recorded or (tool and tool.needs_approval and not problem and at.id not in recorded):
        decision = await (at / "consent").ask(request)
        if decision.decision != "approve":
            return _refusal("A person refused this call, so it was not made.", decision)
        feedback = decision.feedback

    async def attempt(here: Place, step: Step) -> Outcome:
        step.inputs = dump({"tool": name, "arguments": arguments})
        if step.id in recorded and (here / "handle").id not in recorded and (not tool or tool.effects == "outside"):
            return Outcome(text="The run stopped while this call was in flight.", is_error=True, unknown=True)
        if mistake := problem or (None if tool else _problem(name, arguments, allowed)):
            return Outcome(text=mistake, is_error=True)
        return await _reuse_or_call(here, step, name, request.arguments or {}, allowed)

    for number in count(1):
        here = at if number == 1 else at / f"again{number}"
        outcome = await here.step("tool", Outcome, lambda step, here=here: attempt(here, step))  # type: ignore[misc]
        if not outcome.unknown:
            break
        note = f"{outcome.text} It may or may not have taken effect: check, and approve only to make it again."
        decision = await (here / "retry").ask(request.model_copy(update={"kind": "retry", "note": note}))
        if decision.decision != "approve":
            return _refusal("It is unknown whether this call took effect. A person chose not to repeat it.", decision)
    if feedback:
        outcome.text = f"(The person who approved this call says: {feedback})\n{outcome.text}"
    return outcome


def _refusal(text: str, decision: Decision) -> Outcome:
    return Outcome(
        text=f"{text} They say: {decision.feedback}" if decision.feedback else text, is_error=True, refused=True
    )


def _problem(name: str, arguments: dict[str, Any] | str, allowed: Mapping[str, Tool]) -> str | None:
    if name not in allowed:
        return unknown("tool", name, allowed)
    if isinstance(arguments, str):
        return f"Wrong arguments: they must be one JSON object, not {shorten(arguments, 200)!r}."
    if allowed[name].needs_approval or allowed[name].effects == "outside":  # Spare people a call that cannot work.
        try:
            return f"Wrong arguments {problem}" if (problem := violation(arguments, allowed[name].parameters)) else None
        except Exception:  # A server's schema may be nonsense in any way. The server will judge the call itself.
            return None
    return None


async def _reuse_or_call(
    at: Place, step: Step, name: str, arguments: dict[str, Any], allowed: Mapping[str, Tool]
) -> Outcome:
    run = at.run
    if not run.spec.reuse_calls or allowed[name].effects != "none":
        outcome = await _call(at, step, name, arguments, allowed)
        run.reusable.clear()  # What was read before a change may be out of date after it.
        return outcome
    lock, kept = run.reusable.setdefault(call_key(name, arguments), (anyio.Lock(), []))
    async with lock:
        if kept:
            return Outcome.model_validate({**dict(kept[0]), "reused": True, "usage": None})
        if not (outcome := await _call(at, step, name, arguments, allowed)).is_error:
            kept.append(outcome.model_copy())
        return outcome


def call_key(name: str, arguments: object) -> str:
    return sha256(json.dumps([name, arguments], sort_keys=True).encode()).hexdigest()[:12]


async def _call(at: Place, step: Step, name: str, arguments: dict[str, Any], allowed: Mapping[str, Tool]) -> Outcome:
    run, tool = at.run, allowed[name]
    free = await run.services.tool_slots.take(run.id, at.task.rank, run.limits.max_concurrency)
    try:
        with run.clock.limit():
            others = {other: tool for other, tool in allowed.items() if other != name}
            context = Context(at, step, others, free, await run.budget.used())
            await run.journal.begin(step, durably=tool.effects == "outside")
            result = await _guarded(name, tool, arguments, context)
    finally:
        free()
    outcome = Outcome.model_validate(scrub(result.model_dump(), run.secrets))
    for source in outcome.sources:
        source.node_id = at.task.id
    if outcome.usage:
        step.usage = outcome.usage
        await run.budget.charge(outcome.usage)
    return outcome


async def _guarded(name: str, tool: Tool, arguments: dict[str, Any], context: "Context") -> ToolResult:
    try:
        result = await tool.call(arguments, context)
        if context.tabulate and not result.is_error and len(result.text) > PREVIEW_CHARACTERS:
            stem = f"{re.sub(r'[^a-z0-9]+', '_', name.lower())[:40]}_{call_key(name, arguments)[:6]}"
            result = await context.tabulate(result, stem, context)
        return result
    except Exception as caught:  # A toolkit's bug must cost one call, not the run.
        error = first_cause(caught)
        if isinstance(error, Failure | Interruption | StoreError | Fenced):
            raise error from None
        if not isinstance(error, ToolError):
            log.warning("The tool %s raised %s.", name, type(error).__name__)
        text = str(error) if isinstance(error, ToolError) else f"{name} failed: {type(error).__name__}: {error}"
        return Outcome(
            text=text, is_error=True, unknown=isinstance(error, OutcomeUnknown) and tool.effects == "outside"
        )


class Context:
    """The ToolContext of one call."""

    def __init__(
        self, at: Place, step: Step, tools: Mapping[str, Tool], free_slot: Callable[[], None], used: tuple[float, float]
    ) -> None:
        run = self._run = at.run
        self._at, self._step, self._free_slot = at, step, free_slot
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
        saved = (at / "handle").recorded(Handle)
        self.handle: JsonValue = saved.root if saved else None

    async def save_handle(self, handle: JsonValue) -> None:
        async def save(step: Step) -> Handle:
            step.inputs = self._step.inputs
            return Handle(handle)

        self.handle = (await (self._at / "handle").step("handle", Handle, save)).root

    async def write(self, name: str, content: bytes) -> str:
        return await self._run.workspace.write(self._step, name, content)

    async def delete(self, name: str) -> None:
        await self._run.workspace.delete(self._step, name)

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        # A program's calls may overlap, so their order is no key. What was asked, and how often, is.
        key = call_key(name, arguments)
        self._calls[key] += 1
        with self._branch():
            return await use_tool(self._at / f"call-{key}-{self._calls[key]}", name, scrub(arguments), self.tools)

    async def ask(self, name: str, approval: Approval) -> Decision:
        approval = Approval.model_validate(scrub(approval.model_dump(), self._run.secrets))
        with self._branch():
            return await self._inner(name).ask(approval, keeps_run=self.handle is None)

    async def ask_host(self, name: str, role: str, prompt: str) -> tuple[str, list[Source]]:
        async def prepare(step: Step) -> None:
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
