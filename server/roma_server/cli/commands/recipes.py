"""Saving, listing and showing recipes."""

from typing import Annotated, Any

import typer

from roma_engine import RomaError
from roma_engine.values.spec import ROOT
from roma_engine.values.tasks import Plan
from roma_server.cli.commands.common import OPERATOR, AsJson, RunId, with_runs
from roma_server.config.settings import read_text
from roma_server.recipes import catalogue
from roma_server.service.describe import recipe_entries
from roma_server.service.inputs.copies import Origins
from roma_server.service.runs import Runs
from roma_server.terminal import one_line, say, say_json

commands = typer.Typer()
_recipe = typer.Typer(help="Save, list and show recipes: plans to run again with solve --recipe.", no_args_is_help=True)
commands.add_typer(_recipe, name="recipe", rich_help_panel="Work")


@_recipe.command()
def save(
    run_id: RunId,
    name: Annotated[str, typer.Argument(help="What to call the recipe.")],
    description: Annotated[str | None, typer.Option(help="Default: the start of the goal.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a recipe of this name.")] = False,
) -> None:
    """Save a run's goal, plan and arguments as a recipe."""
    from roma_server.recipes import saving

    async def recipe_of_run(runs: Runs) -> dict[str, Any]:
        run = await runs.get(OPERATOR, run_id)
        spec = await runs.store.spec(run.id)
        step = await runs.store.step(run.id, ROOT, "round1/plan")
        if step and step.state == "done" and step.outcome != "error":
            plan = Plan.model_validate_json(step.output)
        elif run.status in ("completed", "partial"):
            plan = Plan()  # It was done in one piece.
        else:
            raise RomaError(f"Run {run.id} has no plan that stands yet. Approve its plan or finish it, then save it.")
        return saving.recipe_of(spec, plan, Origins.model_validate(spec.origins).names, description)

    path = saving.write(name, with_runs(recipe_of_run), overwrite=force)
    say(str(path))
    say(f"To run it: roma-mcp solve --recipe {name}", aside=True)


@_recipe.command("list")
def list_recipes(as_json: AsJson = False) -> None:
    """List the recipes with their parameters."""
    entries = recipe_entries()
    if as_json:
        say_json({name: entry.as_json() for name, entry in entries.items()})
        return
    for name, entry in entries.items():
        say(f"{name}: {one_line(entry.error or entry.description)}")
        for parameter, meaning in entry.parameters.items():
            say(f"  {parameter}: {one_line(meaning)}")


@_recipe.command()
def show(name: Annotated[str, typer.Argument(help="A recipe's name, or its path.")]) -> None:
    """Print a recipe's file."""
    path = catalogue.locate(name, may_be_path=True)
    say(read_text(path).rstrip())
    say(f"File: {path}", aside=True)
    catalogue.read(path)  # To say what is wrong with it, if anything is.
