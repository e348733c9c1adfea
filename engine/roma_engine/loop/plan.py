"""Deciding how a node is split, up to the step that accepts its plan."""

import json
from functools import partial
from itertools import count
from typing import Any

from roma_engine.errors import Failure
from roma_engine.loop.execute import conform
from roma_engine.models.protocol import Host
from roma_engine.roles.model_roles import may_split
from roma_engine.runtime.budget import LIMIT_CODES, exhausted
from roma_engine.runtime.run import Place
from roma_engine.storage.records import Step
from roma_engine.values.tasks import Approval, Brief, Plan, Subtask, Task

TYPICAL_CALL = (2000, 700)  # Tokens in and out, for estimates.


async def decide(at: Place, brief: Brief) -> Plan:
    """The subtasks that this round adds. With none, the node is done in one piece, or its results combined again."""
    run, task = at.run, brief.task
    if brief.attempt is None:
        known_atomic = task.subtask.atomic and run.spec.atomizer == "auto"
        planned = (
            task.subtask.for_each or _is_given(at) or _is_reviewed_root(at) or (may_split(at) and not known_atomic)
        )
    else:
        planned = task.subtask.for_each or (may_split(at) and (bool(brief.findings) or not brief.by_person))
    return await (at / "plan").step("plan", Plan, partial(_accept, at / "plan", brief)) if planned else Plan()


async def _accept(at: Place, brief: Brief, step: Step) -> Plan:
    run, task = at.run, brief.task
    approved, guidance = False, list[str]()
    for number in count(1):
        here = at if number == 1 else at / f"revision{number}"
        plan = await _draft(here, brief, first=number == 1)
        if not _is_reviewed(at, brief, plan):
            break
        plan, decision = await _review(here, brief, plan)
        if approved := decision == "approve":
            break
        shown = json.dumps([subtask.model_dump(exclude_defaults=True) for subtask in plan.subtasks], ensure_ascii=False)
        objection = f"A person wants this plan changed:\n{shown}\nThey say: {plan.feedback}"
        guidance += [plan.feedback] if task.subtask.for_each else []  # No planner can heed it, so the items must.
        brief = brief.model_copy(update={"objection": f"{brief.objection}\n\n{objection}".strip()})

    # Nothing is awaited between counting the room and taking it, so the limit holds under any concurrency.
    room = run.limits.max_nodes - run.journal.nodes
    if len(plan.subtasks) > room:
        limit = exhausted(run.limits, "max_nodes")
        if task.subtask.for_each and room:
            plan.gaps = [task.gap(limit.code, f"{limit} Only {room} of {len(plan.subtasks)} items were done.")]
            del plan.subtasks[room:]
        elif approved or not task.uses_model:
            raise limit
        else:
            plan = Plan(note=f"Not split. {limit}")
    plan.feedback = "\n".join(filter(None, [*guidance, plan.feedback]))
    plan.first = brief.children + 1
    step.nodes = len(plan.subtasks)
    run.journal.nodes += step.nodes
    return plan


async def _draft(at: Place, brief: Brief, *, first: bool) -> Plan:
    """A proposal. Once a person has been shown one, it is that one, whatever has changed since."""
    run, task = at.run, brief.task
    if shown := (at / "draft").recorded(Plan):
        return shown
    if task.subtask.for_each:
        return _expand(task.subtask, await _items(at))
    if first and brief.attempt is None and _is_given(at):
        return Plan(subtasks=run.spec.subtasks or [])
    if not may_split(at):
        return Plan(note="Not split, because max_depth allows no subtasks.")
    if run.journal.nodes >= run.limits.max_nodes:
        return Plan(note=f"Not split. {exhausted(run.limits, 'max_nodes')}")
    try:
        if first and _asks_atomizer(at, brief) and await run.services.roles.atomize(at / "atomize", brief):
            return Plan()
        return await run.services.roles.plan(at / "propose", brief)
    except Failure as failure:
        if failure.code in LIMIT_CODES:
            raise
        return Plan(note=f"No usable plan, so the task is executed directly. {failure}")


def _asks_atomizer(at: Place, brief: Brief) -> bool:
    """For a host, each request is a round trip, so there the planner's reply doubles as the atomizer's."""
    folded = all(isinstance(at.run.model(role), Host) for role in ("atomizer", "planner"))
    return brief.attempt is None and not folded and not (at.run.spec.must_plan and not at.task.depth)


def _is_given(at: Place) -> bool:
    return not at.task.depth and at.run.spec.subtasks is not None


def _is_reviewed_root(at: Place) -> bool:
    return not at.task.depth and bool({"plan", "all_plans"} & set(at.run.spec.review))


def _is_reviewed(at: Place, brief: Brief, plan: Plan) -> bool:
    if not plan.subtasks:  # A caller who asked to see the root's plan expects nothing to run unseen.
        return _is_reviewed_root(at) and brief.attempt is None
    return _is_reviewed_root(at) or "all_plans" in at.run.spec.review or at.task.subtask.review


async def _review(at: Place, brief: Brief, plan: Plan) -> tuple[Plan, str]:
    async def keep(step: Step) -> Plan:
        return plan

    plan = await (at / "draft").step("draft", Plan, keep)
    decision = await (at / "review").ask(
        Approval(
            kind="plan",
            goal=at.task.goal,
            subtasks=plan.subtasks,
            note=plan.note
            or (None if plan.subtasks else "The task needs no splitting, and will be done in one piece."),
            existing=list(brief.findings) or None,
            estimate=await _estimate(at, plan),
        )
    )
    if decision.decision == "reject":
        raise Failure("rejected", f"A person rejected the plan. {decision.feedback}".strip())
    subtasks = plan.subtasks if decision.subtasks is None else decision.subtasks
    return plan.model_copy(update={"subtasks": subtasks, "feedback": decision.feedback}), decision.decision


async def _estimate(at: Place, plan: Plan) -> dict[str, Any]:
    """The calls that the plan needs if nothing is split further, and their cost at a typical length."""
    run = at.run
    calls = ["aggregator"] * (bool(plan.subtasks) and plan.combine == "synthesize" and not at.task.subtask.for_each)
    calls += ["verifier"] * (run.spec.verify == "all" or (run.spec.verify == "root" and not at.task.depth))
    for subtask in plan.subtasks or [at.task.subtask]:
        if subtask.uses_model and plan.subtasks:
            asks = not subtask.atomic or run.spec.atomizer == "always"
            calls += ["atomizer"] * (asks and at.task.depth + 1 < run.limits.max_depth)
            calls += ["verifier"] * (run.spec.verify == "all")
        calls += [subtask.kind] * subtask.uses_model
    cost: float | None = 0.0
    for name in set(calls):
        traits = await run.model(
            name, "executor" if name not in ("atomizer", "aggregator", "verifier") else name
        ).traits()
        if cost is None or traits.input_price is None or traits.output_price is None:
            cost = None
        else:
            cost += calls.count(name) * (TYPICAL_CALL[0] * traits.input_price + TYPICAL_CALL[1] * traits.output_price)
    note = "Rough: tool turns, further splits, for_each items and repairs add to it."
    return {"model_calls": len(calls), "cost_usd": cost and round(cost, 4), "note": note}


async def _items(at: Place) -> Any:
    """The list that a dependency gave. A repair may name one that was not asked for a list, so a model makes it one."""
    found = at.task.items
    if isinstance(found.result.data, list):
        return found.result.data
    task = Task(id=at.task.id, subtask=Subtask(id=found.key, goal=found.goal), output_schema={"type": "array"})
    return (await conform(Place(at.run, task, at.path), Brief(task=task), found.result)).data


def _expand(template: Subtask, items: list[Any]) -> Plan:
    """One child for each item."""
    goal = template.goal if "{item}" in template.goal else f"{template.goal}\nItem: {{item}}"
    return Plan(
        subtasks=[
            Subtask(
                id=f"{template.id[:180]}-{number}",
                goal=_fill(goal, item, as_text=True)[:200_000] or "(empty item)",
                kind=template.kind,
                atomic=template.atomic,
                executors=template.executors,
                arguments=_fill(template.arguments, item),
            )
            for number, item in enumerate(items, 1)
        ]
    )


def _fill(template: Any, item: Any, *, as_text: bool = False) -> Any:
    """An argument that is only `{item}` takes the item with its type; elsewhere the item is written as text."""
    if isinstance(template, dict):
        return {key: _fill(value, item) for key, value in template.items()}
    if isinstance(template, list):
        return [_fill(value, item) for value in template]
    if template == "{item}" and not as_text:
        return item
    if isinstance(template, str):
        return template.replace("{item}", item if isinstance(item, str) else json.dumps(item, ensure_ascii=False))
    return template
