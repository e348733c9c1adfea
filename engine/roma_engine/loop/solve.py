"""ROMA's loop: atomize, plan, execute, aggregate and verify, recursively."""

from collections import defaultdict
from functools import partial

import anyio

from roma_engine.errors import Failure
from roma_engine.loop.execute import aggregate, execute
from roma_engine.loop.plan import decide
from roma_engine.loop.verify import is_futile, judge, supplied
from roma_engine.plans import ranks
from roma_engine.runtime.journal import dump
from roma_engine.runtime.run import Place, Run
from roma_engine.storage.records import Step
from roma_engine.values.spec import ROOT
from roma_engine.values.tasks import Brief, Combine, Finding, Override, Plan, Result, Subtask, Task

STARTS_AT_ONCE = 50  # A wide plan starts in batches, no faster than its calls are made.


async def solve(run: Run, brief: Brief, round_number: int = 1) -> Result:
    """A node's result. A failure is a result too, so it never costs a sibling its work."""
    name = f"round{round_number}"
    try:
        plan = await decide(Place(run, brief.task, name), brief)  # The atomizer, then the planner.
        brief = brief.model_copy(update={"task": brief.task.steered(plan.feedback)})
        if plan.subtasks:
            brief = await solve_subtasks(run, brief, plan)
        elif is_futile(brief):
            raise Failure("no_repair", "The planner found nothing to add.")
        elif brief.by_person:
            brief.combine = "synthesize"  # The same results joined again would ignore what the person asked.
        if brief.findings:
            result = await aggregate(Place(run, brief.task, f"{name}/aggregate"), brief)
        else:
            result = await execute(Place(run, brief.task, f"{name}/execute"), brief)
    except Failure as failure:
        result = brief.task.failure(failure.code, str(failure))
    outcome = await judge(Place(run, brief.task, name), brief, result)  # The verifier, then any reviewer.
    return outcome if isinstance(outcome, Result) else await solve(run, outcome, round_number + 1)


async def solve_subtasks(run: Run, brief: Brief, plan: Plan) -> Brief:
    """Start each subtask the moment that its own dependencies are done. One with a known id replaces the old."""
    parent = brief.task
    found: dict[str, Finding] = {}
    unmet: dict[str, set[str]] = {subtask.id: set() for subtask in plan.subtasks}
    dependants = defaultdict(list)
    for index, subtask in enumerate(plan.subtasks):
        for key in unmet.keys() & subtask.depends_on:
            unmet[subtask.id].add(key)
            dependants[key].append(index)
    listed, rank = {subtask.for_each for subtask in plan.subtasks}, ranks(plan.subtasks)

    async def branch(index: int) -> None:
        subtask = plan.subtasks[index]
        needs = [found.get(key) or brief.findings[key] for key in subtask.depends_on]
        child = _child(parent, f"{parent.id}.{plan.first + index}", subtask, needs)
        child.output_schema = {"type": "array"} if subtask.id in listed else None
        child.is_repair, child.rank = parent.is_repair or brief.attempt is not None, parent.rank + rank[subtask.id]
        found[subtask.id] = _better(await settle(run, child, needs), brief.findings.get(subtask.id))
        for waiting in dependants[subtask.id]:
            unmet[plan.subtasks[waiting].id].remove(subtask.id)
            if not unmet[plan.subtasks[waiting].id]:
                start(partial(branch, waiting))

    ready = [index for index, subtask in enumerate(plan.subtasks) if not unmet[subtask.id]]
    async with run.activity.branches() as start:
        for started, index in enumerate(sorted(ready, key=lambda index: -rank[plan.subtasks[index].id]), 1):
            start(partial(branch, index))
            if not started % STARTS_AT_ONCE:
                await anyio.lowlevel.checkpoint()
                for slots in (run.services.model_slots, run.services.tool_slots):
                    await slots.wait_for_short_line(run.id)
    return brief.model_copy(
        update={
            "findings": brief.findings | {subtask.id: found[subtask.id] for subtask in plan.subtasks},
            "combine": _combination(brief, plan),
            "children": brief.children + len(plan.subtasks),
            "gaps": brief.gaps + plan.gaps,
        }
    )


def _combination(brief: Brief, plan: Plan) -> Combine:
    """A repair keeps the way of combining, unless it adds one result in place of joined sections."""
    supersedes = (brief.combine, plan.combine) == ("concat", "last") and plan.subtasks[-1].id not in brief.findings
    return plan.combine if supersedes or not brief.findings else brief.combine


def _better(new: Finding, replaced: Finding | None) -> Finding:
    """A replacement that fails leaves the old result standing, with the failure as its gap."""
    if not (new.result.failed and replaced and not replaced.result.failed):
        return new
    return replaced.model_copy(update={"result": replaced.result.model_copy(update={"gaps": new.result.gaps})})


def _child(parent: Task, node_id: str, subtask: Subtask, needs: list[Finding]) -> Task:
    """A child sees its ancestors' goals and feedback, and the results of its own and their dependencies."""
    if parent.subtask.for_each:  # An item stands in for its template, and has no use for the whole list.
        listed = parent.items
        inputs = tuple(found for found in parent.inputs if found is not listed)
        return parent.steered(listed.result.feedback).model_copy(
            update={"id": node_id, "subtask": subtask, "inputs": inputs, "depth": parent.depth + 1}
        )
    return Task(
        id=node_id,
        subtask=subtask if subtask.executors else subtask.model_copy(update={"executors": parent.subtask.executors}),
        depth=parent.depth + 1,
        ancestors=(*parent.ancestors, parent.goal),
        feedback=parent.feedback,
        within=tuple(parent.subtask.executors),
        inputs=(*parent.inputs, *needs),
    )


async def settle(run: Run, task: Task, needs: list[Finding]) -> Finding:
    """Solve a node as one step, so that a resume never looks inside a finished one."""
    override = Place(run, task, "override").recorded(Override) or Override()
    if override.goal:
        task.subtask = task.subtask.model_copy(update={"goal": override.goal})

    async def work(step: Step) -> Result:
        step.inputs = dump({"goal": task.goal})
        if override.result is not None:
            result = supplied(task, override.result).model_copy(update={"feedback": override.feedback})
        elif missing := [found.key for found in needs if found.result.failed]:
            result = task.failure("skipped", f"It depends on {missing[0]!r}, which gave no result.")
        else:
            result = await solve(run, Brief(task=task.steered(override.feedback)))
        step.outcome = result.status
        return result

    result = await Place(run, task, "result").step("result", Result, work)
    return Finding(key=task.subtask.id, goal=task.goal, kind=task.subtask.kind, result=result, subtask=task.subtask)


async def solve_root(run: Run) -> Result:
    spec = run.spec
    subtask = Subtask(id="root", goal=spec.goal)
    task = Task(id=ROOT, subtask=subtask, inputs=tuple(spec.earlier), output_schema=spec.output_schema)
    return (await settle(run, task, [])).result
