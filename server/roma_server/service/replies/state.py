"""A run's state as the result that the verbs return."""

import json
import mimetypes
from collections.abc import Iterable, Sequence
from functools import partial
from typing import cast
from urllib.parse import quote

from anyio import to_thread

from roma_engine import Result, RomaError, Usage
from roma_engine.citations.pointers import cited_numbers
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.store import Store
from roma_engine.storage.workspace import REFERENCES, LocalBlobs, Workspace, history
from roma_engine.text.strings import shorten
from roma_engine.values.spec import ROOT
from roma_engine.values.tasks import Notice
from roma_server.config import settings
from roma_server.contract import results
from roma_server.contract.results import Json
from roma_server.runner import Runner
from roma_server.service import steering
from roma_server.service.hosting import advice

MOST_PENDING = 100  # No more than this could fit in one result.
LONGEST_ERROR = 2000
OPENING_WARNINGS = "opening_warnings"  # The path and role of the root's step with the warnings from a run's creation.

_MIME_TYPES = {"md": "text/markdown", "parquet": "application/vnd.apache.parquet", "csv": "text/csv"}
_STOPPED = "The process that worked on this run has stopped. Nothing needs mending."
_UNPRICED = "A model has no known price, so cost_usd is unknown and max_cost_usd cannot bind it; max_tokens does."
_NEXT = {
    "running": "The run is still working: call solve with only this run_id to wait for it.",
    "needs_approval": "Show the approvals to the user and wait for their decision, then pass it on with approve.",
    "needs_input": "You are this run's model: answer each request's prompt as it says, each on its own, and send "
    "the answers in one respond call, which returns the next requests.",
    "interrupted": "Tell the user what error says; once that is mended, call solve with only this run_id to resume.",
    "completed": "Give the user the answer; get_trace shows how it was reached.",
    "partial": "Give the user the answer and say what it lacks (see gaps); rerun with only this run_id redoes gaps.",
    "failed": "Tell the user why the run failed (see error); rerun with only this run_id tries again.",
    "cancelled": "The run was cancelled; get_trace shows what it finished, and rerun goes on from there.",
}


def reported_usage(usage: Usage, seconds: float) -> results.Usage:
    return results.Usage(
        model_calls=usage.model_calls,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cached_tokens=usage.cached_tokens,
        cost_usd=None if usage.unpriced_calls > 0 else round(usage.cost_usd, 8),
        seconds=round(seconds, 3),
    )


def usage_of(usage: Usage, seconds: float) -> Json:
    return reported_usage(usage, seconds).as_json()


async def count_pending(store: Store, run: RunRecord) -> tuple[int, int]:
    """How many approvals wait, and how many requests."""
    if run.final:
        return 0, 0
    return await store.count_waiting(run.id)


async def summary(store: Store, runner: Runner, run: RunRecord) -> results.Summary:
    return results.Summary(
        run_id=run.id,
        status=await _status(store, runner, run),
        progress=results.Progress(done=run.done, total=run.nodes),
        usage=reported_usage(run.usage, run.seconds),
    )


async def _status(store: Store, runner: Runner, run: RunRecord) -> results.Status:
    """The stored status `running` also covers a run that waits, and one whose process has gone."""
    if run.status != "running":
        return cast(results.Status, run.status)
    if run.idle:
        approvals, _ = await count_pending(store, run)
        return "needs_approval" if approvals else "needs_input"
    return "running" if runner.is_attended(run) else "interrupted"


async def whole_result(
    store: Store, runner: Runner, workspace: Workspace, run: RunRecord, most_requests: int = MOST_PENDING
) -> results.Result:
    """The result with nothing cut, but for the pending items beyond the first few."""
    fault = None if run.final else runner.faults.get(run.id)
    overview = await summary(store, runner, run)
    status: results.Status = "interrupted" if fault else overview.status
    root = await _root_result(store, run)

    approval_count, request_count = await count_pending(store, run)
    approvals = await _pending_approvals(store, run) if approval_count else []
    next_step = _advice(status, approval_count, request_count)
    requests = []
    if request_count:
        lapse = _claim_seconds()
        if not (await store.claims.mode(run.id)).delegated:
            requests = await _unclaimed_requests(store, run, lapse, most_requests)
        if not approval_count and status != "interrupted":
            next_step = await _advice_on_requests(store, run, lapse, next_step, request_count, are_shown=bool(requests))

    return results.Result(
        run_id=run.id,
        status=status,
        next=next_step,
        answer=root.text or None,
        data=root.data,
        verified=root.verified,
        verified_by=root.verified_by,
        error=_error(run, status, fault),
        gaps=root.gaps,
        sources=await _listed_sources(store, run, root),
        artifacts=await artifacts(store, workspace),
        approvals=approvals,
        requests=requests,
        omitted=approval_count - len(approvals) + (request_count - len(requests) if requests else 0),
        progress=overview.progress,
        usage=overview.usage,
        warnings=await _warnings(store, run),
    )


def _claim_seconds() -> float:
    """A run that wrong settings have interrupted must still give its result, which names the mistake."""
    try:
        return settings.load().claim_seconds
    except RomaError:
        return settings.Settings().claim_seconds


async def _warnings(store: Store, run: RunRecord) -> list[str]:
    """Finding the nodes' warnings takes a pass over all steps, so it waits until the run has ended."""
    opening = await store.step(run.id, ROOT, OPENING_WARNINGS)
    warnings = Notice.model_validate_json(opening.output).text.splitlines() if opening else []
    warnings += filter(None, map(steering.warning, await store.steers(run.id)))
    if run.final:
        if run.usage.unpriced_calls:
            warnings.append(_UNPRICED)
        warnings += await advice.bias_warnings(store.claims, run.id)
        for step in await store.finished_steps(run.id, "warning"):
            warnings.append(Notice.model_validate_json(step.output).text)
    return list(dict.fromkeys(warnings))


async def _root_result(store: Store, run: RunRecord) -> Result:
    """Empty until the run has ended."""
    if run.final:
        step = await store.step(run.id, ROOT, "result")
        if step:
            return Result.model_validate_json(step.output)
    return Result()


def _advice(status: results.Status, approvals: int, requests: int) -> str:
    if status == "running" and (approvals or requests):
        waits_for = "needs_approval" if approvals else "needs_input"
        return f"Other branches are still working. {_NEXT[waits_for]}"
    return _NEXT[status]


async def _advice_on_requests(
    store: Store, run: RunRecord, lapse: float, usual: str, count: int, *, are_shown: bool
) -> str:
    if not are_shown:
        return advice.hand_out(run.id, at_work=len(await store.claims.seen_within(run.id, lapse)))
    if count >= advice.MANY_REQUESTS:
        return f"{usual} {advice.suggest_delegating(count)}"
    return usual


async def _listed_sources(store: Store, run: RunRecord, root: Result) -> list[results.ListedSource]:
    if not root.sources:
        return []
    spec = await store.spec(run.id)
    cited = await to_thread.run_sync(partial(cited_numbers, root, has_marks=spec.citations))
    return [
        results.ListedSource(**dict(source), cited=number in cited) for number, source in enumerate(root.sources, 1)
    ]


def _error(run: RunRecord, status: results.Status, fault: str | None) -> results.Fault | None:
    if fault:
        return results.Fault(code="storage", message=shorten(fault, LONGEST_ERROR))
    if run.error_code:
        return results.Fault(code=run.error_code, message=shorten(run.error_message or "", LONGEST_ERROR))
    if status == "interrupted":
        return results.Fault(code="stopped", message=_STOPPED)
    return None


async def _pending_approvals(store: Store, run: RunRecord) -> list[results.PendingApproval]:
    steps = await store.waiting_steps(run.id, "person", inputs=True, limit=MOST_PENDING)
    return [results.PendingApproval(id=step.id, node_id=step.node_id, **json.loads(step.inputs)) for step in steps]


async def _unclaimed_requests(store: Store, run: RunRecord, lapse: float, most: int) -> list[results.PendingRequest]:
    """One that a worker holds is left out, so that it is not answered twice."""
    held = await store.claims.held(run.id, lapse)
    steps = await store.waiting_steps(run.id, "host", inputs=True, limit=most + len(held))
    return [pending_request(step) for step in steps if step.id not in held][:most]


def pending_request(step: Step) -> results.PendingRequest:
    inputs = json.loads(step.inputs)
    role = inputs.get("role", step.role)
    return results.PendingRequest(id=step.id, node_id=step.node_id, role=role, prompt=inputs["prompt"])


async def artifacts(store: Store, workspace: Workspace) -> list[results.Artifact]:
    """The files that the run made, the answer first. Each is on disk at its path when this returns."""
    steps = await store.output_file_steps(workspace.run_id)
    writers = _last_writers(steps)
    names = existing_files(steps)
    names.sort(key=lambda name: writers[name].role != "answer")

    is_shared = not isinstance(workspace.blobs, LocalBlobs)  # Another machine may have written them.
    if names and (is_shared or not all((workspace.folder / name).exists() for name in names)):
        await workspace.restore(await store.file_steps(workspace.run_id))
    return [
        results.Artifact(
            name=name,
            path=str(workspace.folder / name),
            uri=f"roma://runs/{workspace.run_id}/files/{quote(name)}",
            mime_type=mime_type(name),
            node_id=writers[name].node_id,
        )
        for name in names
    ]


def existing_files(steps: Iterable[Step]) -> list[str]:
    """The files that these steps wrote and did not delete, without the engine's own saved references."""
    names = [name for name, versions in history(steps).items() if versions[-1]]
    return [name for name in names if not name.startswith(f"{REFERENCES}/")]


def _last_writers(steps: Sequence[Step]) -> dict[str, Step]:
    writers = {}
    for step in sorted(steps, key=lambda step: step.ended or 0):
        for name in step.files:
            writers[name] = step
    return writers


def mime_type(name: str) -> str:
    extension = name.rpartition(".")[2].lower()
    guessed, _ = mimetypes.guess_type(name)
    return _MIME_TYPES.get(extension) or guessed or "application/octet-stream"
