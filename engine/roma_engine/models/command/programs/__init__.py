"""How each program is started, and how what it prints is read."""

from roma_engine.models.command.programs.base import Agent, Program
from roma_engine.models.command.programs.claude import Claude
from roma_engine.models.command.programs.codex import Codex
from roma_engine.models.command.programs.gemini import Gemini
from roma_engine.models.command.programs.opencode import OpenCode
from roma_engine.models.command.programs.plain import PlainCommand
from roma_engine.models.settings import ModelSettings

_BY_NAME: dict[str, type[Agent]] = {"claude": Claude, "codex": Codex, "gemini": Gemini, "opencode": OpenCode}


def program_for(settings: ModelSettings) -> Program:
    if settings.cli:
        return _BY_NAME[settings.cli](settings)
    return PlainCommand(settings)
