"""The order of a plan's subtasks: each starts the moment that its own dependencies are done."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import anyio

from roma_engine import plans
from roma_engine.history import reuse
from roma_engine.loop.for_each import parts
from roma_engine.loop.for_each.schedule import Items
from roma_engine.loop.node import STARTS_AT_ONCE, Node, Solve, settle
from roma_engine.runtime.feed import Feed
from roma_engine.values.tasks import Combine, Finding, Plan, Result, Subtask, Task


async def solve_subtasks(node: Node, plan: Plan, solve: Solve) -> None:
    """Add the plan's results to the node's findings. A subtask with a known id replaces the old one."""
    if not plan.subtasks:
        return
    items = await Items.of(node, plan, solve) if node.task.subtask.for_each else None
    if items and not any(subtask.depends_on for subtask in plan.subtasks):  # Only a person's edit orders items.
        await items.solve_all()
        found = {key: _better_of(finding, node.findings.get(key)) for key, finding in items.found.items()}
    else:
        found = await _Graph(node, plan, items, solve).solve()

    node.combine = _combination(node, plan)
    node.findings = node.findings | {subtask.id: found[subtask.id] for subtask in plan.subtasks}
    node.children += len(plan.subtasks)
    node.gaps = node.gaps + plan.gaps


class _Graph:
    """A plan's subtasks, and which of them still wait for which."""

    def __init__(self, node: Node, plan: Plan, items: Items | None, solve: Solve) -> None:
        self._node = node
        self._subtasks = plan.subtasks
        self._items = items
        self._solve = solve
        self._node_ids = node.child_ids(plan)
        self._ranks = plans.ranks(plan.subtasks)
        self._lists = {subtask.for_each for subtask in plan.subtasks}
        self._found: dict[str, Finding] = {}
        self._digests: dict[str, str] = {}
        self._pipes: dict[str, tuple[Feed, Finding]] = {}
        """For each for_each that is at work and feeds another: the feed, and what stands in for its finding."""
        self._unmet = {subtask.id: self._node_ids.keys() & subtask.depends_on for subtask in plan.subtasks}
        self._dependants: dict[str, list[Subtask]] = defaultdict(list)
        for subtask in plan.subtasks:
            for key in self._unmet[subtask.id]:
                self._dependants[key].append(subtask)

    async def solve(self) -> dict[str, Finding]:
        run = self._node.run
        ready = [subtask for subtask in self._subtasks if not self._unmet[subtask.id]]
        longest_chains_first = sorted(ready, key=lambda subtask: -self._ranks[subtask.id])

        async with run.activity.branches() as start_branch:

            def start(subtask: Subtask) -> None:
                start_branch(partial(self._branch, subtask, start))

            for started, subtask in enumerate(longest_chains_first, 1):
                start(subtask)
                if started % STARTS_AT_ONCE == 0:
                    await anyio.lowlevel.checkpoint()
                    await run.wait_for_short_queues()
        return self._found

    async def _branch(self, subtask: Subtask, start: Callable[[Subtask], None]) -> None:
        child = await self._child(subtask)
        dependants = self._dependants[subtask.id]
        piped = [other for other in dependants if self._may_pipe(subtask, other)]
        if piped:
            child.feed_out = Feed(child.run.activity, on_open=partial(self._release, subtask, piped, start))
            pending = Finding(key=subtask.id, goal=subtask.goal, result=Result(), subtask=subtask)
            pending.node_id = child.task.id
            self._pipes[subtask.id] = (child.feed_out, pending)

        finding = await settle(child, self._solve)
        self._found[subtask.id] = _better_of(finding, self._node.findings.get(subtask.id))
        if child.feed_out:
            del self._pipes[subtask.id]
            child.feed_out.close(finding.result.items)
        self._release(subtask, dependants, start)

    def _release(self, done: Subtask, dependants: list[Subtask], start: Callable[[Subtask], None]) -> None:
        """Start those that were waiting only for this subtask."""
        for subtask in dependants:
            unmet = self._unmet[subtask.id]
            if done.id in unmet:
                unmet.remove(done.id)
                if not unmet:
                    start(subtask)

    def _may_pipe(self, first: Subtask, second: Subtask) -> bool:
        """Whether items may go on one by one. They may not while a person could still change their results."""
        spec = self._node.run.spec
        if not first.for_each or second.for_each != first.id or first.id in self._node.findings:
            return False
        is_reviewed = first.review or second.review or "results" in spec.review or "all_plans" in spec.review
        return not is_reviewed and not spec.sample and not spec.repository  # The second needs the first's patches.

    async def _child(self, subtask: Subtask) -> Node:
        node = self._node
        needs = [self._finding(key) for key in subtask.depends_on]
        if self._items:
            child = await self._items.child(subtask)
        elif node.task.items:
            child = node.child(parts.part_task(node.task, self._node_ids[subtask.id], subtask))
        else:
            child = node.child(self._task(subtask, needs))
        if node.run.spec.repository:
            self._add_patches_needed(child)
        child.task.rank = node.task.rank + self._ranks[subtask.id]
        if subtask.for_each in self._pipes:
            child.feed_in = self._pipes[subtask.for_each][0]
        failed = [found.key for found in needs if found.result.failed]
        if failed:
            child.blocked = child.task.failure("skipped", f"It depends on {failed[0]!r}, which gave no result.")
        return child

    def _add_patches_needed(self, child: Node) -> None:
        """Those of earlier rounds are in the parent's view already."""
        follows = set(child.task.follows)
        child.builds_on = [self._found[key] for key, node_id in self._node_ids.items() if node_id in follows]
        changes = [patch.files for found in child.builds_on for patch in found.result.patches]
        child.task.basis = reuse.digest(child.task.basis, child.task.view, changes)

    def _finding(self, key: str) -> Finding:
        if key in self._pipes:
            return self._pipes[key][1]
        return self._found.get(key) or self._node.findings[key]

    def _task(self, subtask: Subtask, needs: list[Finding]) -> Task:
        parent = self._node.task
        task = parent.child(self._node_ids[subtask.id], subtask, needs)
        task.is_list = subtask.id in self._lists
        task.output_schema = subtask.result_schema(is_list=task.is_list)
        # An item rests on its own content, and not on the rest of its list.
        inputs = [self._digest(found) for found in needs if found.key != subtask.for_each]
        task.basis = reuse.digest(parent.basis, parent.goal, inputs)
        return task

    def _digest(self, found: Finding) -> str:
        if found.node_id not in self._digests:
            self._digests[found.node_id] = reuse.digest_of_result(found.result)
        return self._digests[found.node_id]


def _combination(node: Node, plan: Plan) -> Combine:
    """A repair keeps the way of combining, unless it adds one new result in place of joined sections."""
    if not node.findings:
        return plan.combine
    if node.combine == "concat" and plan.combine == "last" and plan.subtasks[-1].id not in node.findings:
        return "last"
    return node.combine


def _better_of(new: Finding, replaced: Finding | None) -> Finding:
    """A replacement that fails leaves the old result standing, with the failure as its gap."""
    if not new.result.failed or replaced is None or replaced.result.failed:
        return new
    result = replaced.result.model_copy(update={"gaps": new.result.gaps})
    return replaced.model_copy(update={"result": result})
