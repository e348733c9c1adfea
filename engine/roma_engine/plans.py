"""Reading a plan, and checking it by code."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pydantic import ValidationError

from roma_engine.errors import explain
from roma_engine.text.json_replies import Unusable, read_json
from roma_engine.text.strings import shorten
from roma_engine.text.validation import check_schema
from roma_engine.tools.toolbox import Toolbox
from roma_engine.values.tasks import HUMAN, Finding, Plan, Subtask

MOST_FAULTS_NAMED = 10
_SHAPE_A_RESULT = {"kind", "executors", "arguments", "output_schema", "votes"}
REPLY_SCHEMA = {
    "type": "object",
    "properties": {
        "atomic": {"type": "boolean"},
        "subtasks": {"type": "array", "items": Subtask.model_json_schema()},
        "combine": {"type": "string", "enum": ["synthesize", "concat", "last"]},  # Only a caller asks for count.
    },
}


def read_plan(text: str) -> Plan | None:
    """The plan in a planner's reply, or None if it says that the task is atomic."""
    value = read_json(text, _is_plan, 'a JSON object with "subtasks"')
    if isinstance(value, list):
        value = {"subtasks": value}
    entries = value.get("subtasks") or []
    if not entries and value.get("atomic") is True:
        return None
    if isinstance(entries, list):
        entries = [_tidied(entry) for entry in entries]
    try:
        return Plan.model_validate({"subtasks": entries, "combine": value.get("combine") or "synthesize"})
    except ValidationError as error:
        raise Unusable(f"The plan cannot be used: {explain(error)}. Reply with the corrected plan.") from None


def _is_plan(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(isinstance(entry, dict) and "goal" in entry for entry in value)
    if not isinstance(value, dict):
        return False
    return "subtasks" in value or ("atomic" in value and "goal" not in value)  # With a goal, it is one subtask.


def _tidied(entry: Any) -> Any:
    """Models add fields of their own, and write null or nothing for those that they do not need."""
    if not isinstance(entry, dict):
        return entry
    known = {key: value for key, value in entry.items() if key in Subtask.model_fields and value not in (None, "")}
    names_a_tool = any("__" in str(name) for name in entry.get("executors") or ())
    if known.get("arguments") == {} and not names_a_tool:
        del known["arguments"]
    return known


def same_goal(one: str, other: str) -> bool:
    return one.casefold().rstrip(" .?!").split() == other.casefold().rstrip(" .?!").split()


def still_needed(subtasks: Sequence[Subtask], findings: Mapping[str, Finding]) -> list[Subtask]:
    """A repair's subtasks, without those that only repeat finished work whose dependencies stay as they are."""
    needed = {subtask.id for subtask in subtasks if not _repeats(subtask, findings.get(subtask.id))}
    while True:
        dependants = {subtask.id for subtask in subtasks if needed.intersection(subtask.depends_on)}
        if dependants <= needed:
            return [subtask for subtask in subtasks if subtask.id in needed]
        needed |= dependants


def _repeats(subtask: Subtask, found: Finding | None) -> bool:
    if found is None or found.result.status != "completed" or not same_goal(found.goal, subtask.goal):
        return False
    stated = subtask.model_dump(include=_SHAPE_A_RESULT, exclude_defaults=True)
    return found.subtask is None or all(getattr(found.subtask, name) == value for name, value in stated.items())


def describe(faults: Sequence[str]) -> str:
    return " ".join(faults[:MOST_FAULTS_NAMED])


def structural_faults(
    subtasks: Sequence[Subtask], *, most: int | None = None, existing: Collection[str] = ()
) -> list[str]:
    """What would keep a plan from being scheduled at all. It may depend on the `existing` ids."""
    if not subtasks:
        return ["It has no subtasks."]
    if most is not None and len(subtasks) > most:
        return [f"It has {len(subtasks)} subtasks, and the run's limits leave room for {most}."]
    ids = Counter(subtask.id for subtask in subtasks)
    faults = [f"The id {key!r} is used {times} times; ids must differ." for key, times in ids.items() if times > 1]
    for subtask in subtasks:
        faults += _own_faults(subtask)
        missing = [key for key in subtask.depends_on if key not in ids and key not in existing]
        if missing:
            faults.append(f"{subtask.id!r} depends on {missing[0]!r}, which is not an id in the plan.")
    try:
        TopologicalSorter({subtask.id: subtask.depends_on for subtask in subtasks if subtask.depends_on}).prepare()
    except CycleError as error:
        faults.append(f"Its dependencies form a cycle: {shorten(' -> '.join(error.args[1]), 500)}.")
    return faults


def _own_faults(subtask: Subtask) -> list[str]:
    faults = []
    if not subtask.goal.strip():
        faults.append(f"{subtask.id!r} has an empty goal.")
    if subtask.output_schema is not None and (problem := check_schema(subtask.output_schema)):
        faults.append(f"{subtask.id!r} has an output_schema that is no usable JSON Schema: {problem}.")
    if subtask.batch > 1 and not subtask.for_each:
        faults.append(f"{subtask.id!r} has batch, which needs for_each.")
    if (subtask.batch > 1 or subtask.votes > 1) and not subtask.uses_model:
        faults.append(f"{subtask.id!r} has batch or votes, which are for a model, and not for a tool call or a person.")
    if HUMAN in subtask.executors:
        if len(subtask.executors) > 1 or subtask.arguments is not None:
            faults.append(f"{subtask.id!r}: human takes no other executor and no arguments.")
    elif subtask.arguments is not None and len(subtask.executors) != 1:
        faults.append(_needs_one_tool(subtask))
    return faults


def _needs_one_tool(subtask: Subtask) -> str:
    return f"{subtask.id!r} has arguments, so its executors must be one tool, named toolkit__tool."


def repetition_faults(subtasks: Sequence[Subtask], parents_goal: str) -> list[str]:
    return [f"{subtask.id!r} only repeats the task." for subtask in subtasks if same_goal(subtask.goal, parents_goal)]


async def executor_faults(subtasks: Sequence[Subtask], toolbox: Toolbox, within: Sequence[str] = ()) -> list[str]:
    """What is wrong with a sound plan's executors, which may not go beyond their parent's, `within`."""
    faults = []
    allowed = await toolbox.select(within) if within else {}
    for subtask in subtasks:
        if subtask.asks_person:
            continue
        if any(map(toolbox.is_agent, subtask.executors)):
            faults += _agent_faults(subtask, within)
            continue
        if subtask.arguments is not None and subtask.executors[0] in toolbox.toolkits:
            faults.append(_needs_one_tool(subtask))
        for executor in subtask.executors:
            tools = await toolbox.find(executor)
            is_allowed = not within or executor in within or (tools and tools.keys() <= allowed.keys())
            # A server that is down may be back in time. If not, its leaf becomes a gap that names it.
            if not tools and not toolbox.outage(executor):
                faults.append(f"{subtask.id!r}: {toolbox.complaint(executor)}")
            elif not is_allowed:
                faults.append(f"{subtask.id!r} may not use {executor!r}; choose among {', '.join(within)}.")
    return faults


def _agent_faults(subtask: Subtask, within: Sequence[str]) -> list[str]:
    if len(subtask.executors) > 1 or subtask.arguments is not None or subtask.batch > 1 or subtask.votes > 1:
        return [f"{subtask.id!r}: an outside agent takes no other executor, and no arguments, batch or votes."]
    if within and subtask.executors[0] not in within:
        return [f"{subtask.id!r} may not use {subtask.executors[0]!r}; choose among {', '.join(within)}."]
    return []


def ranks(subtasks: Sequence[Subtask]) -> dict[str, int]:
    """For each subtask, the length of the longest chain of others that wait for it."""
    rank = {subtask.id: 0 for subtask in subtasks}
    needs = {subtask.id: subtask.depends_on for subtask in subtasks if subtask.depends_on}
    for key in reversed(list(TopologicalSorter(needs).static_order())):
        for needed in needs.get(key, ()):
            rank[needed] = max(rank.get(needed, 0), rank[key] + 1)
    return rank
