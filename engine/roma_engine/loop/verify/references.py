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
from roma_engine.values.tasks import Result, Source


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
    if not node.is_root:
        return []
    at = node.at("pointers")
    if not at.is_known and (node.at("verify").has_begun() or node.at("review").is_known):
        return []  # A release without this check has judged the round already.
    answer = "" if result.raw else result.text
    reports = await deliverables.report_texts(run)
    if not at.is_known and not any(map(pointers.has_pointers, [answer, *reports.values()])):
        return []

    async def check(step: Step) -> Check:
        versions = history(await run.store.file_steps(run.id))
        files = [name for name, digests in versions.items() if digests[-1]]
        tool_calls = await _tool_calls(run)
        faults = await to_thread.run_sync(_follow, run.spec, tool_calls, files, answer, result.sources, reports)
        return Check(faults=faults)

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


def _follow(
    spec: Spec, tool_calls: list[Step], files: list[str], answer: str, sources: list[Source], reports: dict[str, str]
) -> list[str]:
    outputs = [ToolResult.model_validate_json(step.output) for step in tool_calls]
    outputs = [output for output in outputs if not output.is_error]
    documents = _paged_documents(outputs)
    faults = list(pointers.missing_pages(answer, sources if spec.citations else [], documents))
    for name, text in reports.items():
        faults += pointers.missing_pages(text, [], documents, citer=name)
    if spec.repository:  # There, a link may name any file of the project.
        return faults

    seen = [*(found.result.text for found in spec.earlier), *(source.uri for source in sources)]
    for output in outputs:
        seen += [output.text, *(source.uri for source in output.sources)]
        seen += [f"/{item.name}\n{item.content or ''}" for item in output.items or ()]
    return [*faults, *pointers.dead_links(answer, files, seen, asked=f"{spec.goal}\n{spec.context}")]


def _paged_documents(outputs: list[ToolResult]) -> dict[str, pointers.Paged]:
    """By address, those that tools read or listed as items."""
    documents: dict[str, pointers.Paged] = {}

    def add(source: Source, text: str) -> None:
        if source.page_count:
            paged = documents.setdefault(pointers.address(source), pointers.Paged(pointers.file_name(source), 0, []))
            paged.page_count = max(paged.page_count, source.page_count)  # A file may have been written again.
            paged.texts.append(text)

    for output in outputs:
        for source in output.sources:
            add(source, output.text)
        for item in output.items or ():
            page_count = item.fields.get("page_count")
            if isinstance(page_count, int):
                add(Source(uri=f"workspace:{item.name}", page_count=page_count), item.content or "")
    return documents
