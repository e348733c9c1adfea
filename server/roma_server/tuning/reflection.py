"""Asking a model for better guidance, in the light of some trials."""

import re
from collections.abc import Sequence
from importlib.resources import files

from roma_engine import Subtask
from roma_engine.text.strings import tagged
from roma_engine.text.templates import fill_text, placeholders
from roma_server.config.settings import Settings
from roma_server.evaluation.jobs import OneCall, both_ends, digest
from roma_server.evaluation.scheduler import Scheduler
from roma_server.tuning.subject import Trial

REFLECTION_PROFILE = "reflect"
SHOWN_CHARACTERS = 3000  # Of a longer example or answer, the model reads the start and the end.
LONGEST_GUIDANCE = 4000
_REPLY = {
    "type": "object",
    "properties": {"guidance": {"type": "string"}},
    "required": ["guidance"],
    "additionalProperties": False,
}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Reflector(OneCall):
    def __init__(self, scheduler: Scheduler, settings: Settings, profile: str | None) -> None:
        if profile is None and REFLECTION_PROFILE in settings.profiles:
            profile = REFLECTION_PROFILE
        instructions = (files("roma_server.tuning") / "reflection.md").read_text(encoding="utf-8").strip()
        super().__init__(scheduler.runs, settings, profile, instructions)
        self._scheduler = scheduler

    async def propose(self, number: int, instruction: str, guidance: str, trials: Sequence[Trial]) -> str | None:
        """New guidance, which is empty if the reply was of no use. None if the call could not be finished."""
        goal = f"{tagged('instruction', instruction)}\n{tagged('guidance', guidance or '(none)')}"
        text = "\n\n".join(map(_shown, trials))
        subject = Subtask(id="examples", goal=f"Round {number}", atomic=True)
        key = digest(self.name, self._instructions, number, goal, text)
        job = await self._scheduler.admit(self.ask(key, goal, subject, text, _REPLY))
        await self._scheduler.finish(job, failed=True, may_begin=not self._scheduler.out_of_budget)
        if not job.ended:
            return None
        data = (await job.result(self._scheduler.runs)).data
        proposed = _as_plain_text(str(data["guidance"])) if isinstance(data, dict) else ""
        return proposed if len(proposed) <= LONGEST_GUIDANCE else ""


def _shown(trial: Trial) -> str:
    verdict = "That is right." if trial.is_right else f"That is wrong. Right: {trial.expected}"
    asked = both_ends(trial.asked, SHOWN_CHARACTERS)
    return f"Example: {asked}\nAnswer: {both_ends(trial.answered, SHOWN_CHARACTERS)}\n{verdict}"


def _as_plain_text(guidance: str) -> str:
    """A saved recipe would fill in a word in braces, and so send a prompt other than the one that was measured."""
    guidance = _CONTROL.sub("", guidance)
    while names := placeholders(guidance):
        guidance = fill_text(guidance, {name: name for name in names})
    return guidance.strip()
