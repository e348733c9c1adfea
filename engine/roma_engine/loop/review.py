"""Stopping for a person, who approves, edits, revises or rejects a plan or a result."""

from roma_engine.errors import Failure
from roma_engine.loop.estimate import estimate
from roma_engine.loop.for_each.forecast import review_sample
from roma_engine.loop.node import Judgement, Node, Retry, written_by_person
from roma_engine.loop.repository.repair import is_about_the_patch
from roma_engine.runtime.run import Place
from roma_engine.storage.records import Step
from roma_engine.values.tasks import Approval, Plan

MOST_GAPS_NOTED = 5


def reviews_root_plan(node: Node) -> bool:
    review = node.run.spec.review
    return node.is_root and ("plan" in review or "all_plans" in review)


def plan_needs_review(node: Node, plan: Plan) -> bool:
    if not plan.subtasks:  # A caller who asked to see the root's plan expects nothing to run unseen.
        return reviews_root_plan(node) and node.retry is None
    return reviews_root_plan(node) or "all_plans" in node.run.spec.review or node.task.subtask.review


async def review_plan(at: Place, node: Node, plan: Plan) -> tuple[Plan, str]:
    """The plan with the person's edits and feedback, and their decision: approve or revise."""

    async def keep_draft(step: Step) -> Plan:
        return plan

    plan = await (at / "draft").step("draft", Plan, keep_draft)
    note = plan.note
    if not note and not plan.subtasks:
        note = "The task needs no splitting, and will be done in one piece."
    approval = Approval(
        kind="plan",
        goal=node.task.goal,
        subtasks=plan.subtasks,
        note=note or None,
        existing=list(node.findings) or None,
        estimate=await estimate(node, plan),
    )
    decision = await (at / "review").ask(approval)
    if decision.decision == "reject":
        raise Failure("rejected", f"A person rejected the plan. {decision.feedback}".strip())
    subtasks = plan.subtasks if decision.subtasks is None else decision.subtasks
    return plan.model_copy(update={"subtasks": subtasks, "feedback": decision.feedback}), decision.decision


async def review(node: Node, judgement: Judgement) -> Judgement:
    """Show a person a result that would otherwise stand."""
    result = judgement.result
    if node.is_sampling and node.findings:
        return await review_sample(node, result)
    if judgement.retry or result.failed or not _result_needs_review(node):
        return judgement

    task = node.task
    reasons = [gap.reason for gap in result.gaps[:MOST_GAPS_NOTED]]
    note = " ".join([judgement.setback, *reasons]).strip()
    decision = await node.at("review").ask(
        Approval(kind="result", goal=task.goal, result=result.text, note=note or None, output_schema=task.output_schema)
    )
    if decision.decision == "reject":
        return Judgement(task.failure("rejected", f"A person rejected the result. {decision.feedback}".strip()))
    if decision.decision == "revise":
        node.steer(decision.feedback)
        return Judgement(result, Retry("person", result, f"A person asks for a change: {decision.feedback}"))

    if decision.result is not None and decision.result != result.text:
        edited = written_by_person(task, decision.result)
        edited.gaps = [gap for gap in result.gaps if gap.node_id != task.id or is_about_the_patch(gap)]
        edited.sources = result.sources
        edited.patches = result.patches
        result = edited
        node.is_edited = True
    feedback = f"{result.feedback}\n{decision.feedback}".strip()
    return Judgement(result.model_copy(update={"feedback": feedback}))


def _result_needs_review(node: Node) -> bool:
    review = node.run.spec.review
    subtask = node.task.subtask
    if subtask.asks_person and not subtask.for_each:
        return False
    if "results" in review or ("answer" in review and node.is_root):
        return True
    return subtask.review and not node.findings  # Where such a subtask was split, its plan was reviewed.
