"""What an outside coding agent is to the engine: a program that does a whole task in a copy of some files."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from roma_engine.tools.protocol import Toolkit
from roma_engine.values.tasks import Usage

AGENT_PREFIX = "agent:"
"""With the agent's name, the model of its step."""


@dataclass(frozen=True)
class Action:
    """One use that an agent makes of its own tools, as far as it has got."""

    kind: str
    """Such as read, edit or execute."""
    arguments: dict[str, Any]
    """What it does, for a person to read."""
    stays_inside: bool
    """Whether it is known to touch nothing but the agent's copy."""
    state: str = "pending"
    """Or in_progress, completed or failed."""
    output: str = ""


@dataclass(frozen=True)
class Permission:
    """The agent waits to hear whether it may take an action."""

    id: int
    action: Action


@dataclass(frozen=True)
class Spending:
    """All that the session has spent so far. `unpriced_calls` is 1 while its cost is unknown."""

    total: Usage


@dataclass(frozen=True)
class Answer:
    """The agent has ended its turn."""

    text: str
    ended_on_action: bool
    """It has said nothing since its last action."""


Event = Action | Permission | Spending | Answer


class Session(Protocol):
    """One conversation. A fault of the agent's is a Failure, or an Interruption if every task would meet it."""

    def send(self, prompt: str) -> None:
        """Begin a turn."""

    async def next_event(self) -> Event: ...

    def decide(self, permission: Permission, *, allow: bool) -> None: ...


@dataclass
class FileChanges:
    written: dict[str, bytes] = field(default_factory=dict)
    deleted: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """Each file that cannot be kept, with the reason."""


class FilesCopy(Protocol):
    """A copy of a run's files. It is to them what a WorkingCopy is to a repository."""

    @property
    def folder(self) -> Path: ...

    @property
    def environment(self) -> Mapping[str, str]: ...

    async def changes(self) -> FileChanges: ...


class Agent(Toolkit, ABC):
    """An executor that has no tools, since it is given the task itself."""

    most_at_once: int
    """How many of its sessions a run may have."""
    asks_first: bool
    """Whether it is known to ask before it changes anything outside its copy."""

    @abstractmethod
    def session(self, folder: Path, environment: Mapping[str, str]) -> AbstractAsyncContextManager[Session]:
        """Start the agent in this folder. Leaving ends it."""

    @abstractmethod
    def copy_of(self, folder: Path) -> AbstractAsyncContextManager[FilesCopy]:
        """On leaving, or if this process is killed, it is removed and the processes that were run in it are ended."""

    @abstractmethod
    async def try_out(self) -> str:
        """Open a session and ask nothing. Returns what was found, or raises a ToolError."""
