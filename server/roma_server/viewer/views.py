"""What the page reads, by REST or as MCP resources. It ships with the page, so it is no public contract."""

import json
import time
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

from anyio import to_thread
from pydantic import Field

from roma_engine import Decision, Result
from roma_engine.errors import NotFound, unknown
from roma_engine.models.protocol import Host
from roma_engine.storage.records import RunRecord, Step
from roma_engine.text.strings import shorten
from roma_engine.values.spec import ROOT
from roma_server.config import profiles, settings
from roma_server.contract import arguments
from roma_server.contract.caller import Caller
from roma_server.service.replies import traces
from roma_server.service.replies.state import count_pending
from roma_server.service.runs import Runs, State
from roma_server.viewer.about import about
from roma_server.viewer.jobs import facts, previews, rows
from roma_server.viewer.markdown import Element, elements

LONGEST_TEXT = 200_000  # Characters shown of one text in a step.
SHORTEST_PAUSE = 2  # Seconds.
MOST_WAITING_RUNS = 200
CALLER_VIEWS = ("caller", "waiting")  # These name no run.
VIEWS = ("setup", "about", "run", "tree", "node", "step", "file", "inputs", "rows", "download", "changes")


class Query(arguments.Arguments):
    run_id: arguments.Id = ""
    node_id: arguments.Id = ROOT
    path: arguments.Id = ""
    since: arguments.Id = ""
    page: int = Field(default=1, ge=1)
    format: arguments.Id = ""
    fresh: arguments.Id = Field(default="", description="Differs each time, to get past a host's cache.")


async def read(runs: Runs, caller: Caller, name: str, parameters: Mapping[str, str]) -> State:
    if name not in VIEWS + CALLER_VIEWS:
        raise NotFound(unknown("view", name, VIEWS + CALLER_VIEWS))
    if name == "caller":
        return {"name": caller.name}
    if name == "waiting":
        return await _waiting(runs, caller)
    if name == "setup":
        return _setup(runs, caller) | await facts.start_options(settings.load(), caller)
    query = Query.model_validate(dict(parameters))
    run = await runs.get(caller, query.run_id)
    match name:
        case "about":
            return await about(runs, caller, run)
        case "run":
            return await _run(runs, run)
        case "tree":
            return await _tree(runs, run, query.since)
        case "node":
            return await _node(runs, run, query.node_id)
        case "step":
            return await _step(runs, run, query.node_id, query.path)
        case "inputs":
            return await facts.inputs(runs.store, run)
        case "rows":
            return await rows.rows(runs.store, run, query.node_id)
        case "download":
            return await rows.download(runs.store, run, query.node_id, query.format)
        case "changes":
            return await facts.changes(runs, caller, run)
        case _:
            return await previews.preview(await runs.file(caller, run.id, query.path), query.path, query.page)


def _setup(runs: Runs, caller: Caller) -> State:
    current = settings.load()
    models = runs.wiring.models(current).values()
    return {
        "profiles": profiles.descriptions(current),
        "has_model": not all(isinstance(model, Host) for model in models),
        "settings_file": str(settings.home() / "roma.toml") if caller.admin else None,
    }


async def _waiting(runs: Runs, caller: Caller) -> State:
    """The runs in which an approval waits. Their status does not say so while other branches work."""
    entries = []
    for run in await runs.store.runs_that_need_a_person(caller.only_runs_of, MOST_WAITING_RUNS):
        entry = await traces.listed_run(runs.store, runs.runner, run)
        approval_count, _ = await count_pending(runs.store, run)
        entries.append({**entry.as_json(), "approval_count": approval_count})
    return {"runs": entries}


async def _run(runs: Runs, run: RunRecord) -> State:
    state = await runs.state(run)
    now = run.ended or time.time()
    approval_count, _ = await count_pending(runs.store, run)
    return {
        **state,
        "started": run.started,
        "now": now,
        "pauses": await _pauses(runs, run, now),
        "goal": run.goal,
        "approval_count": approval_count,
        "guidance": [steer.model_dump() for steer in await runs.store.steers(run.id)],
        "tables": await rows.tables(runs.store, run),
        "rendered": await _rendered(state["answer"]),
    }


async def _rendered(markdown: str | None) -> list[Element] | None:
    if not markdown:
        return None
    return await to_thread.run_sync(elements, markdown)


async def _pauses(runs: Runs, run: RunRecord, now: float) -> list[tuple[float, float]]:
    """When no call was in flight. The timeline leaves these out, or a night's wait for approval would fill it."""
    calls = await runs.store.call_times(run.id)
    calls.append((now, now, "done"))  # So that a pause that still lasts is found too.
    first_call_started = calls[0][0]  # In a rerun, the kept calls are older than the run.
    busy_until = min(run.started, first_call_started)
    pauses = []
    for started, ended, state in calls:
        if started - busy_until > SHORTEST_PAUSE:
            pauses.append((busy_until, started))
        if not ended:
            in_flight = state == "waiting" or (state == "started" and run.owned and not run.idle)
            ended = now if in_flight else started
        busy_until = max(busy_until, ended)
    return pauses


async def _tree(runs: Runs, run: RunRecord, since: str) -> State:
    """For a page that must poll: every node, or none if `since` is still the version."""
    edition = await runs.edition(run)
    version = blake2b(repr(edition).encode(), digest_size=8).hexdigest()
    nodes = []
    if version != since:
        tree = await runs.tree(run)
        nodes = await to_thread.run_sync(lambda: [traces.node_entry(node) for node in tree.values()])
    return {"version": version, "nodes": nodes, "final": run.final}


async def _node(runs: Runs, run: RunRecord, node_id: str) -> State:
    node = await traces.find_node(runs.store, run, node_id)
    view: State = {"goal": node.goal, "result": None, "rendered": None, "steps": []}
    if node.id == ROOT:
        view["goal"] = (await runs.store.spec(run.id)).goal  # The tree has only the start of it.

    steps = await runs.store.node_steps(run.id, node.id)
    tool_calls = {call.path: call for call in await runs.store.node_tool_calls(run.id, node.id)}
    for step in steps:
        if step.role == "result":
            result = Result.model_validate_json(step.output)
            view["result"] = result.model_dump(exclude={"data"})
            if not result.raw and result.data is None:
                view["rendered"] = await _rendered(result.text)
        elif step.role == "approval":
            asked = await runs.store.step(run.id, node.id, step.path, inputs=True)
            view["steps"].append(_approval_entry(asked or step))
        elif step.path in tool_calls:
            view["steps"].append(_tool_call_entry(tool_calls[step.path]))
        else:
            view["steps"].append(traces.step_entry(step))
    return view


def _approval_entry(step: Step) -> State:
    """Its step is done whatever the person said, so the page needs the decision too."""
    entry = traces.step_entry(step)
    approval = json.loads(step.inputs or "{}")
    entry["is_repeat"] = approval.get("kind") == "retry"
    entry["asks_about"] = approval.get("tool") or approval.get("kind")
    if entry["state"] == "done":
        entry["decision"] = Decision.model_validate_json(step.output).decision
    return entry


def _tool_call_entry(step: Step) -> State:
    entry = traces.step_entry(step)
    entry["tool"] = json.loads(step.inputs or "{}").get("tool")
    if json.loads(step.output or "{}").get("is_error"):
        entry["state"] = "failed"
    return entry


async def _step(runs: Runs, run: RunRecord, node_id: str, path: str) -> State:
    step = await runs.store.step(run.id, node_id, path, inputs=True)
    if step is None:
        raise NotFound(f"Node {node_id!r} has no step {path!r}. Its trace lists the steps.")
    return {"inputs": _cut(json.loads(step.inputs or "null")), "output": _cut(json.loads(step.output or "null"))}


def _cut(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _cut(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_cut(inner) for inner in value]
    return shorten(value, LONGEST_TEXT) if isinstance(value, str) else value
