"""One model call as one run of a program, in an empty folder."""

import os
import random
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import anyio
from anyio import to_thread

from roma_engine.errors import Failure, Interruption, RomaError
from roma_engine.models.command import process
from roma_engine.models.command.faults import LASTING, REMEDIES, ProgramError
from roma_engine.models.command.nesting import NESTING_VARIABLE, SCRATCH_PREFIX, refuse_nesting
from roma_engine.models.command.programs import program_for
from roma_engine.models.protocol import Reply, Request, Traits
from roma_engine.models.settings import MILLION, ModelSettings
from roma_engine.text.strings import excerpt

FIRST_BACKOFF_SECONDS = 1.0  # It doubles with each attempt.
QUOTED_CHARACTERS = 1000  # Of a program's error.

# By these a host tells its children of its own session, project and editor. The program is no part of that session.
_HOST_VARIABLES = ("CLAUDECODE", "CLAUDE_PROJECT_DIR", "CLAUDE_CODE_SSE_PORT", "GEMINI_CLI_IDE_WORKSPACE_PATH")


class CommandModel:
    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._program = program_for(settings)
        self.name = self._program.name

    async def traits(self) -> Traits:
        traits = self._settings.traits({"max_input_tokens": self._program.window}, native_tools=False)
        traits = replace(traits, vision=False, most_tokens=0)
        if prices := self._prices():
            return replace(traits, input_price=prices[0], output_price=prices[1])
        return traits

    async def complete(self, request: Request) -> Reply:
        try:
            refuse_nesting()  # The server starts no run here, but it could be asked to resume one.
        except RomaError as error:
            raise Interruption("model_error", str(error)) from None
        attempt = 1
        while True:
            try:
                return self._priced(await self._attempt(request))
            except ProgramError as error:
                if error.code in (*LASTING, "bad_request") or attempt == self._program.attempts:
                    raise self._final(error) from None
            await anyio.sleep(FIRST_BACKOFF_SECONDS * 2 ** (attempt - 1) * random.uniform(0.5, 1.5))
            attempt += 1

    async def _attempt(self, request: Request) -> Reply:
        command = self._command()
        try:
            with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, ignore_cleanup_errors=True) as name:
                scratch = Path(name)
                launch = await to_thread.run_sync(self._program.prepare, request, scratch)
                folder = scratch / "empty"  # The files that `prepare` wrote lie outside it.
                folder.mkdir()
                with anyio.fail_after(self._settings.timeout_seconds):
                    output = await process.run(
                        [*command, *launch.arguments],
                        launch.stdin,
                        folder=folder,
                        environment=_environment(folder) | launch.variables,
                        should_stop=self._program.should_stop,
                    )
        except TimeoutError:
            raise Failure("timeout", f"{self.name} gave no reply within timeout_seconds.") from None
        except OSError as error:
            raise Interruption("unknown_model", f"{self.name} cannot be started: {error.strerror}.") from error
        return self._program.read(output, launch)

    def _command(self) -> list[str]:
        name, *arguments = self._settings.command or [str(self._settings.cli)]
        path = shutil.which(os.path.expanduser(name))
        if path is None:
            remedy = "Give its absolute path as command under [models] in roma.toml"
            raise Interruption("unknown_model", f"The command {name!r} was not found. {remedy}.")
        return [os.path.abspath(path), *arguments]

    def _final(self, error: ProgramError) -> Failure | Interruption:
        message = f"{self.name} failed: {excerpt(str(error), QUOTED_CHARACTERS)}"
        if error.code in REMEDIES:
            return Interruption(error.code, f"{REMEDIES[error.code]}. ({message})")
        return Failure(error.code, message)

    def _prices(self) -> tuple[float, float] | None:
        """Dollars a token of input and of output, if the settings give them and the program counts tokens."""
        settings = self._settings
        if not settings.cli or settings.input_usd_per_million is None or settings.output_usd_per_million is None:
            return None
        return settings.input_usd_per_million / MILLION, settings.output_usd_per_million / MILLION

    def _priced(self, reply: Reply) -> Reply:
        """Prices in the settings replace the program's own figure, which supposes its maker's list prices."""
        prices = self._prices()
        if prices and reply.usage:
            reply.usage.cost_usd = reply.usage.input_tokens * prices[0] + reply.usage.output_tokens * prices[1]
            reply.usage.unpriced_calls = 0
        return reply


def _environment(folder: Path) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _HOST_VARIABLES}
    return inherited | {
        "PWD": str(folder),
        NESTING_VARIABLE: "1",
        # Without this, Claude Code sends the file that any @path in a prompt names. Any command may be or start it.
        "CLAUDE_CODE_DISABLE_ATTACHMENTS": "1",
    }
