"""Measuring accuracy, cost and latency, on a file of questions or of labelled rows."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from roma_engine import RomaError
from roma_server.cli.commands import measuring
from roma_server.cli.commands.common import AsJson, exit_code, with_runs
from roma_server.terminal import say, say_json

if TYPE_CHECKING:
    from roma_server.evaluation.jobs import Job
    from roma_server.service.runs import Runs

ARMS = ("roma", "versus")
commands = typer.Typer()


@commands.command("eval", rich_help_panel="Work")
def evaluate(
    file: measuring.Examples,
    profile: measuring.Profile = None,
    baseline: Annotated[bool, typer.Option("--baseline", help="Also run without splitting, and compare.")] = False,
    versus: Annotated[
        list[str] | None,
        typer.Option(help="Also run with profile=NAME, recipe=NAME or PARAMETER=VALUE, and compare. Repeat for more."),
    ] = None,
    judge: measuring.UseJudge = False,
    limit: Annotated[int | None, typer.Option(min=1, help="Take only the first so many questions or items.")] = None,
    recipe: measuring.Recipe = None,
    files: measuring.Files = None,
    parameter: measuring.Parameters = None,
    run: Annotated[
        list[str] | None,
        typer.Option(help="Score this run's table. Give two to compare them.", rich_help_panel=measuring.TABLES),
    ] = None,
    table: measuring.Table = None,
    key: measuring.Key = None,
    column: measuring.Columns = None,
    concurrency: measuring.Concurrency = 4,
    max_cost_usd: measuring.Budget = None,
    output: Annotated[Path | None, typer.Option(help="Write the rows to this .csv or .jsonl file.")] = None,
    retry: measuring.Retry = False,
    trial: measuring.TrialName = "",
    as_json: AsJson = False,
) -> None:
    """Measure accuracy, cost and latency on a file of questions, or of labelled rows. Run it again to resume."""
    from roma_server.config import settings
    from roma_server.evaluation import report
    from roma_server.evaluation.arms import Evaluation
    from roma_server.evaluation.jobs import Judge, Solver
    from roma_server.evaluation.questions import read_questions
    from roma_server.evaluation.tables import report as table_report
    from roma_server.evaluation.tables.measure import measure_recipes, measure_runs

    current = settings.load()
    changes = measuring.pairs("--versus", versus)
    if output:
        _check_output(output, file)

    async def of_questions(runs: "Runs") -> dict[str, Any]:
        measuring.refuse("that is for a table", file=files, parameter=parameter, table=table, key=key, column=column)
        if changes and (baseline or changes.keys() != {"profile"}):
            raise typer.BadParameter("With questions, give --versus only profile=NAME, and leave out --baseline.")
        scheduler = measuring.scheduler_for(runs, current, profile, max_cost_usd, concurrency, retry)
        questions = read_questions(file)[:limit]
        for path in filter(None, (file, output)):
            measuring.check_out_of_reach(path, current.roots)

        solvers = {"roma": Solver(runs, current, profile, trial)}
        if baseline:
            if not solvers["roma"].limits.max_depth:
                raise RomaError("max_depth is 0, so --baseline would compare two of the same. Raise it under [limits].")
            solvers["baseline"] = Solver(runs, current, profile, trial, baseline=True)
        if changes:
            _check_differs(profile, changes["profile"] or None)
            solvers["versus"] = Solver(runs, current, changes["profile"] or None, trial)
        evaluation = Evaluation(scheduler, solvers, Judge(runs, current) if judge else None)
        await evaluation.load(questions)
        with _progress() as advance:
            await evaluation.run(lambda row: advance(row.jobs, len(evaluation.rows)))
        return report.report(evaluation)

    async def of_recipes(runs: "Runs") -> dict[str, Any]:
        assert recipe
        measuring.refuse("that is for questions", baseline=baseline, judge=judge)
        scheduler = measuring.scheduler_for(runs, current, profile, max_cost_usd, concurrency, retry)
        labels = measuring.read_labels(file, key, column)
        parameters = measuring.pairs("--parameter", parameter)
        calls = [measuring.recipe_arguments(recipe, files, profile, parameters)]
        if changes:
            other_recipe = changes.pop("recipe", recipe)
            other_profile = changes.pop("profile", profile) or None
            calls.append(measuring.recipe_arguments(other_recipe, files, other_profile, parameters | changes))
            _check_differs(*calls)
        recipes = [measuring.recipe_runs(scheduler, current, given, labels, table, trial) for given in calls]
        with _progress() as advance:
            return await measure_recipes(scheduler, dict(zip(ARMS, recipes, strict=False)), limit, advance)

    async def of_runs(runs: "Runs") -> dict[str, Any]:
        assert run
        reason = "--run scores what is there already"
        measuring.refuse(reason, recipe=recipe, file=files, parameter=parameter, profile=profile, versus=versus)
        measuring.refuse(reason, baseline=baseline, judge=judge, retry=retry, trial=trial, max_cost_usd=max_cost_usd)
        if len(run) > len(ARMS):
            raise typer.BadParameter("Give --run once, or twice to compare.")
        labels = measuring.read_labels(file, key, column)
        return await measure_runs(runs, dict(zip(ARMS, run, strict=False)), table, labels, limit)

    action = of_questions
    as_text = report.as_text
    if run or recipe:
        action = of_runs if run else of_recipes
        as_text = table_report.as_text
    with measuring.resumable():
        found = with_runs(action)
    if as_json:
        say_json(found)
    else:
        say(as_text(found, with_rows=not output))
    if output and found["rows"]:
        report.write_rows(output, found["rows"])
    raise typer.Exit(exit_code(found["status"]))


def _check_differs(first: object, second: object) -> None:
    if first == second:
        raise typer.BadParameter("--versus changes nothing, so it would compare two of the same.")


def _check_output(output: Path, file: Path) -> None:
    """Refuse a file that could not be written, before anything is spent."""
    if output.suffix.lower() not in (".csv", ".jsonl"):
        raise typer.BadParameter("Give --output a name that ends in .csv or .jsonl.")
    if output.exists() and output.samefile(file):
        raise typer.BadParameter("--output would overwrite the questions. Give it another name.")
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise RomaError(f"Cannot write {output}. Name a file in a folder that exists and that you may write to.")


@contextmanager
def _progress() -> Iterator[Callable[[Sequence["Job"], int], None]]:
    """A bar on a terminal. A model without a price is named at once, while there is time to stop."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from roma_server.evaluation.report import UNPRICED

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    task = bar.add_task("Starting", total=None)
    spent = 0.0
    warned = False

    def advance(jobs: Sequence["Job"], total: int) -> None:
        nonlocal spent, warned
        runs = [run for job in jobs for run in job.runs]
        if not warned and any(run.usage.unpriced_calls for run in runs):
            warned = True
            say(UNPRICED, aside=True)
        spent += sum(run.usage.cost_usd for run in runs)
        bar.update(task, advance=1, total=total, description="Cost unknown" if warned else f"${spent:.2f}")

    with bar:
        yield advance
