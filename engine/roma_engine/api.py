"""The engine alone, as one function."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from roma_engine.errors import RomaError, first_cause
from roma_engine.models.protocol import Model
from roma_engine.models.provider import ProviderModel
from roma_engine.models.settings import ModelSettings
from roma_engine.owner import open_run, own
from roma_engine.roles.model_roles import ModelRoles
from roma_engine.runtime.limits.slots import Slots
from roma_engine.runtime.run import Roles, Services
from roma_engine.storage.databases.sqlite import open_sqlite
from roma_engine.storage.leases import CONTEND_SECONDS, Contender
from roma_engine.storage.store import Store
from roma_engine.storage.workspace import LocalBlobs
from roma_engine.tools.protocol import Toolkit
from roma_engine.values.spec import ROOT, Limits, Spec, Verify
from roma_engine.values.tasks import Result

RUN_ID = "run"  # A folder holds one run.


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
    models = _models(model)
    wanted = Spec(goal=goal, context=context, limits=limits or Limits(), verify=verify, output_schema=output_schema)
    try:
        async with AsyncExitStack() as stack:
            folder = Path(folder or stack.enter_context(tempfile.TemporaryDirectory()))
            database = await stack.enter_async_context(open_sqlite(folder / "roma.db"))
            store = await stack.enter_async_context(Store.open(database))
            await store.create(RUN_ID, wanted)
            spec = await store.spec(RUN_ID)
            _refuse_changes(spec, wanted, limits_given=limits is not None)
            services = Services(
                store=store,
                workspaces=folder,
                blobs=LocalBlobs(folder),
                roles=roles or ModelRoles(),
                models=models,
                model_slots=Slots(spec.limits.max_concurrency),
                tool_slots=Slots(spec.limits.max_concurrency),
                toolkits={toolkit.name: toolkit for toolkit in toolkits},
            )
            return await _finish(services, spec)
    except ExceptionGroup as group:
        raise first_cause(group) from None


def _models(given: str | Model | Mapping[str, str | Model]) -> dict[str, Model]:
    named = given if isinstance(given, Mapping) else {"default": given}
    if "default" not in named:
        raise RomaError('The mapping of models needs the key "default".')
    return {
        name: ProviderModel(ModelSettings(model=model)) if isinstance(model, str) else model
        for name, model in named.items()
    }


def _refuse_changes(stored: Spec, wanted: Spec, *, limits_given: bool) -> None:
    """The recorded steps follow from these arguments, so a resume cannot honour new ones."""
    if (stored.goal, stored.context) != (wanted.goal, wanted.context):
        raise RomaError("This folder holds a run with another goal or context. Give each run a folder of its own.")
    wanted = Spec.model_validate_json(wanted.model_dump_json())  # As it would be stored: a tuple becomes a list.
    names = ["verify", "output_schema"]
    if limits_given:
        names.append("limits")
    changed = [name for name in names if getattr(stored, name) != getattr(wanted, name)]
    if changed:
        raise RomaError(
            f"This folder holds a run that was started with other values of {' and '.join(changed)}. "
            "Give the first ones to resume it, or a new folder to start afresh."
        )


async def _finish(services: Services, spec: Spec) -> Result:
    store = services.store
    await store.reopen(RUN_ID)
    contender = Contender(store, RUN_ID)
    while not (record := await store.run(RUN_ID)).settled:
        if claimed := await contender.claim():
            async with open_run(services, claimed, spec, await store.steps(RUN_ID)) as run:
                await own(run)
        else:
            await store.signal(RUN_ID).wait(CONTEND_SECONDS)
    if step := await store.step(RUN_ID, ROOT, "result"):
        return Result.model_validate_json(step.output)
    raise RomaError(record.error_message or "The run needs a person's approval, which only the server can ask for.")
