"""Storing a new run, from a caller's arguments or from a ready Spec. Nothing is stored if anything is wrong."""

import secrets
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial

from anyio import to_thread

from roma_engine import Limits, Result, RomaError
from roma_engine.history.rerun import tree_of
from roma_engine.models.command import refuse_nesting
from roma_engine.runtime.journal import dump
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.store import Store
from roma_engine.storage.workspace import Workspace, history
from roma_engine.values.spec import ROOT, Derivation, Spec
from roma_engine.values.tasks import Finding, Notice
from roma_server.config import profiles
from roma_server.config.settings import KINDS, Settings
from roma_server.contract import arguments
from roma_server.contract.caller import Caller
from roma_server.identity import quotas
from roma_server.service.answers import check_plan
from roma_server.service.inputs import agents, copies, input_files, project, repositories
from roma_server.service.replies.state import OPENING_WARNINGS
from roma_server.wiring.services import Wiring

LONGEST_CHAIN = 3


async def create_from_arguments(
    wiring: Wiring,
    settings: Settings,
    caller: Caller,
    given: arguments.Plan,
    earlier: RunRecord | None,
    finished: Sequence[Step] = (),
    changes: Mapping[str, object] | None = None,
) -> str:
    """Store the run that `solve` or `plan` asks for, and return its id. `earlier` is the run that it builds on.

    An evaluation also gives the run `finished` steps, and makes `changes` to its Spec.
    """
    input_files.check_roots(settings.roots, caller)
    spec = _spec_of(settings, caller, given).model_copy(update=changes)
    services = wiring.services(settings, spec)
    if spec.subtasks:
        await check_plan(spec.subtasks, services, spec, most=spec.limits.max_nodes - 1)

    async with new_workspace(wiring) as workspace:
        inputs = finished_step(ROOT, "files", output="{}")
        inherited = []
        if earlier:
            spec.derivation = Derivation(kind="follow_up", run_id=earlier.id)
            spec.earlier = await _findings_of(wiring.store, earlier)
            inherited = await _copy_files_of(wiring.store, earlier, workspace, inputs)
        selection = await to_thread.run_sync(copies.select, given.files, settings.roots, caller, inputs.files)
        await copies.check_images(selection, executor=services.models[KINDS[0]])
        await copies.copy_in(selection, list(selection.paths), workspace, inputs)
        spec.repository = await repositories.snapshot_for(given, settings, caller, workspace)
        if caller.project:
            await to_thread.run_sync(project.record_in_spec, spec, settings, caller)
        steps = [*warning_steps(selection.warnings), *finished]
        if inputs.files:
            await copies.record_in_spec(spec, selection, workspace, inherited)
            steps.append(inputs)
        return await store_run(wiring, settings, caller, workspace, spec, steps, given.request_id)


async def create_run(
    wiring: Wiring,
    settings: Settings,
    caller: Caller,
    spec: Spec,
    steps: Sequence[Step] = (),
    *,
    request_id: str | None = None,
) -> str:
    """Store a run from a ready Spec, within the caller's quota, and return its id. It does not start yet.

    `steps` are already finished, such as an `override` that gives a node its result.
    """
    async with new_workspace(wiring) as workspace:
        return await store_run(wiring, settings, caller, workspace, spec, steps, request_id)


def _spec_of(settings: Settings, caller: Caller, given: arguments.Plan) -> Spec:
    assert given.goal
    if given.combine and not given.subtasks:
        raise RomaError("combine says how your own subtasks are put together. Give subtasks, or leave combine out.")
    profiled = profiles.apply(settings, given.profile)
    limits = limits_for(caller, profiled.limits)
    must_plan = not isinstance(given, arguments.Solve)
    return Spec(
        goal=given.goal,
        context=given.context,
        subtasks=given.subtasks or None,
        combine=given.combine or "synthesize",
        sample=given.sample,
        output_schema=given.output_schema or None,
        review=["plan", *given.review] if must_plan else given.review,
        must_plan=must_plan,
        verify=profiled.verify,
        atomizer=profiled.atomizer,
        limits=limits.lowered(max_depth=given.max_depth, max_cost_usd=given.max_cost_usd),
        asked_cost_usd=given.max_cost_usd,
        toolkits=_toolkits_for(given, profiled.toolkits),
        agents=agents.allowed(settings, caller, given.subtasks),
        profile=given.profile,
        prompts=profiles.prompts(settings, given.profile),
        citations=profiled.citations,
        reuse_calls=profiled.reuse_calls and not given.repository,  # There, each leaf reads a view of its own.
        chain_depth=caller.chain_depth,
        traceparent=caller.traceparent,
    )


def _toolkits_for(given: arguments.Plan, chosen: Sequence[str]) -> list[str]:
    if given.repository and "repo" not in chosen:
        return [*chosen, "repo"]
    return list(chosen)


def limits_for(caller: Caller, limits: Limits) -> Limits:
    """The operator's limits, lowered to what the run above has left if the caller is one."""
    if caller.chain_depth > LONGEST_CHAIN:
        raise RomaError(
            f"This call is nested in more than {LONGEST_CHAIN} others. Does mcp.json list this server itself?"
        )
    return limits.lowered(**caller.chain_limits)


def finished_step(node_id: str, role: str, output: str) -> Step:
    """A step that a run has from the start. Its path is its role."""
    now = time.time()
    return Step(node_id, role, role, "done", started=now, ended=now, output=output)


def warning_steps(warnings: Sequence[str]) -> list[Step]:
    """The step that holds what there is to say before a run starts, a warning a line. Without any, there is none."""
    if not warnings:
        return []
    lines = [" ".join(warning.splitlines()) for warning in warnings]
    return [finished_step(ROOT, OPENING_WARNINGS, dump(Notice(text="\n".join(lines))))]


@asynccontextmanager
async def new_workspace(wiring: Wiring) -> AsyncIterator[Workspace]:
    """The workspace of a new run id. It is removed again if the run is refused."""
    workspace = wiring.workspace(f"r{secrets.token_hex(8)}")
    try:
        yield workspace
    except RomaError:
        await workspace.remove()
        raise


async def store_run(
    wiring: Wiring,
    settings: Settings,
    caller: Caller,
    workspace: Workspace,
    spec: Spec,
    steps: Sequence[Step],
    request_id: str | None,
) -> str:
    refuse_nesting()
    admit = partial(quotas.admit, wiring.store, quotas.quota_of(settings, caller), caller, spec)
    run_id = await wiring.store.create(
        workspace.run_id, spec, steps, caller=caller.name, request_id=request_id or None, admit=admit
    )
    if run_id != workspace.run_id:  # The same request arrived twice at once, and the other made the run.
        await workspace.remove()
    return run_id


async def _findings_of(store: Store, earlier: RunRecord) -> list[Finding]:
    """An earlier run's answer and the results right below it. Where a node has no result, its children stand in."""
    steps = await store.finished_steps(earlier.id, "plan", "override", "result")
    results = {step.node_id: Result.model_validate_json(step.output) for step in steps if step.role == "result"}
    findings = {}
    for node in tree_of(earlier.goal, steps).values():
        result = results.get(node.id)
        if result is None or result.failed:
            continue
        if node.parent == ROOT or node.parent not in results:
            # A repair's subtask replaces the earlier one with the same key.
            findings[node.parent, node.key] = Finding(key=f"earlier run, node {node.id}", goal=node.goal, result=result)
    if not findings:
        raise RomaError(f"Run {earlier.id} has no results to build on. Finish it first, with solve and its run_id.")
    return list(findings.values())


async def _copy_files_of(store: Store, earlier: RunRecord, workspace: Workspace, inputs: Step) -> list[str]:
    """Copy an earlier run's files, but not its answer, which comes as a finding. Return those that prompts may name."""
    writers = [step for step in await store.file_steps(earlier.id) if step.role not in ("answer", "reusable")]
    inputs.files = {name: versions[-1] for name, versions in history(writers).items() if versions[-1]}
    await workspace.adopt(earlier.id, [inputs])
    await workspace.restore([inputs])

    given = {name for step in writers if step.role == "files" for name in step.files}
    unnamed = given - set((await store.spec(earlier.id)).files)
    return [name for name in inputs.files if name not in unnamed]
