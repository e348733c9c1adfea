"""What a worker has been sent, and a request worded for it so that nothing comes twice."""

import re

from pydantic import BaseModel, Field

from roma_engine.roles.sections import SEPARATOR
from roma_engine.text.strings import shorten
from roma_server.service.hosting import prompts
from roma_server.service.hosting.prompts import Had, Part

MOST_CONVERSATIONS = 100  # A later turn of one that has been forgotten is worded as a new request.
LONGEST_REMINDER = 500  # Characters of the task, in a later turn.
_SHARED = (
    "today",
    "context",
    "files",
    "inventory",
    "project",
    "project_files",
    "executors",
    "part_of",
    "format",
    "joining",
    prompts.TOOLS,
)
_ALWAYS_KEPT = ("task", "limits", "your_reply", "tool_output", prompts.REST)
_OWN_REPLY = re.compile(r"\A\n\n<your_reply>\n.*?\n</your_reply>", re.DOTALL)


def conversation_of(request_id: str) -> str:
    """What the turns of one role at one node have in common."""
    return re.sub(r"/turn\d+$", "", request_id)


class Turn(BaseModel):
    """The latest request of a conversation."""

    id: str
    length: int
    digest: str
    answered: bool = False
    """By this worker, which therefore knows the reply."""


class Memory(BaseModel):
    shared: dict[str, Had] = Field(default_factory=dict)
    """By key, the parts that came in `shared`, each with its number."""
    inline: dict[str, Had] = Field(default_factory=dict)
    """By key, the parts that came in a prompt, each with that request's id."""
    turns: dict[str, Turn] = Field(default_factory=dict)
    last_number: int = 0

    def copied(self) -> "Memory":
        return self.model_copy(update={name: dict(getattr(self, name)) for name in ("shared", "inline", "turns")})

    def note_answer(self, request_id: str) -> None:
        conversation = conversation_of(request_id)
        turn = self.turns.get(conversation)
        if turn and turn.id == request_id:
            self.turns[conversation] = turn.model_copy(update={"answered": True})

    def as_sent(self, request_id: str, prompt: str) -> str:
        """The prompt without whatever has been added to its end since the worker was sent it."""
        turn = self.turns.get(conversation_of(request_id))
        if turn and turn.id == request_id and prompts.digest(prompt[: turn.length]) == turn.digest:
            return prompt[: turn.length]
        return prompt

    def word(self, request_id: str, prompt: str) -> tuple[list[str], str]:
        """The shared parts that the worker lacks, and the prompt for it. Both then count as sent."""
        conversation = conversation_of(request_id)
        earlier = self.turns.pop(conversation, None)
        self.turns[conversation] = Turn(id=request_id, length=len(prompt), digest=prompts.digest(prompt))
        if len(self.turns) > MOST_CONVERSATIONS:
            del self.turns[next(iter(self.turns))]
        if earlier and earlier.length < len(prompt) and prompts.digest(prompt[: earlier.length]) == earlier.digest:
            return [], _later_turn(earlier, prompt)
        return self._new_request(request_id, prompt)

    def _new_request(self, request_id: str, prompt: str) -> tuple[list[str], str]:
        lacking: list[str] = []
        numbers = []
        texts = []
        for part in prompts.split(prompt):
            if part.kind == prompts.INSTRUCTIONS:  # Roles and kinds of task have some paragraphs in common.
                paragraphs = [Part(part.kind, text) for text in part.text.split(SEPARATOR)]
                numbers += [self._share(paragraph, lacking) for paragraph in paragraphs]
            elif part.kind in _SHARED:
                numbers.append(self._share(part, lacking))
            else:
                texts.append(self._text_or_pointer(part, request_id))
        if numbers:
            texts.insert(0, f"[Only shared {_in_ranges(numbers)} apply.]")
        return lacking, SEPARATOR.join(texts)

    def _share(self, part: Part, lacking: list[str]) -> str:
        """The part's number. If it is new to the worker, it joins `lacking`."""
        key = f"{part.kind}:{part.key}"
        had = self.shared.get(key)
        if had and had.covers(part):
            return had.where
        self.last_number += 1
        number = str(self.last_number)
        self.shared[key] = Had(where=number, length=part.length)
        text = part.text.replace("</shared", "&lt;/shared")
        lacking.append(f"<shared {number}>\n{text}\n</shared>")
        return number

    def _text_or_pointer(self, part: Part, request_id: str) -> str:
        if part.kind in _ALWAYS_KEPT or part.length < prompts.SHORTEST_POINTED_TO:
            return part.text
        had = self.inline.get(part.key)
        if had is None or not had.covers(part):
            self.inline[part.key] = Had(where=request_id, length=part.length)
            return part.text
        return part.text if had.where == request_id else part.pointing_to(had.where)


def _in_ranges(numbers: list[str]) -> str:
    """Such as "1-4, 9"."""
    runs: list[list[int]] = []
    for number in sorted(set(map(int, numbers))):
        if runs and runs[-1][-1] + 1 == number:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _later_turn(earlier: Turn, prompt: str) -> str:
    new = prompt[earlier.length :]
    if earlier.answered:
        new = _OWN_REPLY.sub("", new)
    goal = prompts.goal_of(prompt)
    return f"[Goes on from request {earlier.id}.]{SEPARATOR}<task>{shorten(goal, LONGEST_REMINDER)}</task>{new}"
