"""A subtask that is done once for each item of a list. Code makes its plan, and gathers its results."""

from typing import Any

from roma_engine.citations.joining import join
from roma_engine.roles.conform import conform
from roma_engine.runtime.run import Place
from roma_engine.text.templates import fill, fill_text
from roma_engine.values.tasks import LONGEST_GOAL, Finding, Plan, Result, Subtask, Task

LONGEST_ID_STEM = 180  # Leaves room for an item's number in a subtask's id.


async def plan_items(at: Place) -> Plan:
    template = at.task.subtask
    items = await _items(at)
    return Plan(subtasks=[_item_subtask(template, number, item) for number, item in enumerate(items, 1)])


def item_task(parent: Task, node_id: str, subtask: Subtask) -> Task:
    """An item stands in for its template, and has no use for the whole list."""
    listed = parent.items
    inputs = tuple(found for found in parent.inputs if found is not listed)
    steered = parent.steered(listed.result.feedback)
    return steered.model_copy(update={"id": node_id, "subtask": subtask, "inputs": inputs, "depth": parent.depth + 1})


def gather(at: Place, findings: list[Finding]) -> Result:
    if not findings:
        return Result(text="The list has no items.", data=[])
    result = join(findings, citing=at.run.spec.citations, headed=at.task.subtask.kind != "write")
    if at.task.output_schema:
        result.data = [finding.result.text for finding in findings if not finding.result.failed]
    return result


async def _items(at: Place) -> Any:
    """The list that a dependency gave. A repair may name one that was not asked for a list, so a model makes it one."""
    found = at.task.items
    if isinstance(found.result.data, list):
        return found.result.data
    task = Task(id=at.task.id, subtask=Subtask(id=found.key, goal=found.goal), output_schema={"type": "array"})
    listed = await conform(Place(at.run, task, at.path), found.result)
    return listed.data


def _item_subtask(template: Subtask, number: int, item: Any) -> Subtask:
    goal = template.goal if "{item}" in template.goal else f"{template.goal}\nItem: {{item}}"
    values = {"item": item}
    return Subtask(
        id=f"{template.id[:LONGEST_ID_STEM]}-{number}",
        goal=fill_text(goal, values)[:LONGEST_GOAL] or "(empty item)",
        kind=template.kind,
        atomic=template.atomic,
        executors=template.executors,
        arguments=fill(template.arguments, values),
    )
