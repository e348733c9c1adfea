"""A run's changes as server-sent events."""

import json
from collections.abc import AsyncIterator

from roma_engine import RomaError
from roma_engine.history.tree import Node
from roma_server.contract.caller import Caller
from roma_server.contract.results import Json, Refusal
from roma_server.service.replies.traces import node_entry
from roma_server.service.runs import Runs

NODES_AN_EVENT = 250
Event = dict[str, str]


async def run_events(runs: Runs, caller: Caller, run_id: str) -> AsyncIterator[Event]:
    """`nodes` with those that are new or changed, and `state` with the result, until it is final or an `error`."""
    sent_nodes: dict[str, Node] = {}
    sent_result = None
    try:
        async for run in runs.changes(caller, run_id):
            tree = await runs.tree(run)
            result = await runs.result(run)
            changed = [node for node in tree.values() if sent_nodes.get(node.id) != node]
            for start in range(0, len(changed), NODES_AN_EVENT):
                batch = changed[start : start + NODES_AN_EVENT]
                yield _event("nodes", {"nodes": [node_entry(node) for node in batch]})
            if result != sent_result:
                yield _event("state", result)
            sent_nodes = tree
            sent_result = result
    except RomaError as error:
        yield _event("error", Refusal(error=str(error)).as_json())


def _event(name: str, data: Json) -> Event:
    return {"event": name, "data": json.dumps(data)}
