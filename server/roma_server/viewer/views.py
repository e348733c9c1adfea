"""What the page reads, by REST or as MCP resources. It ships with the page, so it is no public contract."""

import json
import time
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

from anyio import to_thread
from pydantic import Field

from roma_engine import Result
from roma_engine.errors import NotFound, unknown
from roma_engine.history.tree import read_tree
from roma_engine.storage.records import RunRecord, Step
from roma_engine.text.strings import shorten
from roma_engine.values.spec import ROOT
from roma_server.config import profiles, settings
from roma_server.contract import arguments
from roma_server.contract.caller import Caller
from roma_server.service import traces
from roma_server.service.runs import Runs, State
from roma_server.viewer.markdown import elements

LONGEST_TEXT = 200_000  # Characters shown of a file, or of one text in a step.
SHORTEST_PAUSE = 2  # Seconds.
VIEWS = ("setup", "run", "tree", "node", "step", "file")


class Query(arguments.Arguments):
    run_id: arguments.Id = ""
    node_id: arguments.Id = ROOT
    path: arguments.Id = ""
    since: arguments.Id = ""
    fresh: arguments.Id = Field(default="", description="Differs each time, to get past a host's cache.")


async def read(runs: Runs, caller: Caller, name: str, parameters: Mapping[str, str]) -> State:
    if name not in VIEWS:
        raise NotFound(unknown("view", name, VIEWS))
    if name == "setup":
        return {"profiles": profiles.descriptions(settings.load())}
    query = Query.model_validate(dict(parameters))
    run = await runs.get(caller, query.run_id)
    if name == "file":
        content = await runs.file(caller, run.id, query.path)
        text = None if b"\0" in content[:4096] else _cut(content[: LONGEST_TEXT * 4 + 4].decode(errors="replace"))
        return {"text": text, "bytes": len(content)}
    return await {"run": _run, "tree": _tree, "node": _node, "step": _step}[name](runs, run, query)


async def _run(runs: Runs, run: RunRecord, query: Query) -> State:
    state = await runs.state(run)
    answer = await to_thread.run_sync(elements, state["answer"]) if state["answer"] else None
    now = run.ended or time.time()
    times = {"started": run.started, "now": now, "pauses": await _pauses(runs, run, now)}
    return state | times | {"goal": run.goal, "rendered": answer}


async def _pauses(runs: Runs, run: RunRecord, now: float) -> list[tuple[float, float]]:
    """When no call was in flight. The timeline leaves these out, or a night's wait for approval would fill it."""
    calls = await runs.store.call_times(run.id)
    pauses, busy_until = [], min(run.started, calls[0][0]) if calls else run.started
    for started, ended, state in [*calls, (now, now, "done")]:
        if started - busy_until > SHORTEST_PAUSE:
            pauses.append((busy_until, started))
        in_flight = state == "waiting" or (state == "started" and run.owned and not run.idle)
        busy_until = max(busy_until, ended or (now if in_flight else started))
    return pauses


async def _tree(runs: Runs, run: RunRecord, query: Query) -> State:
    """For a page that must poll: every node, or none if `since` is still the version."""
    tree = await read_tree(runs.store, run)

    def listed() -> State:
        seen = repr((run.status, run.idle, run.answers, run.owned, tree))
        version = blake2b(seen.encode(), digest_size=8).hexdigest()
        nodes = [] if version == query.since else [traces.node_entry(node) for node in tree.values()]
        return {"version": version, "nodes": nodes, "final": run.final}

    return await to_thread.run_sync(listed)


async def _node(runs: Runs, run: RunRecord, query: Query) -> State:
    node = await traces.find_node(runs.store, run, query.node_id)
    steps = await runs.store.node_steps(run.id, node.id)
    result = next((Result.model_validate_json(step.output) for step in steps if step.role == "result"), None)
    calls = await runs.store.node_tool_calls(run.id, node.id)
    tools = {call.path: _tool_call(call) for call in calls}
    prose = result.text if result and not result.raw and result.data is None else ""
    return {
        "goal": (await runs.store.spec(run.id)).goal if node.id == ROOT else node.goal,
        "result": result and result.model_dump(exclude={"data"}),
        "rendered": await to_thread.run_sync(elements, prose) if prose else None,
        "steps": [traces.step_entry(step) | tools.get(step.path, {}) for step in steps if step.role != "result"],
    }


def _tool_call(step: Step) -> State:
    failed = {"state": "failed"} if json.loads(step.output or "{}").get("is_error") else {}
    return {"tool": json.loads(step.inputs or "{}").get("tool"), **failed}


async def _step(runs: Runs, run: RunRecord, query: Query) -> State:
    if not (step := await runs.store.step(run.id, query.node_id, query.path, inputs=True)):
        raise NotFound(f"Node {query.node_id!r} has no step {query.path!r}. Its trace lists the steps.")
    return {"inputs": _cut(json.loads(step.inputs or "null")), "output": _cut(json.loads(step.output or "null"))}


def _cut(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _cut(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_cut(inner) for inner in value]
    return shorten(value, LONGEST_TEXT) if isinstance(value, str) else value
