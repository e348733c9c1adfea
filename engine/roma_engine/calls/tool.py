"""One tool call as steps of the journal: consent, the call, and a person's word before any repeat."""

import logging
import re
from collections.abc import Mapping
from functools import partial
from itertools import count
from typing import Any

from roma_engine.calls.tool_context import Context, call_key
from roma_engine.errors import Failure, Interruption, OutcomeUnknown, StoreError, ToolError, first_cause, unknown
from roma_engine.runtime.activity import Gate
from roma_engine.runtime.journal import dump
from roma_engine.runtime.run import Place
from roma_engine.storage.records import UNKNOWN, Step
from roma_engine.storage.writer import Fenced
from roma_engine.text.json_replies import violation
from roma_engine.text.strings import scrub, shorten
from roma_engine.tools.protocol import Tool, ToolResult
from roma_engine.values.tasks import Approval, Decision

PREVIEW_CHARACTERS = 8000  # The most of one result that a prompt holds.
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
    is_new = at.id not in recorded and not _problem(at, name, arguments, allowed)
    feedback = ""
    if (at / "consent").id in recorded or (is_new and allowed[name].needs_approval):
        decision = await (at / "consent").ask(request)
        if decision.decision != "approve":
            return _refusal("A person refused this call, so it was not made.", decision)
        feedback = decision.feedback

    # An identical call may have taken effect earlier in this run, or in the run that this one redoes.
    doubtful = is_new and allowed[name].effects == "outside" and call_key(name, arguments) in at.run.doubts
    if (doubtful or (at / "repeat").id in recorded) and (
        refusal := await _ask_to_repeat(at / "repeat", request, "The same call was made before, with no reply.")
    ):
        return refusal

    async def attempt(here: Place, step: Step) -> Outcome:
        step.inputs = dump({"tool": name, "arguments": arguments})
        if step.id in recorded and (here / "handle").id not in recorded and (not tool or tool.effects == "outside"):
            outcome = Outcome(text="The run stopped while this call was in flight.", is_error=True, unknown=True)
        elif mistake := _problem(at, name, arguments, allowed):
            outcome = Outcome(text=mistake, is_error=True)
        else:
            outcome = await _reuse_or_call(here, step, name, request.arguments or {}, allowed)
        if outcome.unknown:
            step.outcome = f"{UNKNOWN}{call_key(name, arguments)}"
            at.run.doubts.add(call_key(name, arguments))
        return outcome

    for number in count(1):
        here = at if number == 1 else at / f"again{number}"
        outcome = await here.step("tool", Outcome, partial(attempt, here))
        if not outcome.unknown:
            break
        if refusal := await _ask_to_repeat(here / "retry", request, outcome.text):
            return refusal
    if feedback:
        outcome.text = f"(The person who approved this call says: {feedback})\n{outcome.text}"
    return outcome


async def _ask_to_repeat(at: Place, request: Approval, reason: str) -> Outcome | None:
    """The refusal, if a person will not have the call made again."""
    note = f"{reason} It may or may not have taken effect: check, and approve only to make it again."
    decision = await at.ask(request.model_copy(update={"kind": "retry", "note": note}))
    refusal = _refusal("It is unknown whether this call took effect. A person chose not to repeat it.", decision)
    return None if decision.decision == "approve" else refusal


def _refusal(text: str, decision: Decision) -> Outcome:
    return Outcome(
        text=f"{text} They say: {decision.feedback}" if decision.feedback else text, is_error=True, refused=True
    )


def _problem(at: Place, name: str, arguments: dict[str, Any] | str, allowed: Mapping[str, Tool]) -> str | None:
    if name not in allowed:
        return at.run.toolbox.outage(name) or unknown("tool", name, allowed)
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
    key = call_key(name, arguments)
    while isinstance(earlier := run.reusable.get(key), Gate):
        await earlier.wait(run.activity)
    if earlier:
        return Outcome.model_validate({**dict(earlier), "reused": True})
    gate = run.reusable[key] = Gate()
    try:
        outcome = await _call(at, step, name, arguments, allowed)
        if not outcome.is_error and run.reusable.get(key) is gate:
            run.reusable[key] = outcome.model_copy()
        return outcome
    finally:
        if run.reusable.get(key) is gate:
            del run.reusable[key]
        gate.open()


async def _call(at: Place, step: Step, name: str, arguments: dict[str, Any], allowed: Mapping[str, Tool]) -> Outcome:
    run, tool = at.run, allowed[name]
    free = await run.services.tool_slots.take(run.id, at.task.rank, run.limits.max_concurrency)
    try:
        with run.clock.limit():
            others = {other: tool for other, tool in allowed.items() if other != name}
            context = Context(at, step, others, free, await run.budget.used(), use_tool)
            await run.journal.begin(step, durably=tool.effects == "outside")
            result = await _guarded(name, tool, arguments, context)
    finally:
        free()
    outcome = Outcome.model_validate(scrub(result.model_dump(), run.secrets))
    for source in outcome.sources:
        source.node_id = at.task.id
    return outcome


async def _guarded(name: str, tool: Tool, arguments: dict[str, Any], context: Context) -> ToolResult:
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
