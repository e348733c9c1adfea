"""One tool call as steps of the journal: consent, the call, and a person's word before any repeat."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import anyio

from roma_engine.calls.consent import Outcome, ask_to_repeat, doubtful_calls, refusal
from roma_engine.calls.repeats import Repeats
from roma_engine.calls.tool_context import RunAccess
from roma_engine.errors import (
    DiskFull,
    Failure,
    Interruption,
    OutcomeUnknown,
    StoreError,
    ToolError,
    first_cause,
    unknown,
)
from roma_engine.runtime.activity import Gate
from roma_engine.runtime.journal import dump
from roma_engine.runtime.limits.budget import Amount
from roma_engine.runtime.run import Place
from roma_engine.storage.records import UNKNOWN, Step
from roma_engine.storage.writer import Fenced
from roma_engine.support.json_values import call_key, is_too_deep
from roma_engine.text.strings import scrub, shorten
from roma_engine.text.validation import violation
from roma_engine.tools.protocol import Tool, ToolResult
from roma_engine.values.tasks import Approval, Source

PREVIEW_CHARACTERS = 8000  # The most of one result that a prompt holds.
LARGE_RESULT_CHARACTERS = 200_000  # Masking a longer one on the event loop would hold up other runs.
log = logging.getLogger(__name__)


async def use_tool(
    at: Place, name: str, arguments: dict[str, Any] | str, allowed: Mapping[str, Tool], sources: Sequence[Source] = ()
) -> Outcome:
    """Call one of the `allowed` tools. Whatever goes wrong comes back as a result that says so."""
    return await _ToolCall(at, name, arguments, allowed, sources).make()


class _ToolCall:
    """The tool may be gone after a resume, so the recorded steps decide first, and the tool's settings second."""

    def __init__(
        self,
        at: Place,
        name: str,
        arguments: dict[str, Any] | str,
        allowed: Mapping[str, Tool],
        sources: Sequence[Source],
    ) -> None:
        self._at = at
        self._run = at.run
        self._name = name
        self._sent = arguments
        """As the model sent them, which may be text that is no JSON object."""
        self._arguments = arguments if isinstance(arguments, dict) else {}
        self._allowed = allowed
        self._sources = sources
        self._key = call_key(name, arguments)
        self._request = Approval(kind="tool", goal=at.task.goal, tool=name, arguments=self._arguments)
        self._repeats = Repeats(at, self._request)
        self._feedback = ""
        self._saved_handle = False
        self._earlier_result: Outcome | None = None

    @property
    def _tool(self) -> Tool:
        return self._allowed[self._name]

    async def make(self) -> Outcome:
        at = self._at
        if instead := await self._get_consent():
            return instead
        for number in count(1):
            attempt = at if number == 1 else at / f"again{number}"
            outcome = await attempt.step("tool", Outcome, partial(self._attempt, attempt))
            if not outcome.unknown:
                break
            if refused := await ask_to_repeat(attempt / "retry", self._request, outcome.text):
                return refused
        if outcome.held_back:
            self._repeats.note_held_back()
        if feedback := self._feedback or self._repeats.feedback:
            outcome.text = f"(The person who approved this call says: {feedback})\n{outcome.text}"
        return outcome

    async def _get_consent(self) -> Outcome | None:
        """What stands in for the call, if it is not to be made."""
        consent = self._at / "consent"
        repeats = self._repeats
        is_new = not self._at.is_known and self._mistake() is None
        is_new_write = is_new and self._tool.effects == "outside"

        # A question that says that the call is a repeat takes the place of the plain one.
        must_ask = is_new and self._tool.needs_approval and not repeats.were_asked()
        if consent.is_known or (must_ask and not (is_new_write and await repeats.earlier())):
            if refused := await self._ask_consent():
                return refused
            must_ask = False
        if instead := await repeats.replay():
            return instead
        if not is_new_write:
            return None
        if not (self._tool.needs_approval or repeats.were_asked()):
            self._earlier_result = await repeats.hold_back()
        if self._earlier_result:
            return None
        try:
            return await repeats.announce(must_ask=must_ask)
        except DiskFull as error:  # Raising would cancel the calls in flight, which are paid for.
            await self._run.journal.stop_for_room(error)

    async def _ask_consent(self) -> Outcome | None:
        decision = await (self._at / "consent").ask(self._request)
        if decision.decision != "approve":
            return refusal("A person refused this call, so it was not made.", decision)
        self._feedback = decision.feedback
        return None

    def _mistake(self) -> str | None:
        """Why the call cannot be made as it was asked for."""
        if self._name not in self._allowed:
            return self._run.toolbox.outage(self._name) or unknown("tool", self._name, self._allowed)
        if isinstance(self._sent, str):
            return f"Wrong arguments: they must be one JSON object, not {shorten(self._sent, 200)!r}."
        if not (self._tool.needs_approval or self._tool.effects == "outside"):
            return None
        try:  # Spare people a call that cannot work.
            problem = violation(self._arguments, self._tool.parameters)
        except Exception:  # A server's schema may be nonsense in any way. The server will judge the call itself.
            return None
        return f"Wrong arguments {problem}" if problem else None

    async def _attempt(self, at: Place, step: Step) -> Outcome:
        step.inputs = dump({"tool": self._name, "arguments": self._sent})
        if self._earlier_result:
            return self._earlier_result
        if self._was_left_in_flight(at):
            outcome = Outcome(text="The run stopped while this call was in flight.", is_error=True, unknown=True)
        elif mistake := self._mistake():
            outcome = Outcome(text=mistake, is_error=True)
        elif self._run.spec.reuse_calls and self._tool.effects == "none":
            outcome = await self._read_once(at, step)
        else:
            outcome = await self._call(at, step)
            self._run.tool_session.reads.clear()  # What was read before a change may be out of date after it.
        if outcome.unknown:
            step.outcome = f"{UNKNOWN}{self._key}"
            self._run.cached(doubtful_calls).add(self._key)
        elif self._name in self._allowed and self._tool.effects == "outside":
            self._repeats.note(outcome, began_work=self._saved_handle)
        return outcome

    def _was_left_in_flight(self, at: Place) -> bool:
        """A call that saved a handle can pick its work up again, and one with no outside effects can be repeated."""
        if not at.is_known or (at / "handle").is_known:
            return False
        return self._name not in self._allowed or self._tool.effects == "outside"

    async def _read_once(self, at: Place, step: Step) -> Outcome:
        """Share the result of an identical read-only call, finished or in flight."""
        reads = self._run.tool_session.reads
        while isinstance(earlier := reads.get(self._key), Gate):
            await earlier.wait(self._run.activity)
        if earlier:
            return Outcome.model_validate({**dict(earlier), "reused": True})
        gate = Gate()
        reads[self._key] = gate
        try:
            outcome = await self._call(at, step)
            if not outcome.is_error and reads.get(self._key) is gate:
                reads[self._key] = outcome.model_copy()
            return outcome
        finally:
            if reads.get(self._key) is gate:
                del reads[self._key]
            gate.open()

    async def _call(self, at: Place, step: Step) -> Outcome:
        run = self._run
        free_slot = await run.services.tool_slots.take(run.id, at.task.rank, run.limits.max_concurrency)
        try:
            with run.clock.limit():
                others = {name: tool for name, tool in self._allowed.items() if name != self._name}
                context = _Context(at, step, others, self._sources, free_slot, await run.budget.used())
                await run.journal.begin(step, durably=self._tool.effects == "outside")
                result = await self._call_guarded(context)
                self._saved_handle = context.handle is not None
        finally:
            free_slot()
        if len(result.text) > LARGE_RESULT_CHARACTERS:
            with anyio.CancelScope(shield=True):  # The call has been made, so its result must not be lost.
                outcome = await anyio.to_thread.run_sync(_as_outcome, result, run.secrets)
        else:
            outcome = _as_outcome(result, run.secrets)
        for source in outcome.sources:
            source.node_id = at.task.id
        return outcome

    async def _call_guarded(self, context: "_Context") -> ToolResult:
        try:
            result = await self._tool.call(self._arguments, context)
            return await self._tabulated(result, context)
        except Exception as caught:  # A toolkit's bug must cost one call, not the run.
            error = first_cause(caught)
            if isinstance(error, Failure | Interruption | StoreError | Fenced):
                raise error from None
            if isinstance(error, ToolError):
                is_unknown = isinstance(error, OutcomeUnknown) and self._tool.effects == "outside"
                return Outcome(text=str(error), is_error=True, unknown=is_unknown)
            log.warning("The tool %s raised %s.", self._name, type(error).__name__)
            return Outcome(text=f"{self._name} failed: {type(error).__name__}: {error}", is_error=True)
        finally:
            await context.stop_working()

    async def _tabulated(self, result: ToolResult, context: "_Context") -> ToolResult:
        """A result that is too long for a prompt becomes a table, if it is one."""
        tabulate = self._run.services.tabulate
        if tabulate is None or result.is_error or len(result.text) <= PREVIEW_CHARACTERS:
            return result
        plain_name = re.sub(r"[^a-z0-9]+", "_", self._name.lower())
        return await tabulate(result, f"{plain_name[:40]}_{self._key[:6]}", context)


def _as_outcome(result: ToolResult, secrets: list[str]) -> Outcome:
    if is_too_deep(result.data):
        result.data = None  # It could not be read back. The text holds the same.
    return Outcome.model_validate(scrub(result.model_dump(), secrets))


class _Context(RunAccess):
    """The whole ToolContext: a running tool may also call the leaf's other tools."""

    def __init__(
        self,
        at: Place,
        step: Step,
        tools: Mapping[str, Tool],
        sources: Sequence[Source],
        free_slot: Callable[[], None],
        used: Amount,
    ) -> None:
        super().__init__(at, step, free_slot, used)
        self.tools = tools
        self.sources = sources
        self._times_called: Counter[str] = Counter()

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        # A program's calls may overlap, and so come in another order on a resume. The path says what was asked.
        key = call_key(name, arguments)
        self._times_called[key] += 1
        with self._waiting():
            at = self._at / f"call-{key}-{self._times_called[key]}"
            return await use_tool(at, name, scrub(arguments), self.tools, self.sources)
