"""Finding better prompts from labelled examples."""

import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from roma_engine import RomaError
from roma_server.cli.commands import measuring
from roma_server.cli.commands.common import AsJson, exit_code, with_runs
from roma_server.terminal import say, say_json

if TYPE_CHECKING:
    from roma_server.evaluation.scheduler import Scheduler
    from roma_server.service.runs import Runs

commands = typer.Typer()


@commands.command("tune", rich_help_panel="Work")
def tune_command(
    file: measuring.Examples,
    output: Annotated[Path, typer.Option(help="A new .toml file for a recipe, or a new folder for a profile.")],
    profile: measuring.Profile = None,
    prompt: Annotated[
        list[str] | None, typer.Option(help="A profile's prompt to tune. By default, executor. Repeat for more.")
    ] = None,
    judge: measuring.UseJudge = False,
    reflect_with: Annotated[
        str | None, typer.Option(help="The profile whose aggregator proposes guidance. By default, reflect.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, max=1000, help="The most proposals to try.")] = 10,
    seed: Annotated[int, typer.Option(help="Decides how the examples are split and drawn.")] = 0,
    recipe: measuring.Recipe = None,
    files: measuring.Files = None,
    parameter: measuring.Parameters = None,
    table: measuring.Table = None,
    key: measuring.Key = None,
    column: measuring.Columns = None,
    concurrency: measuring.Concurrency = 4,
    max_cost_usd: measuring.Budget = None,
    retry: measuring.Retry = False,
    trial: measuring.TrialName = "",
    as_json: AsJson = False,
) -> None:
    """Find better prompts for a recipe or a profile, from labelled examples. Run it again to resume."""
    if not find_spec("gepa"):
        raise RomaError("tune needs the extra tune. Install it with: pip install 'roma-mcp[tune]'")
    from roma_server.config import settings
    from roma_server.evaluation.jobs import Judge
    from roma_server.evaluation.questions import read_questions
    from roma_server.tuning.profile import ProfileSubject
    from roma_server.tuning.recipe import RecipeSubject
    from roma_server.tuning.reflection import Reflector
    from roma_server.tuning.subject import Subject
    from roma_server.tuning.tune import as_text, tune

    current = settings.load()
    _check_output(output, is_recipe=bool(recipe))
    if recipe:
        measuring.refuse("a recipe is tuned on labelled rows, in its own goals", prompt=prompt, judge=judge)
    else:
        measuring.refuse("that needs --recipe", file=files, parameter=parameter, table=table, key=key, column=column)
        measuring.check_out_of_reach(file, current.roots)

    def subject_for(scheduler: "Scheduler") -> Subject[Any]:
        if recipe:
            labels = measuring.read_labels(file, key, column)
            given = measuring.recipe_arguments(recipe, files, profile, measuring.pairs("--parameter", parameter))
            return RecipeSubject(measuring.recipe_runs(scheduler, current, given, labels, table, trial), given)
        grader = Judge(scheduler.runs, current) if judge else None
        return ProfileSubject(scheduler, current, profile, prompt or ["executor"], read_questions(file), grader, trial)

    async def action(runs: "Runs") -> dict[str, Any]:
        scheduler = measuring.scheduler_for(runs, current, profile, max_cost_usd, concurrency, retry)
        subject = subject_for(scheduler)
        reflector = Reflector(scheduler, current, reflect_with)
        return await tune(
            scheduler, subject, reflector, output, rounds=rounds, seed=seed, tell=partial(say, aside=True)
        )

    with measuring.resumable():
        found = with_runs(action)
    if as_json:
        say_json(found)
    else:
        say(as_text(found))
    raise typer.Exit(exit_code(found["status"]))


def _check_output(output: Path, *, is_recipe: bool) -> None:
    """Refuse what could not be written, before anything is spent."""
    if is_recipe and output.suffix != ".toml":
        raise typer.BadParameter("Give --output a name that ends in .toml.")
    if os.path.lexists(output):
        raise RomaError(f"{output} is there already. Give --output a new name; finished work is not paid for again.")
    if not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise RomaError(f"Cannot write {output}. Name one in a folder that exists and that you may write to.")
