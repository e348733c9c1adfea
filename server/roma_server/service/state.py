"""A run's state as the result that the verbs return, and that result cut to a size that any host accepts."""

import json
import mimetypes
from collections.abc import Iterable, Sequence
from typing import Any, cast
from urllib.parse import quote

from roma_engine import Result, Source, Usage
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.store import Store
from roma_engine.storage.workspace import REFERENCES, LocalBlobs, Workspace, history
from roma_engine.text.strings import head, shorten, size
from roma_engine.values.spec import ROOT
from roma_engine.values.tasks import Notice
from roma_server.contract import results
from roma_server.contract.results import Json
from roma_server.runner import Runner

LARGEST_RESULT = 24_000  # Characters of JSON.
MOST_PENDING = 100  # No more than this could fit in one result.
LONGEST_ERROR = 2000
OPENING_WARNINGS = "opening_warnings"  # The path and role of the root's step with the warnings from a run's creation.
COMMA = len(", ")  # What an item costs in a JSON list, beyond its own size.

_LISTS = ("approvals", "requests", "gaps", "sources", "artifacts")
_MARGIN = 400  # Kept free for the warnings about what was cut, and for the digits of `omitted`.
_MOST_WARNINGS = 8
_LONGEST_WARNING = 800
_LIST_PREVIEW = 1500  # What gaps, sources and artifacts may each take before the answer has its turn.
_SHORTEST_ANSWER = 400  # The room that `data` must leave for the answer.
_ABRIDGED_LENGTHS = (8000, 2000, 500, 100, 20)  # Tried in turn on the texts of an approval that is too large.

_MIME_TYPES = {"md": "text/markdown", "parquet": "application/vnd.apache.parquet", "csv": "text/csv"}
_CUT = "\n\n[Cut here. The whole answer is the first of the artifacts, and get_trace pages it as node 0.]"
_STOPPED = "The process that worked on this run has stopped. Nothing needs mending."
_UNPRICED = "A model has no known price, so cost_usd is unknown and max_cost_usd cannot bind it; max_tokens does."
_NEXT = {
    "running": "The run is still working: call solve with only this run_id to wait for it.",
    "needs_approval": "Show the approvals to the user and wait for their decision, then pass it on with approve.",
    "needs_input": "You are this run's model: answer each request's prompt as it says, using your own tools where "
    "they help, and send the answers in one respond call, which returns the next requests.",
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
        cost_usd=None if usage.unpriced_calls else round(usage.cost_usd, 8),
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


async def whole_result(store: Store, runner: Runner, workspace: Workspace, run: RunRecord) -> results.Result:
    """The result with nothing cut, but for pending items beyond MOST_PENDING."""
    fault = None if run.final else runner.faults.get(run.id)
    overview = await summary(store, runner, run)
    status: results.Status = "interrupted" if fault else overview.status
    root = await _root_result(store, run)

    approval_count, request_count = await count_pending(store, run)
    approvals = await _pending_approvals(store, run) if approval_count else []
    requests = await _pending_requests(store, run) if request_count else []

    return results.Result(
        run_id=run.id,
        status=status,
        next=_advice(status, approval_count, request_count),
        answer=root.text or None,
        data=root.data,
        verified=root.verified,
        verified_by=root.verified_by,
        error=_error(run, status, fault),
        gaps=root.gaps,
        sources=[Source(**dict(source)) for source in root.sources],  # Sets every field, so that all are sent.
        artifacts=await artifacts(store, workspace),
        approvals=approvals,
        requests=requests,
        omitted=approval_count + request_count - len(approvals) - len(requests),
        progress=overview.progress,
        usage=overview.usage,
        warnings=await _warnings(store, run),
    )


async def _warnings(store: Store, run: RunRecord) -> list[str]:
    """Finding the nodes' warnings takes a pass over all steps, so it waits until the run has ended."""
    opening = await store.step(run.id, ROOT, OPENING_WARNINGS)
    warnings = Notice.model_validate_json(opening.output).text.splitlines() if opening else []
    if run.final:
        if run.usage.unpriced_calls:
            warnings.append(_UNPRICED)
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


async def _pending_requests(store: Store, run: RunRecord) -> list[results.PendingRequest]:
    requests = []
    for step in await store.waiting_steps(run.id, "host", inputs=True, limit=MOST_PENDING):
        inputs = json.loads(step.inputs)
        role = inputs.get("role", step.role)
        requests.append(results.PendingRequest(id=step.id, node_id=step.node_id, role=role, prompt=inputs["prompt"]))
    return requests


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


def fitted(whole: Json) -> Json:
    """The result within LARGEST_RESULT, filled in order of need. `omitted` counts the list items left out."""
    fitter = _Fitter(whole)
    fitter.extend("artifacts", whole["artifacts"][:1])  # It holds the whole answer, should that be cut.
    fitter.add_approvals(whole["approvals"])
    fitter.extend("requests", whole["requests"])

    details = {
        "gaps": [_short_gap(gap) for gap in whole["gaps"]],
        "sources": [_short_source(source) for source in whole["sources"]],
        "artifacts": whole["artifacts"],
    }
    for name, items in details.items():
        fitter.extend(name, items, at_most=_LIST_PREVIEW)
    fitter.add_data(whole["data"])
    fitter.add_answer(whole["answer"])
    for name, items in details.items():
        fitter.extend(name, items)

    result = fitter.result
    left_out = {name: len(whole[name]) - len(result[name]) for name in _LISTS}
    result["omitted"] += sum(left_out.values())
    counts = [f"{left_out[name]:,} {name}" for name in details if left_out[name]]
    if counts:
        result["warnings"].append(f"Left out for room: {', '.join(counts)}. get_trace shows each node's own.")
    return result


def _short_warnings(warnings: Sequence[str]) -> list[str]:
    shown = [shorten(warning, _LONGEST_WARNING) for warning in warnings[:_MOST_WARNINGS]]
    if len(warnings) > _MOST_WARNINGS:
        shown.append(f"There are {len(warnings) - _MOST_WARNINGS:,} more warnings.")
    return shown


class _Fitter:
    """A result that starts without its long parts, and the room that is left for them."""

    def __init__(self, whole: Json) -> None:
        self.result: Json = {**whole, "answer": None, "data": None, "warnings": _short_warnings(whole["warnings"])}
        for name in _LISTS:
            self.result[name] = []
        self._room = LARGEST_RESULT - size(self.result) - _MARGIN

    def extend(self, name: str, items: Sequence[Json], at_most: int = LARGEST_RESULT) -> None:
        """Go on through `items` from where the list has got to, while each fits whole."""
        taken = self.result[name]
        for item in items[len(taken) :]:
            needed = size(item) + COMMA
            if needed > min(self._room, at_most):
                return
            taken.append(item)
            self._room -= needed
            at_most -= needed

    def add_approvals(self, approvals: Sequence[Json]) -> None:
        """The first is always shown, cut if need be, since the run cannot go on without it."""
        if approvals:
            first = _abridged(approvals[0], self._room - 10)
            self.extend("approvals", [first, *approvals[1:]])

    def add_data(self, data: Any) -> None:
        needed = size(data)
        if needed <= self._room - _SHORTEST_ANSWER:
            self.result["data"] = data
            self._room -= needed
        elif data is not None:
            self.result["warnings"].append("data is too large for a result. It is the first of the artifacts.")

    def add_answer(self, answer: str | None) -> None:
        if not answer:
            return
        if size(answer) > self._room:
            answer = head(answer, self._room - size(_CUT)) + _CUT
        self.result["answer"] = answer
        self._room -= size(answer)


def _short_gap(gap: Json) -> Json:
    return {**gap, "goal": shorten(gap["goal"], 300), "reason": shorten(gap["reason"], 600)}


def _short_source(source: Json) -> Json:
    return {**source, "title": shorten(source["title"], 200)}


def _abridged(approval: Json, room: int) -> Json:
    """The approval within `room`. If it had to be cut, `cut` says where to read it whole."""
    if size(approval) <= room:
        return approval
    notice = f"This is cut. Before deciding, read it whole with get_trace and node_id {approval['node_id']}."
    for length in _ABRIDGED_LENGTHS:
        shorter = {**_shortened(approval, length), "id": approval["id"], "cut": notice}
        if size(shorter) <= room:
            return shorter
    essentials = {key: approval[key] for key in ("id", "node_id", "kind")}
    return {**essentials, "goal": shorten(approval["goal"], 200), "cut": notice}


def _shortened(value: Any, length: int) -> Any:
    """JSON with every text cut to `length` characters, and every list to half as many items."""
    if isinstance(value, dict):
        return {key: _shortened(inner, length) for key, inner in value.items()}
    if isinstance(value, list):
        return [_shortened(inner, length) for inner in value[: length // 2]]
    if isinstance(value, str):
        return shorten(value, length)
    return value
