"""A for_each's plan: one subtask for each item that this round does."""

from roma_engine.errors import Failure
from roma_engine.loop.for_each import forecast
from roma_engine.loop.for_each.items import Template, is_listed_by_code, listing, short_name, subtask_id
from roma_engine.loop.node import Node
from roma_engine.values.tasks import Gap, Plan

MOST_ITEMS_NAMED = 20


async def plan_items(node: Node) -> Plan:
    items = await listing(node)
    indexes = list(range(len(items)))
    if node.is_sampling:
        indexes = indexes[: node.run.spec.sample]
    elif node.retry and node.retry.why == "sample":
        indexes = [index for index in indexes if subtask_id(node.task.subtask, index) not in node.findings]
    elif _is_worth_a_forecast(node):
        await forecast.confirm_if_over_budget(node, items)
    template = Template(node.task)
    is_ready = node.feed_in is None
    subtasks = [template.entry(index, items[index], is_ready=is_ready) for index in indexes]
    return Plan(subtasks=subtasks, listed=len(items))


def _is_worth_a_forecast(node: Node) -> bool:
    """Code can tell what one call an item costs. It cannot for items that may each grow a tree of their own."""
    subtask = node.task.subtask
    if node.retry or not subtask.uses_model or node.run.spec.is_for_agent(subtask):
        return False
    has_content = any(item.content is not None for item in node.items or ())
    return has_content or subtask.output_schema is not None or subtask.batch > 1 or subtask.votes > 1


def counts_as_items(node: Node) -> bool:
    """Whether the node's children are bound by max_items, and not by max_nodes."""
    if node.run.limits.max_items is None:
        return False
    if node.task.subtask.for_each:
        return is_listed_by_code(node)
    return bool(node.task.items)  # The parts of an item that is too large.


def over_limit_gap(node: Node, plan: Plan, room: int, limit: Failure) -> Gap:
    left_out = {subtask.id for subtask in plan.subtasks[room:]}
    template = node.task.subtask
    names = [short_name(item) for index, item in enumerate(node.items or ()) if subtask_id(template, index) in left_out]
    named = ", ".join(names[:MOST_ITEMS_NAMED])
    if len(names) > MOST_ITEMS_NAMED:
        named += f", and {len(names) - MOST_ITEMS_NAMED} more"
    done = f"Only {room} of {len(plan.subtasks)} items were done."
    remedy = f"Raise {limit.code} under [limits] in roma.toml, then rerun."
    return node.task.gap(limit.code, f"{limit} {done} {remedy} Not done: {named}.")
