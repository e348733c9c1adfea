"""Checking a plan, by code."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pydantic import ValidationError

from roma_engine.errors import explain
from roma_engine.text.json_replies import Unusable, read_json
from roma_engine.text.strings import shorten
from roma_engine.tools.toolbox import Toolbox
from roma_engine.values.tasks import HUMAN, Finding, Plan, Subtask


def read_plan(text: str) -> Plan | None:
    """The plan in a planner's reply, or None if it says that the task is atomic."""
    value = read_json(text, _is_plan, 'a JSON object with "subtasks"')
    value = {"subtasks": value} if isinstance(value, list) else value
    if not value.get("subtasks") and value.get("atomic") is True:
        return None
    entries = value.get("subtasks") or []
    if isinstance(entries, list):  # Models add fields of their own, and write null for those they do not need.
        entries = [_known(entry) if isinstance(entry, dict) else entry for entry in entries]
    try:
        return Plan.model_validate({"subtasks": entries, "combine": value.get("combine") or "synthesize"})
    except ValidationError as error:
        raise Unusable(f"The plan cannot be used: {explain(error)}. Reply with the corrected plan.") from None


def _is_plan(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(isinstance(entry, dict) and "goal" in entry for entry in value)
    return isinstance(value, dict) and ("subtasks" in value or ("atomic" in value and "goal" not in value))


def _known(entry: dict[str, Any]) -> dict[str, Any]:
    known = {key: value for key, value in entry.items() if key in Subtask.model_fields and value not in (None, "")}
    if known.get("arguments") == {} and not any("__" in str(name) for name in entry.get("executors") or ()):
        del known["arguments"]
    return known


def same_goal(one: str, other: str) -> bool:
    return one.casefold().rstrip(" .?!").split() == other.casefold().rstrip(" .?!").split()


def still_needed(subtasks: Sequence[Subtask], findings: Mapping[str, Finding]) -> list[Subtask]:
    """A repair's subtasks, without those that only repeat finished work whose dependencies stay as they are."""

    def is_done(subtask: Subtask) -> bool:
        found = findings.get(subtask.id)
        if not (found and found.result.status == "completed" and same_goal(found.goal, subtask.goal)):
            return False
        stated = subtask.model_dump(include={"kind", "executors", "arguments"}, exclude_defaults=True)
        return all(value == getattr(found.subtask, name, value) for name, value in stated.items())

    needed = {subtask.id for subtask in subtasks if not is_done(subtask)}
    while stale := {s.id for s in subtasks if s.id not in needed and needed.intersection(s.depends_on)}:
        needed |= stale
    return [subtask for subtask in subtasks if subtask.id in needed]


def structural_faults(subtasks: Sequence[Subtask], *, most: int, existing: Collection[str] = ()) -> list[str]:
    """What is wrong with a plan's ids and dependencies. It may depend on the `existing` ids."""
    if not subtasks:
        return ["It has no subtasks."]
    if len(subtasks) > most:
        return [f"It has {len(subtasks)} subtasks, and the run's limits leave room for {most}."]
    ids = Counter(subtask.id for subtask in subtasks)
    faults = [f"The id {key!r} is used {times} times; ids must differ." for key, times in ids.items() if times > 1]
    for subtask in subtasks:
        if not subtask.goal.strip():
            faults.append(f"{subtask.id!r} has an empty goal.")
        if missing := [key for key in subtask.depends_on if key not in ids and key not in existing]:
            faults.append(f"{subtask.id!r} depends on {missing[0]!r}, which is not an id in the plan.")
    try:
        TopologicalSorter({subtask.id: subtask.depends_on for subtask in subtasks}).prepare()
    except CycleError as error:
        faults.append(f"Its dependencies form a cycle: {shorten(' -> '.join(error.args[1]), 500)}.")
    return faults


async def executor_faults(subtasks: Sequence[Subtask], toolbox: Toolbox, within: Sequence[str] = ()) -> list[str]:
    """What is wrong with a plan's executors, which may not go beyond their parent's, `within`."""
    faults = []
    allowed = await toolbox.select(within) if within else None
    for subtask in subtasks:
        named = subtask.executors
        if HUMAN in named:
            if len(named) > 1 or subtask.arguments is not None:
                faults.append(f"{subtask.id!r}: human takes no other executor and no arguments.")
            continue
        if subtask.arguments is not None and (len(named) != 1 or named[0] in toolbox.toolkits):
            faults.append(f"{subtask.id!r} has arguments, so its executors must be one tool, named toolkit__tool.")
        for executor in named:
            tools = await toolbox.find(executor)
            # A server that is down may be back in time. If not, its leaf becomes a gap that names it.
            if not tools and not toolbox.outage(executor):
                faults.append(f"{subtask.id!r}: {toolbox.complaint(executor)}")
            elif allowed is not None and executor not in within and not (tools and tools.keys() <= allowed.keys()):
                faults.append(f"{subtask.id!r} may not use {executor!r}; choose among {', '.join(within)}.")
    return faults


def ranks(subtasks: Sequence[Subtask]) -> dict[str, int]:
    """For each subtask, the length of the longest chain of others that wait for it."""
    needs = {subtask.id: subtask.depends_on for subtask in subtasks}
    rank = dict.fromkeys(needs, 0)
    if any(needs.values()):
        for key in reversed(list(TopologicalSorter(needs).static_order())):
            for needed in needs.get(key, ()):
                rank[needed] = max(rank.get(needed, 0), rank[key] + 1)
    return rank
