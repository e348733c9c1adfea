"""Telling a caller that their decision was not applied, and what stands in its place."""

from dataclasses import dataclass

from roma_engine import Decision
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.store import Store
from roma_engine.text.strings import shorten
from roma_server.contract import results
from roma_server.contract.results import Json

MOST_NAMED = 3
_LONGEST_DETAIL = 300  # Characters. The trace has each decision whole.
_PAST_TENSES = {"approve": "approved", "revise": "sent back for revision", "reject": "rejected"}
_NOTHING_PENDING = "No approval was pending."
_REMEDY = "To change finished work, use rerun with feedback; to stop the run, cancel."


@dataclass(frozen=True)
class Dropped:
    """A decision that was not applied to some or all of what it was meant for."""

    decision: str
    standing: list[results.Standing]

    def added_to(self, result: Json) -> Json:
        """The run's result, saying so."""
        named = self.standing[:MOST_NAMED]
        sentences = [entry.message for entry in named]
        if len(self.standing) > MOST_NAMED:
            sentences.append(f"The same goes for {len(self.standing) - MOST_NAMED} more.")
        warning = f"This call's decision ({self.decision}) was not applied. {' '.join(sentences)} {_REMEDY}"
        return {
            **result,
            "next": f"Tell the user that their decision was not applied (see warnings). {result['next']}",
            "warnings": [warning, *result["warnings"]],
            "not_applied": [entry.as_json() for entry in named],
        }


async def find_dropped(store: Store, run: RunRecord, decision: Decision, approval_ids: list[str]) -> Dropped | None:
    """Compare a decision with what the store holds, after it was offered for these approvals or for none.

    Finding the same decision there is no fault, whoever sent it.
    """
    standing = []
    for approval_id in dict.fromkeys(approval_ids):
        node_id, _, path = approval_id.partition("/")
        step = await store.step(run.id, node_id, path)
        if step and not _holds(step, decision):
            standing.append(_standing(step))
    if not approval_ids:
        standing = await _with_nothing_pending(store, run, decision)
    return Dropped(decision.decision, standing) if standing else None


async def _with_nothing_pending(store: Store, run: RunRecord, decision: Decision) -> list[results.Standing]:
    """A call without ids can only have meant the approval that was decided last."""
    latest = await store.latest_decision(run.id)
    if latest is None:
        is_empty = decision == Decision()  # It asks only that the run go on.
        return [] if is_empty else [results.Standing(id=None, decision=None, message=_NOTHING_PENDING)]
    if _holds(latest, decision):
        return []
    entry = _standing(latest)
    entry.message = f"{_NOTHING_PENDING} {entry.message}"
    return [entry]


def _holds(step: Step, decision: Decision) -> bool:
    return step.state == "done" and step.outcome != "error" and Decision.model_validate_json(step.output) == decision


def _standing(step: Step) -> results.Standing:
    if step.state != "done" or step.outcome == "error":
        message = f"{step.id} no longer waits: the run has ended, or has gone on without it."
        return results.Standing(id=step.id, decision=None, message=message)
    earlier = Decision.model_validate_json(step.output)
    message = f"{step.id} was already {_PAST_TENSES[earlier.decision]}{_details(earlier)}, and that stands."
    return results.Standing(id=step.id, decision=earlier.decision, message=message)


def _details(decision: Decision) -> str:
    details = []
    if decision.subtasks:
        goals = "; ".join(subtask.goal for subtask in decision.subtasks)
        details.append(f"an edited plan: {goals}")
    if decision.result is not None:
        details.append(f"the result: {decision.result}")
    if decision.feedback:
        details.append(f"the feedback: {decision.feedback}")
    if details:
        return f" (with {shorten(', and '.join(details), _LONGEST_DETAIL)})"
    return " as it was proposed" if decision.decision == "approve" else ""
