"""The engine alone, as one function."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from roma_engine.errors import RomaError, first_cause
from roma_engine.models.protocol import Model
from roma_engine.models.provider import ModelSettings, ProviderModel
from roma_engine.owner import open_run, own
from roma_engine.roles.model_roles import ModelRoles
from roma_engine.runtime.run import Roles, Services
from roma_engine.runtime.slots import Slots
from roma_engine.storage.sqlite import open_sqlite
from roma_engine.storage.store import Store
from roma_engine.storage.workspace import LocalBlobs
from roma_engine.tools.protocol import Toolkit
from roma_engine.values.spec import ROOT, Limits, Spec, Verify
from roma_engine.values.tasks import Result


async def solve(
    goal: str,
    model: str | Model | Mapping[str, str | Model],
    *,
    context: str = "",
    toolkits: Sequence[Toolkit] = (),
    roles: Roles | None = None,
    limits: Limits | None = None,
    verify: Verify = "root",
    output_schema: dict[str, Any] | None = None,
    folder: Path | str | None = None,
) -> Result:
    """Solve a goal.

    `model` is a LiteLLM name or a Model, or a mapping to those from roles, kinds and "default". With a `folder`,
    the journal and files are kept there, and calling again resumes that run and pays for nothing twice.
    """
    limits = limits or Limits()
    spec = Spec(goal=goal, context=context, limits=limits, verify=verify, output_schema=output_schema)
    named = model if isinstance(model, Mapping) else {"default": model}
    if "default" not in named:
        raise RomaError('The mapping of models needs the key "default".')
    models = {key: ProviderModel(ModelSettings(model=m)) if isinstance(m, str) else m for key, m in named.items()}
    try:
        async with AsyncExitStack() as stack:
            folder = Path(folder or stack.enter_context(tempfile.TemporaryDirectory()))
            store = await stack.enter_async_context(
                Store.open(await stack.enter_async_context(open_sqlite(folder / "roma.db")))
            )
            slots = Slots(limits.max_concurrency), Slots(limits.max_concurrency)
            kits = {toolkit.name: toolkit for toolkit in toolkits}
            services = Services(store, folder, LocalBlobs(folder), roles or ModelRoles(), models, *slots, kits)
            return await _finish(services, spec)
    except ExceptionGroup as group:
        raise first_cause(group) from None


async def _finish(services: Services, wanted: Spec) -> Result:
    store, run_id = services.store, "run"
    await store.create(run_id, wanted)
    spec = await store.spec(run_id)
    if (spec.goal, spec.context) != (wanted.goal, wanted.context):
        raise RomaError("This folder holds a run with another goal or context. Give each run a folder of its own.")
    await store.reopen(run_id)
    while not (record := await store.run(run_id)).settled:
        if claimed := await store.claim(run_id):
            async with open_run(services, claimed, spec, await store.steps(run_id)) as run:
                await own(run)
        else:
            await store.signal(run_id).wait(1)
    if step := await store.step(run_id, ROOT, "result"):
        return Result.model_validate_json(step.output)
    raise RomaError(record.error_message or "The run needs a person's approval, which only the server can ask for.")
