"""Writing a run's goal, plan and arguments as a recipe."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomlkit

from roma_engine import RomaError
from roma_engine.storage.workspace import make_private
from roma_engine.text.strings import shorten
from roma_engine.values.spec import Spec
from roma_engine.values.tasks import Plan
from roma_server.recipes import catalogue

LONGEST_DESCRIPTION = 200
_NAME = re.compile(r"\w[\w-]{0,63}")


def recipe_of(spec: Spec, plan: Plan, files: Sequence[str], description: str | None) -> dict[str, Any]:
    """`plan` is the root's first, as a person left it."""
    recipe: dict[str, Any] = {"description": description or shorten(" ".join(spec.goal.split()), LONGEST_DESCRIPTION)}
    # A run's Spec holds most arguments under their own names.
    shared = set(catalogue.shaping_arguments()) - {"files", "review", "subtasks", "combine", "repository"}
    recipe |= spec.model_dump(mode="json", include=shared, exclude_defaults=True)
    optional = {
        "context": f"{spec.context}\n\n{plan.feedback}".strip() or None,  # With the guidance given on approval.
        "files": list(files),
        "review": spec.review[1:] if spec.must_plan else spec.review,  # The verb `plan` put its own stop first.
        "repository": spec.repository.folder if spec.repository else None,
        "check": spec.repository.check if spec.repository else None,
        "max_cost_usd": spec.asked_cost_usd,
        "combine": plan.combine if plan.subtasks else None,
        "subtasks": [subtask.model_dump(mode="json", exclude_defaults=True) for subtask in plan.subtasks],
    }
    recipe |= {name: value for name, value in optional.items() if value not in (None, [])}
    for table in (recipe, *recipe.get("subtasks", ())):
        for key in catalogue.JSON_FIELDS:
            if key in table and _has_null(table[key]):
                table[key] = json.dumps(table[key], ensure_ascii=False)
    return recipe


def _has_null(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(map(_has_null, value))
    return value is None


def write(name: str, recipe: dict[str, Any], *, overwrite: bool) -> Path:
    if not _NAME.fullmatch(name):
        raise RomaError(f"{name!r} cannot name a recipe. Use up to 64 letters, digits, _ and -.")
    path = catalogue.own_folder() / f"{name}.toml"
    if name in catalogue.paths() and not overwrite:
        raise RomaError(f"There is a recipe named {name} already. Choose another name, or replace it with --force.")
    # tomlkit writes the escape character as \e, which only TOML 1.1 knows.
    text = re.sub(r"\\.", lambda escape: r"\u001b" if escape[0] == r"\e" else escape[0], tomlkit.dumps(recipe))
    try:
        make_private(path.parent)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise RomaError(f"Cannot write {path}: {error.strerror}.") from error
    return path
