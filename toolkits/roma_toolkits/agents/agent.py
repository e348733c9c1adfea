"""One configured agent. The engine's Agent describes its methods."""

import os
import re
import shutil
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from importlib.util import find_spec
from pathlib import Path

from roma_engine import Failure, Interruption, RomaError, Tool, ToolError
from roma_engine.models.command.nesting import mark_agents_folder, refuse_nesting
from roma_engine.tools.agent import Agent, FilesCopy, Session
from roma_toolkits.agents.files import copy_of_files
from roma_toolkits.agents.options import AgentOptions
from roma_toolkits.agents.presets import PRESETS, Preset

_NETWORK_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "NODE_EXTRA_CA_CERTS")
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)


class AcpAgent(Agent):
    def __init__(self, name: str, options: AgentOptions, home: Path) -> None:
        self.options = options
        self.most_at_once = options.max_concurrency
        self.asks_first = options.preset is not None
        self._home = home
        self._preset = PRESETS[options.preset] if options.preset else Preset(mode=options.mode)
        description = f"An outside agent. {options.description or f'{self._preset.title}.'}"
        secrets = [value for variable, value in options.env.items() if _SECRET_NAME.search(variable)]
        super().__init__(name, description, secrets=secrets)

    async def tools(self) -> Sequence[Tool]:
        self._command()
        return []

    @asynccontextmanager
    async def session(self, folder: Path, environment: Mapping[str, str]) -> AsyncIterator[Session]:
        try:
            command = self._command()
        except ToolError as error:
            raise Interruption("agent_unavailable", str(error)) from None
        from roma_toolkits.agents.acp.process import started
        from roma_toolkits.agents.acp.session import AcpSession

        async with started(self.name, command, folder, self._environment(folder, environment)) as process:
            session = AcpSession(process, folder, self.options, self._preset)
            try:
                await session.open()
                yield session
            finally:
                await session.close()

    def copy_of(self, folder: Path) -> AbstractAsyncContextManager[FilesCopy]:
        return copy_of_files(folder)

    async def try_out(self) -> str:
        try:
            refuse_nesting()
            async with copy_of_files(None) as copy:
                environment = {**copy.environment, **mark_agents_folder(copy.folder)}
                async with self.session(copy.folder, environment):
                    pass
        except (Failure, Interruption, RomaError) as error:
            raise ToolError(str(error)) from None
        mode = f" in the mode {self._preset.mode}" if self._preset.mode else ""
        return f"It opened a session{mode}. Nothing was asked, so its key may be untried."

    def _command(self) -> list[str]:
        """The program is looked for on this server's PATH. In a copy's, the repository's own programs come first."""
        if find_spec("acp") is None:
            raise ToolError("Agents need the extra `agents`. Install roma-mcp[agents].")
        program, *arguments = self.options.command or [self._preset.program]
        program = os.path.expanduser(program)
        path = shutil.which(self._home / program if os.path.dirname(program) else program)
        if path is None:
            remedy = f"Give its absolute path as command under [agents.{self.name}] in roma.toml."
            if self._preset.package:
                remedy = f"Install it with `npm install -g {self._preset.package}`. Or: {remedy}"
            raise ToolError(f"The program {program!r} of the agent {self.name} was not found. {remedy}")
        return [os.path.abspath(path), *arguments, *self._preset.arguments]

    def _environment(self, folder: Path, of_copy: Mapping[str, str]) -> dict[str, str]:
        environment = dict(of_copy)
        environment.pop("CI", None)  # Some agents would take it that nobody can be asked.
        for name, value in os.environ.items():
            if name.upper() in _NETWORK_VARIABLES or name.startswith(self._preset.own_variables):
                environment[name] = value
        return environment | self.options.env | self._preset.variables() | {"PWD": str(folder)}
