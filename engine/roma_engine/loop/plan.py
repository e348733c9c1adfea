"""Whether a node is split, and how: a plan is proposed by one of its sources, checked, reviewed and accepted."""

import json
import logging
from functools import partial
from itertools import count

from roma_engine import plans
from roma_engine.errors import Failure
from roma_engine.loop.for_each import parts
from roma_engine.loop.for_each.plan import counts_as_items, over_limit_gap, plan_items
from roma_engine.loop.node import Node
from roma_engine.loop.review import plan_needs_review, review_plan, reviews_root_plan
from roma_engine.runtime.limits.budget import exhausted
from roma_engine.runtime.run import Place
from roma_engine.storage.records import ITEMS, Step
from roma_engine.values.spec import LIMIT_CODES
from roma_engine.values.tasks import Brief, Plan

log = logging.getLogger(__name__)


async def atomize(node: Node) -> bool:
    """True if the atomizer says that no plan is needed. False leaves the question to the plan's source."""
    if node.run.spec.is_for_agent(node.task.subtask) and not node.task.subtask.for_each:
        return True
    if node.task.items:
        return node.retry is not None or await parts.fits(node)
    if not _needs_atomizer(node):
        return False
    try:
        return await node.run.roles.atomize(node.at("plan/atomize"), node.brief())
    except Failure as failure:
        if failure.code in LIMIT_CODES:
            raise
        node.atomizer_fault = str(failure)
        return True


def _is_marked_atomic(node: Node) -> bool:
    """Whether the parent's planner has already said so, and the settings trust it."""
    return node.task.subtask.atomic and node.run.spec.atomizer == "auto"


def _needs_atomizer(node: Node) -> bool:
    run = node.run
    if node.retry or _is_marked_atomic(node) or not run.may_split(node.task) or run.nodes_left <= 0:
        return False
    if node.is_root and (run.spec.must_plan or run.spec.subtasks is not None):
        return False
    if node.at("plan").is_done or node.at("plan/draft").is_done:
        return False  # It was decided before a resume.
    # Each request to a host is a round trip, so there the planner's reply doubles as the atomizer's.
    return not (run.is_hosted("atomizer") and run.is_hosted("planner"))


async def make_plan(node: Node, *, atomic: bool) -> Plan:
    """The subtasks that this round adds. With none, the node is done in one piece, or its results combined again."""
    plan = Plan()
    if _needs_plan(node, atomic):
        at = node.at("plan")
        is_replayed = at.is_done
        plan = await at.step("plan", Plan, partial(_accept, node, atomic))
        if is_replayed and (faults := _faults(node, plan)):  # An earlier release recorded plans unchecked.
            raise Failure("bad_plan", f"The recorded plan cannot be used. {faults}")
    node.steer(plan.feedback)
    if node.retry and not plan.subtasks:
        _prepare_to_repeat(node)
    return plan


def _needs_plan(node: Node, atomic: bool) -> bool:
    if node.task.items:
        return not atomic
    if node.task.subtask.for_each:
        return True
    may_split = node.run.may_split(node.task)
    if node.retry:
        return may_split and (bool(node.findings) or node.retry.rule.may_split_a_leaf)
    if _has_given_plan(node) or reviews_root_plan(node):
        return True
    return may_split and not _is_marked_atomic(node)


def _has_given_plan(node: Node) -> bool:
    return node.is_root and node.retry is None and node.run.spec.subtasks is not None


def _prepare_to_repeat(node: Node) -> None:
    """A later round adds no subtasks. Fail if it could only do again what has been done."""
    assert node.retry
    if node.retry.why == "person":
        node.combine = "synthesize"  # The same results joined again would ignore what the person asked.
    elif not node.retry.rule.may_repeat or node.combine == "concat":
        raise Failure("no_repair", "The planner found nothing to add.")


async def _accept(node: Node, atomic: bool, step: Step) -> Plan:
    """The action of the step `plan`, whose output adds the subtasks to the tree."""
    plan, approved = await _agree(node, atomic)
    # Nothing is awaited between counting the room and taking it, so the limit holds under any concurrency.
    plan = _within_node_limit(node, plan, approved=approved)
    plan.first = node.children + 1
    step.nodes = len(plan.subtasks)
    step.outcome = ITEMS if counts_as_items(node) else ""
    node.run.journal.count_nodes(step)
    return plan


async def _agree(node: Node, atomic: bool) -> tuple[Plan, bool]:
    """Propose plans until one needs no review or a person approves it. Also returns whether a person did."""
    brief = node.brief()
    node.plan_feedback = ""
    guidance: list[str] = []
    for number in count(1):
        at = node.at("plan" if number == 1 else f"plan/revision{number}")
        plan = await _propose(at, node, brief, atomic=atomic, is_revision=number > 1)
        if not plan_needs_review(node, plan):
            return _with_guidance(plan, [node.plan_feedback, *guidance]), False
        plan, decision = await review_plan(at, node, plan)
        if decision == "approve":
            return _with_guidance(plan, [node.plan_feedback, *guidance]), True
        if node.task.subtask.for_each:
            guidance.append(plan.feedback)  # Code makes this plan, so it is the items that must heed the person.
        brief = _with_objection(brief, plan)
    raise AssertionError("count() never ends")


def _with_guidance(plan: Plan, guidance: list[str]) -> Plan:
    plan.feedback = "\n".join(filter(None, [*guidance, plan.feedback]))
    return plan


def _with_objection(brief: Brief, revised: Plan) -> Brief:
    subtasks = [subtask.model_dump(exclude_defaults=True) for subtask in revised.subtasks]
    shown = json.dumps(subtasks, ensure_ascii=False)
    objection = f"A person wants this plan changed:\n{shown}\nThey say: {revised.feedback}"
    return brief.model_copy(update={"objection": f"{brief.objection}\n\n{objection}".strip()})


async def _propose(at: Place, node: Node, brief: Brief, *, atomic: bool, is_revision: bool) -> Plan:
    """A checked plan from the node's source: a list of items, one large item, the caller, or the planner."""
    if shown := (at / "draft").recorded(Plan):
        return shown  # Once a person has been shown a plan it stays, whatever has changed since.
    if node.task.subtask.for_each:
        return await plan_items(node)
    if node.task.items:
        return await parts.plan_parts(node)
    if _has_given_plan(node) and not is_revision:
        plan = Plan(subtasks=node.run.spec.subtasks or [], combine=node.run.spec.combine)
    elif atomic and not is_revision:
        return _no_usable_plan(node.atomizer_fault) if node.atomizer_fault else Plan()
    else:
        plan = await _ask_planner(at, node, brief)
    if faults := _faults(node, plan):
        log.warning("Node %s was given a plan that cannot be used, and is executed directly.", node.task.id)
        return _no_usable_plan(faults)
    return plan


async def _ask_planner(at: Place, node: Node, brief: Brief) -> Plan:
    run = node.run
    if not run.may_split(node.task):
        return Plan(note="Not split, because max_depth allows no subtasks.")
    if run.nodes_left <= 0:
        return Plan(note=f"Not split. {exhausted(run.limits, 'max_nodes')}")
    try:
        return await run.roles.plan(at / "propose", brief)
    except Failure as failure:
        if failure.code in LIMIT_CODES:
            raise
        return _no_usable_plan(str(failure))


def _faults(node: Node, plan: Plan) -> str:
    if not plan.subtasks or plan.listed is not None:
        return ""
    return plans.describe(plans.structural_faults(plan.subtasks, existing=node.findings))


def _no_usable_plan(reason: str) -> Plan:
    return Plan(note=f"No usable plan, so the task is executed directly. {reason}")


def _within_node_limit(node: Node, plan: Plan, *, approved: bool) -> Plan:
    run = node.run
    if counts_as_items(node):
        limit_name = "max_items"
        room = (run.limits.max_items or 0) - run.journal.items
    else:
        limit_name = "max_nodes"
        room = run.nodes_left
    if len(plan.subtasks) <= room:
        return plan
    limit = exhausted(run.limits, limit_name)
    if node.task.subtask.for_each and room:
        plan.gaps = [over_limit_gap(node, plan, room, limit)]
        del plan.subtasks[room:]
        return plan
    if approved or not node.task.uses_model or node.task.items:
        raise limit
    return Plan(note=f"Not split. {limit}")
