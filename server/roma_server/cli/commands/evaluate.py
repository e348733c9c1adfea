"""Measuring accuracy, cost and latency on a file of questions."""

import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from roma_engine import RomaError
from roma_server.cli.commands.common import AsJson, exit_code, with_runs
from roma_server.terminal import say, say_json

if TYPE_CHECKING:
    from roma_server.evaluation.scheduler import Row
    from roma_server.service.runs import Runs

commands = typer.Typer()


@commands.command("eval", rich_help_panel="Work")
def evaluate(
    file: Annotated[Path, typer.Argument(help="Questions and gold answers: CSV, TSV, JSON Lines or Parquet.")],
    profile: Annotated[str | None, typer.Option(help="search, or one of your own.")] = None,
    baseline: Annotated[bool, typer.Option("--baseline", help="Also run without splitting, and compare.")] = False,
    judge: Annotated[bool, typer.Option("--judge", help="Grade by a model, not by exact match.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="Take only the first so many questions.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=256, help="Runs at once.")] = 4,
    max_cost_usd: Annotated[
        float | None, typer.Option(min=0, help="The most to spend in all. By default, what one run may spend.")
    ] = None,
    output: Annotated[Path | None, typer.Option(help="Write the rows to this .csv or .jsonl file.")] = None,
    retry: Annotated[bool, typer.Option("--retry", help="Try failed and cancelled runs again.")] = False,
    trial: Annotated[str, typer.Option(help="Any name. A new one measures afresh.")] = "",
    as_json: AsJson = False,
) -> None:
    """Measure accuracy, cost and latency on a file of questions. Run it again to resume."""
    from roma_server.config import settings
    from roma_server.evaluation.jobs import Judge, Solver
    from roma_server.evaluation.questions import read_questions
    from roma_server.evaluation.report import as_text, report, write_rows
    from roma_server.evaluation.scheduler import Evaluation

    if max_cost_usd is not None and not math.isfinite(max_cost_usd):
        raise typer.BadParameter("Give --max-cost-usd a number of dollars.")
    current = settings.load()
    questions = read_questions(file)[:limit]
    if output:
        _check_output(output, file)
    _check_out_of_reach(file, current.roots)
    if output:
        _check_out_of_reach(output, current.roots)

    async def action(runs: "Runs") -> dict[str, Any]:
        solver = Solver(runs, current, profile, trial)
        if baseline and not solver.limits.max_depth:
            raise RomaError("max_depth is 0, so --baseline would compare two of the same. Raise it under [limits].")
        budget = solver.limits.max_cost_usd if max_cost_usd is None else max_cost_usd
        grader = Judge(runs, current) if judge else None
        evaluation = Evaluation(runs, solver, grader, budget=budget, concurrency=concurrency, retry=retry)
        await evaluation.load(questions, baseline=baseline)
        try:
            with _progress(len(evaluation.rows)) as advance:
                await evaluation.run(advance)
        except BaseException:
            say("Stopped. Run this command again to go on.", aside=True)
            raise
        return report(evaluation)

    found = with_runs(action)
    if as_json:
        say_json(found)
    else:
        say(as_text(found, with_rows=not output))
    if output:
        write_rows(output, found["rows"])
    raise typer.Exit(exit_code(found["status"]))


def _check_output(output: Path, file: Path) -> None:
    """Refuse a file that could not be written, before anything is spent."""
    if output.suffix.lower() not in (".csv", ".jsonl"):
        raise typer.BadParameter("Give --output a name that ends in .csv or .jsonl.")
    if output.exists() and output.samefile(file):
        raise typer.BadParameter("--output would overwrite the questions. Give it another name.")
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise RomaError(f"Cannot write {output}. Name a file in a folder that exists and that you may write to.")


def _check_out_of_reach(path: Path, roots: Sequence[Path]) -> None:
    for root in roots:
        if path.resolve().is_relative_to(root):
            raise RomaError(
                f"{path} is inside the root {root}, where the solver could read the gold answers. "
                "Move it out, or narrow roots in roma.toml."
            )


@contextmanager
def _progress(total: int) -> Iterator[Callable[["Row"], None]]:
    """A bar on a terminal. A model without a price is named at once, while there is time to stop."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from roma_server.evaluation.report import UNPRICED

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    task = bar.add_task("Starting", total=total)
    spent = 0.0
    warned = False

    def advance(row: "Row") -> None:
        nonlocal spent, warned
        runs = [run for job in row.jobs for run in job.runs]
        if not warned and any(run.usage.unpriced_calls for run in runs):
            warned = True
            say(UNPRICED, aside=True)
        spent += sum(run.usage.cost_usd for run in runs)
        bar.update(task, advance=1, description="Cost unknown" if warned else f"${spent:.2f}")

    with bar:
        yield advance
