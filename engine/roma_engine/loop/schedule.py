"""The order of a plan's subtasks: each starts the moment that its own dependencies are done."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from roma_engine import plans
from roma_engine.loop import for_each
from roma_engine.loop.node import Node
from roma_engine.loop.review import written_by_person
from roma_engine.runtime.journal import dump
from roma_engine.runtime.run import Place, Run
from roma_engine.storage.records import Step
from roma_engine.values.tasks import Combine, Finding, Override, Plan, Result, Subtask, Task

STARTS_AT_ONCE = 50  # A wide plan starts in batches, no faster than its calls are made.

Solve = Callable[[Node], Awaitable[Result]]


async def solve_subtasks(node: Node, plan: Plan, solve: Solve) -> None:
    """Add the plan's results to the node's findings. A subtask with a known id replaces the old one."""
    if not plan.subtasks:
        return
    graph = _Graph(plan)
    found: dict[str, Finding] = {}

    async def branch(subtask: Subtask) -> None:
        needs = [found.get(key) or node.findings[key] for key in subtask.depends_on]
        finding = await settle(node.run, _child(node, graph, subtask, needs), needs, solve)
        found[subtask.id] = _better_of(finding, node.findings.get(subtask.id))
        for ready in graph.finish(subtask):
            start(partial(branch, ready))

    async with node.run.activity.branches() as start:
        for started, subtask in enumerate(graph.ready_at_start(), 1):
            start(partial(branch, subtask))
            if started % STARTS_AT_ONCE == 0:
                await anyio.lowlevel.checkpoint()
                await node.run.wait_for_short_queues()

    node.combine = _combination(node, plan)
    node.findings = node.findings | {subtask.id: found[subtask.id] for subtask in plan.subtasks}
    node.children += len(plan.subtasks)
    node.gaps = node.gaps + plan.gaps


async def settle(run: Run, task: Task, needs: list[Finding], solve: Solve) -> Finding:
    """Solve a node as one step, so that a resume never looks inside a finished one."""
    override = Place(run, task, "override").recorded(Override) or Override()
    if override.goal:
        task.subtask = task.subtask.model_copy(update={"goal": override.goal})

    async def work(step: Step) -> Result:
        step.inputs = dump({"goal": task.goal})
        failed = [found.key for found in needs if found.result.failed]
        if override.result is not None:
            result = written_by_person(task, override.result)
            result.feedback = override.feedback
        elif failed:
            result = task.failure("skipped", f"It depends on {failed[0]!r}, which gave no result.")
        else:
            result = await solve(Node(run, task.steered(override.feedback)))
        step.outcome = result.status
        return result

    result = await Place(run, task, "result").step("result", Result, work)
    return Finding(key=task.subtask.id, goal=task.goal, kind=task.subtask.kind, result=result, subtask=task.subtask)


class _Graph:
    """Which of a plan's subtasks still wait for which."""

    def __init__(self, plan: Plan) -> None:
        self.ranks = plans.ranks(plan.subtasks)
        self.numbers = {subtask.id: number for number, subtask in enumerate(plan.subtasks, plan.first)}
        self.lists = {subtask.for_each for subtask in plan.subtasks}
        """The ids of the subtasks that must yield a list."""
        self._subtasks = plan.subtasks
        self._unmet = {subtask.id: self.numbers.keys() & subtask.depends_on for subtask in plan.subtasks}
        self._dependants: dict[str, list[Subtask]] = defaultdict(list)
        for subtask in plan.subtasks:
            for key in self._unmet[subtask.id]:
                self._dependants[key].append(subtask)

    def ready_at_start(self) -> list[Subtask]:
        """The longest chains first."""
        ready = [subtask for subtask in self._subtasks if not self._unmet[subtask.id]]
        return sorted(ready, key=lambda subtask: -self.ranks[subtask.id])

    def finish(self, done: Subtask) -> list[Subtask]:
        """The subtasks that were waiting only for this one."""
        ready = []
        for subtask in self._dependants[done.id]:
            self._unmet[subtask.id].remove(done.id)
            if not self._unmet[subtask.id]:
                ready.append(subtask)
        return ready


def _child(node: Node, graph: _Graph, subtask: Subtask, needs: list[Finding]) -> Task:
    parent = node.task
    node_id = f"{parent.id}.{graph.numbers[subtask.id]}"
    if parent.subtask.for_each:
        child = for_each.item_task(parent, node_id, subtask)
    else:
        child = parent.child(node_id, subtask, needs)
    child.output_schema = {"type": "array"} if subtask.id in graph.lists else None
    child.is_repair = parent.is_repair or node.retry is not None
    child.rank = parent.rank + graph.ranks[subtask.id]
    return child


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
