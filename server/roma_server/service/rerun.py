"""Storing a new run that keeps an earlier one's finished steps, with one node or the gaps to be done again."""

from collections.abc import Mapping

from anyio import to_thread

from roma_engine import Limits, RomaError
from roma_engine.errors import NotFound
from roma_engine.history.rerun import Change, doubts, kept_steps, tree_of, with_override
from roma_engine.history.tree import Node, result_schema
from roma_engine.storage.records import RunRecord
from roma_engine.values.spec import ROOT, Spec
from roma_engine.values.tasks import Override
from roma_server.config import profiles
from roma_server.config.settings import Settings
from roma_server.contract import arguments
from roma_server.contract.caller import Caller
from roma_server.service.answers import check_result
from roma_server.service.create import limits_for, new_workspace, store_run
from roma_server.service.input_files import check_roots
from roma_server.wiring.services import Wiring


async def create_rerun(
    wiring: Wiring, settings: Settings, caller: Caller, given: arguments.Rerun, original: RunRecord
) -> str:
    """Store the new run, and return its id."""
    check_roots(settings.roots, caller)
    if original.owned and not original.settled:
        raise RomaError("That run is still working. Wait for it with solve, or cancel it, then rerun it.")
    spec = await wiring.store.spec(original.id)
    steps = await wiring.store.steps(original.id, inputs=True)
    nodes = tree_of(spec.goal, steps)
    override = Override(goal=given.goal, result=given.result, feedback=given.feedback)
    if given.node_id is None:
        _check_redoing_gaps(original, override)
    else:
        _check_redoing_node(spec, nodes, given.node_id, override)

    kept = await to_thread.run_sync(kept_steps, original.id, nodes, steps, Change(given.node_id))
    if given.node_id:
        kept = with_override(kept, given.node_id, override)
    spec.doubts = sorted({*spec.doubts, *doubts(steps)})
    _update_spec(spec, settings, caller, given)

    async with new_workspace(wiring) as workspace:
        await workspace.adopt(wiring.workspace(original.id), kept)
        return await store_run(wiring, settings, caller, workspace, spec, kept, given.request_id)


def _check_redoing_gaps(original: RunRecord, override: Override) -> None:
    if override != Override():
        raise RomaError('goal, result and feedback apply to one node. Give its node_id, or "0" for the root.')
    if original.status == "completed":
        raise RomaError("That run has no gaps to redo. Give the node_id of what should be done again.")


def _check_redoing_node(spec: Spec, nodes: Mapping[str, Node], node_id: str, override: Override) -> None:
    node = nodes.get(node_id)
    if node is None:
        raise NotFound(f"Node {node_id!r} was not found. get_trace with this run_id lists the nodes.")
    if override.result is not None:
        check_result(override.result, spec.output_schema if node_id == ROOT else result_schema(nodes, node))
    elif override.goal and node.is_call:
        raise RomaError("That node is a tool call, which a goal cannot change. Give a result, or rerun its parent.")


def _update_spec(spec: Spec, settings: Settings, caller: Caller, given: arguments.Rerun) -> None:
    if given.node_id == ROOT and given.goal:
        spec.goal = given.goal
        spec.subtasks = None  # The caller's plan was for the old goal.
    if given.max_cost_usd is not None:
        spec.asked_cost_usd = given.max_cost_usd
    spec.limits = _current_limits(spec, settings, caller)
    spec.chain_depth = caller.chain_depth
    spec.traceparent = caller.traceparent


def _current_limits(spec: Spec, settings: Settings, caller: Caller) -> Limits:
    """The budget comes from today's settings. The limits that shape the tree stay, so that the kept steps still fit."""
    profile = spec.profile if spec.profile in profiles.descriptions(settings) else None
    limits = limits_for(caller, profiles.apply(settings, profile).limits)
    limits = limits.lowered(max_cost_usd=spec.asked_cost_usd)
    return limits.model_copy(update={"max_depth": spec.limits.max_depth, "max_repairs": spec.limits.max_repairs})
