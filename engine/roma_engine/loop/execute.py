"""One attempt at a node's result: by a model, one tool call, a person, or from its subtasks' results."""

import json

from roma_engine.calls.tool import use_tool
from roma_engine.citations.bibliography import Bibliography
from roma_engine.errors import Failure
from roma_engine.roles.notes import join
from roma_engine.runtime.budget import LIMIT_CODES
from roma_engine.runtime.run import Place
from roma_engine.text.json_replies import Unusable, read_data
from roma_engine.text.strings import shorten
from roma_engine.values.tasks import HUMAN, Approval, Brief, Finding, Result


async def execute(at: Place, brief: Brief) -> Result:
    subtask = brief.task.subtask
    if subtask.for_each:
        return Result(text="The list has no items.", data=[])
    if subtask.executors == [HUMAN]:
        return await conform(at, brief, await _ask_person(at, brief))
    return await conform(at, brief, await (at.run.services.delegate or perform)(at, brief))


async def perform(at: Place, brief: Brief) -> Result:
    """A leaf's own work: one tool call, or a model with tools."""
    if brief.task.subtask.arguments is not None:
        return await _call_directly(at, brief)
    return await at.run.services.roles.execute(at, brief)


async def _ask_person(at: Place, brief: Brief) -> Result:
    task = brief.task
    known = "\n\n".join(f"{found.goal}\n{shorten(found.result.text, 2000)}" for found in task.inputs)
    question = Approval(kind="question", goal=task.goal, note=known or None, output_schema=task.output_schema)
    decision = await (at / "question").ask(question)
    if decision.decision != "approve":
        raise Failure("rejected", f"The person did not answer. {decision.feedback}".strip())
    return Result(text=decision.result or "", feedback=decision.feedback)


async def _call_directly(at: Place, brief: Brief) -> Result:
    subtask, toolbox = brief.task.subtask, at.run.toolbox
    tools = await toolbox.find(subtask.executors[0])
    if not tools and not any(step_id.startswith((at / "call").id) for step_id in at.run.journal.recorded):
        raise Failure("tool_error", toolbox.complaint(subtask.executors[0]))
    name = next(iter(tools), subtask.executors[0])
    # A program may call the tools that its parent may.
    others = await toolbox.select(brief.task.within, "code") if name == "code__run" else {}
    outcome = await use_tool(at / "call", name, subtask.arguments or {}, others | tools)
    if outcome.is_error:
        code = next((gap.code for gap in outcome.gaps if gap.code in LIMIT_CODES), "tool_error")
        raise Failure("rejected" if outcome.refused else code, shorten(outcome.text, 2000))
    gaps = [gap.model_copy(update={"node_id": brief.task.id}) for gap in outcome.gaps]
    data = outcome.data if brief.task.output_schema else None
    return Result(text=outcome.text, data=data, raw=not outcome.cites, sources=outcome.sources, gaps=gaps)


async def aggregate(at: Place, brief: Brief) -> Result:
    """The answer from what the subtasks gave."""
    task, findings = brief.task, list(brief.findings.values())
    gaps = [*(gap for finding in findings for gap in finding.result.gaps), *brief.gaps]
    if all(finding.result.failed for finding in findings):
        return Result(failed=True, gaps=gaps)
    try:
        result = await conform(at, brief, await _combine(at, brief, findings))
    except Failure as failure:
        if brief.attempt and not brief.attempt.failed:
            raise  # The earlier answer stands, which is better than a list.
        result = join(findings, citing=at.run.spec.citations, headed=True)
        result.gaps = [task.gap(failure.code, f"The results could not be combined, so they are listed. {failure}")]
    sources = Bibliography(citing=False)
    sources.key([*result.sources, *(source for finding in findings for source in finding.result.sources)])
    return result.model_copy(update={"gaps": [*gaps, *result.gaps], "sources": sources.sources})


async def _combine(at: Place, brief: Brief, findings: list[Finding]) -> Result:
    citing = at.run.spec.citations
    if brief.task.subtask.for_each:
        result = join(findings, citing=citing, headed=brief.task.subtask.kind != "write")
        if brief.task.output_schema:
            result.data = [finding.result.text for finding in findings if not finding.result.failed]
        return result
    if brief.combine == "concat":
        chosen = [finding for finding in findings if finding.kind == "write"] or findings
        if not all(finding.result.failed for finding in chosen):
            return join(chosen, citing=citing, headed=False)
    if brief.combine == "last" and not findings[-1].result.failed:
        return findings[-1].result.model_copy(update={"gaps": [], "verified": None, "verified_by": None})
    return await at.run.services.roles.aggregate(at, brief)


async def conform(at: Place, brief: Brief, result: Result) -> Result:
    """The result with the data that the task's schema asks for. If its text does not hold that, a model converts it."""
    schema = brief.task.output_schema
    if schema is None or result.failed:
        return result
    texts = [] if result.data is None else [json.dumps(result.data)]
    for text in texts if result.joined else [*texts, result.text]:  # A value found in one part is not the whole.
        try:
            return result.model_copy(update={"data": read_data(text, schema)})
        except Unusable:
            continue
    only = {"result": Finding(key="result", goal=brief.task.goal, result=result)}
    converted = await at.run.services.roles.aggregate(at / "convert", Brief(task=brief.task, findings=only))
    return converted.model_copy(update={"gaps": result.gaps, "sources": result.sources})
