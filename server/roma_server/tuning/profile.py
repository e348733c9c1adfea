"""Tuning a profile: the prompts of its roles, on questions with gold answers."""

from collections.abc import Sequence
from pathlib import Path

import tomlkit

from roma_engine import RomaError
from roma_engine.errors import unknown
from roma_engine.roles.sections import shipped_prompts
from roma_engine.text.strings import shorten
from roma_server.config import profiles
from roma_server.config.settings import Settings, home, read_text
from roma_server.evaluation.arms import Evaluation, Row
from roma_server.evaluation.jobs import Judge, Solver
from roma_server.evaluation.questions import Question
from roma_server.evaluation.report import grade_of
from roma_server.evaluation.scheduler import Scheduler
from roma_server.evaluation.tables.recipe_runs import with_guidance
from roma_server.tuning.subject import Guidance, Trial

LONGEST_GOAL_SHOWN = 200
NEW_PROFILE = "tuned"


class ProfileSubject:
    def __init__(
        self,
        scheduler: Scheduler,
        settings: Settings,
        profile: str | None,
        prompts: Sequence[str],
        questions: Sequence[Question],
        judge: Judge | None,
        trial: str,
    ) -> None:
        self._scheduler = scheduler
        self._settings = settings
        self._profile = profile
        self._questions = questions
        self._judge = judge
        self._trial_name = trial
        self.warnings: list[str] = []
        current = shipped_prompts() | profiles.prompts(settings, profile)
        for name in prompts:
            if name not in current:
                raise RomaError(unknown("prompt", name, current))
        self.instructions = {name: current[name] for name in prompts}

    async def examples(self) -> Sequence[Question]:
        return self._questions

    def identity(self, example: Question) -> str:
        return example.text

    async def attempt(self, examples: Sequence[Question], guidance: Guidance) -> list[Trial] | None:
        changed = {name: with_guidance(self.instructions[name], text) for name, text in guidance.items() if text}
        solver = Solver(self._scheduler.runs, self._settings, self._profile, self._trial_name, prompts=changed)
        evaluation = Evaluation(self._scheduler, {"roma": solver}, self._judge)
        await evaluation.load(examples)
        await evaluation.run(lambda row: None)
        if not all(self._grade(row) for row in evaluation.rows):
            return None
        return [await self._trial(row) for row in evaluation.rows]

    def _grade(self, row: Row) -> str | None:
        return grade_of(row, judged=bool(self._judge))

    async def _trial(self, row: Row) -> Trial:
        _, *subtasks = (await self._scheduler.runs.tree(row.solving.runs[-1])).values()
        lines = [f"(Subtask {node.id}: {shorten(node.goal, LONGEST_GOAL_SHOWN)})" for node in subtasks]
        lines.append(row.reply or "(It gave no answer.)")
        score = float(self._grade(row) == "correct")
        return Trial(row.question.text, "\n".join(lines), row.question.answers[0], score)

    def save(self, output: Path, guidance: Guidance) -> str:
        """A folder of prompts, to take the place of the profile's own. The settings, with their keys, stay put."""
        texts = {}
        own = self._settings.profiles.get(self._profile or "")
        if own and own.prompts:
            texts = {path.name: read_text(path) for path in (home() / own.prompts.expanduser()).glob("*.md")}
        for name, added in guidance.items():
            if added:
                earlier = texts.get(f"{name}.more.md", "")
                texts[f"{name}.more.md"] = with_guidance(earlier.strip(), added).strip() + "\n"
        output.mkdir()
        for name, text in texts.items():
            (output / name).write_text(text, encoding="utf-8")
        table = tomlkit.dumps({"profiles": {self._profile or NEW_PROFILE: {"prompts": str(output.resolve())}}})
        return f"Wrote {output}. To use it, set this in roma.toml:\n{table.strip()}"
