"""A person's word on a tool call: before one that needs consent, and before any repeat of one that may have worked."""

from roma_engine.runtime.run import Place, Run
from roma_engine.storage.records import UNKNOWN
from roma_engine.tools.protocol import ToolResult
from roma_engine.values.tasks import Approval, Decision


class Outcome(ToolResult):
    """A tool step's output."""

    unknown: bool = False
    """The call was sent, and may or may not have taken effect."""
    refused: bool = False
    reused: bool = False
    held_back: bool = False
    """It would have repeated an earlier attempt's write, whose result this is."""


def doubtful_calls(run: Run) -> set[str]:
    """The keys of calls that may or may not have taken effect, in this run or in those that it redoes."""
    keys = set(run.spec.doubts)
    for step in run.journal.recorded.values():
        if step.outcome.startswith(UNKNOWN):
            keys.add(step.outcome.removeprefix(UNKNOWN))
    return keys


async def ask_to_repeat(at: Place, request: Approval, reason: str) -> Outcome | None:
    """The refusal, if a person will not have the call made again."""
    note = f"{reason} It may or may not have taken effect: check, and approve only to make it again."
    decision = await at.ask(request.model_copy(update={"kind": "retry", "note": note}))
    if decision.decision == "approve":
        return None
    return refusal("It is unknown whether this call took effect. A person chose not to repeat it.", decision)


def refusal(text: str, decision: Decision) -> Outcome:
    if decision.feedback:
        text = f"{text} They say: {decision.feedback}"
    return Outcome(text=text, is_error=True, refused=True)
