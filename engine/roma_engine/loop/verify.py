"""Whether a result stands: by the verifier, the citation check and people. If not, the brief for another round."""

import json

from anyio import to_thread
from pydantic import BaseModel, Field

from roma_engine.citations.evidence import Evidence
from roma_engine.errors import Failure
from roma_engine.roles.model_roles import may_split
from roma_engine.runtime.budget import LIMIT_CODES
from roma_engine.runtime.run import Place
from roma_engine.storage.records import Step
from roma_engine.text.json_replies import read_data
from roma_engine.tools.protocol import ToolResult
from roma_engine.values.tasks import HUMAN, Approval, Brief, Result, Task

_FINAL = (*LIMIT_CODES, "rejected", "rate_limited")
"""Failures that no other route would get around."""


class CitationCheck(BaseModel):
    faults: list[str] = Field(default_factory=list)
    excerpts: str = ""


async def judge(at: Place, brief: Brief, result: Result) -> Result | Brief:
    """The node's result, or what the next round must mend."""
    setback = ""
    if result.failed:
        code = result.gaps[0].code
        if brief.attempt is None and not brief.findings and code not in _FINAL and _may_reroute(at):
            return _again(brief, result, f"The attempt in one piece failed: {result.gaps[0].reason}")
        if brief.attempt is None or code == "rejected" or _failed_with(brief.attempt, "too_hard"):
            return result
        setback = f"This is unchanged, because the attempt to change it failed: {result.gaps[0].reason}"
        result = _keep(brief.attempt, result)
        if result.failed:
            return result
    else:
        objection = await _verify(at, brief, result)
        met_limit = any(gap.code in LIMIT_CODES for gap in result.gaps)
        if objection and brief.repairs < at.run.limits.max_repairs and not met_limit:
            return _again(brief, result, objection)
    return await _review(at, brief, result, setback) if _is_reviewed(at, brief) else result


def is_futile(brief: Brief) -> bool:
    """Whether a round that adds no subtasks could only do again what has been done."""
    if brief.attempt is None:
        return False
    if brief.attempt.failed:
        return not _failed_with(brief.attempt, "too_hard", "cut_off")
    return brief.combine == "concat" and not brief.by_person


def _failed_with(result: Result, *codes: str) -> bool:
    return result.failed and result.gaps[0].code in codes


def _keep(attempt: Result, failed: Result) -> Result:
    """A repair that fails leaves the earlier attempt standing, with any limit that stopped it named."""
    return attempt.model_copy(
        update={"gaps": attempt.gaps + [gap for gap in failed.gaps if gap.code in LIMIT_CODES][:1]}
    )


def _may_reroute(at: Place) -> bool:
    return may_split(at) and not at.task.is_repair and at.run.limits.max_repairs > 0


def _again(brief: Brief, result: Result, objection: str, *, by_person: bool = False) -> Brief:
    return brief.model_copy(
        update={
            "attempt": result,
            "objection": objection,
            "by_person": by_person,
            "repairs": brief.repairs + (not by_person),
            "combine": "concat" if brief.combine == "concat" else "synthesize",  # Only a model can heed an objection.
        }
    )


async def _verify(at: Place, brief: Brief, result: Result) -> str:
    """Note the verdict on the result, and return the objection to it, if any."""
    run, task = at.run, brief.task
    check = await _check_citations(at, result) if run.spec.citations and not task.depth else CitationCheck()
    faults = check.faults
    result.gaps += [task.gap("citation", fault) for fault in faults]
    if not task.uses_model or run.spec.verify == "off" or (run.spec.verify == "root" and task.depth):
        return ""
    checked = brief.model_copy(update={"attempt": result, "objection": "\n".join(faults), "evidence": check.excerpts})
    try:
        verdict = await run.services.roles.verify(at / "verify", checked)
    except Failure as failure:
        if failure.code in LIMIT_CODES and not any(gap.code == failure.code for gap in result.gaps):
            result.gaps.append(task.gap(failure.code, f"The result was not verified. {failure}"))
        elif brief.attempt and brief.attempt.verified is False:
            reason = f"The verifier rejected the last attempt, and gave no verdict on this one. {failure}"
            result.gaps.append(task.gap("unverified", reason))
        return ""
    result.verified, result.verified_by = verdict.ok, verdict.by or None
    if verdict.ok:
        return ""
    objection = "\n".join([verdict.feedback or "The verifier rejected the result.", *faults])
    result.gaps.append(task.gap("unverified", f"The verifier rejected the result: {objection}"))
    return objection


async def _check_citations(at: Place, result: Result) -> CitationCheck:
    run = at.run

    async def check(step: Step) -> CitationCheck:
        steps = await run.services.store.finished_steps(run.id, "tool")
        return await to_thread.run_sync(find, steps)

    def find(steps: list[Step]) -> CitationCheck:
        evidence = Evidence(f"{run.spec.goal}\n{run.spec.context}", (found.result.text for found in run.spec.earlier))
        for step in steps:
            output = ToolResult.model_validate(json.loads(step.output))
            if not output.is_error:  # An error may quote an address that the model made up.
                evidence.add(output, step.files)
        return CitationCheck(faults=evidence.faults(result), excerpts=evidence.excerpts(result))

    return await (at / "citations").step("citations", CitationCheck, check)


def _is_reviewed(at: Place, brief: Brief) -> bool:
    review, task = at.run.spec.review, brief.task
    if task.subtask.executors == [HUMAN] and not task.subtask.for_each:
        return False
    return (
        "results" in review or ("answer" in review and not task.depth) or (task.subtask.review and not brief.findings)
    )


async def _review(at: Place, brief: Brief, result: Result, setback: str) -> Result | Brief:
    task = brief.task
    note = " ".join([setback, *(gap.reason for gap in result.gaps[:5])]).strip() or None
    decision = await (at / "review").ask(
        Approval(kind="result", goal=task.goal, result=result.text, note=note, output_schema=task.output_schema)
    )
    if decision.decision == "reject":
        return task.failure("rejected", f"A person rejected the result. {decision.feedback}".strip())
    if decision.decision == "revise":
        steered = brief.model_copy(update={"task": task.steered(decision.feedback)})
        return _again(steered, result, f"A person asks for a change: {decision.feedback}", by_person=True)
    if decision.result is not None and decision.result != result.text:
        gaps = [gap for gap in result.gaps if gap.node_id != task.id]
        result = supplied(task, decision.result).model_copy(update={"gaps": gaps, "sources": result.sources})
    return result.model_copy(update={"feedback": f"{result.feedback}\n{decision.feedback}".strip()})


def supplied(task: Task, text: str) -> Result:
    """A result that a person wrote. It was checked against the task's schema when they gave it."""
    return Result(text=text, data=read_data(text, task.output_schema) if task.output_schema else None)
