"""What can be tuned. Tuning adds guidance to instructions and never rewrites them, so their meaning cannot be lost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

Example = TypeVar("Example")
Guidance = Mapping[str, str]
"""The text that is added to each instruction, by the instruction's name."""


@dataclass(frozen=True)
class Trial:
    """How one example went."""

    asked: str
    answered: str
    expected: str
    score: float
    """From 0 to 1. In a table, the share of the item's columns that are right."""

    @property
    def is_right(self) -> bool:
        return self.score == 1


class Subject(Protocol[Example]):
    instructions: dict[str, str]
    """By name, the texts that guidance may be added to."""
    warnings: list[str]

    async def examples(self) -> Sequence[Example] | None:
        """None if they are not to be had yet, for a reason that the scheduler knows."""

    def identity(self, example: Example) -> str:
        """What a model is shown of it. Examples that are alike in this are one."""

    async def attempt(self, examples: Sequence[Example], guidance: Guidance) -> list[Trial] | None:
        """A trial for each example, or None if they could not all be finished."""

    def save(self, output: Path, guidance: Guidance) -> str:
        """Write the tuned recipe or prompts, and say how to use them."""
