"""Following a run: what has changed in it, as it changes. Nothing here resumes a run."""

from collections.abc import AsyncIterator

import anyio

from roma_engine.history.tree import Node, read_tree
from roma_server.contract.caller import Caller
from roma_server.service import state as results
from roma_server.service import traces
from roma_server.service.runs import Runs, State

POLL_SECONDS = 0.25
REST_FACTOR = 4  # A watcher rests this many times as long as it read, which bounds what it costs a large run.
NODES_AN_EVENT = 250


async def changes(runs: Runs, caller: Caller, run_id: str) -> AsyncIterator[tuple[str, State]]:
    """`nodes` events with the nodes that are new or changed, and `state` events with the result, until it is final."""
    nodes: dict[str, Node] = {}
    record = state = None
    while True:
        signal, started = runs.store.signal(run_id), anyio.current_time()
        run = await runs.get(caller, run_id)
        working = runs.runner.is_attended(run)
        if working or record != (run, working):
            record, tree = (run, working), await read_tree(runs.store, run)
            latest = results.fitted(await runs.state(run))
            changed = [node for node in tree.values() if nodes.get(node.id) != node]
            nodes, took = tree, anyio.current_time() - started
            for start in range(0, len(changed), NODES_AN_EVENT):
                yield "nodes", {"nodes": [traces.node_entry(node) for node in changed[start : start + NODES_AN_EVENT]]}
            if latest != state:
                yield "state", (state := latest)
            if run.final:
                return
            await anyio.sleep(took * REST_FACTOR)
        await signal.wait(POLL_SECONDS)
