"""Whether a round's result stands, by the citation check and the verifier. If it does not, why there is another."""

from anyio import to_thread
from pydantic import BaseModel, Field

from roma_engine.citations.evidence import Evidence
from roma_engine.errors import Failure
from roma_engine.loop.for_each import completeness
from roma_engine.loop.node import Judgement, Node, Reason, Retry
from roma_engine.loop.repository.repair import CHECK_FAILED, check_and_repair
from roma_engine.storage.records import Step
from roma_engine.tools.protocol import ToolResult
from roma_engine.values.spec import LIMIT_CODES, Spec
from roma_engine.values.tasks import Result

_DEAD_ENDS = (*LIMIT_CODES, "rejected", "rate_limited")
"""Failures that no other route would get around."""
_REASONS: dict[str, Reason] = {"too_hard": "too_hard", "cut_off": "cut_off"}
"""By a failure's code. Any other code's reason is `failed`."""


class CitationCheck(BaseModel):
    faults: list[str] = Field(default_factory=list)
    excerpts: str = ""


async def verify(node: Node, result: Result) -> Judgement:
    if result.failed:
        return _judge_failure(node, result)
    if node.task.is_list and not node.is_split:
        result.gaps += await completeness.doubts(node, result)
    changes = await check_and_repair(node, result)
    if any(gap.code == CHECK_FAILED for gap in result.gaps):  # No verifier can overrule it.
        return Judgement(result.model_copy(update={"verified": False, "verified_by": "the check"}))
    objection = await _find_objection(node, result, changes)
    met_limit = any(gap.code in LIMIT_CODES for gap in result.gaps)
    if objection and node.repairs < node.run.limits.max_repairs and not met_limit:
        return Judgement(result, Retry("verifier", result, objection))
    return Judgement(result)


def _judge_failure(node: Node, result: Result) -> Judgement:
    if not result.gaps:  # A role of the caller's own may fail without saying why.
        result = node.task.failure("failed", result.text or "The role that worked on it gave no reason.")
    cause = result.gaps[0]

    if node.retry is None:
        if node.is_split or cause.code in _DEAD_ENDS or not node.run.may_reroute(node.task):
            return Judgement(result)
        objection = f"The attempt in one piece failed: {cause.reason}"
        return Judgement(result, Retry(_REASONS.get(cause.code, "failed"), result, objection))

    if cause.code == "rejected" or node.retry.why == "too_hard":
        return Judgement(result)
    # A repair that fails leaves the earlier attempt standing, with any limit that stopped it named.
    earlier = node.retry.attempt
    limits_met = [gap for gap in result.gaps if gap.code in LIMIT_CODES]
    kept = earlier.model_copy(update={"gaps": earlier.gaps + limits_met[:1]})
    return Judgement(kept, setback=f"This is unchanged, because the attempt to change it failed: {cause.reason}")


async def _find_objection(node: Node, result: Result, changes: str) -> str:
    """Note the verdict on the result, and return the objection to it, if any."""
    task = node.task
    check = await _check_citations(node, result)
    result.gaps += [task.gap("citation", fault) for fault in check.faults]
    if not task.uses_model or not node.run.spec.verifies(task.depth):
        return ""

    brief = node.brief()
    brief.attempt = result
    brief.objection = "\n".join(check.faults)
    brief.evidence = check.excerpts
    brief.changes = changes
    try:
        verdict = await node.run.roles.verify(node.at("verify"), brief)
    except Failure as failure:
        _note_missing_verdict(node, result, failure)
        return ""

    result.verified = verdict.ok
    result.verified_by = verdict.by or None
    if verdict.ok:
        return ""
    objection = "\n".join([verdict.feedback or "The verifier rejected the result.", *check.faults])
    result.gaps.append(task.gap("unverified", f"The verifier rejected the result: {objection}"))
    return objection


def _note_missing_verdict(node: Node, result: Result, failure: Failure) -> None:
    is_known = any(gap.code == failure.code for gap in result.gaps)
    if failure.code in LIMIT_CODES and not is_known:
        result.gaps.append(node.task.gap(failure.code, f"The result was not verified. {failure}"))
    elif node.retry and node.retry.attempt.verified is False:
        reason = f"The verifier rejected the last attempt, and gave no verdict on this one. {failure}"
        result.gaps.append(node.task.gap("unverified", reason))


async def _check_citations(node: Node, result: Result) -> CitationCheck:
    run = node.run
    if not (run.spec.citations and node.is_root):
        return CitationCheck()

    async def check(step: Step) -> CitationCheck:
        tool_calls = await run.store.finished_steps(run.id, "tool")
        return await to_thread.run_sync(_compare_with_evidence, run.spec, tool_calls, result)

    return await node.at("citations").step("citations", CitationCheck, check)


def _compare_with_evidence(spec: Spec, tool_calls: list[Step], result: Result) -> CitationCheck:
    evidence = Evidence(f"{spec.goal}\n{spec.context}", (found.result.text for found in spec.earlier))
    for step in tool_calls:
        output = ToolResult.model_validate_json(step.output)
        if not output.is_error:  # An error may quote an address that the model made up.
            evidence.add(output, step.files)
    return CitationCheck(faults=evidence.faults(result), excerpts=evidence.excerpts(result))
