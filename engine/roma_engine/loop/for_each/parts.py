"""An item that no prompt can hold is cut into parts by code, so that each is read once."""

import re
from collections.abc import Sequence

from roma_engine.loop.node import Node
from roma_engine.loop.patches import edits_its_item
from roma_engine.roles import items as item_prompts
from roma_engine.roles.sections import instructions
from roma_engine.text.strings import pieces, size_in_bytes
from roma_engine.text.templates import as_text
from roma_engine.values.tasks import Finding, Item, Plan, Result, Subtask, Task

PART_FRAME = 800  # Characters that a part's goal and name add to a prompt.
_PART_ID = re.compile(r"part-(\d+)-(\d+)")  # Where the part starts and ends, which a resume must not work out again.


async def fits(node: Node) -> bool:
    if await edits_its_item(node.at("execute")):
        return True  # Notes on its parts would change nothing. It reads the file with its tools.
    if node.prepared or node.at("execute").has_begun():
        return True
    if node.at("plan").has_begun():
        return False
    return item_prompts.size_of(_item(node.task)) <= await item_prompts.room_for_items(node.at("execute"))


async def plan_parts(node: Node) -> Plan:
    """Where the item's value is a list, each part gives its share of it. Otherwise each takes notes."""
    task = node.task
    room = await item_prompts.room_for_items(node.at("execute")) - PART_FRAME
    goal = task.goal if yields_list(task) else f"{task.goal}\n\n{instructions(node.run, 'part')}"
    subtasks = []
    start = 0
    for piece in pieces(_item(task).content or "", room, size_in_bytes):
        subtask = task.subtask.model_copy(update={"id": f"part-{start}-{start + len(piece)}", "goal": goal})
        if not yields_list(task):
            subtask.votes = 1  # Notes never agree word for word.
        subtasks.append(subtask)
        start += len(piece)
    return Plan(subtasks=subtasks)


def part_task(parent: Task, node_id: str, subtask: Subtask) -> Task:
    item = _item(parent)
    if span := _PART_ID.fullmatch(subtask.id):
        content = item.content or ""
        name = f"{item.name}, characters {span[1]} to {span[2]} of {len(content)}"
        item = Item(name=name, value=name, content=content[int(span[1]) : int(span[2])])
    schema = parent.output_schema if yields_list(parent) else None
    changes = {"id": node_id, "subtask": subtask, "items": {"1": item}, "output_schema": schema}
    return parent.model_copy(update=changes | {"depth": parent.depth + 1})


def yields_list(task: Task) -> bool:
    return (task.output_schema or {}).get("type") == "array"


def concatenate(findings: Sequence[Finding]) -> Result:
    elements = [element for found in findings if isinstance(found.result.data, list) for element in found.result.data]
    return Result(text=as_text(elements), data=elements)


def _item(task: Task) -> Item:
    [item] = task.items.values()
    return item
