"""From a call that names a recipe to the arguments that it stands for."""

from typing import Any

from pydantic import ValidationError

from roma_engine import RomaError
from roma_engine.errors import explain, unknown
from roma_engine.text.templates import fill, placeholders
from roma_server.contract import arguments
from roma_server.contract.caller import Caller
from roma_server.recipes import catalogue
from roma_server.recipes.catalogue import Recipe


def expand(given: arguments.Plan, caller: Caller) -> arguments.Plan:
    """The call's own arguments replace the recipe's, except that `context` and `review` add to them."""
    if not given.recipe:
        if given.parameters:
            raise RomaError("parameters fill a recipe. Give recipe, or leave parameters out.")
        return given
    recipe = catalogue.read(catalogue.locate(given.recipe, may_be_path=caller.any_file))
    if given.subtasks and "subtasks" in recipe.arguments:
        raise RomaError(f"The recipe {recipe.name} has a plan of its own. Leave out subtasks, or recipe.")

    own = given.model_dump(exclude_defaults=True, exclude={"recipe", "parameters"})
    supplied = dict(given.parameters)
    for name in recipe.parameters:  # So a recipe can require `files`, or put the caller's `goal` inside its own.
        if name in own and name in catalogue.shaping_arguments():
            if name in supplied:
                raise RomaError(f"{name} is given twice: as an argument, and in parameters. Leave one out.")
            supplied[name] = own.pop(name)
    values = values_of(recipe, supplied)
    _check_values_stay_values(recipe, values)

    passed_on = {name: value for name, value in values.items() if name in catalogue.shaping_arguments()}
    used = placeholders(recipe.arguments)
    merged = {name: value for name, value in passed_on.items() if name not in used} | fill(recipe.arguments, values)
    saved = _validated(recipe, type(given), merged)
    if given.context and "context" in own:
        own["context"] = f"{saved.context}\n\n{given.context}".strip()
    own["review"] = [*saved.review, *given.review]
    expanded = _validated(recipe, type(given), merged | own)
    if not expanded.goal:
        raise RomaError(f"The recipe {recipe.name} has no goal. Give one.")
    return expanded


def values_of(recipe: Recipe, supplied: dict[str, Any]) -> dict[str, Any]:
    """Every parameter's value, from what was supplied and from the defaults."""
    for name in supplied:
        if name not in recipe.parameters:
            raise RomaError(f"In the recipe {recipe.name}: {unknown('parameter', name, recipe.parameters)}")
    values = {}
    missing = []
    for name, parameter in recipe.parameters.items():
        value = supplied.get(name)
        if value is None:
            value = parameter.default
        if value is None:
            missing.append(f"{name} ({parameter.description.rstrip('.')})" if parameter.description else name)
            continue
        try:
            values[name] = parameter.read(value)
        except ValueError as error:
            raise RomaError(f"The parameter {name} of the recipe {recipe.name}: {error}") from None
    if missing:
        raise RomaError(f"The recipe {recipe.name} needs these in parameters: {'; '.join(missing)}.")
    return values


def _check_values_stay_values(recipe: Recipe, values: dict[str, Any]) -> None:
    """A for_each fills its call's arguments once more, and would take a value's `{item}` for its own."""
    for subtask in recipe.arguments.get("subtasks", ()):
        if not subtask.get("for_each"):
            continue
        for name in placeholders(subtask.get("arguments")) & values.keys():
            if any(inner.partition(".")[0] == "item" for inner in placeholders(values[name])):
                raise RomaError(f"The parameter {name} holds {{item}}, which the recipe would fill in. Reword it.")


def _validated(recipe: Recipe, kind: type[arguments.Plan], values: dict[str, Any]) -> arguments.Plan:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise RomaError(f"The recipe {recipe.name}, with these parameters: {explain(error)}") from None
