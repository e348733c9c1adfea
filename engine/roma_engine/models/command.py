"""An agent's command-line program as a model: the prompt on its stdin, the reply on its stdout."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import anyio
from anyio.abc import ByteReceiveStream, Process

from roma_engine.errors import Failure, Interruption
from roma_engine.models.faults import account_fault
from roma_engine.models.protocol import Reply, Request, Traits, as_prompt
from roma_engine.models.settings import ModelSettings
from roma_engine.support.tether import tethered

LONGEST_OUTPUT = 10_000_000  # Bytes.
LINGER_SECONDS = 1  # How long children of the command may go on writing after it has ended.
QUOTED_CHARACTERS = 1000  # Of the end of a failed command's output.


class CommandModel:
    def __init__(self, settings: ModelSettings) -> None:
        assert settings.command
        self._command = settings.command
        self._settings = settings
        self.name = f"command:{Path(settings.command[0]).name}"

    async def traits(self) -> Traits:
        return Traits(prompt_characters=self._settings.traits({}, native_tools=False).prompt_characters)

    async def complete(self, request: Request) -> Reply:
        program = shutil.which(os.path.expanduser(self._command[0]))
        if program is None:
            remedy = "Give its absolute path as command under [models] in roma.toml"
            raise Interruption("unknown_model", f"The command {self._command[0]!r} was not found. {remedy}.")
        try:
            with anyio.fail_after(self._settings.timeout_seconds):
                status, output, errors = await _run([os.path.abspath(program), *self._command[1:]], as_prompt(request))
        except TimeoutError:
            raise Failure("timeout", f"{self.name} gave no reply within timeout_seconds.") from None
        except OSError as error:
            raise Interruption("unknown_model", f"{self.name} cannot be started: {error.strerror}.") from error
        if status:
            message = f"{self.name} exited with status {status}: {(errors or output)[-QUOTED_CHARACTERS:]}"
            if code := account_fault(f"{errors[-QUOTED_CHARACTERS:]}\n{output[-QUOTED_CHARACTERS:]}"):
                raise Interruption(code, f"Run that program yourself, and mend its login or credit. ({message})")
            raise Failure("provider_error", message)
        return Reply(text=output)


async def _run(command: list[str], prompt: str) -> tuple[int, str, str]:
    """Run in an empty folder, and leave no process behind."""
    output = bytearray()
    errors = bytearray()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        async with (
            await anyio.open_process(
                tethered(command, linger_seconds=LINGER_SECONDS),
                stderr=subprocess.PIPE,
                cwd=folder,
                start_new_session=sys.platform != "win32",
            ) as process,
            anyio.create_task_group() as watch,
        ):
            watch.start_soon(_stop_after_exit, process, watch.cancel_scope)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_send, process, prompt)
                tasks.start_soon(_collect, process, process.stdout, output)
                tasks.start_soon(_collect, process, process.stderr, errors)
            watch.cancel_scope.cancel()
        status = await process.wait()
    return status, output.decode(errors="replace").strip(), errors.decode(errors="replace").strip()


async def _stop_after_exit(process: Process, reading: anyio.CancelScope) -> None:
    """A child that the command left behind may hold its pipes open, and `wait` would then wait for that too."""
    while process.returncode is None:  # noqa: ASYNC110 - there is no event for the exit alone
        await anyio.sleep(LINGER_SECONDS)
    await anyio.sleep(LINGER_SECONDS)
    reading.cancel()


async def _send(process: Process, prompt: str) -> None:
    assert process.stdin
    with suppress(anyio.BrokenResourceError, OSError):  # It exited without reading; its status says why.
        await process.stdin.send(prompt.encode())
        await process.stdin.aclose()


async def _collect(process: Process, stream: ByteReceiveStream | None, into: bytearray) -> None:
    assert stream
    async for chunk in stream:
        into += chunk
        if len(into) > LONGEST_OUTPUT:
            with suppress(ProcessLookupError):
                process.kill()
            return
