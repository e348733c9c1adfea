"""What the programs have in common."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from roma_engine.errors import RomaError
from roma_engine.models.command.faults import ProgramError, account_code
from roma_engine.models.command.process import Output
from roma_engine.models.protocol import Message, Reply, Request, as_prompt, without_native_tools
from roma_engine.models.settings import LARGEST_WINDOW, UNKNOWN_WINDOW, ModelSettings
from roma_engine.text.strings import excerpt
from roma_engine.values.tasks import Usage

QUOTED_CHARACTERS = 900  # Of the end of a failed command's output.
_PRICES = {"input_usd_per_million", "output_usd_per_million"}
_FOR_EVERY_AGENT = {"cli", "command", "model", "context_tokens", "timeout_seconds", "fallback", *_PRICES}
_FOR_THE_FALLBACK = {"temperature", "max_tokens"}


@dataclass(frozen=True)
class Launch:
    arguments: list[str]
    stdin: str
    variables: dict[str, str] = field(default_factory=dict)


class Program(ABC):
    name: str
    window = UNKNOWN_WINDOW
    """The tokens that its model takes, unless the settings say."""
    attempts = 1
    """How often a call is tried when its fault may pass."""

    @abstractmethod
    def prepare(self, request: Request, scratch: Path) -> Launch:
        """How to start it for this request. Any files that this needs go in `scratch`."""

    @abstractmethod
    def read(self, output: Output, launch: Launch) -> Reply:
        """The reply in what it printed. Raises ProgramError if there is none."""

    def should_stop(self, line: str) -> bool:
        """Whether this line of its output shows that waiting for it is of no use."""
        return False


class Agent(Program):
    """An agent program, which is run without its tools, servers and files."""

    window = LARGEST_WINDOW
    attempts = 3
    own_settings: tuple[str, ...] = ()
    """The settings that it obeys, beyond those that all do."""

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.model = None if settings.model == "host" else settings.model
        self.name = f"cli:{settings.cli}/{self.model}" if self.model else f"cli:{settings.cli}"
        self._check_settings()

    def _check_settings(self) -> None:
        given = set(self.settings.model_dump(exclude_defaults=True))
        ignored = given - _FOR_EVERY_AGENT - set(self.own_settings)
        if self.settings.fallback:
            ignored -= _FOR_THE_FALLBACK
        if not self.settings.vision:
            ignored.discard("vision")
        table = f'A [models] table with cli = "{self.settings.cli}"'
        if ignored:
            raise RomaError(
                f"{table} cannot have {', '.join(sorted(ignored))}: the program would ignore that. Remove it, or if it "
                "comes from [models.default], move it to the tables of the models that use it."
            )
        if len(given & _PRICES) == 1:
            raise RomaError(f"{table} needs both input_usd_per_million and output_usd_per_million, or neither.")


def split_prompt(request: Request) -> tuple[str, str]:
    """The system prompt with the list of tools, and the rest of the conversation as one text."""
    system, *rest = without_native_tools(request).messages
    conversation = request.model_copy(update={"messages": [Message(role="system", content=""), *rest], "tools": []})
    prompt = as_prompt(conversation).lstrip()
    if prompt.startswith(("/", "!")):  # The programs would take it for a command of their own.
        prompt = f"The message:\n{prompt}"
    return system.content, prompt


def write(path: Path, text: str) -> str:
    path.write_text(text, encoding="utf-8")
    return str(path)


def option(flag: str, value: str | None) -> list[str]:
    return [flag, value] if value else []


def json_objects(text: str) -> list[dict[str, Any]]:
    """The JSON objects that start a line, alone or in a list. Programs print warnings between them."""
    decoder = json.JSONDecoder()
    found: list[Any] = []
    position = 0
    while position < len(text):
        if text[position] in "{[":
            try:
                value, position = decoder.raw_decode(text, position)
                found += value if isinstance(value, list) else [value]
            except ValueError:
                pass
        position = text.find("\n", position) + 1 or len(text)
    return [value for value in found if isinstance(value, dict)]


def usage_of(*, input_tokens: int, cached_tokens: int, output_tokens: int, cost: float | None = None) -> Usage | None:
    """The input includes the cached tokens. Programs write 0 for what they don't know, so 0 is never believed."""
    if not (input_tokens or output_tokens or cost):
        return None
    return Usage(
        model_calls=1,
        input_tokens=input_tokens,
        cached_tokens=cached_tokens,
        output_tokens=output_tokens,
        cost_usd=cost or 0.0,
        unpriced_calls=0 if cost else 1,
    )


def unexplained(output: Output, launch: Launch) -> ProgramError:
    """The error of a program that reported none in JSON. An echo of the prompt is no evidence, and is left out."""
    prompt_lines = {line.strip() for line in launch.stdin.splitlines()}
    endings = []
    for stream in (output.stderr, output.stdout):
        own_lines = [line for line in stream.splitlines() if line.strip() not in prompt_lines]
        endings.append(excerpt("\n".join(own_lines), QUOTED_CHARACTERS, from_end=True))
    code = account_code("\n".join(endings)) or "provider_error"
    return ProgramError(code, f"it exited with status {output.status} and no reply: {endings[0] or endings[1]}")
