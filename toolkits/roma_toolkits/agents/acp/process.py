"""An agent's process, which does not outlive its session or this server."""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio

from roma_engine import Interruption
from roma_engine.support.tether import tethered

KEPT_BYTES = 1_500  # Of the end of its standard error.
EXIT_SECONDS = 1  # For it to end by itself once its input is closed, and again after SIGTERM.
POLL_SECONDS = 0.05


class AgentProcess:
    def __init__(self, name: str, process: asyncio.subprocess.Process) -> None:
        assert process.stdin
        assert process.stdout
        self.name = name
        self.stdin = process.stdin
        self.stdout = process.stdout
        self._process = process
        self._stderr = b""
        self._reading = asyncio.create_task(self._read_stderr())

    @property
    def has_ended(self) -> bool:
        return self._process.returncode is not None

    async def last_words(self) -> str:
        """How it ended, once it has closed its output."""
        await self._wait()
        await asyncio.wait([self._reading], timeout=EXIT_SECONDS)
        ending = f"exited with status {self._process.returncode}" if self.has_ended else "closed its output"
        text = self._stderr.decode(errors="replace").strip()
        return f"{ending}: {text}" if text else f"{ending}."

    async def stop(self) -> None:
        self.stdin.close()
        await self._wait()
        if not self.has_ended and sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGTERM)
            await self._wait()
        with suppress(ProcessLookupError):
            self._process.kill()  # The tether's watcher then ends the whole group.
        await self._wait()
        self._reading.cancel()
        with anyio.move_on_after(EXIT_SECONDS):
            while await self.stdout.read(KEPT_BYTES):  # Its pipe closes only once it is empty.
                pass

    async def _wait(self) -> None:
        with anyio.move_on_after(EXIT_SECONDS):
            while not self.has_ended:  # noqa: ASYNC110 - `wait` would also wait for whoever holds a pipe
                await anyio.sleep(POLL_SECONDS)

    async def _read_stderr(self) -> None:
        assert self._process.stderr
        while chunk := await self._process.stderr.read(65_536):
            self._stderr += chunk
            if len(self._stderr) > KEPT_BYTES:  # Cut between words, so that no half of a secret is left.
                self._stderr = b"".join(self._stderr[-KEPT_BYTES:].split(maxsplit=1)[1:])


@asynccontextmanager
async def started(
    name: str, command: list[str], folder: Path, environment: Mapping[str, str]
) -> AsyncIterator[AgentProcess]:
    pipe = asyncio.subprocess.PIPE
    try:
        with anyio.CancelScope(shield=True):
            child = await asyncio.create_subprocess_exec(
                *tethered(command),
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                cwd=folder,
                env=environment,
                start_new_session=sys.platform != "win32",
            )
    except (OSError, ValueError) as error:
        raise Interruption("agent_unavailable", f"The agent {name} cannot be started: {error}.") from None
    process = AgentProcess(name, child)
    try:
        yield process
    finally:
        with anyio.CancelScope(shield=True):
            await process.stop()
