"""What code checks of the root's answer: its citations, its links to files, and its page numbers."""

from anyio import to_thread
from pydantic import BaseModel, Field

from roma_engine.citations import pointers
from roma_engine.citations.evidence import Evidence
from roma_engine.loop.node import Node
from roma_engine.loop.verify import deliverables
from roma_engine.runtime.run import Run
from roma_engine.storage.records import Step
from roma_engine.storage.workspace import history
from roma_engine.tools.protocol import ToolResult
from roma_engine.values.spec import Spec
from roma_engine.values.tasks import Result


class Check(BaseModel):
    faults: list[str] = Field(default_factory=list)
    excerpts: str = ""


async def check_citations(node: Node, result: Result) -> Check:
    run = node.run
    if not (run.spec.citations and node.is_root):
        return Check()

    async def check(step: Step) -> Check:
        return await to_thread.run_sync(_compare_with_evidence, run.spec, await _tool_calls(run), result)

    return await node.at("citations").step("citations", Check, check)


async def pointer_faults(node: Node, result: Result) -> list[str]:
    run = node.run
    if not node.is_root or result.raw or not pointers.has_pointers(result.text):
        return []
    at = node.at("pointers")
    if not at.is_known and (node.at("verify").has_begun() or node.at("review").is_known):
        return []  # A release without this check has judged the round already.

    async def check(step: Step) -> Check:
        versions = history(await run.store.file_steps(run.id))
        files = [name for name, digests in versions.items() if digests[-1]]
        return Check(faults=await to_thread.run_sync(_follow, run.spec, await _tool_calls(run), files, result))

    return (await at.step("pointers", Check, check)).faults


async def _tool_calls(run: Run) -> list[Step]:
    """Without the readings of the run's own deliverables, which are no evidence for what they say."""
    steps = await run.store.finished_steps(run.id, "tool")
    return [step for step in steps if f"/{deliverables.PATH}" not in step.path]


def _compare_with_evidence(spec: Spec, tool_calls: list[Step], result: Result) -> Check:
    evidence = Evidence(f"{spec.goal}\n{spec.context}", (found.result.text for found in spec.earlier))
    for step in tool_calls:
        output = ToolResult.model_validate_json(step.output)
        if not output.is_error:  # An error may quote an address that the model made up.
            evidence.add(output, step.files)
    return Check(faults=evidence.faults(result), excerpts=evidence.excerpts(result))


def _follow(spec: Spec, tool_calls: list[Step], files: list[str], result: Result) -> list[str]:
    seen = [spec.goal, spec.context, *(source.uri for source in result.sources)]
    documents: dict[str, pointers.Paged] = {}
    for step in tool_calls:
        output = ToolResult.model_validate_json(step.output)
        if output.is_error:
            continue
        seen += [output.text, *(source.uri for source in output.sources)]
        seen += [f"/{item.name}" for item in output.items or ()]
        for source in output.sources:
            if source.page_count:
                paged = pointers.Paged(pointers.file_name(source), source.page_count, [])
                documents.setdefault(pointers.address(source), paged).texts.append(output.text)

    faults = list(pointers.missing_pages(result.text, result.sources if spec.citations else [], documents))
    if not spec.repository:  # There, a link may name any file of the project.
        faults += pointers.dead_links(result.text, files, seen)
    return faults
