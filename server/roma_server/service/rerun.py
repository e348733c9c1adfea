"""Storing a new run that keeps an earlier one's finished steps, but for a node, the gaps, or what has changed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from anyio import to_thread

from roma_engine import Limits, RomaError
from roma_engine.errors import NotFound
from roma_engine.history.rerun import Change, doubts, kept_steps, tree_of, with_override
from roma_engine.history.reuse import Record
from roma_engine.history.tree import Node, result_schema
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.workspace import Workspace
from roma_engine.values.spec import ROOT, Derivation, Spec
from roma_engine.values.tasks import Override
from roma_server.config import profiles
from roma_server.config.settings import Settings
from roma_server.contract import arguments
from roma_server.contract.caller import Caller
from roma_server.service.answers import check_result
from roma_server.service.create import limits_for, new_workspace, store_run, warning_steps
from roma_server.service.inputs import agents, copies, project, repositories
from roma_server.service.inputs.input_files import check_roots, some_of
from roma_server.service.replies.state import OPENING_WARNINGS
from roma_server.wiring.services import Wiring

_NO_ORIGINS = "That run did not record where its files came from, so its copies are used. To read them anew, use solve."


async def create_rerun(
    wiring: Wiring, settings: Settings, caller: Caller, given: arguments.Rerun, original: RunRecord
) -> str:
    """Store the new run, and return its id."""
    check_roots(settings.roots, caller)
    if original.owned and not original.settled:
        raise RomaError("That run is still working. Wait for it with solve, or cancel it, then rerun it.")
    spec = await wiring.store.spec(original.id)
    steps = [step for step in await wiring.store.steps(original.id, inputs=True) if step.role != OPENING_WARNINGS]
    nodes = tree_of(spec.goal, steps)
    override = Override(goal=given.goal, result=given.result, feedback=given.feedback)
    if given.node_id is None:
        _check_without_node(original, given, override)
    else:
        _check_redoing_node(spec, nodes, given.node_id, override)
    if spec.repository and given.refresh:
        raise RomaError("A rerun keeps the repository as it first was. To work on it as it is now, use solve.")
    caller, warnings = await to_thread.run_sync(project.for_rerun, spec, settings, caller)
    inputs = _Inputs(spec, steps, settings, caller, warnings)
    await to_thread.run_sync(inputs.read_again if given.refresh else inputs.warn_if_changed)

    change = Change(_node_to_redo(given, spec), inputs.changed if given.refresh else None, given.unsteered)
    if inputs.changed and change.node_id != ROOT:
        record = await to_thread.run_sync(Record, original.id, nodes, steps)
        inputs.warn_of_unread(record.unread(inputs.changed))
    kept = await to_thread.run_sync(kept_steps, original.id, nodes, steps, change)
    if given.node_id:
        kept = with_override(kept, given.node_id, override)
    spec.doubts = sorted({*spec.doubts, *doubts(steps)})
    spec.family = spec.family or original.id
    spec.derivation = Derivation(
        kind="rerun",
        run_id=original.id,
        node_id=change.node_id,
        override=override,
        refresh=given.refresh,
        changed_files=some_of(inputs.changed),
        unsteered=given.unsteered,
        has_new_context=given.context not in (None, spec.context),
        max_cost_usd=given.max_cost_usd,
    )
    _update_spec(spec, settings, caller, given)

    async with new_workspace(wiring) as workspace:
        if spec.repository:
            earlier = wiring.workspace(original.id)
            await repositories.share_with_rerun(spec.repository, settings, caller, earlier, workspace)
        kept = await inputs.fill(workspace, original.id, kept)
        run_id = await store_run(wiring, settings, caller, workspace, spec, kept, given.request_id)
    await wiring.store.writes.inherit(run_id, original.id)
    return run_id


class _Inputs:
    """The new run's input files: the earlier run's copies, or in a refresh the files as they are now."""

    def __init__(
        self, spec: Spec, steps: Sequence[Step], settings: Settings, caller: Caller, warnings: list[str]
    ) -> None:
        self.changed: list[str] = []
        self._spec = spec
        self._roots = settings.roots
        self._caller = caller
        self._origins = copies.Origins.model_validate(spec.origins)
        self._copies = next((step.files for step in steps if step.role == "files"), {})
        self._selection: copies.Selection | None = None
        self._warnings = warnings

    def read_again(self) -> None:
        if self._origins.labels:
            self._selection = copies.select_again(self._origins, self._roots, self._caller)
            self.changed = copies.changed_names(self._selection, self._copies)
        elif self._copies and not self._spec.origins:
            self._warnings.append(_NO_ORIGINS)

    def warn_if_changed(self) -> None:
        if not self._origins.labels:
            return
        try:
            selection = copies.select_again(self._origins, self._roots, self._caller)
            changed = copies.changed_names(selection, self._copies)
        except RomaError as error:
            self._warnings.append(f"This run uses copies of files, which could not be compared with them. {error}")
            return
        if changed:
            warning = (
                f"This run uses the earlier run's copies of its files. Changed, added or removed since: "
                f"{some_of(changed)}. To read them again and redo only what they affect, use rerun with refresh."
            )
            self._warnings.append(warning)

    def warn_of_unread(self, names: Sequence[str]) -> None:
        """The plan may never have known of a new file, and a host may have read one with tools of its own."""
        if names:
            self._warnings.append(
                f"Nothing was redone for {some_of(names)}: changed, added or removed, but not read by any tool of "
                'the earlier run. To do the job anew with the files as they are, rerun this run with node_id "0".'
            )

    async def fill(self, workspace: Workspace, original_id: str, kept: list[Step]) -> list[Step]:
        """Give the workspace the files of the kept steps, and return the steps with which the run starts."""
        selection = self._selection
        if selection is None:
            await workspace.adopt(original_id, kept)
            return [*kept, *warning_steps([*self._warnings, *self._origins.skips])]

        changed = set(self.changed)
        unchanged = {name: digest for name, digest in self._copies.items() if name not in changed}
        # The step keeps its time, so that it still comes before any that wrote over an input.
        inputs = replace(next(step for step in kept if step.role == "files"), files=unchanged)
        kept = [inputs, *(step for step in kept if step.role != "files")]
        await workspace.adopt(original_id, kept)
        await copies.copy_in(selection, [name for name in selection.paths if name in changed], workspace, inputs)
        await workspace.restore(kept)

        inherited = set(self._origins.inherited)
        listed = [name for name in self._spec.files if name in inherited]
        await copies.record_in_spec(self._spec, selection, workspace, listed)
        return [*kept, *warning_steps([*self._warnings, *selection.warnings])]


def _node_to_redo(given: arguments.Rerun, spec: Spec) -> str | None:
    if given.node_id is None and given.context not in (None, spec.context):
        return ROOT  # Every node was shown the old context.
    return given.node_id


def _check_without_node(original: RunRecord, given: arguments.Rerun, override: Override) -> None:
    if override != Override():
        raise RomaError('goal, result and feedback apply to one node. Give its node_id, or "0" for the root.')
    if original.status == "completed" and not (given.refresh or given.unsteered) and given.context is None:
        raise RomaError(
            "That run has no gaps to redo. Give the node_id of what should be done again, or refresh to read its "
            "files again."
        )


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
    if given.context is not None:
        spec.context = given.context
    if given.max_cost_usd is not None:
        spec.asked_cost_usd = given.max_cost_usd
    spec.limits = _current_limits(spec, settings, caller)
    spec.agents = agents.allowed(settings, caller, spec.subtasks)
    spec.chain_depth = caller.chain_depth
    spec.traceparent = caller.traceparent


def _current_limits(spec: Spec, settings: Settings, caller: Caller) -> Limits:
    """The budget comes from today's settings. The limits that shape the tree stay, so that the kept steps still fit."""
    profile = spec.profile if spec.profile in profiles.descriptions(settings) else None
    limits = limits_for(caller, profiles.apply(settings, profile).limits)
    limits = limits.lowered(max_cost_usd=spec.asked_cost_usd)
    return limits.model_copy(update={"max_depth": spec.limits.max_depth, "max_repairs": spec.limits.max_repairs})
