"""A for_each's list, and the task that each of its items becomes."""

from typing import Any

from roma_engine.loop.node import Node
from roma_engine.roles.conform import conform
from roma_engine.runtime.run import Place
from roma_engine.text.json_replies import unwrap_list
from roma_engine.text.strings import shorten
from roma_engine.text.templates import as_text, fill, fill_text, placeholders
from roma_engine.values.tasks import LONGEST_GOAL, Finding, Item, Result, Subtask, Task

LONGEST_ID_STEM = 180  # Leaves room for an item's number in a subtask's id.
LONGEST_NAME = 200  # In goals and gaps. A table has the whole name.
MOST_FIELDS_NAMED = 20


async def listing(node: Node) -> list[Item]:
    """Every item, in order. While the for_each before this one still works, they have only their names."""
    if node.items is None:
        if node.feed_in:
            node.items = [Item(name=name) for name in node.feed_in.names or ()]
        else:
            node.items = await _items_of(node.at("plan"), node.task.listed)
    return node.items


async def _items_of(at: Place, listed: Finding) -> list[Item]:
    items = items_in(listed.result)
    if items is not None:
        return items
    # A repair may name a subtask that was not asked for a list, so a model makes it one.
    task = Task(id=at.task.id, subtask=Subtask(id=listed.key, goal=listed.goal), output_schema={"type": "array"})
    return items_in(await conform(Place(at.run, task, at.path), listed.result)) or []


def items_in(result: Result) -> list[Item] | None:
    """None if the result is no list."""
    if result.items is not None:
        return result.items
    values = unwrap_list(result.data)
    if not isinstance(values, list):
        return None
    return [Item(name=name_of(value), value=value) for value in values]


def name_of(value: Any) -> str:
    if isinstance(value, dict) and len(value) == 1:  # A query's row of one column.
        [value] = value.values()
    return as_text(value)


def is_listed_by_code(node: Node) -> bool:
    """Whether no model chose the items. Only then may there be more of them than max_nodes."""
    if node.feed_in:
        return node.feed_in.listed_by_code
    return node.task.listed.result.listed_by_code


def subtask_id(template: Subtask, index: int) -> str:
    return f"{template.id[:LONGEST_ID_STEM]}-{index + 1}"


def short_name(item: Item) -> str:
    return shorten(item.name, LONGEST_NAME)


class Template:
    """Makes each item's entry in the plan, and its task."""

    def __init__(self, parent: Task) -> None:
        self.subtask = parent.subtask
        self._in_goal = _item_placeholders(self.subtask.goal)
        self._in_arguments = _item_placeholders(self.subtask.arguments)
        # An item stands in for its template, and has no use for the whole list.
        listed = parent.listed
        inputs = tuple(found for found in parent.inputs if found is not listed)
        changes = {"inputs": inputs, "depth": parent.depth + 1, "is_list": False}
        self.base = parent.steered(listed.result.feedback).model_copy(update=changes)
        self.base.output_schema = self.subtask.output_schema

    def entry(self, index: int, item: Item, *, is_ready: bool) -> Subtask:
        """What the plan and the trace show. An item that is not ready is shown by its name alone."""
        subtask = self.subtask
        if is_ready and not self._problem(item):
            goal = self._goal(item)
            if item.content is not None and not self._in_goal:
                goal = f"{goal}\nItem: {short_name(item)}"
            arguments = fill(subtask.arguments, _values(item))
        else:
            goal = f"{subtask.goal}\nItem: {short_name(item)}"
            arguments = subtask.arguments
        return self._subtask(index, goal, arguments)

    def is_unedited(self, entry: Subtask, index: int, item: Item) -> bool:
        """Whether the entry is the one that code made. A person who reviews the plan may change it."""
        return any(entry == self.entry(index, item, is_ready=is_ready) for is_ready in (True, False))

    def task(self, node_id: str, entry: Subtask) -> Task:
        """The task of an entry that has no item, or that is taken as it is written."""
        return self.base.model_copy(update={"id": node_id, "subtask": entry})

    def item_task(self, node_id: str, index: int, item: Item) -> tuple[Task, str]:
        """The item's task, and why it cannot be done, if it cannot."""
        problem = self._problem(item)
        if problem:
            return self.task(node_id, self.entry(index, item, is_ready=False)), problem
        goal = self._goal(item)
        task = self.task(node_id, self._subtask(index, goal, fill(self.subtask.arguments, _values(item))))
        if len(goal) > LONGEST_GOAL and self.subtask.uses_model:
            problem = f"With this item the goal has {len(goal):,} characters, and the limit is {LONGEST_GOAL:,}."
            return task, f"{problem} List it with files__items, whose items are read in parts."
        if item.content is not None and self.subtask.uses_model:
            task.items = {"1": item}
        return task, ""

    def _subtask(self, index: int, goal: str, arguments: dict[str, Any] | None) -> Subtask:
        template = self.subtask
        return Subtask(
            id=subtask_id(template, index),
            goal=goal[:LONGEST_GOAL] or "(empty item)",
            kind=template.kind,
            atomic=template.atomic or template.output_schema is not None or template.batch > 1,
            executors=template.executors,
            arguments=arguments,
            votes=template.votes,
        )

    def _goal(self, item: Item) -> str:
        values = _values(item)
        if item.content is not None and self.subtask.uses_model:
            if not isinstance(item.value, str):
                values["item"] = "the item"  # A row is its content, which the prompt holds already.
            return fill_text(self.subtask.goal, values)
        goal = self.subtask.goal if self._in_goal else f"{self.subtask.goal}\nItem: {{item}}"
        return fill_text(goal, values)

    def _problem(self, item: Item) -> str:
        if item.error:
            return item.error
        if not (self._in_goal or self._in_arguments):
            return ""
        values = _values(item)
        missing = sorted((self._in_goal | self._in_arguments) - values.keys())
        if not missing:
            return ""
        known = [f"{{{name}}}" for name in values][:MOST_FIELDS_NAMED]
        return f"The item has nothing for {{{missing[0]}}}. It has {', '.join(known)}."


def _item_placeholders(template: Any) -> set[str]:
    return {name for name in placeholders(template) if name.partition(".")[0] == "item"}


def _values(item: Item) -> dict[str, Any]:
    fields: dict[str, Any] = {"name": item.name, **item.fields}
    if item.content is not None:
        fields["content"] = item.content
    if isinstance(item.value, dict):
        fields |= item.value
    return {"item": item.value} | {f"item.{name}": value for name, value in fields.items()}


def passed_on(item: Item, finding: Finding | None, *, has_schema: bool) -> Item:
    """An item for the next for_each: its result under its name, with its own fields still at hand."""
    if finding is None or finding.result.failed:
        return Item(name=item.name, error="The step before gave no result for this item.")
    fields = item.fields | item.value if isinstance(item.value, dict) else item.fields
    value = finding.result.data if has_schema else finding.result.text
    return Item(name=item.name, value=value, fields=fields, is_partial=item.is_partial)
