"""Checking what callers supply: decisions, replies, plans and results.

Everything is checked before anything is stored, so a wrong call uses nothing up.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import anyio

from roma_engine import Approval, Decision, Reply, RomaError, Source, Subtask
from roma_engine.errors import unknown
from roma_engine.models.protocol import estimate
from roma_engine.plans import executor_faults, structural_faults
from roma_engine.runtime.journal import dump
from roma_engine.runtime.run import Services
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.store import Store
from roma_engine.text.json_replies import Unusable, read_data
from roma_engine.tools.toolbox import Toolbox
from roma_engine.values.spec import Spec
from roma_server.config.settings import Settings
from roma_server.contract import arguments
from roma_server.service.hosting.prompts import asks_for_whole
from roma_server.wiring.services import Wiring

CHECK_SECONDS = 15  # A server that takes longer to list its tools is left for its leaf to report.
_MOST_FAULTS_NAMED = 10
_MOST_IDS_NAMED = 20
_MOST_IDS_COMPARED = 200  # With an unknown id, to suggest the nearest.
_KINDS_THAT_TAKE = {"subtasks": ("plan",), "result": ("result", "question")}


async def decide(wiring: Wiring, settings: Settings, run: RunRecord, given: arguments.Approve) -> list[Step]:
    """The approvals that the call answers, each with its decision as its output. Nothing is stored."""
    decision = decision_of(given)
    output = dump(decision)
    if given.approval_ids:
        steps = await pending(wiring.store, run, given.approval_ids, approvals=True)
    else:
        steps = await _lone_approval(wiring.store, run, output)
    _check_decision(decision, len(steps))

    for step in steps:
        approval = Approval.model_validate_json(step.inputs)
        _check_decision_suits(step.id, approval, decision)
        if decision.subtasks:
            spec = await wiring.store.spec(run.id)
            services = wiring.services(settings, spec)
            room = spec.limits.max_nodes - run.nodes + await wiring.store.count_items(run.id)
            room = max(room, len(approval.subtasks or ()))  # A plan of items may well be longer than max_nodes.
            await check_plan(decision.subtasks, services, spec, most=room, existing=approval.existing or ())
        step.output = output
    return steps


def decision_of(given: arguments.Approve) -> Decision:
    return Decision(
        decision=given.decision, subtasks=given.subtasks or None, result=given.result, feedback=given.feedback
    )


async def _lone_approval(store: Store, run: RunRecord, decision: str) -> list[Step]:
    """The approval that a call without ids means, if one waits.

    Ids are needed if several wait, or if a tool would be called. They are also needed if this very decision has been
    given before: the call may then be a host's retry, and must not decide an approval that nobody has seen.
    """
    steps = await store.waiting_steps(run.id, "person", inputs=True, limit=_MOST_IDS_NAMED)
    if not steps:
        return []
    calls_a_tool = json.loads(steps[0].inputs)["kind"] in ("tool", "retry")
    if len(steps) > 1 or calls_a_tool or await store.has_decision(run.id, decision):
        ids = ", ".join(step.id for step in steps)
        raise RomaError(f"Say which approvals you mean in approval_ids. Pending: {ids}.")
    return steps


def _edits(decision: Decision) -> list[str]:
    """The names of the arguments that replace what was put up for approval."""
    return [name for name in _KINDS_THAT_TAKE if getattr(decision, name) is not None]


def _check_decision(decision: Decision, approval_count: int) -> None:
    edits = _edits(decision)
    if edits and decision.decision != "approve":
        raise RomaError(f"{edits[0]} goes with the decision approve. With {decision.decision}, give feedback.")
    if decision.subtasks and approval_count > 1:
        raise RomaError("subtasks edits one plan, so give one id in approval_ids.")
    if decision.decision == "revise" and not decision.feedback.strip():
        raise RomaError("revise needs feedback that says what to change.")


def _check_decision_suits(step_id: str, approval: Approval, decision: Decision) -> None:
    for name in _edits(decision):
        if approval.kind not in _KINDS_THAT_TAKE[name]:
            raise RomaError(
                f"{step_id} is a {approval.kind} approval, which takes no {name}. Use revise with feedback."
            )
    if decision.subtasks and approval.rows is not None:
        raise RomaError(f"{step_id} asks about a list's items, and has no subtasks to edit. Use feedback.")
    if decision.result is not None:
        check_result(decision.result, approval.output_schema)
    elif approval.kind == "question" and decision.decision == "approve":
        raise RomaError(f"{step_id} is a question. Give the user's answer in result, or reject it.")


async def reply(store: Store, run: RunRecord, given: Sequence[arguments.Answer]) -> list[Step]:
    """The requests that are answered, each with the host's reply as its output. Nothing is stored."""
    answers = {answer.id: answer for answer in reversed(given)}  # Of two with one id, the first counts.
    steps = await pending(store, run, list(answers), approvals=False)
    steps = [step for step in steps if not asks_for_whole(answers[step.id].text)]
    for step in steps:
        answer = answers[step.id]
        if not answer.text.strip():
            raise RomaError(f"The text for {step.id} is empty. If you cannot answer, say so and why.")
        sources = [Source(uri=source.uri, title=source.title, origin="host") for source in answer.sources]
        step.output = Reply(text=answer.text, sources=sources).model_dump_json(exclude_defaults=True)
        # A relayed request comes from a nested run, which counts its usage itself.
        step.usage = None if step.role == "relay" else estimate(len(step.inputs), answer.text)
    return steps


async def pending(store: Store, run: RunRecord, ids: Sequence[str], *, approvals: bool) -> list[Step]:
    """Those of the named approvals, or else requests, that still wait. One that is answered already is left out."""
    steps = []
    for step_id in dict.fromkeys(ids):
        node_id, _, path = step_id.partition("/")
        step = await store.step(run.id, node_id, path, inputs=True)
        if step is None or not (step.role == "approval" or step.model == "host"):
            raise await _unknown_id(store, run, step_id, approvals=approvals)
        if approvals and step.role != "approval":
            raise RomaError(f"{step_id} is a request: answer it with respond.")
        if not approvals and step.role == "approval":
            raise RomaError(f"{step_id} is an approval, for the user: use approve.")
        if step.state == "waiting":
            steps.append(step)
    return steps


async def _unknown_id(store: Store, run: RunRecord, step_id: str, *, approvals: bool) -> RomaError:
    waiting = await store.waiting_steps(run.id, "person" if approvals else "host", limit=_MOST_IDS_COMPARED)
    what = "approval id" if approvals else "request id"
    return RomaError(unknown(what, step_id, [step.id for step in waiting]))


async def check_plan(
    subtasks: Sequence[Subtask], services: Services, spec: Spec, *, most: int, existing: Sequence[str] = ()
) -> None:
    """Refuse a plan that a caller wrote or edited, saying what would be right."""
    faults = structural_faults(subtasks, most=most, existing=existing)
    if not spec.limits.max_depth:
        faults.append("max_depth is 0, which allows no subtasks.")
    if not faults:
        with anyio.move_on_after(CHECK_SECONDS):
            faults = await executor_faults(subtasks, Toolbox(services.toolkits))
    if faults:
        raise RomaError(f"The plan in subtasks cannot be used. {' '.join(faults[:_MOST_FAULTS_NAMED])}")


def check_result(text: str, schema: Mapping[str, Any] | None) -> None:
    """Refuse a result that a caller wrote, if it is empty or does not fit the node's schema."""
    if not text.strip():
        raise RomaError("result must not be empty.")
    if not schema:
        return
    try:
        read_data(text, dict(schema))
    except Unusable as unusable:
        raise RomaError(f"result does not fit the schema {dump(schema)[:2000]}. {unusable}") from None
