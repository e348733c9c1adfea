"""Any command: the prompt on its standard input, and the reply on its standard output."""

from pathlib import Path

from roma_engine.models.command.process import Output
from roma_engine.models.command.programs.base import Launch, Program, unexplained
from roma_engine.models.protocol import Reply, Request, as_prompt
from roma_engine.models.settings import ModelSettings


class PlainCommand(Program):
    def __init__(self, settings: ModelSettings) -> None:
        assert settings.command
        self.name = f"command:{Path(settings.command[0]).name}"

    def prepare(self, request: Request, scratch: Path) -> Launch:
        return Launch(arguments=[], stdin=as_prompt(request))

    def read(self, output: Output, launch: Launch) -> Reply:
        if output.status:
            raise unexplained(output, launch)
        return Reply(text=output.stdout)
