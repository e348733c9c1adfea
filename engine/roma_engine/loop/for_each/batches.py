"""Several items to one model call. Code checks that each came back, and asks again only for the others."""

from dataclasses import dataclass
from functools import partial

from pydantic import JsonValue

from roma_engine.errors import Failure
from roma_engine.loop import votes
from roma_engine.loop.execute import perform
from roma_engine.loop.for_each.items import Template
from roma_engine.loop.node import Node
from roma_engine.roles import items as item_prompts
from roma_engine.runtime.run import Place
from roma_engine.support.json_values import call_key
from roma_engine.text.templates import as_text
from roma_engine.values.spec import LIMIT_CODES
from roma_engine.values.tasks import Brief, Item, Result, Task

_WOULD_FAIL_AGAIN = (*LIMIT_CODES, "rate_limited")


@dataclass(frozen=True)
class Member:
    id: str
    """What the model calls the item."""
    node: Node
    item: Item


async def prepare_results(parent: Node, template: Template, members: list[Member]) -> None:
    """Give each member's node its first result. One that is too large for any batch is left to be split."""
    if not members:
        return
    room = await item_prompts.room_for_items(Place(parent.run, _batch_task(template, members)))

    async def prepare(batch: list[Member]) -> None:
        async def one_vote(name: str) -> dict[str, Result]:
            return await _Asking(template, name).ask(batch)

        tasks = {member.id: member.node.task for member in batch}
        results = await votes.poll(parent.run, tasks, template.subtask.votes, one_vote)
        for member in batch:
            member.node.prepared = results[member.id]
            member.node.answered_in = batch[0].node.task.id

    async with parent.run.activity.branches() as start:
        for batch in _fitting(members, room):
            start(partial(prepare, batch))


def _fitting(members: list[Member], room: int) -> list[list[Member]]:
    """Consecutive members that one prompt has room for."""
    batches: list[list[Member]] = []
    left = 0
    for member in members:
        needed = item_prompts.size_of(member.item)
        if needed > room:
            continue
        if needed > left:
            batches.append([])
            left = room
        batches[-1].append(member)
        left -= needed
    return batches


class _Asking:
    """One vote on a batch. Its calls are steps of the node of the first item that each asks about."""

    def __init__(self, template: Template, vote_name: str) -> None:
        self._template = template
        self._vote_name = vote_name

    async def ask(self, members: list[Member]) -> dict[str, Result]:
        """A result for every member, which may be a failure."""
        try:
            results = await self._call(members)
        except Failure as failure:
            if len(members) == 1 or failure.code in _WOULD_FAIL_AGAIN:
                return {member.id: member.node.task.failure(failure.code, str(failure)) for member in members}
            results = {}
        missing = [member for member in members if member.id not in results]
        if len(missing) == len(members):
            # One item may spoil the call, or the reply may be too long. Halving finds out.
            middle = len(members) // 2
            return await self.ask(members[:middle]) | await self.ask(members[middle:])
        if missing:
            results |= await self.ask(missing)
        return results

    async def _call(self, members: list[Member]) -> dict[str, Result]:
        first = members[0].node
        key = call_key("batch", [member.node.task.id for member in members])
        path = "/".join(filter(None, [f"round1/execute/batch-{key}", self._vote_name]))
        if len(members) == 1:
            task = first.task
            return {members[0].id: await perform(Place(first.run, task, path), Brief(task=task))}

        task = _batch_task(self._template, members)
        reply = await perform(Place(first.run, task, path), Brief(task=task))
        values = reply.data if isinstance(reply.data, dict) else {}
        return {member.id: _result(member, values[member.id], reply) for member in members if member.id in values}


def _batch_task(template: Template, members: list[Member]) -> Task:
    first = members[0].node.task
    subtask = first.subtask.model_copy(update={"goal": template.subtask.goal})
    return first.model_copy(update={"subtask": subtask, "items": {member.id: member.item for member in members}})


def _result(member: Member, value: JsonValue, reply: Result) -> Result:
    task = member.node.task
    data = value if task.output_schema is not None else None
    result = Result(text=as_text(value), sources=reply.sources, gaps=task.adopt(reply.gaps))
    result.data = data  # It is parsed JSON, which needs no validating.
    return result
