"""Whether a round's result stands, by the citation check and the verifier. If it does not, why there is another."""

from roma_engine.errors import Failure
from roma_engine.loop import counts
from roma_engine.loop.for_each import completeness
from roma_engine.loop.node import Judgement, Node, Reason, Retry
from roma_engine.loop.repository.repair import CHECK_FAILED, check_and_repair
from roma_engine.loop.verify import deliverables, references
from roma_engine.values.spec import LIMIT_CODES
from roma_engine.values.tasks import Result

_DEAD_ENDS = (*LIMIT_CODES, "rejected", "rate_limited")
"""Failures that no other route would get around."""
_REASONS: dict[str, Reason] = {"too_hard": "too_hard", "cut_off": "cut_off"}
"""By a failure's code. Any other code's reason is `failed`."""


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
    check = await references.check_citations(node, result)
    # Unlike the citation check's, these faults are certain. They call for a repair whatever the verifier says.
    certain = await references.pointer_faults(node, result)
    faults = check.faults + certain
    result.gaps += [task.gap("citation", fault) for fault in faults]
    if not task.uses_model or not node.run.spec.verifies(task.depth):
        return ""
    if node.combine == "count" and counts.tables_among(node.findings.values()):
        return ""  # A verifier sees no items, so it could only check what code has counted.

    brief = node.brief()
    brief.attempt = result
    brief.objection = "\n".join(faults)
    brief.evidence = check.excerpts
    brief.changes = changes
    try:
        if node.is_root:
            brief.deliverables = await deliverables.of_root(node)
        verdict = await node.run.roles.verify(node.at("verify"), brief)
    except Failure as failure:
        _note_missing_verdict(node, result, failure)
        return ""

    result.verified = verdict.ok and not certain
    result.verified_by = verdict.by or None
    if verdict.ok:
        return "\n".join(certain)
    objection = "\n".join([verdict.feedback or "The verifier rejected the result.", *faults])
    result.gaps.append(task.gap("unverified", f"The verifier rejected the result: {objection}"))
    return objection


def _note_missing_verdict(node: Node, result: Result, failure: Failure) -> None:
    is_known = any(gap.code == failure.code for gap in result.gaps)
    if failure.code in LIMIT_CODES and not is_known:
        result.gaps.append(node.task.gap(failure.code, f"The result was not verified. {failure}"))
    elif node.retry and node.retry.attempt.verified is False:
        reason = f"The verifier rejected the last attempt, and gave no verdict on this one. {failure}"
        result.gaps.append(node.task.gap("unverified", reason))
