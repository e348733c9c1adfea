"""What the page reads, by REST or as MCP resources. It ships with the page, so it is no public contract."""

import json
import time
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

from anyio import to_thread

from roma_engine import Result
from roma_engine.errors import NotFound, unknown
from roma_engine.spec import ROOT
from roma_engine.storage.records import RunRecord
from roma_engine.text import shorten
from roma_engine.tree import read_tree
from roma_server import arguments, profiles, settings, traces
from roma_server.arguments import Caller
from roma_server.runs import Runs, State
from roma_server.viewer.markdown import elements

LONGEST_STEP_TEXT = 200_000  # Characters of one text in a step. The trace has it whole.
VIEWS = ("setup", "run", "tree", "node", "step")


class Query(arguments.Arguments):
    run_id: arguments.Id = ""
    node_id: arguments.Id = ROOT
    path: arguments.Id = ""
    since: arguments.Id = ""


async def read(runs: Runs, caller: Caller, name: str, parameters: Mapping[str, str]) -> State:
    if name not in VIEWS:
        raise NotFound(unknown("view", name, VIEWS))
    if name == "setup":
        return {"profiles": profiles.descriptions(settings.load())}
    query = Query.model_validate(dict(parameters))
    run = await runs.get(caller, query.run_id)
    return await {"run": _run, "tree": _tree, "node": _node, "step": _step}[name](runs, run, query)


async def _run(runs: Runs, run: RunRecord, query: Query) -> State:
    state = await runs.state(run)
    answer = await to_thread.run_sync(elements, state["answer"]) if state["answer"] else None
    times = {"started_at": traces.moment(run.started), "now": traces.moment(time.time())}
    return state | times | {"goal": run.goal, "rendered": answer}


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
    steps = await runs.store.steps(run.id, "node_id = ?", node.id)
    result = next((Result.model_validate_json(step.output) for step in steps if step.role == "result"), None)
    calls = await runs.store.steps(run.id, "node_id = ? AND role = 'tool'", node.id, inputs=True)
    tools = {call.path: json.loads(call.inputs or "{}").get("tool") for call in calls}
    prose = result.text if result and not result.raw and result.data is None else ""
    return {
        "goal": (await runs.store.spec(run.id)).goal if node.id == ROOT else node.goal,
        "result": result and result.model_dump(exclude={"data"}),
        "rendered": await to_thread.run_sync(elements, prose) if prose else None,
        "steps": [traces.step_entry(step) | {"tool": tools.get(step.path)} for step in steps if step.role != "result"],
    }


async def _step(runs: Runs, run: RunRecord, query: Query) -> State:
    if not (step := await runs.store.step(run.id, query.node_id, query.path, inputs=True)):
        raise NotFound(f"Node {query.node_id!r} has no step {query.path!r}. Its trace lists the steps.")
    return {"inputs": _cut(json.loads(step.inputs or "null")), "output": _cut(json.loads(step.output or "null"))}


def _cut(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _cut(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_cut(inner) for inner in value]
    return shorten(value, LONGEST_STEP_TEXT) if isinstance(value, str) else value
