"""What `eval` and `tune` share."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from roma_engine import RomaError
from roma_server.cli.commands.common import parse_arguments
from roma_server.contract import arguments
from roma_server.terminal import say

if TYPE_CHECKING:
    from roma_server.config.settings import Settings
    from roma_server.evaluation.scheduler import Scheduler
    from roma_server.evaluation.tables.labels import Labels
    from roma_server.evaluation.tables.recipe_runs import RecipeRuns
    from roma_server.service.runs import Runs

TABLES = "Tables"
Examples = Annotated[Path, typer.Argument(help="Questions with gold answers; or, for a table, labelled rows.")]
Profile = Annotated[str | None, typer.Option(help="search, or one of your own.")]
UseJudge = Annotated[bool, typer.Option("--judge", help="Grade by a model, not by exact match.")]
Concurrency = Annotated[int, typer.Option(min=1, max=256, help="Runs at once.")]
Budget = Annotated[
    float | None, typer.Option(min=0, help="The most to spend in all. By default, what one run may spend.")
]
Retry = Annotated[bool, typer.Option("--retry", help="Try failed and cancelled runs again.")]
TrialName = Annotated[str, typer.Option(help="Any name. A new one measures afresh.")]
Recipe = Annotated[str | None, typer.Option(help="The recipe that makes the table.", rich_help_panel=TABLES)]
Files = Annotated[
    list[str] | None,
    typer.Option("--file", help="The recipe's files. Without any, the rows are the items.", rich_help_panel=TABLES),
]
Parameters = Annotated[
    list[str] | None, typer.Option("--parameter", "-p", help="For the recipe: NAME=VALUE.", rich_help_panel=TABLES)
]
Table = Annotated[str | None, typer.Option(help="Which table, if there are several.", rich_help_panel=TABLES)]
Key = Annotated[str | None, typer.Option(help="The column that names a row's item.", rich_help_panel=TABLES)]
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", help="THEIRS=YOURS, if the table calls a column otherwise.", rich_help_panel=TABLES),
]


def pairs(option: str, texts: Sequence[str] | None) -> dict[str, str]:
    found = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not equals:
            raise typer.BadParameter(f"Write {option} as NAME=VALUE, and not as {text!r}.")
        found[name.strip()] = value
    return found


def refuse(reason: str, **options: object) -> None:
    """An option that would be ignored is an error."""
    given = [f"--{name.replace('_', '-')}" for name, value in options.items() if value]
    if given:
        raise typer.BadParameter(f"Leave out {', '.join(given)}: {reason}.")


def scheduler_for(
    runs: "Runs", settings: "Settings", profile: str | None, budget: float | None, concurrency: int, retry: bool
) -> "Scheduler":
    from roma_server.config import profiles
    from roma_server.evaluation.scheduler import Scheduler

    if budget is None:
        budget = profiles.apply(settings, profile).limits.max_cost_usd
    if not math.isfinite(budget):
        raise typer.BadParameter("Give --max-cost-usd a number of dollars.")
    return Scheduler(runs, budget=budget, concurrency=concurrency, retry=retry)


def read_labels(path: Path, key: str | None, columns: Sequence[str] | None) -> "Labels":
    from roma_server.evaluation.tables.labels import Labels

    return Labels(path, key, pairs("--column", columns))


def recipe_arguments(recipe: str, files: Sequence[str] | None, profile: str | None, parameters: Any) -> arguments.Solve:
    return parse_arguments(arguments.Solve, recipe=recipe, files=files, profile=profile, parameters=parameters)


def recipe_runs(
    scheduler: "Scheduler",
    settings: "Settings",
    given: arguments.Solve,
    labels: "Labels",
    table: str | None,
    trial: str,
) -> "RecipeRuns":
    from roma_server.evaluation.tables.recipe_runs import RecipeRuns

    runs = RecipeRuns(scheduler, settings, given, labels, table, trial)
    if runs.uses_tools:
        check_out_of_reach(labels.path, settings.roots)
    return runs


def check_out_of_reach(path: Path, roots: Sequence[Path]) -> None:
    for root in roots:
        if path.resolve().is_relative_to(root):
            raise RomaError(
                f"{path} is inside the root {root}, where the solver could read the gold answers. "
                "Move it out, or narrow roots in roma.toml."
            )


@contextmanager
def resumable() -> Iterator[None]:
    """After Ctrl+C, say that nothing is lost."""
    try:
        yield
    except KeyboardInterrupt:
        say("Stopped. Run this command again to go on.", aside=True)
        raise
