"""Solving a for_each's items: each by itself, or several to a model call."""

from functools import partial

import anyio
from pydantic import BaseModel

from roma_engine.history import reuse
from roma_engine.loop.for_each import batches
from roma_engine.loop.for_each.items import Template, is_listed_by_code, listing, passed_on, subtask_id
from roma_engine.loop.node import STARTS_AT_ONCE, Node, Solve, earlier_results, settle
from roma_engine.runtime.run import Place
from roma_engine.storage.records import Step
from roma_engine.values.tasks import Finding, Item, Plan, Subtask


class _Batched(BaseModel):
    """The output of the step `batches`. It is recorded, so that a resume groups the items as before."""

    ids: list[str] = []


class Items:
    """One round of a for_each."""

    def __init__(self, node: Node, plan: Plan, items: list[Item], solve: Solve) -> None:
        self.found: dict[str, Finding] = {}
        self._node = node
        self._plan = plan
        self._items = items
        self._solve = solve
        self._template = Template(node.task)
        self._node_ids = node.child_ids(plan)
        self._indexes = {subtask_id(node.task.subtask, index): index for index in range(len(items))}
        if plan.listed is None:
            self._indexes = {}  # The first release's plans say all in their goals, and may have left items out.

    @classmethod
    async def of(cls, node: Node, plan: Plan, solve: Solve) -> "Items":
        items = await listing(node)
        if node.feed_out and node.feed_out.names is None and plan.listed is not None:
            node.feed_out.open([item.name for item in items], listed_by_code=is_listed_by_code(node))
        return cls(node, plan, items, solve)

    async def solve_all(self) -> None:
        run = self._node.run
        batched = await self._choose_batched()
        size = self._template.subtask.batch
        groups = [batched[start : start + size] for start in range(0, len(batched), size)]
        batched_ids = {entry.id for entry in batched}
        alone = [entry for entry in self._plan.subtasks if entry.id not in batched_ids]

        async with run.activity.branches() as start:
            for group in groups:
                start(partial(self._solve_group, group))
                await run.wait_for_short_queues(size)
                await anyio.lowlevel.checkpoint()
            for started, entry in enumerate(alone, 1):
                start(partial(self._solve_alone, entry))
                if started % STARTS_AT_ONCE == 0:
                    await anyio.lowlevel.checkpoint()
                    await run.wait_for_short_queues()

    async def child(self, entry: Subtask) -> Node:
        """The entry's node. If its item comes from the for_each before, this waits for it."""
        node = self._node
        node_id = self._node_ids[entry.id]
        index = self._indexes.get(entry.id)
        if index is None:
            return node.child(self._template.task(node_id, entry))
        if node.feed_in:
            self._items[index] = await node.feed_in.item(index)
        item = self._items[index]
        task, problem = self._template.item_task(node_id, index, item)
        if self._is_edited(entry, index):
            task.subtask = entry
        child = node.child(task)
        if problem:
            child.blocked = task.failure("skipped" if self._is_piped else "unread", problem)
        return child

    @property
    def _is_piped(self) -> bool:
        listed = self._node.task.listed.subtask
        return listed is not None and listed.for_each is not None

    def _is_edited(self, entry: Subtask, index: int) -> bool:
        node = self._node
        may_be_edited = "all_plans" in node.run.spec.review or node.task.subtask.review
        return may_be_edited and not self._template.is_unedited(entry, index, self._items[index])

    async def _solve_alone(self, entry: Subtask) -> None:
        await self._settle(entry, await self.child(entry))

    async def _settle(self, entry: Subtask, child: Node) -> None:
        finding = await settle(child, self._solve)
        if child.task.items:
            finding.goal = entry.goal  # That names the item, as a heading must.
        self.found[entry.id] = finding
        index = self._indexes.get(entry.id)
        if self._node.feed_out and index is not None:
            has_schema = self._template.subtask.output_schema is not None
            self._node.feed_out.publish(index, passed_on(self._items[index], finding, has_schema=has_schema))

    # Batches

    async def _choose_batched(self) -> list[Subtask]:
        subtask = self._template.subtask
        may_edit = self._node.run.spec.repository and (subtask.executors or subtask.kind in ("search", "code"))
        if subtask.batch == 1 or may_edit:  # A patch belongs to one item.
            return []

        async def choose(step: Step) -> _Batched:
            return _Batched(ids=[entry.id for entry in self._plan.subtasks if await self._needs_a_call(entry)])

        chosen = set((await self._node.at("batches").step("batches", _Batched, choose)).ids)
        return [entry for entry in self._plan.subtasks if entry.id in chosen]

    async def _needs_a_call(self, entry: Subtask) -> bool:
        """A rerun may have kept the item's result, or changed this one item. Such an item joins no batch.

        Nor does an image, which a model could not tell from the next.
        """
        node = self._node
        index = self._indexes.get(entry.id)
        if index is None or self._is_edited(entry, index) or self._items[index].image:
            return False
        if {"result", "override"} & set(node.run.journal.paths(self._node_ids[entry.id])):
            return False
        if node.feed_in or not node.run.cached(earlier_results):
            return True
        return not _is_reusable(await self.child(entry))

    async def _solve_group(self, group: list[Subtask]) -> None:
        run = self._node.run
        children = [await self.child(entry) for entry in group]
        if not all(Place(run, child.task, "result").is_done for child in children):
            members = [
                batches.Member(str(position), child, self._items[self._indexes[entry.id]])
                for position, (entry, child) in enumerate(zip(group, children, strict=True), 1)
                if child.blocked is None and not _is_reusable(child)
            ]
            await batches.prepare_results(self._node, self._template, members)
        async with run.activity.branches() as start:
            for entry, child in zip(group, children, strict=True):
                start(partial(self._settle, entry, child))


def _is_reusable(child: Node) -> bool:
    earlier = child.run.cached(earlier_results)
    return bool(earlier) and reuse.fingerprint(child.task) in earlier
