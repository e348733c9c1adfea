"""Tuning a recipe: the goals of the subtasks that fill its table."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomlkit

from roma_engine import RomaError
from roma_engine.text.templates import as_text
from roma_server.config.settings import read_text
from roma_server.contract import arguments
from roma_server.evaluation.tables.labels import Example
from roma_server.evaluation.tables.marks import Mark
from roma_server.evaluation.tables.recipe_runs import RecipeRuns, with_guidance
from roma_server.recipes import catalogue
from roma_server.tuning.subject import Guidance, Trial


class RecipeSubject:
    def __init__(self, runs: RecipeRuns, given: arguments.Solve) -> None:
        self._runs = runs
        self._parameters = given.parameters
        self._columns: list[str] = []
        path = catalogue.locate(given.recipe or "", may_be_path=True)
        self._recipe = catalogue.read(path)
        self._text = read_text(path).replace("\xa0", " ")
        self.warnings: list[str] = []
        self.instructions = {stage.id: _instruction(stage.goal, stage.output_schema) for stage in runs.model_stages}
        if not self.instructions:
            raise RomaError(f"No model fills the table {runs.table.id}, so there is no prompt to tune.")
        written = {subtask.get("id") for subtask in self._recipe.arguments.get("subtasks", ())}
        if not self.instructions.keys() <= written:
            raise RomaError("The id of a subtask to be tuned comes from a parameter. Write it out in the recipe.")

    async def examples(self) -> Sequence[Example] | None:
        labelled = await self._runs.examples()
        if labelled is None:
            return None
        self._columns = labelled.columns
        self.warnings += labelled.warnings
        return labelled.examples

    def identity(self, example: Example) -> str:
        item = example.item
        return as_text(item.value) if item.content is None else item.content

    async def attempt(self, examples: Sequence[Example], guidance: Guidance) -> list[Trial] | None:
        marks = await self._runs.marks(await self._runs.admit(examples, guidance), self._columns)
        if not all(mark.columns for mark in marks):
            return None
        return [self._trial(mark) for mark in marks]

    def _trial(self, mark: Mark) -> Trial:
        gold = [{name: cell.written for name, cell in row.items()} for row in mark.example.gold]
        answered = "(It gave no usable answer.)" if mark.status == "failed" else self._written(mark.given)
        # Every column may be right while the cells are in the wrong rows, so the whole counts as one more.
        points = [*mark.columns.values(), mark.is_right]
        return Trial(self.identity(mark.example), answered, self._written(gold), sum(points) / len(points))

    def _written(self, rows: Sequence[Mapping[str, Any]]) -> str:
        return as_text(rows if self._runs.shape.has_lists else rows[0])

    def save(self, output: Path, guidance: Guidance) -> str:
        """The guidance suits the parameters that it was tuned with, so those become the defaults."""
        document: Any = tomlkit.parse(self._text)
        for subtask in document["subtasks"]:
            if added := guidance.get(subtask["id"]):
                subtask["goal"] = tomlkit.string(with_guidance(subtask["goal"], added), multiline=True)
        for name, text in self._parameters.items():
            parameter = self._recipe.parameters[name]
            if name != "files":
                document["parameters"][name]["default"] = text if parameter.type else parameter.read(text)
        with output.open("x", encoding="utf-8", newline="") as file:
            file.write(tomlkit.dumps(document))
        return f"Wrote {output}. Use it with: roma-mcp solve --recipe {shlex.quote(str(output))}"


def _instruction(goal: str, schema: Mapping[str, Any] | None) -> str:
    return f"{goal}\nThe answer's schema: {as_text(schema)}" if schema else goal
