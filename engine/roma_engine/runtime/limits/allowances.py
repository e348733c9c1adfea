"""The part of a run's budget that is set aside for a nested agent, as the journal records it.

A tool call has steps `allowance`, `allowance2` and so on, of which the last stands. What the agent reports goes into
`spent` steps, and the rest of its allowance stays held, also while no process works on the run.
"""

from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel

from roma_engine.runtime.limits.budget import Amount
from roma_engine.storage.records import Step
from roma_engine.values.tasks import Usage

Stage = Literal["share", "rest", "released"]


class Allowance(BaseModel):
    run_id: str
    """A rerun copies these steps, but has a budget of its own."""
    number: int
    stage: Stage
    granted: Amount
    spent_before: Amount
    """What the call had spent when this was granted."""

    def unspent(self, spent: Usage) -> Amount:
        """Given all that the call has spent."""
        tokens = self.granted.tokens + self.spent_before.tokens - spent.tokens
        cost = self.granted.cost + self.spent_before.cost - spent.cost_usd
        return Amount(max(tokens, 0), max(cost, 0))


def spending_by_call(steps: Iterable[Step]) -> dict[str, Usage]:
    """What nested agents have reported, by the id of the tool call."""
    spending: dict[str, Usage] = {}
    for step in steps:
        if step.role == "spent" and step.usage:
            call_id = step.id.rpartition("/handle")[0]
            spending.setdefault(call_id, Usage()).add(step.usage)
    return spending


def still_held(run_id: str, steps: list[Step]) -> dict[str, Amount]:
    """What nested agents may still spend, by the id of the tool call."""
    latest: dict[str, Allowance] = {}
    for step in steps:
        if step.role == "allowance" and step.state == "done":
            allowance = Allowance.model_validate_json(step.output)
            call_id = step.id.rpartition("/")[0]
            if allowance.run_id == run_id and (call_id not in latest or latest[call_id].number < allowance.number):
                latest[call_id] = allowance
    spending = spending_by_call(steps)
    return {call_id: allowance.unspent(spending.get(call_id, Usage())) for call_id, allowance in latest.items()}
