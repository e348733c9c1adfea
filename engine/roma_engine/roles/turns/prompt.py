"""What a conversation holds, before any of it is cut to fit."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from roma_engine.calls.consent import Outcome
from roma_engine.models.protocol import Reply
from roma_engine.roles.sections import Section
from roma_engine.tools.protocol import Tool


@dataclass
class Turn:
    """A reply, and what the model is told in return: its calls' outcomes, or a correction."""

    reply: Reply
    outcomes: list[Outcome] = field(default_factory=list)
    citation_keys: list[str] = field(default_factory=list)
    """For each outcome, the numbers by which to cite its sources."""
    correction: str = ""
    notice: str = ""
    """What the model must know beside the outcomes."""


@dataclass
class Prompt:
    """All that a role has to say to its model."""

    role: str
    instructions: str
    sections: list[Section]
    tools: Mapping[str, Tool] = field(default_factory=dict)
    wants_json: bool = False
    reply_schema: dict[str, Any] | None = None
    turns: list[Turn] = field(default_factory=list)
