"""Storing guidance for a live run, and telling the caller how much it came too late for."""

import json
import time
from collections.abc import Mapping

from roma_engine import RomaError
from roma_engine.errors import NotFound
from roma_engine.history.tree import Node, read_tree
from roma_engine.runtime.journal import dump
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.store import Store
from roma_engine.support.json_values import call_key
from roma_engine.text.strings import shorten, tagged
from roma_engine.values.spec import ROOT
from roma_engine.values.steering import LONGEST_GOAL_SHOWN, STEER, Steer, is_within
from roma_server.config import settings
from roma_server.contract import arguments

MOST_STEERS = 50  # Every later request holds them all.
LONGEST_QUOTED = 60
_FINISHED = ("completed", "partial")


async def add(store: Store, run: RunRecord, given: arguments.Steer) -> None:
    """Sending the latest guidance again changes nothing, since a host may retry a call."""
    node_id = given.node_id or ROOT
    earlier = await store.steers(run.id)
    if earlier and (earlier[-1].node_id, earlier[-1].feedback) == (node_id, given.feedback):
        return
    if len(earlier) >= MOST_STEERS:
        raise RomaError(f"A run can be steered {MOST_STEERS} times. Start a new one, with the guidance as its context.")
    nodes = await read_tree(store, run)
    if node_id not in nodes:
        raise NotFound(f"Node {node_id!r} was not found. get_trace with this run_id lists the nodes.")

    held = await store.claims.held(run.id, settings.load().claim_seconds)
    with_workers = {request_id.partition("/")[0] for request_id in held}
    leaves = [node for node in _model_leaves(nodes) if is_within(node.id, node_id)]
    steer = Steer(
        number=len(earlier) + 1,
        node_id=node_id,
        feedback=given.feedback,
        goal=_start_and_end(nodes[node_id].goal),
        finished=sum(node.status in _FINISHED for node in leaves),
        under_way=sum(node.status == "running" or node.id in with_workers for node in leaves),
    )
    path = f"steer{steer.number}-{call_key(node_id, given.feedback)}"  # Two callers may take one number at once.
    now = time.time()
    step = Step(ROOT, path, STEER, "done", started=now, ended=now, output=steer.model_dump_json())
    if not await store.add_steps(run.id, [step]):
        raise RomaError(
            "That run has ended, so there is nothing to steer. To redo it with this guidance, use rerun with "
            f'node_id "{node_id}" and feedback.'
        )


async def amend_requests(store: Store, run: RunRecord) -> None:
    """The requests that wait for the host were written long before they are answered. Each gets the guidance too."""
    steers = await store.steers(run.id)
    amended = {}
    for step in await store.waiting_steps(run.id, "own_model", inputs=True):
        inputs = json.loads(step.inputs)
        for steer in steers:
            label = steer.label(step.node_id, step.path)
            if label and steer.mark not in inputs["prompt"]:
                inputs["prompt"] += f"\n\n{tagged('feedback', steer.feedback, label)}"
                step.inputs = dump(inputs)
                amended[step.id] = step
    if amended:
        await store.add_steps(run.id, list(amended.values()))


def warning(steer: Steer) -> str | None:
    if not (steer.finished or steer.under_way):
        return None
    return (
        f'The guidance "{shorten(steer.feedback, LONGEST_QUOTED)}" came after {steer.finished} task(s) had finished '
        f"without it, and while {steer.under_way} were under way. To redo those that missed it, call rerun with "
        "unsteered once this run has ended."
    )


def _model_leaves(nodes: Mapping[str, Node]) -> list[Node]:
    parents = {node.parent for node in nodes.values()}
    return [node for node in nodes.values() if node.id not in parents and not node.is_call and not node.is_each]


def _start_and_end(goal: str) -> str:
    """An item's goal ends with its name."""
    if len(goal) <= LONGEST_GOAL_SHOWN:
        return goal
    half = LONGEST_GOAL_SHOWN // 2
    return shorten(goal, half) + goal[-half:]
