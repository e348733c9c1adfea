"""What a job may be given, what it was given, and what it changed in a repository."""

import json

from anyio import to_thread

from roma_engine.loop.repository.deliver import PATCH_FILE
from roma_engine.storage.records import RunRecord
from roma_engine.storage.store import Store
from roma_engine.text.strings import shorten
from roma_engine.values.patches import CheckOutcome
from roma_engine.values.spec import ROOT
from roma_server.config.settings import Settings, home
from roma_server.contract.caller import Caller
from roma_server.contract.results import Json
from roma_server.recipes import catalogue
from roma_server.service.inputs import uploads
from roma_server.service.inputs.input_files import exposes_runs
from roma_server.service.runs import Runs
from roma_server.viewer.jobs.previews import LONGEST_TEXT, patch_preview


async def start_options(settings: Settings, caller: Caller) -> Json:
    """What the form for a new run offers."""
    recipes, problems = await to_thread.run_sync(catalogue.read_all)
    return {
        "recipes": [_recipe_entry(recipe) for recipe in recipes.values()],
        "broken_recipes": {name: problem.replace(str(home()), "ROMA_HOME") for name, problem in problems.items()},
        "roots": [str(root) for root in settings.roots if caller.admin or not exposes_runs(root)],
        "limits": {"max_cost_usd": settings.limits.max_cost_usd, "max_depth": settings.limits.max_depth},
        "uploads": {
            "largest_file": uploads.LARGEST_FILE,
            "most_bytes": uploads.MOST_BYTES,
            "most_files": uploads.MOST_FILES,
        },
    }


def _recipe_entry(recipe: catalogue.Recipe) -> Json:
    return {
        "name": recipe.name,
        "description": recipe.description,
        "parameters": [{"name": name, **dict(parameter)} for name, parameter in recipe.parameters.items()],
        "sets": list(recipe.arguments),
    }


async def inputs(store: Store, run: RunRecord) -> Json:
    spec = await store.spec(run.id)
    copied = await store.step(run.id, ROOT, "files")
    return {
        "goal": spec.goal,
        "context": shorten(spec.context, LONGEST_TEXT),
        "context_length": len(spec.context),
        "files": sorted(copied.files) if copied else [],
        "repository": spec.repository.model_dump(include={"folder", "check"}) if spec.repository else None,
        "limits": spec.limits.model_dump(include={"max_cost_usd", "max_depth"}),
        "subtasks": [subtask.model_dump(exclude_defaults=True) for subtask in spec.subtasks or ()],
        **spec.model_dump(include={"profile", "review", "sample", "output_schema"}),
    }


async def changes(runs: Runs, caller: Caller, run: RunRecord) -> Json:
    """The patch, and each run of the check in order. The first was on the untouched tree."""
    steps = await runs.store.finished_steps(run.id, "check", inputs=True)
    checks = [json.loads(step.inputs) | dict(CheckOutcome.model_validate_json(step.output)) for step in steps]
    return {**patch_preview(await runs.file(caller, run.id, PATCH_FILE)), "checks": checks}
