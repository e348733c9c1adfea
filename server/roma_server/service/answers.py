"""Supplying what waiting steps wait for. Everything is checked first, so a wrong call uses nothing up."""

import json
from collections.abc import Sequence

from roma_engine import Approval, Decision, Reply, RomaError, Source
from roma_engine.errors import unknown
from roma_engine.models.protocol import estimate
from roma_engine.runtime.journal import dump
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.store import Store
from roma_server.config.settings import Settings
from roma_server.contract import arguments
from roma_server.service.create import check_plan, check_result
from roma_server.wiring.services import Wiring

_TAKES = {"subtasks": ("plan",), "result": ("result", "question")}


async def _meant(store: Store, run: RunRecord, ids: Sequence[str], decision: str) -> list[Step]:
    """Those of the named approvals that still wait.

    A lone one that calls no tool needs no id, unless this very decision has been given before: then the call may be
    a host's repeat of a dropped one, and must not decide what nobody has seen.
    """
    if ids:
        return await pending(store, run, ids, approvals=True)
    steps = await store.waiting_steps(run.id, "person", inputs=True, limit=20)
    repeat = steps and await store.has_decision(run.id, decision)
    if repeat or len(steps) > 1 or any(json.loads(step.inputs)["kind"] in ("tool", "retry") for step in steps):
        raise RomaError(
            f"Say which approvals you mean in approval_ids. Pending: {', '.join(step.id for step in steps)}."
        )
    return steps


async def decide(wiring: Wiring, settings: Settings, run: RunRecord, given: arguments.Approve) -> list[Step]:
    """The approvals that the call answers, each with its decision as its output."""
    edited = given.subtasks or None
    decision = dump(Decision(decision=given.decision, subtasks=edited, result=given.result, feedback=given.feedback))
    steps = await _meant(wiring.store, run, given.approval_ids, decision)
    edits = [name for name, value in (("subtasks", edited), ("result", given.result)) if value is not None]
    if edits and given.decision != "approve":
        raise RomaError(f"{edits[0]} goes with the decision approve. With {given.decision}, give feedback.")
    if given.subtasks and len(steps) > 1:
        raise RomaError("subtasks edits one plan, so give one id in approval_ids.")
    if given.decision == "revise" and not given.feedback.strip():
        raise RomaError("revise needs feedback that says what to change.")
    for step in steps:
        approval = Approval.model_validate_json(step.inputs)
        if wrong := [name for name in edits if approval.kind not in _TAKES[name]]:
            raise RomaError(
                f"{step.id} is a {approval.kind} approval, which takes no {wrong[0]}. Use revise with feedback."
            )
        if approval.kind == "question" and given.decision == "approve" and given.result is None:
            raise RomaError(f"{step.id} is a question. Give the user's answer in result, or reject it.")
        if given.result is not None:
            check_result(given.result, approval.output_schema)
        if given.subtasks:
            spec = await wiring.store.spec(run.id)
            room, existing = spec.limits.max_nodes - run.nodes, approval.existing or ()
            await check_plan(given.subtasks, wiring.services(settings, spec), spec, most=room, existing=existing)
        step.output = decision
    return steps


async def reply(store: Store, run: RunRecord, given: arguments.Respond) -> list[Step]:
    """The requests that the call answers, each with the host's reply as its output."""
    answers = {answer.id: answer for answer in reversed(given.answers)}
    steps = await pending(store, run, list(answers), approvals=False)
    for step in steps:
        answer = answers[step.id]
        if not answer.text.strip():
            raise RomaError(f"The text for {step.id} is empty. If you cannot answer, say so and why.")
        sources = [Source(uri=source.uri, title=source.title, origin="host") for source in answer.sources]
        step.output = Reply(text=answer.text, sources=sources).model_dump_json(exclude_defaults=True)
        # A nested run counts the requests that it passes up.
        step.usage = None if step.role == "relay" else estimate(len(step.inputs), answer.text)
    return steps


async def pending(store: Store, run: RunRecord, ids: Sequence[str], *, approvals: bool) -> list[Step]:
    steps = []
    for step_id in dict.fromkeys(ids):
        node_id, _, path = step_id.partition("/")
        step = await store.step(run.id, node_id, path, inputs=True)
        if step is None or not (step.role == "approval" or step.model == "host"):
            waiting = await store.waiting_steps(run.id, "person" if approvals else "host", limit=200)
            known = [step.id for step in waiting]
            raise RomaError(unknown("approval id" if approvals else "request id", step_id, known))
        if (step.role == "approval") != approvals:
            right = "a request: answer it with respond" if approvals else "an approval, for the user: use approve"
            raise RomaError(f"{step_id} is {right}.")
        if step.state == "waiting":
            steps.append(step)
    return steps
