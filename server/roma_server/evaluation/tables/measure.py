"""Scoring one table, or two on the same items: those of finished runs, or those that recipes make."""

from collections.abc import Callable, Mapping, Sequence

from roma_engine import RomaError, Usage
from roma_server.evaluation.jobs import OPERATOR, Job
from roma_server.evaluation.report import Record, outcome, usage_in
from roma_server.evaluation.scheduler import Scheduler
from roma_server.evaluation.tables.labels import Labelled, Labels
from roma_server.evaluation.tables.marks import Mark, mark_run
from roma_server.evaluation.tables.recipe_runs import RecipeRuns
from roma_server.evaluation.tables.report import report
from roma_server.service.replies.state import usage_of
from roma_server.service.runs import Runs

Progress = Callable[[Sequence[Job], int], None]
"""Hears of jobs that are done, and of how many such reports there will be."""


async def measure_runs(
    runs: Runs, run_ids: Mapping[str, str], table: str | None, labels: Labels, limit: int | None
) -> Record:
    """`run_ids` has one for each arm."""
    labelled = []
    marks = {}
    usage = {}
    for arm, run_id in run_ids.items():
        own, marked = await mark_run(runs, run_id, table, labels)
        labelled.append(own)
        marks[arm] = marked[:limit]
        run = await runs.get(OPERATOR, run_id)
        usage[arm] = usage_of(run.usage, run.seconds)
    found = outcome(Scheduler(runs, budget=0, concurrency=1, retry=False), is_whole=_is_whole(marks))
    found |= {"max_cost_usd": None, "usage": usage_of(Usage(), 0), "warnings": labelled[0].warnings}
    if found["next"]:
        found["next"] = "Some labelled items were never done. To do them: roma-mcp rerun RUN"
    return report(found, marks, _shared_columns(labelled), usage)


async def measure_recipes(
    scheduler: Scheduler, recipes: Mapping[str, RecipeRuns], limit: int | None, progress: Progress
) -> Record:
    """`recipes` has one for each arm."""
    labelled = {}
    for arm, recipe in recipes.items():
        own = await recipe.examples()
        if own is None:
            return report(outcome(scheduler, is_whole=False), {}, [], {})
        labelled[arm] = own
    columns = _shared_columns(list(labelled.values()))

    groups = {arm: await recipe.admit(labelled[arm].examples[:limit], {}) for arm, recipe in recipes.items()}
    total = sum(map(len, groups.values()))
    marks = {}
    for arm, recipe in recipes.items():
        marks[arm] = await recipe.marks(groups[arm], columns, lambda job: progress([job], total))
    found = outcome(scheduler, is_whole=_is_whole(marks))
    found["warnings"] += labelled["roma"].warnings
    return report(found, marks, columns, {arm: usage_in(recipe.jobs.values()) for arm, recipe in recipes.items()})


def _is_whole(arms: Mapping[str, Sequence[Mark]]) -> bool:
    return all(mark.columns for marks in arms.values() for mark in marks)


def _shared_columns(arms: Sequence[Labelled]) -> list[str]:
    first = arms[0]
    for other in arms[1:]:
        if set(other.columns) != set(first.columns) or len(other.examples) != len(first.examples):
            raise RomaError("The two tables do not have the same labelled columns and items. Score each by itself.")
    return first.columns
