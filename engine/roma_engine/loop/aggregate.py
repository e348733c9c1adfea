"""A node's answer from its subtasks' results: by code where the plan allows, and otherwise by the aggregator."""

from roma_engine.citations.bibliography import Bibliography
from roma_engine.citations.joining import join
from roma_engine.errors import Failure
from roma_engine.loop import counts
from roma_engine.loop.for_each import parts
from roma_engine.loop.for_each.gather import gather
from roma_engine.loop.node import Node
from roma_engine.roles.conform import conform
from roma_engine.runtime.run import Place
from roma_engine.values.tasks import Finding, Result


async def aggregate(node: Node) -> Result:
    if node.task.subtask.for_each:
        return await gather(node)
    at = node.at("aggregate")
    findings = list(node.findings.values())
    gaps = [gap for finding in findings for gap in finding.result.gaps] + node.gaps
    if _all_failed(findings):
        return Result(failed=True, gaps=gaps)

    try:
        result = await conform(at, await _combine(at, node, findings))
    except Failure as failure:
        if node.retry and not node.retry.attempt.failed:
            raise  # The earlier answer stands, which is better than a list.
        result = join(findings, citing=node.run.spec.citations, headed=True)
        result.gaps = [node.task.gap(failure.code, f"The results could not be combined, so they are listed. {failure}")]

    bibliography = Bibliography(citing=False)
    for part in (result, *(finding.result for finding in findings)):
        for source in part.sources:
            bibliography.add(source)
    return result.model_copy(update={"gaps": gaps + result.gaps, "sources": bibliography.sources})


async def _combine(at: Place, node: Node, findings: list[Finding]) -> Result:
    if node.task.items and parts.yields_list(node.task):
        return parts.concatenate(findings)
    if node.combine == "concat":
        sections = [finding for finding in findings if finding.kind == "write"] or findings
        if not _all_failed(sections):
            return join(sections, citing=node.run.spec.citations, headed=False)
    if node.combine == "count" and (tables := counts.tables_among(findings)):
        return counts.count(tables)
    last = findings[-1].result
    if node.combine == "last" and not last.failed:
        return last.model_copy(update={"gaps": [], "verified": None, "verified_by": None, "listed_by_code": False})
    return await node.run.roles.aggregate(at, node.brief())


def _all_failed(findings: list[Finding]) -> bool:
    return all(finding.result.failed for finding in findings)
