"""Finding and reading recipes: those that are shipped, and those in ROMA_HOME/recipes, which come first."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from roma_engine import RomaError, Strict
from roma_engine.errors import explain, unknown
from roma_server.config.settings import home, read_toml
from roma_server.contract.arguments import Solve
from roma_server.recipes.parameters import Parameter

SHIPPED = Path(__file__).with_name("shipped")
JSON_FIELDS = ("arguments", "output_schema")
"""These may be written as JSON text, since TOML has no null."""

_OF_ONE_CALL = {"recipe", "parameters", "run_id", "request_id", "wait_seconds", "detach"}


class _Header(Strict):
    description: str = ""
    parameters: dict[str, Parameter] = Field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    name: str
    description: str
    parameters: dict[str, Parameter]
    arguments: dict[str, Any]
    """Of `solve`, with their placeholders. They are validated once those are filled."""


def shaping_arguments() -> list[str]:
    """The arguments of `solve` that a recipe may carry."""
    return [name for name in Solve.model_fields if name not in _OF_ONE_CALL]


def own_folder() -> Path:
    return home() / "recipes"


def paths() -> dict[str, Path]:
    found: dict[str, Path] = {}
    for folder in (SHIPPED, own_folder()):
        found |= {path.stem: path for path in folder.glob("*.toml") if not path.name.startswith(".")}
    return dict(sorted(found.items()))


def locate(name: str, *, may_be_path: bool = False) -> Path:
    """Only a person at the command line may name a file, since a recipe's text ends up in prompts and errors."""
    known = paths()
    if name in known:
        return known[name]
    if may_be_path and (name.endswith(".toml") or Path(name).name != name):
        return Path(name).expanduser()
    raise RomaError(unknown("recipe", name, known))


def read_all() -> tuple[dict[str, Recipe], dict[str, str]]:
    """The recipes by name, and what is wrong with each of those that cannot be read."""
    recipes = {}
    problems = {}
    for name, path in paths().items():
        try:
            recipes[name] = read(path)
        except RomaError as error:
            problems[name] = str(error)
    return recipes, problems


def read(path: Path) -> Recipe:
    values = json.loads(json.dumps(read_toml(path), default=str))  # TOML's dates and times become text.
    own = {key: values.pop(key) for key in _Header.model_fields if key in values}
    try:
        header = _Header.model_validate(own)
    except ValidationError as error:
        raise RomaError(f"{path}: {explain(error)}") from None
    for name in header.parameters:
        if name == "item" or not re.fullmatch(r"\w+", name):
            raise RomaError(f"{path}: name the parameter {name!r} with letters, digits and _ only, and not item.")
    for key in values:
        if key not in shaping_arguments():
            raise RomaError(f"{path}: {unknown('key', key, [*_Header.model_fields, *shaping_arguments()])}")

    subtasks = values.get("subtasks", [])
    if not isinstance(subtasks, list) or not all(isinstance(subtask, dict) for subtask in subtasks):
        raise RomaError(f"{path}: write each subtask under a line [[subtasks]].")
    for table in (values, *subtasks):
        _parse_json_fields(path, table)
    return Recipe(path.stem, header.description, header.parameters, values)


def _parse_json_fields(path: Path, table: dict[str, Any]) -> None:
    """Before anything is filled, so that a value is quoted for the SQL or code inside."""
    for key in JSON_FIELDS:
        text = table.get(key)
        if isinstance(text, str) and not re.fullmatch(r"\{\w+\}", text):
            try:
                table[key] = json.loads(text)
            except (ValueError, RecursionError):
                raise RomaError(f"{path}: {key} must be a table, JSON text or one {{parameter}}.") from None
