"""What a plan is likely to cost, for the person who approves it."""

import math
import posixpath
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, get_args

from roma_engine.loop.node import Node
from roma_engine.runtime.run import Run
from roma_engine.values.tasks import Kind, Plan, Subtask

LISTING_TOOL = "files__items"
TYPICAL_INPUT_TOKENS = 2000
TYPICAL_OUTPUT_TOKENS = 700


async def estimate(node: Node, plan: Plan) -> dict[str, Any]:
    """The calls that the plan needs if nothing is split further, and their cost at a typical length."""
    calls = Counter(_own_calls(node, plan))
    item_counts = _item_counts(plan, node.run.spec.files)
    has_agents = False
    for subtask in plan.subtasks:
        if node.run.spec.is_for_agent(subtask):
            has_agents = True  # Nothing says what one will cost.
            calls[subtask.kind] += item_counts.get(subtask.id, 1)
        elif subtask.id in item_counts and subtask.uses_model:
            calls[subtask.kind] += math.ceil(item_counts[subtask.id] / subtask.batch) * subtask.votes
        else:
            calls.update(_subtask_calls(node, subtask))
    return {
        "model_calls": calls.total(),
        "cost_usd": None if has_agents else await _cost(node.run, calls),
        "note": _note(plan, item_counts),
    }


def _note(plan: Plan, item_counts: dict[str, int]) -> str:
    if not item_counts:
        return "Rough: tool turns, further splits, for_each items and repairs add to it."
    counted = ", ".join(f"{count:,} of {subtask_id}" for subtask_id, count in item_counts.items())
    has_others = any(subtask.for_each and subtask.id not in item_counts for subtask in plan.subtasks)
    others = "the items of other lists, " if has_others else ""
    return (
        f"Items counted: {counted}. Rough: long items, {others}tool turns and repairs add to it. "
        "A run with sample measures the cost."
    )


def _item_counts(plan: Plan, files: Sequence[str]) -> dict[str, int]:
    """By subtask, for each for_each whose items are the run's own files. Other lists are known once they are read."""
    by_id = {subtask.id: subtask for subtask in plan.subtasks}
    counts = {}
    for subtask in plan.subtasks:
        source = subtask
        while source.for_each in by_id:  # Up a pipeline, to the list at its start. A checked plan has no cycle.
            source = by_id[source.for_each]
        arguments = source.arguments or {}
        lists_files = source.executors == [LISTING_TOOL] and arguments.get("by", "file") == "file"
        if subtask.for_each and lists_files and not source.for_each:
            path = posixpath.normpath(str(arguments.get("path", ".")))
            if count := sum(_is_named_by(path, name) for name in files):
                counts[subtask.id] = count
    return counts


def _is_named_by(path: str, name: str) -> bool:
    """Whether the file is this path, is in this folder, or fits this glob."""
    if path in (".", name) or name.startswith(f"{path}/"):
        return True
    is_at_its_depth = "**" in path or path.count("/") == name.count("/")
    return is_at_its_depth and fnmatchcase(name.lower(), path.lower().replace("**/", "*"))


def _own_calls(node: Node, plan: Plan) -> list[str]:
    """Each call is named by its role, or for an executor by its kind."""
    subtask = node.task.subtask
    calls: list[str] = []
    if not plan.subtasks and subtask.uses_model:
        calls.append(subtask.kind)
    if plan.subtasks and plan.combine == "synthesize" and not subtask.for_each:
        calls.append("aggregator")
    if node.run.spec.verifies(node.task.depth) and plan.combine != "count":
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
