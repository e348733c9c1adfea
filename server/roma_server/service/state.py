"""A run's state as the result that the verbs return, small enough for any host."""

import json
import mimetypes
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from roma_engine import Result, Usage
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.store import Store
from roma_engine.storage.workspace import REFERENCES, LocalBlobs, Workspace, history
from roma_engine.text.strings import head, shorten, size
from roma_engine.values.spec import ROOT

LARGEST_RESULT = 24_000  # Characters of JSON.
MOST_PENDING = 100  # No more than this could fit in one result.
LISTS = ("approvals", "requests", "gaps", "sources", "artifacts")
_CUT = "\n\n[Cut here. The whole answer is the first of the artifacts, and get_trace pages it as node 0.]"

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


def status_of(run: RunRecord, *, kept: bool, approvals: bool) -> str:
    if run.status != "running":
        return run.status
    if run.idle:
        return "needs_approval" if approvals else "needs_input"
    return "running" if kept else "interrupted"


def usage_of(usage: Usage, seconds: float) -> dict[str, Any]:
    counts = usage.model_dump(include={"model_calls", "input_tokens", "output_tokens", "cached_tokens"})
    return counts | {
        "cost_usd": None if usage.unpriced_calls else round(usage.cost_usd, 8),
        "seconds": round(seconds, 3),
    }


async def count_pending(store: Store, run: RunRecord) -> tuple[int, int]:
    """How many approvals wait, and how many requests."""
    return (0, 0) if run.final else await store.count_waiting(run.id)


async def summary(store: Store, run: RunRecord, *, kept: bool) -> dict[str, Any]:
    status = status_of(run, kept=kept, approvals=run.idle and (await count_pending(store, run))[0] > 0)
    progress = {"done": run.done, "total": run.nodes}
    return {"run_id": run.id, "status": status, "progress": progress, "usage": usage_of(run.usage, run.seconds)}


async def whole_result(
    store: Store, workspace: Workspace, run: RunRecord, *, kept: bool, fault: str | None
) -> dict[str, Any]:
    """The result with nothing cut, but for pending items beyond MOST_PENDING."""
    state = await summary(store, run, kept=kept)
    error = {"code": run.error_code, "message": shorten(run.error_message or "", 2000)} if run.error_code else None
    if fault and not run.final:
        state["status"], error = "interrupted", {"code": "storage", "message": shorten(fault, 2000)}
    elif state["status"] == "interrupted" and not error:
        error = {
            "code": "stopped",
            "message": "The process that worked on this run has stopped. Nothing needs mending.",
        }
    root = await store.step(run.id, ROOT, "result") if run.final else None
    result = Result.model_validate_json(root.output) if root else Result()
    counts = await count_pending(store, run)
    pending = [
        await store.waiting_steps(run.id, "person", inputs=True, limit=MOST_PENDING) if counts[0] else [],
        await store.waiting_steps(run.id, "host", inputs=True, limit=MOST_PENDING) if counts[1] else [],
    ]
    advice = _NEXT[state["status"]]
    if state["status"] == "running" and any(counts):
        advice = "Other branches are still working. " + _NEXT["needs_approval" if counts[0] else "needs_input"]
    unpriced = "A model has no known price, so cost_usd is unknown and max_cost_usd cannot bind it; max_tokens does."
    return {
        "run_id": run.id,
        "status": state["status"],
        "next": advice,
        "answer": result.text or None,
        "data": result.data,
        "verified": result.verified,
        "verified_by": result.verified_by,
        "error": error,
        "gaps": [gap.model_dump() for gap in result.gaps],
        "sources": [source.model_dump() for source in result.sources],
        "artifacts": await artifacts(store, workspace),
        "approvals": [_approval(step) for step in pending[0]],
        "requests": [_request(step) for step in pending[1]],
        "omitted": sum(counts) - sum(map(len, pending)),
        "progress": state["progress"],
        "usage": state["usage"],
        "warnings": [unpriced] if run.usage.unpriced_calls and run.final else [],
    }


async def artifacts(store: Store, workspace: Workspace) -> list[dict[str, Any]]:
    """The files that the run made, the answer first."""
    steps = await store.file_steps(workspace.run_id)
    writers = {name: step for step in sorted(steps, key=lambda step: step.ended or 0) for name in step.files}
    names = [
        name
        for name, versions in history(steps).items()
        if versions[-1] and writers[name].role != "files" and not name.startswith(f"{REFERENCES}/")
    ]
    shared = not isinstance(workspace.blobs, LocalBlobs)  # Another machine may have written them.
    if shared or not all((workspace.folder / name).exists() for name in names):
        await workspace.restore(steps)
    return [
        {
            "name": name,
            "path": str(workspace.folder / name),
            "uri": f"roma://runs/{workspace.run_id}/files/{quote(name)}",
            "mime_type": mime_type(name),
            "node_id": writers[name].node_id,
        }
        for name in sorted(names, key=lambda name: writers[name].role != "answer")
    ]


def mime_type(name: str) -> str:
    known = {"md": "text/markdown", "parquet": "application/vnd.apache.parquet", "csv": "text/csv"}
    return known.get(name.rpartition(".")[2].lower()) or mimetypes.guess_type(name)[0] or "application/octet-stream"


def _approval(step: Step) -> dict[str, Any]:
    return {"id": step.id, "node_id": step.node_id, **json.loads(step.inputs)}


def _request(step: Step) -> dict[str, Any]:
    inputs = json.loads(step.inputs)
    return {"id": step.id, "node_id": step.node_id, "role": inputs.get("role", step.role), "prompt": inputs["prompt"]}


def fitted(whole: dict[str, Any]) -> dict[str, Any]:
    """The result within LARGEST_RESULT. Requests stay whole, and `omitted` counts the list items left out."""
    result: dict[str, Any] = (
        whole | {name: [] for name in LISTS} | {"answer": None, "data": None, "warnings": list(whole["warnings"])}
    )
    room = LARGEST_RESULT - size(result) - 200

    def take(name: str, items: Iterable[dict[str, Any]], most: int) -> None:
        nonlocal room
        for item in items:
            if (needed := size(item) + 2) > min(room, most):
                break
            room, most = room - needed, most - needed
            result[name].append(item)

    take("artifacts", whole["artifacts"][:1], room)
    take("approvals", (_abridged(approval, room - 10) for approval in whole["approvals"][:1]), room)
    take("approvals", whole["approvals"][1:], room)
    take("requests", whole["requests"], room)
    gaps = [gap | {"goal": shorten(gap["goal"], 300), "reason": shorten(gap["reason"], 600)} for gap in whole["gaps"]]
    sources = [source | {"title": shorten(source["title"], 200)} for source in whole["sources"]]
    lists = {"gaps": gaps, "sources": sources, "artifacts": whole["artifacts"]}
    for name, items in lists.items():  # A little of each before the answer, and the rest after it.
        take(name, items[len(result[name]) :], 1500)
    if size(whole["data"]) <= room - 400:
        result["data"], room = whole["data"], room - size(whole["data"])
    elif whole["data"] is not None:
        result["warnings"].append("data is too large for a result. It is the first of the artifacts.")
    if answer := whole["answer"]:
        result["answer"] = answer if size(answer) <= room else head(answer, room - size(_CUT)) + _CUT
        room -= size(result["answer"])
    for name, items in lists.items():
        take(name, items[len(result[name]) :], room)
    result["omitted"] += sum(len(whole[name]) - len(result[name]) for name in LISTS)
    return result


def _abridged(approval: dict[str, Any], room: int) -> dict[str, Any]:
    """An approval that is too large by itself, with a word on where the whole is."""
    if size(approval) <= room:
        return approval
    where = f"This is cut. Before deciding, read it whole with get_trace and node_id {approval['node_id']}."
    for length in (8000, 2000, 500, 100, 20):
        if size(cut := _shortened(approval, length) | {"id": approval["id"], "cut": where}) <= room:
            return dict(cut)
    return {key: approval[key] for key in ("id", "node_id", "kind")} | {
        "goal": shorten(approval["goal"], 200),
        "cut": where,
    }


def _shortened(value: Any, length: int) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(inner, length) for key, inner in value.items()}
    if isinstance(value, list):
        return [_shortened(inner, length) for inner in value[: length // 2]]
    return shorten(value, length) if isinstance(value, str) else value
