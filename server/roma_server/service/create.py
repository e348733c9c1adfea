"""Making new runs: from a caller's arguments, or from an earlier run."""

import secrets
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import anyio
from anyio import to_thread

from roma_engine import Limits, Result, RomaError, Subtask
from roma_engine.errors import NotFound
from roma_engine.history.rerun import doubts, kept_steps, tree_of
from roma_engine.plans import executor_faults, structural_faults
from roma_engine.roles.request import is_image
from roma_engine.runtime.journal import dump
from roma_engine.runtime.run import Services
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.workspace import Workspace, history
from roma_engine.text.json_replies import Unusable, read_data
from roma_engine.tools.toolbox import Toolbox
from roma_engine.values.spec import ROOT, Spec
from roma_engine.values.tasks import Finding, Override
from roma_server.config import profiles
from roma_server.config.settings import KINDS, Settings, home
from roma_server.contract import arguments
from roma_server.contract.caller import Caller
from roma_server.identity import quotas
from roma_server.wiring.services import Wiring

LONGEST_CHAIN = 3
LARGEST_FILE = 200_000_000  # Bytes.
CHECK_SECONDS = 15  # A server that takes longer to list its tools is left for its leaf to report.


async def start(
    wiring: Wiring, settings: Settings, caller: Caller, given: arguments.Plan, earlier: RunRecord | None
) -> str:
    """Store a new run, and return its id. Nothing is stored if anything is wrong."""
    assert given.goal
    _check_roots(settings, caller)
    shape, must_plan = profiles.apply(settings, given.profile), not isinstance(given, arguments.Solve)
    spec = Spec(
        goal=given.goal,
        context=given.context,
        subtasks=given.subtasks or None,
        output_schema=given.output_schema or None,
        review=["plan", *given.review] if must_plan else given.review,
        must_plan=must_plan,
        limits=_limits(shape.limits, caller).lowered(max_depth=given.max_depth, max_cost_usd=given.max_cost_usd),
        asked_cost_usd=given.max_cost_usd,
        profile=given.profile,
        prompts=profiles.prompts(settings, given.profile),
        chain_depth=caller.chain_depth,
        traceparent=caller.traceparent,
        **shape.model_dump(include={"verify", "atomizer", "toolkits", "citations", "reuse_calls"}),
    )
    services = wiring.services(settings, spec)
    if spec.subtasks:
        await check_plan(spec.subtasks, services, spec, most=spec.limits.max_nodes - 1)
    paths = [_locate(name, settings.roots, caller) for name in given.files]
    await _check_images(paths, services)

    async with _new_workspace(wiring) as workspace:
        inputs = Step(ROOT, "files", "files", "done", started=time.time(), ended=time.time(), output="{}")
        if earlier:
            spec.earlier = await _inherit(wiring, earlier, workspace, inputs)
        for path in dict.fromkeys(paths):
            names = (path.name if number == 1 else f"{path.stem}-{number}{path.suffix}" for number in count(1))
            await workspace.write(inputs, next(name for name in names if name not in inputs.files), await _read(path))
        spec.files = list(inputs.files)
        return await _create(
            wiring, settings, workspace, spec, [inputs] if inputs.files else [], caller, given.request_id
        )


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
    async with _new_workspace(wiring) as workspace:
        return await _create(wiring, settings, workspace, spec, steps, caller, request_id)


async def rerun(wiring: Wiring, settings: Settings, caller: Caller, given: arguments.Rerun, first: RunRecord) -> str:
    store = wiring.store
    _check_roots(settings, caller)
    if first.owned and not first.settled:
        raise RomaError("That run is still working. Wait for it with solve, or cancel it, then rerun it.")
    spec, steps = await store.spec(first.id), await store.steps(first.id, inputs=True)
    nodes = tree_of(spec.goal, steps)
    override = Override(goal=given.goal, result=given.result, feedback=given.feedback)
    if given.node_id is None:
        if override != Override():
            raise RomaError('goal, result and feedback apply to one node. Give its node_id, or "0" for the root.')
        if first.status == "completed":
            raise RomaError("That run has no gaps to redo. Give the node_id of what should be done again.")
    elif given.node_id not in nodes:
        raise NotFound(f"Node {given.node_id!r} was not found. get_trace with this run_id lists the nodes.")
    elif given.goal and given.result is None and nodes[given.node_id].is_call:
        raise RomaError("That node is a tool call, which a goal cannot change. Give a result, or rerun its parent.")
    elif given.result is not None:
        schema = (
            spec.output_schema if given.node_id == ROOT else {"type": "array"} if nodes[given.node_id].is_list else None
        )
        check_result(given.result, schema)
    kept = await to_thread.run_sync(kept_steps, nodes, steps, given.node_id)
    spec.doubts = sorted({*spec.doubts, *doubts(steps)})
    if given.node_id:
        kept = _with_override(kept, given.node_id, override)
    if given.node_id == ROOT and given.goal:
        spec.goal, spec.subtasks = given.goal, None

    # The tree keeps its shape. What it may spend is the operator's word of today, and the caller's latest.
    profile = spec.profile if spec.profile in profiles.descriptions(settings) else None
    spec.asked_cost_usd = spec.asked_cost_usd if given.max_cost_usd is None else given.max_cost_usd
    today = _limits(profiles.apply(settings, profile).limits, caller).lowered(max_cost_usd=spec.asked_cost_usd)
    spec.limits = today.model_copy(update={"max_depth": spec.limits.max_depth, "max_repairs": spec.limits.max_repairs})
    spec.chain_depth, spec.traceparent = caller.chain_depth, caller.traceparent
    async with _new_workspace(wiring) as workspace:
        await workspace.adopt(wiring.workspace(first.id), kept)
        return await _create(wiring, settings, workspace, spec, kept, caller, given.request_id)


async def check_plan(
    subtasks: Sequence[Subtask], services: Services, spec: Spec, *, most: int, existing: Sequence[str] = ()
) -> None:
    """Refuse a plan that a caller wrote or edited, saying what would be right."""
    faults = structural_faults(subtasks, most=most, existing=existing)
    if not spec.limits.max_depth:
        faults.append("max_depth is 0, which allows no subtasks.")
    with anyio.move_on_after(CHECK_SECONDS):
        faults = faults or await executor_faults(subtasks, Toolbox(services.toolkits))
    if faults:
        raise RomaError(f"The plan in subtasks cannot be used. {' '.join(faults[:10])}")


def check_result(text: str, schema: Mapping[str, Any] | None) -> None:
    if not text.strip():
        raise RomaError("result must not be empty.")
    try:
        if schema:
            read_data(text, dict(schema))
    except Unusable as unusable:
        raise RomaError(f"result does not fit the schema {dump(schema)[:2000]}. {unusable}") from None


def _limits(limits: Limits, caller: Caller) -> Limits:
    if caller.chain_depth > LONGEST_CHAIN:
        raise RomaError(
            f"This call is nested in more than {LONGEST_CHAIN} others. Does mcp.json list this server itself?"
        )
    return limits.lowered(**caller.chain_limits)


@asynccontextmanager
async def _new_workspace(wiring: Wiring) -> AsyncIterator[Workspace]:
    workspace = wiring.workspace(f"r{secrets.token_hex(8)}")
    try:
        yield workspace
    except RomaError:
        await workspace.remove()
        raise


async def _create(
    wiring: Wiring,
    settings: Settings,
    workspace: Workspace,
    spec: Spec,
    steps: Sequence[Step],
    caller: Caller,
    request_id: str | None,
) -> str:
    admit = partial(quotas.admit, wiring.store, quotas.quota_of(settings, caller), caller, spec)
    run_id = await wiring.store.create(
        workspace.run_id, spec, steps, caller=caller.name, request_id=request_id or None, admit=admit
    )
    if run_id != workspace.run_id:  # The same request arrived twice at once.
        await workspace.remove()
    return run_id


def _with_override(steps: list[Step], node_id: str, override: Override) -> list[Step]:
    step = Step(node_id, "override", "override", "done", started=time.time(), ended=time.time())
    if before := next((other for other in steps if other.id == step.id), None):
        earlier = Override.model_validate_json(before.output)
        override.goal, override.feedback = (
            override.goal or earlier.goal,
            f"{earlier.feedback}\n{override.feedback}".strip(),
        )
    return [*(other for other in steps if other is not before), replace(step, output=dump(override))]


async def _inherit(wiring: Wiring, earlier: RunRecord, workspace: Workspace, inputs: Step) -> list[Finding]:
    """Copy an earlier run's files, and return its answer with the results right below it."""
    steps = await wiring.store.finished_steps(earlier.id, "plan", "override", "result")
    writers = await wiring.store.file_steps(earlier.id)
    for name, versions in history(step for step in writers if step.role != "answer").items():
        if versions[-1]:
            await workspace.write(inputs, name, await workspace.blobs.get(earlier.id, versions[-1]))
    results = {step.node_id: Result.model_validate_json(step.output) for step in steps if step.role == "result"}
    findings = {  # A repair's subtask replaces the one whose key it has.
        (node.parent, node.key): Finding(key=f"earlier run, node {node.id}", goal=node.goal, result=results[node.id])
        for node in tree_of(earlier.goal, steps).values()
        if node.id in results and not results[node.id].failed and (node.parent == ROOT or node.parent not in results)
    }
    if not findings:
        raise RomaError(f"Run {earlier.id} has no results to build on. Finish it first, with solve and its run_id.")
    return list(findings.values())


def opens_runs(root: Path) -> bool:
    """Whether toolkits would reach other runs through this root. They skip ROMA_HOME only in a root above it."""
    return root == home() or root.is_relative_to((home() / "runs").resolve())


def _check_roots(settings: Settings, caller: Caller) -> None:
    if not caller.admin and any(map(opens_runs, settings.roots)):
        raise RomaError(
            "This server's roots name ROMA_HOME or its runs folder, which hold everyone's runs, so only an admin may "
            "start one. The operator must take that folder out of roots in roma.toml."
        )


def _may_read(caller: Caller, path: Path, root: Path) -> bool:
    if not path.is_relative_to(root):
        return False
    # Folders are compared by identity, since some file systems take a name in any case.
    below_root = [folder for folder in path.parents if folder.is_relative_to(root)]
    return caller.admin or not any(folder.exists() and folder.samefile(home()) for folder in below_root)


def _locate(name: str, roots: Sequence[Path], caller: Caller) -> Path:
    try:
        given = Path(url2pathname(urlsplit(name).path) if name.startswith("file://") else name).expanduser()
        candidates = (
            [given.resolve()]
            if caller.any_file or given.is_absolute()
            else [(root / given).resolve() for root in roots]
        )
        allowed = [path for path in candidates if caller.any_file or any(_may_read(caller, path, r) for r in roots)]
        path = next((path for path in allowed if path.is_file()), None)
    except (OSError, RuntimeError, ValueError) as error:
        raise RomaError(f"Cannot read {name}: {error}.") from error
    if not allowed:
        raise RomaError(
            f"{name} is outside the folders that may be read ({', '.join(map(str, roots)) or 'none are set'}). "
            'To allow it, add its folder to roots in roma.toml, as roots = ["/path/to/folder"].'
        )
    if path is None:
        raise RomaError(f"{name} is not a file. Check the path, and name files one by one.")
    if path.stat().st_size > LARGEST_FILE:
        raise RomaError(f"{name} is over {LARGEST_FILE // 10**6} MB. Give a smaller file, or a part of it.")
    return path


async def _read(path: Path) -> bytes:
    try:
        return await to_thread.run_sync(path.read_bytes)
    except OSError as error:
        raise RomaError(f"Cannot read {path}: {error.strerror}.") from error


async def _check_images(paths: Sequence[Path], services: Services) -> None:
    image = next((path for path in paths if is_image(path.name)), None)
    model = services.models[KINDS[0]]
    if image and not (await model.traits()).vision:
        raise RomaError(
            f"{image.name} is an image, and the executor's model, {model.name}, cannot see images. Describe it in "
            "context, or choose a model that can; if this one can, set vision = true under [models] in roma.toml."
        )
