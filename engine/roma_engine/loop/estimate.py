"""What a plan is likely to cost, for the person who approves it."""

from collections import Counter
from typing import Any, get_args

from roma_engine.loop.node import Node
from roma_engine.runtime.run import Run
from roma_engine.values.tasks import Kind, Plan, Subtask

TYPICAL_INPUT_TOKENS = 2000
TYPICAL_OUTPUT_TOKENS = 700


async def estimate(node: Node, plan: Plan) -> dict[str, Any]:
    """The calls that the plan needs if nothing is split further, and their cost at a typical length."""
    calls = Counter(_own_calls(node, plan))
    for subtask in plan.subtasks:
        calls.update(_subtask_calls(node, subtask))
    return {
        "model_calls": calls.total(),
        "cost_usd": await _cost(node.run, calls),
        "note": "Rough: tool turns, further splits, for_each items and repairs add to it.",
    }


def _own_calls(node: Node, plan: Plan) -> list[str]:
    """Each call is named by its role, or for an executor by its kind."""
    subtask = node.task.subtask
    calls: list[str] = []
    if not plan.subtasks and subtask.uses_model:
        calls.append(subtask.kind)
    if plan.subtasks and plan.combine == "synthesize" and not subtask.for_each:
        calls.append("aggregator")
    if node.run.spec.verifies(node.task.depth):
        calls.append("verifier")
    return calls


def _subtask_calls(parent: Node, subtask: Subtask) -> list[str]:
    if not subtask.uses_model:
        return []
    spec = parent.run.spec
    depth = parent.task.depth + 1
    calls: list[str] = [subtask.kind]
    if depth < spec.limits.max_depth and (not subtask.atomic or spec.atomizer == "always"):
        calls.append("atomizer")
    if spec.verifies(depth):
        calls.append("verifier")
    return calls


async def _cost(run: Run, calls: Counter[str]) -> float | None:
    """None if any of the models has no known price."""
    cost = 0.0
    for name, times in calls.items():
        model = run.model(name, "executor") if name in get_args(Kind) else run.model(name)
        traits = await model.traits()
        if traits.input_price is None or traits.output_price is None:
            return None
        cost += times * (TYPICAL_INPUT_TOKENS * traits.input_price + TYPICAL_OUTPUT_TOKENS * traits.output_price)
    return round(cost, 4)
